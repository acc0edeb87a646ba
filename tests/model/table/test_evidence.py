"""Spreads, and the quick step of a new ad, in the default model at rare clicks."""

from dataclasses import replace

import numpy as np
import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.request import encode_request
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.errors import Failure
from onnstream.model.scorer import ModelScorer
from onnstream.model.serving.query import parse_query
from tests.model.events import MIXED, batch_of, learn_all, tiny_learner

FEATURES = FeatureSettings(label="click", categorical=("site", "slot", "ad"))
NUMBERS = Encoder(FEATURES).encode_records([dict.fromkeys(FEATURES.fields, n) | {"click": 0} for n in range(400)]).batch
RATE, OLD_ADS, NEW, AD = 0.004, 10, 399, 2


def events(sites, slots, ads):
    keys = np.take_along_axis(NUMBERS.keys, np.column_stack(np.broadcast_arrays(sites, slots, ads)), axis=0)
    return replace(NUMBERS[np.zeros(len(keys), int)], keys=keys)


class Stream:
    """Each ad gets just its expected clicks, so that no test rests on luck."""

    def __init__(self, checkpoint=None, **model):
        self.learner, self.random = tiny_learner(FEATURES, **model), np.random.default_rng(0)
        if checkpoint:
            self.learner.restore(checkpoint)

    def show(self, usual, ads=OLD_ADS, **others):
        """`others` are as a3=(showings, rate)."""
        plans = dict.fromkeys(range(ads), (usual // ads, RATE)) | {int(name[1:]): plan for name, plan in others.items()}
        shown = np.concatenate([np.full(count, ad) for ad, (count, _) in plans.items()])
        labels = np.concatenate([np.arange(count) < round(count * rate) for count, rate in plans.values()])
        batch = events(self.random.integers(8, size=len(shown)), self.random.integers(3, size=len(shown)), shown)
        learn_all(
            self.learner, replace(batch, labels=labels.astype(np.float32))[self.random.permutation(len(shown))], 256
        )
        return self

    def scored(self, *ads):
        return ModelScorer(self.learner.export("full")).score(events(0, 0, np.array(ads)), spread=True)

    def spreads(self, *ads):
        return self.scored(*ads).spreads["ctr"]


@pytest.fixture(scope="module")
def settled():
    return Stream().show(100_000).learner.export("checkpoint")


def test_a_new_ad_is_wide_and_narrows_as_it_is_shown(settled):
    stream = Stream(settled)
    spreads = [stream.show(20_000, a20=(count, RATE)).spreads(20)[0] for count in (0, 1000, 10_000)]
    assert spreads[0] > 0.6 and spreads[0] > 1.1 * spreads[1] and spreads[1] > 1.4 * spreads[2]
    assert stream.spreads(0)[0] < spreads[2] and stream.spreads(NEW)[0] > 1.7 * spreads[2]


def test_evidence_is_expected_clicks_and_neither_showings_nor_clicks(settled):
    """Four times the showings, and no click, tell less than these few at a high rate."""
    stream = Stream(settled).show(40_000, a20=(4000, 0.0), a21=(1000, 0.05))
    unclicked, clicked, new = stream.spreads(20, 21, NEW)
    assert clicked < unclicked < 0.75 * new


def test_a_new_ads_mean_keeps_up_with_its_evidence(settled):
    """18 clicks where 6 were expected. With a prior variance of 0.3, Bayes's estimate is 2.4 times the usual rate."""

    def lift(**model):
        ctr = Stream(settled, **model).show(20_000, a20=(1500, 3 * RATE)).scored(20, *range(OLD_ADS)).ctr
        return ctr[0] / ctr[1:].mean()

    assert 2.2 < lift() < 3.3
    assert lift(newcomer_variance=0) < 2.0


@pytest.mark.slow
def test_a_long_unseen_ad_is_wide_again_though_no_delta_carries_it(settled):
    stream = Stream(settled)
    before, scorer = stream.spreads(9)[0], ModelScorer(stream.learner.export("full"))
    for _ in range(4):
        scorer = scorer.with_delta(stream.show(90_000, ads=9).learner.export("delta"))
    unseen, seen = scorer.score(events(0, 0, np.array([9, 0])), spread=True).spreads["ctr"]
    assert unseen > 1.3 * before and unseen > 2 * seen and unseen == stream.spreads(9)[0]
    assert stream.show(18_000, ads=9, a9=(10, 0.0)).spreads(9)[0] > 0.9 * unseen  # one look does not settle it


def test_a_fields_prior_follows_what_its_new_ids_have_shown(settled):
    def spread_of_a_new_ad(rates):
        stream = Stream(settled)
        for number, rate in enumerate(rates):
            stream.show(10_000, **{f"a{20 + number}": (2500, rate)})
        return stream.scored(NEW).variances["ctr"][0, AD]

    assert spread_of_a_new_ad([RATE / 5, 5 * RATE] * 4) > 3 * spread_of_a_new_ad([RATE] * 8)


def test_a_field_whose_ids_never_come_back_adds_little():
    stream = Stream()
    batch = events(stream.random.integers(8, size=30_000), 0, stream.random.integers(10, size=30_000))
    batch.keys[:, FEATURES.fields.index("slot")] = stream.random.integers(2**63, size=30_000)
    learn_all(stream.learner, replace(batch, labels=(stream.random.random(30_000) < 0.1).astype(np.float32)), 256)
    _, of_slot, of_ad, _ = stream.scored(NEW).variances["ctr"][0]
    assert of_slot < 0.02 and of_ad > 10 * of_slot


@pytest.fixture(scope="module", params=[{}, {"preset": "paper"}, {"architecture": "linear"}], ids=str)
def followed(request):
    """A learner whose table evicts, and a server's view of its deltas."""
    learner = tiny_learner(MIXED, table={"memory_mb": 1, "admit_after": 1}, **request.param)
    scorer, random = ModelScorer(learner.export("full")), np.random.default_rng(0)
    batch = batch_of(MIXED, 1500)
    for _ in range(6):
        fresh = replace(
            batch,
            bag_keys=np.where(
                batch.bag_keys % 2, batch.bag_keys, random.integers(2**63, size=len(batch.bag_keys), dtype=np.uint64)
            ),
        )
        learn_all(learner, fresh, 250)
        scorer = scorer.with_delta(learner.export("delta"))
    assert learner.table_stats().evicted
    return learner, scorer


def test_deltas_a_full_snapshot_and_the_learner_give_the_same_variances(followed):
    (learner, scorer), batch = followed, batch_of(MIXED, 1100, seed=1)
    variances, new_variances = learner.variances(batch)
    for each in (scorer, ModelScorer(learner.export("full"))):
        np.testing.assert_array_equal(each.score(batch, spread=True).variances["ctr"], variances)
        np.testing.assert_array_equal(each.new_variances("ctr"), new_variances)
    assert np.isfinite(variances).all() and len(np.unique(variances.sum(axis=1))) > 500
    np.testing.assert_array_equal(scorer.score(batch, spread=True).ctr, scorer.score(batch).ctr)


def test_a_contexts_list_counts_as_it_would_in_each_row(followed):
    encoder, scorer = Encoder(MIXED, scoring=True), followed[1]
    context, candidates = {"a": 1, "m": [1, 2, "new"], "k": [1], "s": 2}, [{"b": 0}, {"m": [3]}, {"k": ["new"], "s": 0}]
    body = str({"features": context, "candidates": candidates}).replace("'", '"').encode()
    shared = parse_query(body, encoder.reader, LimitSettings()).candidates(encoder, 0.0)
    alone = [scorer.score(encode_request(encoder, context | each, None), spread=True) for each in candidates]
    expected = np.vstack([each.variances["ctr"] for each in alone])
    np.testing.assert_allclose(scorer.score(*shared, spread=True).variances["ctr"], expected, rtol=1e-6)


def test_evidence_that_does_not_fit_its_rows_is_refused(settled):
    rows = settled.parts["rows"]
    with pytest.raises(Failure, match="evidence does not fit"):
        ModelScorer(replace(settled, parts={**settled.parts, "rows": rows | {"evidence": rows["evidence"][1:]}}))


def test_an_added_field_moves_no_other_fields_evidence(settled):
    features = FeatureSettings(label="click", categorical=("added", "ad", "site"))
    (changed := tiny_learner(features)).restore(settled)
    after, _ = changed.variances(Encoder(features, scoring=True).encode_records([{"ad": 0, "site": 0}]).batch)
    before, _ = Stream(settled).learner.variances(events(0, 0, np.array([0])))
    np.testing.assert_allclose(after[0, 1:3], before[0, [AD, 0]], rtol=1e-6)
    assert after[0, 0] > 0.3
