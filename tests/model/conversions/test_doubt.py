from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from onnstream.model.conversions import doubt, weights
from onnstream.model.conversions.learner import ConversionLearner, Lessons
from onnstream.model.conversions.slots import Slots, slots_of
from onnstream.model.conversions.weights import SPANS, span_ends
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.request import encode_request
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.learner import ModelLearner
from onnstream.model.scorer import ModelScorer
from onnstream.model.settings import ConversionModelSettings, ModelSettings, StepSettings, TableSettings
from onnstream.model.state import ModelSnapshot
from onnstream.stream.store.upgrade.model import upgrade_model
from tests.fixtures.make_conversion_stores import traffic
from tests.model.conversions import test_kernels, test_served
from tests.model.events import MIXED, batch_of
from tests.stream.store.test_upgrade import checkpoint_in
from tests.support.campaigns import HOUR, WEEK
from tests.support.conversion_truth import coverage, logit, rotating_ads, simulated
from tests.system.test_stored_conversions import unpack

FEATURES = FeatureSettings(categorical=("ad", "site", "user"))
AD, SITE, USER = range(3)


class Bidder:
    """Teaches a model the clicks of ads, as their spans close."""

    def __init__(self, features=FEATURES):
        settings = ModelSettings(), TableSettings(memory_mb=8), StepSettings(device="cpu")
        self.learner = ModelLearner(features, *settings, ConversionModelSettings(table_mb=16))
        self.random, self.encoder = np.random.default_rng(0), Encoder(features, scoring=True)

    def teach(self, rates, clicks, age=WEEK):
        """So many clicks for each ad, each by a user who never comes again."""
        ads, random = np.tile(list(rates), clicks).tolist(), self.random
        users = random.integers(2**40, size=len(ads)).tolist()
        records = [{"ad": ad, "site": user % 10, "user": user} for ad, user in zip(ads, users, strict=True)]
        keys, plain = slots_of(self.encoder.encode_records(records).batch)
        converts, ends = random.random(len(ads)) < [rates[ad] for ad in ads], span_ends(WEEK)
        converts_in = np.searchsorted(ends, np.where(converts, random.exponential(12 * HOUR, len(ads)), np.inf))
        rows, spans = np.nonzero((np.arange(SPANS) <= converts_in[:, None]) & (ends <= age))
        order = random.permutation(len(rows))
        for part in np.split(order, range(4096, len(order), 4096)):
            own, ones = rows[part], np.ones(len(part), np.float32)
            self.learner.conversions.learn(
                Lessons(Slots(keys[own], plain), spans[part], converts_in[own] == spans[part], ones)
            )
        return self

    def score(self, *ads, scorer=None):
        batch = self.encoder.encode_records([{"ad": ad, "site": 1, "user": "new"} for ad in ads]).batch
        return (scorer or ModelScorer(self.learner.export("full"))).score(batch, spread=True)

    def spreads(self, *ads):
        return self.score(*ads).spreads["cvr"]


def usual_ads(differ=0.7, count=20):
    log_odds = np.random.default_rng(1).permutation(np.linspace(-1.7, 1.7, count)) * differ - 2.2
    return {f"ad{number}": 1 / (1 + np.exp(-each)) for number, each in enumerate(log_odds)}


@pytest.fixture
def bidder():
    return Bidder().teach(usual_ads(), 500)


def test_it_narrows_with_the_conversions_that_have_had_time_to_come(bidder):
    bidder.teach({"few": 0.1}, 50).teach({"many": 0.1, "none": 0.0, "rare": 0.01}, 5000)
    bidder.teach({"fresh": 0.1}, 5000, age=HOUR / 3).teach({"hours": 0.1}, 5000, age=3 * HOUR)
    names = "new", "fresh", "hours", "few", "none", "rare", "many"
    new, fresh, hours, few, none, rare, many = bidder.spreads(*names)
    assert new >= fresh > 0.9 * new and hours > 2 * many
    assert new > few > rare > many and none < 0.6 * new and many < 0.25 * new


def test_a_new_ads_cvr_moves_about_as_fast_as_its_counts_allow(bidder):
    ads = {f"new {name}": rate for name, rate in usual_ads(count=40).items()}
    rates, clicks = np.array([*ads.values()]), 150
    errors = logit(bidder.teach(ads, clicks).score(*ads).cvr) - logit(rates)
    least_variance = np.mean(1 / (1 / 0.7**2 + clicks * rates * (1 - rates)))
    assert np.sqrt(np.mean(errors**2)) < 1.25 * np.sqrt(least_variance)


