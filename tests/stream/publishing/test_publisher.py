import json
import os
from dataclasses import replace

import numpy as np
import pytest

from onnstream.model.errors import ConfigError, Failure
from onnstream.model.settings import ModelSettings
from onnstream.stream.simulator import Simulator
from onnstream.stream.store import steering
from onnstream.stream.store.errors import SecondLearner, Unreachable
from onnstream.stream.store.loading import load_scorer
from onnstream.stream.store.manifest import FORMAT
from onnstream.stream.store.orders import Pin, Rewind
from onnstream.stream.store.store import Store
from tests.stream.store.history import EVENTS, STEP
from tests.support.streams import (
    Crash,
    new_loop,
    run_loop,
    scores_when_served,
    simulated,
    snapshot_each_batch,
    weights_of,
)


def run_paced(url, events=EVENTS, hook=None, **pacing):
    loop = new_loop(step=STEP, hook=hook)
    return loop, snapshot_each_batch(loop, events, url, **pacing)


def learn(folder, stop_at=None, events=EVENTS):
    return run_loop(new_loop(step=STEP), events, folder, stop_at)


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path))


def test_a_run_starts_and_ends_with_a_checkpoint_and_has_deltas_between(tmp_path, store):
    _, source = run_paced(tmp_path, EVENTS[:300])
    kinds = [(manifest.kind, manifest.events) for manifest in store.catalog().manifests.values()]
    assert kinds == [("checkpoint", 100), ("delta", 200), ("delta", 300), ("checkpoint", 300)]
    assert source.committed == [100, 300]
    assert store.read_status().snapshots.written == {"checkpoint": 2, "delta": 2}


def test_a_resumed_learner_lays_its_deltas_over_the_checkpoint_that_servers_already_have(tmp_path, store):
    learn(tmp_path, stop_at=3000)
    loop, _ = run_paced(tmp_path, stop_at=3100)
    scorer, delta = load_scorer(store, 2)
    assert (delta.kind, delta.parent) == ("delta", 1)
    assert delta.files["rows"].bytes < store.catalog().manifests[1].files["rows"].bytes / 2
    np.testing.assert_allclose(scorer.score(EVENTS).ctr, scores_when_served(loop.trainer.learner, EVENTS), atol=1e-5)


def test_a_learner_resumes_from_s3(s3_url):
    learn(s3_url, stop_at=1000)
    assert weights_of(learn(s3_url)) == weights_of(learn(None))
    assert Store(s3_url).read_status().events == len(EVENTS)


@pytest.mark.parametrize("checkpoint_seconds", [300, 1e-9])
def test_after_a_crash_neither_the_served_model_nor_the_counters_go_back(tmp_path, store, checkpoint_seconds):
    with pytest.raises(Crash):
        run_paced(tmp_path, crash_at=1000)
    assert (store.catalog().checkpoints()[0].events, store.catalog().served().events) == (100, 1000)

    seen = []

    def look(*_):
        seen.append((store.catalog().served().events, store.read_status().totals.scored.events))

    stopped, _ = run_paced(tmp_path, stop_at=500, checkpoint_seconds=checkpoint_seconds, hook=look)
    assert stopped.status().holds == ("catch_up",)
    loop, _ = run_paced(tmp_path, EVENTS[:1500], checkpoint_seconds=checkpoint_seconds, hook=look)
    assert seen == [(max(events, 1000),) * 2 for events in range(100, 1500, 100)]
    assert weights_of(loop) == weights_of(learn(None, events=EVENTS[:1500]))


def test_a_store_that_fails_for_a_while_costs_no_event(tmp_path, store, monkeypatch):
    outage, write_part = [], Store.write_part

    def flaky(*arguments):
        if 3 <= len(outage) <= 5:
            raise Unreachable("no space left")
        return write_part(*arguments)

    monkeypatch.setattr(Store, "write_part", flaky)
    loop, _ = run_paced(tmp_path, EVENTS[:800], hook=lambda *_: outage.append(None))
    assert loop.status().snapshots.failures == 3
    assert store.catalog().versions == [1, 2, 6, 7, 8, 9]
    assert store.catalog().manifests[6].kind == "full"
    scores = load_scorer(store, 8)[0].score(EVENTS[:50]).ctr
    np.testing.assert_allclose(scores, scores_when_served(loop.trainer.learner, EVENTS[:50]), atol=1e-5)


def test_a_learner_stops_when_another_has_got_past_its_lock(tmp_path):
    def second_learner(batch, _):
        if np.array_equal(batch.keys, EVENTS[300:400].keys):
            (tmp_path / "writer.lock").unlink()
            learn(tmp_path, stop_at=200)

    with pytest.raises(SecondLearner):
        run_paced(tmp_path, hook=second_learner)


