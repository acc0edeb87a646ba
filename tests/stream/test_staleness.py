"""History in the loop: what the learner sees of it, when, and that a server sees the same."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import log_loss

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.history.records import MISSING, NEVER_SHOWN, SHOWINGS
from onnstream.model.scorer import ModelScorer
from onnstream.model.serving.query import parse_query
from onnstream.model.settings import ModelSettings, StepSettings
from onnstream.stream.settings import SamplingSettings
from onnstream.stream.status import Suspicions
from tests.model.history import twin
from tests.support.fatigue import FEATURES, PLAIN, START, encoded, tiring_events
from tests.support.streams import new_loop, run_loop, weights_of


def run(events, features=FEATURES, **settings):
    """The loop, each event's inputs, and its score."""
    scored = []
    loop = run_loop(new_loop(features, hook=lambda *each: scored.append(each), **settings), events)
    batches, scores = zip(*scored, strict=True)
    return loop, Batch.concat(batches).history_keys, np.concatenate(scores)


def is_bucket(loop, inputs, bucket):
    return inputs[:, :, 0] == loop.trainer.learner.history.entries.bucket_keys[:, bucket]


def counted(loop):
    """The stream's showings over the longest horizon."""
    return loop.trainer.learner.history.state()["history_learner"]["fresh"][0, SHOWINGS + 2]


def requests(count, seconds_apart, seed=0):
    """Each shows one user five ads, and one of those, at random, is clicked."""
    random, events = np.random.default_rng(seed), []
    for number in range(count):
        shared, clicked = {"time": START + number * seconds_apart, "user": int(random.integers(40))}, random.integers(5)
        ads = random.permutation(8)[:5].tolist()
        events += [shared | {"ad": ad, "click": int(at == clicked)} for at, ad in enumerate(ads)]
    return events