@pytest.mark.parametrize("differ", [0.3, 1.0])
def test_a_fields_prior_is_what_its_ids_have_shown_whichever_has_the_traffic(differ):
    ads = usual_ads(differ, 30)
    scored = Bidder().teach(ads, 500).teach({"ad0": ads["ad0"]}, 10_000).score("new", "ad0")
    new, known = scored.variances["cvr"]
    errors = logit(np.array([*ads.values()])) - logit(scored.cvr[0])  # had each been new
    assert np.sqrt(new[AD]) == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.3)
    assert known[AD] < new[AD] / 20 and 0 < new[USER] < 0.015


def test_an_ad_that_is_long_unseen_is_wide_again_until_it_has_new_evidence(bidder):
    others = {name: rate for name, rate in usual_ads().items() if name != "ad0"}
    scorer, (before,) = ModelScorer(bidder.learner.export("full")), bidder.spreads("ad0")
    bidder.teach(others, 4000)
    delta = bidder.learner.export("delta")
    followed = bidder.score("ad0", "new", scorer=scorer.with_delta(delta)).spreads["cvr"]
    assert slots_of(bidder.encoder.encode_records([{"ad": "ad0"}]).batch).keys[0, AD] not in delta.parts["cvr"]["keys"]
    np.testing.assert_array_equal(followed, bidder.spreads("ad0", "new"))
    assert 2 * before < followed[0] < followed[1]
    assert bidder.teach({"ad0": usual_ads()["ad0"]}, 1).spreads("ad0") > 0.7 * followed[0]
    assert bidder.teach({"ad0": usual_ads()["ad0"]}, 2000).spreads("ad0") < before


def test_an_id_that_comes_seldom_in_a_huge_stream_narrows_all_the_same():
    steady, seldom = (Bidder().teach(usual_ads(), 100) for _ in range(2))
    for _ in range(40):
        seldom.learner.conversions._lessons += 10**9  # those of other IDs
        for each in (steady, seldom):
            each.teach({"tail": 0.1}, 10)
    (narrow,), (tail, new) = (
        each.score(*ads).variances["cvr"][:, AD] for each, ads in [(steady, ["tail"]), (seldom, ["tail", "new"])]
    )
    assert narrow < tail < min(1.5 * narrow, new / 3)


def test_the_kernel_gives_the_plain_formula_for_lists_and_scaled_fields():
    learner = test_served.taught()
    for seed in range(3):
        learner.conversions._lessons += 100_000
        test_kernels.teach(learner, seed)
    snapshot, batch = learner.export("full"), batch_of(MIXED, 300, seed=9)
    part, (keys, plain) = snapshot.parts["cvr"], slots_of(batch)
    rows = dict(zip(part["keys"].tolist(), part["weights"][:, weights.SERVED_EVIDENCE :].tolist(), strict=True))

    def variance(key, prior):
        evidence, stretch, seen = rows.get(key, (0, 0, 0))
        gap, known = part["counts"][0] - seen, 1 / (1 / prior + evidence)
        return known + (prior - known) * (gap / (gap + stretch + doubt._LEAST_STRETCH)) ** 2

    def shares(event):
        cells = [cell[cell != 0].tolist() for cell in [*event[:plain, None], *np.split(event[plain:], 2)]]
        return [
            sum(variance(key, prior) for key in cell) / len(cell) ** 2
            for cell, prior in zip(cells, part["priors"], strict=True)
        ]

    found = ModelScorer(snapshot).score(batch, spread=True).variances["cvr"]
    assert found.dtype == np.float32 and found.shape == (300, 7) and (found > 0).all()
    np.testing.assert_allclose(found[:, :-1], list(map(shares, keys)), rtol=1e-5)


def test_a_rows_spread_does_not_depend_on_the_rows_beside_it():
    scorer, context = ModelScorer(test_served.taught().export("full")), {"a": 1, "n": 1, "m": [1, "new"]}
    candidates = [{"b": "new", "s": 1e9}, {"b": 0, "s": 1, "k": [1]}, {"b": 0, "k": [1, 2]}, {}]

    def variances(some):
        return scorer.score(encode_request(test_served.ENCODER, context, some), spread=True).variances["cvr"]

    np.testing.assert_array_equal(variances(candidates), np.vstack([variances([each]) for each in candidates]))


def test_deltas_give_a_full_snapshots_spread_through_evictions_and_a_resume():
    learner, resumed = test_kernels.new_learner(), test_kernels.new_learner()
    first = test_kernels.teach(learner, 0)
    resumed.restore(learner.export("checkpoint"))
    scorer = ModelScorer(learner.export("full"))
    for seed in range(1, 14):
        last, _ = test_kernels.teach(learner, seed), test_kernels.teach(resumed, seed)
        scorer = scorer.with_delta(delta := learner.export("delta"))
    assert len(delta.parts["cvr"]["removed"])
    for batch in (first, last):
        followed, full = (each.score(batch, spread=True) for each in (scorer, ModelScorer(resumed.export("full"))))
        np.testing.assert_array_equal(followed.variances["cvr"], full.variances["cvr"])