@pytest.mark.parametrize("part", ["dense", "rows", "learner", "stream"])
def test_a_learner_falls_back_past_a_damaged_checkpoint_and_ends_the_same(tmp_path, store, caplog, part):
    learn(tmp_path, stop_at=1000)
    learn(tmp_path, stop_at=2000)
    os.truncate(tmp_path / "data" / store.catalog().checkpoints()[0].folder / f"{part}.safetensors", 100)
    assert weights_of(learn(tmp_path)) == weights_of(learn(None))
    assert "Falling back to an older checkpoint" in caplog.text


def test_a_learner_does_not_start_over_when_its_only_checkpoint_is_damaged(tmp_path):
    learn(tmp_path, stop_at=100)
    next(tmp_path.glob("data/*/learner.*")).unlink()
    with pytest.raises(Failure, match=r"no checkpoint .* is whole"):
        learn(tmp_path)


def test_a_damaged_status_file_is_replaced(tmp_path, store):
    learn(tmp_path, stop_at=100)
    (tmp_path / "status.json").write_bytes(b'{"time": \xff')
    assert store.read_status() is None
    learn(tmp_path, stop_at=200)
    assert store.read_status().totals.learned_events == 200


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_store_of_a_newer_format_is_refused_and_left_alone(tmp_path):
    learn(tmp_path, stop_at=100)
    (tmp_path / "manifests" / f"{9:012}.json").write_text(json.dumps({"format": FORMAT + 1}))
    before = contents(tmp_path)
    with pytest.raises(Failure, match=f"format {FORMAT + 1}"):
        learn(tmp_path)
    assert contents(tmp_path) == before


def test_a_checkpoint_that_does_not_fit_the_configuration_is_refused_and_left_alone(tmp_path):
    learn(tmp_path, stop_at=100)
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match="embedding_dim is 6, but 4"):
        run_loop(new_loop(model=ModelSettings(preset="small", embedding_dim=6)), EVENTS, tmp_path)
    assert contents(tmp_path) == before


def test_a_rewind_goes_on_from_that_checkpoint_under_new_versions_and_happens_once(tmp_path, store):
    learn(tmp_path, stop_at=1000)
    learn(tmp_path, stop_at=3000)
    steering.rewind(store, 1, None)
    learn(tmp_path, stop_at=1500)
    history = [(manifest.events, manifest.published) for manifest in store.catalog().manifests.values()]
    assert history == [(1000, True), (3000, True), (1000, True), (1500, True)]
    assert store.read_order(Rewind) is None
    assert weights_of(learn(tmp_path)) == weights_of(learn(None))
    assert store.read_status().totals.learned_events == 3000 + 3000


def test_a_rewinds_span_is_scored_and_not_learned_across_restarts(tmp_path, store):
    events = replace(EVENTS, times=np.arange(len(EVENTS), dtype=float))
    learn(tmp_path, 1000, events)
    steering.rewind(store, 1, [(2000, 3000)])
    learn(tmp_path, 2500, events)
    loop = learn(tmp_path, None, events)
    assert (loop.status().quality.lifetime.events, loop.status().totals.skipped_events) == (4000, 1000)
    assert weights_of(loop) == weights_of(learn(None, events=events[(events.times < 2000) | (events.times >= 3000)]))


def test_a_pin_shows_in_the_status_and_the_learner_goes_on(tmp_path, store):
    learn(tmp_path, stop_at=1000)
    store.write_order(Pin(1))
    learn(tmp_path)
    assert (store.read_status().holds, store.read_status().events) == (("pin",), len(EVENTS))
    assert load_scorer(store)[1].events == 1000


def without(field):
    kept = tuple(name for name in Simulator.features.categorical if name != field)
    return Simulator.features.model_copy(update={"categorical": kept})


def test_an_added_field_is_published_at_once_with_old_scores_unchanged_and_then_learns(tmp_path, store):
    old_events = simulated(4000, features=without("site"))
    run_loop(new_loop(without("site"), step=STEP), old_events, tmp_path, stop_at=2000)
    learn(tmp_path)
    old, added, later = (load_scorer(store, version)[0] for version in (1, 2, 3))
    assert "site" in added.features.fields
    np.testing.assert_allclose(added.score(EVENTS[:500]).ctr, old.score(old_events[:500]).ctr, atol=1e-6)
    assert later.ids > added.ids
    assert store.catalog().served().events == 4000


def test_a_field_is_retired_while_the_breaker_holds_events_of_the_old_shape(tmp_path):
    def lost_clicks(events):
        return replace(events, labels=np.where(np.arange(6000) // 300 == 17, 0, events.labels).astype(np.float32))

    waiting = learn(tmp_path, 5400, lost_clicks(simulated(6000))).status().breaker.waiting_events
    fewer = lost_clicks(simulated(6000, features=without("site")))
    status = run_loop(new_loop(without("site"), step=STEP), fewer, tmp_path).status()
    assert status.totals.skipped_events == waiting == 6000 - status.events > 0