@pytest.mark.parametrize("click_rate, events", [(0.2, 20_000), pytest.param(0.01, 150_000, marks=pytest.mark.slow)])
def test_history_learns_that_users_tire_of_an_ad(click_rate, events):
    rows, truth = tiring_events(events, 86_400, click_rate, users=events // 20)
    late = slice(events // 2, None)

    def excess(ctr):
        return -np.mean(
            truth[late] * np.log(ctr[late] / truth[late])
            + (1 - truth[late]) * np.log((1 - ctr[late]) / (1 - truth[late]))
        )

    plain, with_history = (excess(run(encoded(rows, each), each)[2]) for each in (PLAIN, FEATURES))
    assert with_history < 0.6 * plain


@pytest.mark.parametrize("seconds_apart", [0.05, 4, 500])
def test_with_random_labels_the_model_does_not_beat_a_constant(seconds_apart):
    """A request's other rows would give its last label away, and so would a row's own."""
    features = FeatureSettings(**PLAIN.model_dump(exclude_defaults=True), history=("user", ("user", "ad")))
    events = encoded(requests(4000, seconds_apart), features)
    ctr = run(events, features)[2]
    assert log_loss(events.labels[5000:], ctr[5000:]) > log_loss(events.labels[5000:], np.full(15_000, 0.2)) - 0.0005


@pytest.mark.parametrize("label_delay", [0, 600])
@pytest.mark.parametrize("seconds_apart", [1, 100])
def test_a_label_changes_no_input_and_no_score_until_the_delay_has_passed(label_delay, seconds_apart):
    """The scores are those of one model, whose weights would otherwise learn the label in the next step."""
    features = FEATURES.model_copy(update={"label_delay_seconds": label_delay})
    events, at = encoded(requests(1500, seconds_apart)), 4001
    labels = events.labels.copy()
    labels[at] = 1 - labels[at]
    (loop, inputs, _), (_, changed, _) = (run(each, features) for each in (events, replace(events, labels=labels)))
    scores = [loop.trainer.learner.score(replace(events, history_keys=each)) for each in (inputs, changed)]
    is_early = events.times <= events.times[at] + label_delay + 10
    np.testing.assert_array_equal(inputs[is_early], changed[is_early])
    np.testing.assert_array_equal(scores[0][is_early], scores[1][is_early])
    assert (scores[0] != scores[1])[~is_early][:100].any()


def test_the_learner_sees_what_a_server_with_a_snapshot_from_then_would():
    events = encoded(tiring_events(3000, 3000, users=40)[0])
    loop, inputs, _ = run(events)
    for at in (700, 2999):
        earlier = run(events[events.times < events.times[at] - 10])[0].trainer.learner
        np.testing.assert_array_equal(earlier.history.read_fresh(events[at : at + 1])[0], inputs[at])
    seen = twin.showings_of(events[events.times < events.times[-1] - 10])
    np.testing.assert_array_equal(inputs[-1], twin.inputs_of(FEATURES, events.keys[-1], seen))
    assert loop.status().history.delay_seconds == 10


@pytest.mark.parametrize("model", [{}, pytest.param({"architecture": "deepfm"}, marks=pytest.mark.slow)])
def test_a_server_gives_the_learners_scores_and_spreads_from_a_base_and_deltas(model):
    features = FeatureSettings(
        **FEATURES.model_dump(exclude_defaults=True), scaled=("price",), multi_valued=("tags", "topics")
    )
    rows = [
        row | {"price": n % 7, "tags": [n % 3, n % 5], "topics": [n % 4]}
        for n, row in enumerate(tiring_events(4000, 4000, users=60)[0])
    ]
    events, loop = encoded(rows, features), new_loop(features, model=ModelSettings(**model))
    learner = loop.trainer.learner
    run_loop(loop, events[:2000])
    scorer = ModelScorer(learner.export("full"))
    for start in (2000, 3000):
        run_loop(loop, events[start : start + 1000])
        scorer = scorer.with_delta(learner.export("delta"))
    body = (
        b'{"features": {"user": "u58", "tags": [1, 2]}, "candidates": [{"ad": "a1"}, {"ad": "new", "tags": [0]}, {}]}'
    )
    encoder = Encoder(features, scoring=True)
    asked = parse_query(body, encoder.reader, LimitSettings()).candidates(encoder, 0.0)
    same = [
        {"user": "u58", "tags": [1, 2], "ad": "a1"},
        {"user": "u58", "tags": [0], "ad": "new"},
        {"user": "u58", "tags": [1, 2]},
    ]
    for candidates, batch in (((events[-500:],), events[-500:]), (asked, encoder.encode_records(same).batch)):
        scored, (variances, new_variances) = scorer.score(*candidates, spread=True), learner.variances(batch)
        np.testing.assert_allclose(scored.ctr, learner.score(batch), rtol=2e-3)
        np.testing.assert_allclose(scored.variances["ctr"], variances, rtol=1e-4)
        np.testing.assert_array_equal(scorer.new_variances("ctr"), new_variances)
        assert len(scored.missing) == len(scored.unknown["ctr"]) == len(features.fields)


def test_servers_get_no_counts_while_the_learner_has_seen_none():
    features = FEATURES.model_copy(update={"label_delay_seconds": 600})
    events = encoded(tiring_events(3000, 500, users=40)[0])
    loop, inputs, _ = run(events, features)
    learner = loop.trainer.learner
    as_learned = learner.score(replace(events, history_keys=inputs))
    np.testing.assert_allclose(ModelScorer(learner.export("full")).score(events).ctr, as_learned, rtol=2e-3)


def test_sampling_changes_no_count():
    events = encoded(requests(600, 4))
    np.testing.assert_array_equal(run(events, sampling=SamplingSettings(keep_negatives=0.2))[1], run(events)[1])
    upstream = run(events, sampling=SamplingSettings(upstream_negatives=0.5))[0]
    assert counted(upstream) == pytest.approx(2 * len(events) - events.labels.sum(), rel=0.01)


def test_events_that_the_guard_skips_are_not_counted():
    events = encoded(tiring_events(30_000, 300, users=3000)[0])
    events.labels[15_000:] = 0
    loop = new_loop(FEATURES)
    loop.trainer.guard.bad_spans = [(START + 10, START + 20)]
    run_loop(loop, events)
    assert loop.trainer.guard.breaker.is_open and loop.trainer.guard.skipped_events > 15_000
    assert counted(loop) == pytest.approx(len(events) - loop.trainer.guard.skipped_events, rel=0.001)


@pytest.mark.parametrize("off_by", [300, 86_400, 2e9, -1e9, np.nan])
def test_stray_times_neither_stop_the_counts_nor_show_them_early(off_by):
    events = encoded(tiring_events(12_000, 120, users=3000)[0])
    times = events.times.copy()
    times[50::97] += off_by
    loop, inputs, _ = run(replace(events, times=times), step=StepSettings(batch_size=64))
    pairs = events.keys[:, 0] ^ events.keys[:, 1]
    _, firsts, places = np.unique(pairs, return_index=True, return_inverse=True)
    age, is_new = events.times - events.times[firsts][places], is_bucket(loop, inputs, NEVER_SHOWN)[:, 1]
    assert is_new[age < 9].all() and not is_new[age > 15].any() and (age > 15).sum() > 20


def test_a_replay_is_not_counted_and_is_shown_no_counts_until_it_is_accepted():
    events = encoded(tiring_events(12_000, 12_000, users=200)[0])
    once = run(events)[0]
    loop, inputs, _ = run(Batch.concat([events, events[:4000]]))
    assert is_bucket(loop, inputs, MISSING)[12_300:].all()
    assert counted(once) <= counted(loop) < counted(once) + 300
    (warning,) = (each for each in loop.trainer.guard.warnings() if each.kind == "time_reversed")
    loop.trainer.guard.accept(Suspicions(warnings=(warning.events,)))
    before = counted(loop)
    run_loop(loop, events[4000:6000])
    assert counted(loop) == pytest.approx(before + 2000, rel=0.01)
    assert loop.status().history.waiting_events < 300


def test_a_resumed_learner_matches_an_uninterrupted_one(tmp_path):
    features = FEATURES.model_copy(update={"label_delay_seconds": 600})
    events = encoded(tiring_events(12_000, 6000, click_rate=0.05, users=500)[0])
    for stop_at in (100, 5000, None):
        resumed = run_loop(new_loop(features), events, tmp_path, stop_at)
    whole = run_loop(new_loop(features), events)
    assert weights_of(resumed) == weights_of(whole)
    assert resumed.trainer.guard.level_offset() == whole.trainer.guard.level_offset() != 0


def test_history_can_be_added_to_a_stored_model_and_taken_out_again(tmp_path):
    events = encoded(tiring_events(9000, 9000, users=200)[0])
    before = run_loop(new_loop(PLAIN), events, tmp_path, 3000).trainer.learner
    added = run_loop(new_loop(FEATURES), events[: before.events], tmp_path).trainer
    assert added.fields_changed
    np.testing.assert_allclose(added.learner.score(events), before.score(events), rtol=1e-5)
    assert run_loop(new_loop(FEATURES), events, tmp_path, 6000).status().history.rows > 500
    retired = run_loop(new_loop(PLAIN), events, tmp_path)
    assert retired.trainer.events == 9000 and "history" not in retired.trainer.export("checkpoint").parts