def test_each_field_keeps_its_prior_where_others_are_added_or_retired(bidder):
    before, features = bidder.score("new", "ad0").variances["cvr"], FeatureSettings(categorical=("added", "user", "ad"))
    changed = Bidder(features)
    changed.learner.restore(bidder.learner.export("checkpoint"))
    after = changed.score("new", "ad0").variances["cvr"]
    np.testing.assert_allclose(after[:, 1:3], before[:, [USER, AD]], rtol=0.25)
    assert after[0, 0] == pytest.approx(weights.FIRST_PRIOR)


def test_a_stored_model_of_format_2_has_a_spread_from_its_served_parts_and_once_resumed(tmp_path):
    unpack("file", tmp_path)
    manifest, stored = checkpoint_in(tmp_path / "snapshots")
    served = ModelScorer(manifest.snapshot_of({part: stored[part] for part in manifest.served_parts}))
    snapshot, fields = manifest.snapshot_of(stored), len(served.features.fields)
    model = ConversionLearner(ConversionModelSettings(table_mb=1), fields, 0)
    model.restore(
        {"dense": snapshot.parts["cvr"], "rows": snapshot.parts["cvr"], "learner": snapshot.parts["cvr_learner"]}
    )
    own = model.export("full")
    resumed = ModelScorer(replace(snapshot, parts=dict(snapshot.parts) | {"cvr": own["dense"] | own["rows"]}))
    batch = (
        Encoder(served.features, scoring=True).encode_records([traffic()[0], traffic()[0] | {"campaign": "new"}]).batch
    )
    for scorer in (served, resumed):
        scored = scorer.score(batch, spread=True)
        known, new = scored.spreads["cvr"]
        assert 0.05 < known < 0.4 and 0.6 < new < 0.8
        np.testing.assert_array_equal(scored.cvr, served.score(batch).cvr)


def test_a_table_that_format_2_had_filled_opens_whole_and_stays_so():
    count = (1 << 20) // 116
    rows = {"keys": np.arange(1, 1 + count, dtype=np.uint64), "weights": np.zeros((count, 5), np.float32)}
    state = {"rest": np.ones((count, 4), np.float32), "last_seen": np.ones(1 + count, np.int64)}
    state |= {"lessons": np.array([1]), "admitted": np.array([count])}
    state |= dict.fromkeys(["sighting_places", "sightings", "first_seen"], np.empty(0, np.uint32))
    stored = {"dense": {"common": np.ones((2, 1 + SPANS))}, "rows": rows, "learner": state}
    stored = {part: {f"conversion:{name}": each for name, each in arrays.items()} for part, arrays in stored.items()}
    parts = upgrade_model(ModelSnapshot({"conversions": {}, "layout": {"row": range(3)}}, stored)).parts
    parts = {"dense": parts["cvr"], "rows": parts["cvr"], "learner": parts["cvr_learner"]}
    for _ in range(2):
        model = ConversionLearner(ConversionModelSettings(table_mb=1), 3, 0)
        model.restore(parts)
        parts = model.export("checkpoint")
        np.testing.assert_array_equal(parts["rows"]["keys"], rows["keys"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "stream",
    [
        partial(simulated, days=10, clicks=8000),
        partial(rotating_ads, days=6, clicks=12_000, window=WEEK / 2, ads_a_day=12),
    ],
    ids=["simulator", "rotating ads"],
)
def test_the_truth_lies_within_two_spreads_for_90_to_99_percent_of_new_ads_and_of_old_ones(stream):
    assert coverage(stream, range(3)) == pytest.approx([0.945] * 3, abs=0.045)


def test_a_large_tables_deltas_repeat_its_priors_until_enough_ids_have_changed(monkeypatch):
    monkeypatch.setattr("onnstream.model.conversions.learner._ALWAYS_WALKED", 0)
    bidder = Bidder().teach({"good": 0.2, "bad": 0.01}, 500)

    def priors(kind):
        return bidder.learner.export(kind).parts["cvr"]["priors"].tolist()

    first = priors("full")
    bidder.teach({"best": 0.5}, 50)
    assert priors("delta") == first
    second = priors("full")
    bidder.teach({"worst": 0.001}, 400)
    assert first != second != priors("delta") == priors("checkpoint")
