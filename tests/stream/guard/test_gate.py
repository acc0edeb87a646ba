from dataclasses import replace

import numpy as np
import pytest

from model.settings import StepSettings
from stream.guard.gate import Gate
from stream.settings import GuardSettings, MonitorSettings
from stream.store import steering
from stream.store.loading import load_scorer
from stream.store.store import Store
from tests.support.streams import new_loop, run_loop, simulated

EVENTS = simulated(2000)
RATE = EVENTS.labels.mean()


def gate_after(ctr, rounds=2, events=EVENTS):
    gate = Gate(GuardSettings(), recent_events=2000)
    for _ in range(rounds):
        gate.record(events, np.broadcast_to(ctr, len(events)).astype(np.float32))
    return gate


@pytest.mark.parametrize(
    ("ctr", "objection"),
    [(RATE * 3, "predicted"), (RATE / 3, "predicted"), (np.where(EVENTS.labels > 0, 0.01, RATE), "logloss")],
)
def test_a_bad_model_is_held_back_unless_it_is_young(ctr, objection):
    assert objection in gate_after(ctr).objection(True)
    assert gate_after(ctr, rounds=1).objection(True) is None


def test_it_opens_again_when_the_recent_scores_are_good():
    gate = gate_after(RATE * 3)
    gate.record(EVENTS, np.full(2000, RATE, np.float32))
    assert gate.objection(True) is None


@pytest.mark.parametrize("weight", [1, 100])
def test_a_window_with_few_clicks_proves_nothing(weight):
    events = replace(EVENTS, labels=EVENTS.labels * 0, weights=EVENTS.weights * weight)
    assert gate_after(0.002, events=events).objection(True) is None


def test_weights_that_were_once_not_finite_are_never_served():
    gate, resumed = gate_after(RATE, rounds=1), gate_after(RATE)
    assert "finite" in gate.objection(False)
    resumed.restore(gate.state())
    assert "finite" in resumed.objection(True)


def test_a_snapshot_that_fails_is_kept_and_marked_and_not_served(tmp_path):
    def fresh():
        guard, monitor = GuardSettings(max_normalized_entropy=0.1), MonitorSettings(recent_events=1000)
        return new_loop(step=StepSettings(device="cpu", batch_size=100), guard=guard, monitor=monitor)

    events, store = simulated(4000), Store(str(tmp_path))
    run_loop(fresh(), events, tmp_path, stop_at=1000)
    run_loop(fresh(), events, tmp_path)
    newest = store.catalog().checkpoints()[0]
    assert (newest.events, newest.published, newest.held_by) == (4000, False, "gate")
    assert load_scorer(store)[1].events == 1000
    assert store.read_status().holds == ("gate",)
    assert store.read_status().quality.lifetime.events == 4000


def unguarded(recent_events=20_000):
    return new_loop(guard=GuardSettings(breaker=False), monitor=MonitorSettings(recent_events=recent_events))


def keeping_clicks(share, start, end, count):
    events = simulated(count)
    events.labels[start:end] *= np.random.default_rng(0).random(end - start) < share
    return events


@pytest.mark.parametrize("share", [0, 0.1])
def test_it_stays_shut_against_a_model_that_fits_broken_data_until_the_traffic_recovers(tmp_path, share):
    events, store = keeping_clicks(share, 10_000, 35_000, 50_000), Store(str(tmp_path))
    run_loop(unguarded(2000), events[:10_000], tmp_path)
    status = run_loop(unguarded(2000), events[:35_000], tmp_path).status()
    assert status.quality.recent.predicted_ctr < RATE / 5
    assert "onnstream accept" in status.gate_objection
    assert store.catalog().served().events == 10_000
    run_loop(unguarded(2000), events, tmp_path)
    assert store.catalog().served().events == 50_000


def test_accept_opens_it(tmp_path):
    events, store = keeping_clicks(0.1, 10_000, 35_000, 35_000), Store(str(tmp_path))
    assert run_loop(unguarded(), events[:25_000], tmp_path).status().holds == ("gate",)
    steering.accept(store)
    assert run_loop(unguarded(), events, tmp_path).status().holds == ()


def test_once_shut_by_its_own_bound_it_does_not_open_because_the_model_has_followed():
    gate, thinned = gate_after(RATE, rounds=5), keeping_clicks(0.3, 0, 2000, 2000)
    gate.record(thinned, np.full(2000, RATE, np.float32))
    assert "predicted" in gate.objection(True)
    for _ in range(5):
        gate.record(thinned, np.full(2000, 0.3 * RATE, np.float32))
    assert "has followed it" in gate.objection(True)


def test_a_stream_of_nothing_but_clicks_is_not_served():
    clicks = EVENTS[EVENTS.labels > 0]
    assert "only clicks" in gate_after(0.99, events=clicks).objection(True)
    assert "defaults" in gate_after(0.99, events=clicks[:5]).objection(True, unlabelled=40)
    assert gate_after(RATE).objection(True, unlabelled=100_000) is None
