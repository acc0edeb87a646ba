from dataclasses import replace

import numpy as np
import pytest

from onnstream.model.settings import StepSettings
from onnstream.stream.guard.gate import Gate
from onnstream.stream.settings import GuardSettings, MonitorSettings
from onnstream.stream.store.loading import load_scorer
from onnstream.stream.store.store import Store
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
    one_click = (np.arange(len(EVENTS)) == 0).astype(np.float32)
    events = replace(EVENTS, labels=one_click, weights=EVENTS.weights * weight)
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


@pytest.mark.parametrize("rate", [0.0005, 0.002])
def test_it_judges_where_clicks_are_rare_and_says_when_it_cannot_yet(rate):
    random, gate, ctr = np.random.default_rng(0), Gate(GuardSettings(), 20_000), np.full(2000, 3 * rate, np.float32)
    for clicks in (100, 400):
        assert gate.is_young
        for _ in range(round(clicks / rate / 2000)):
            gate.record(replace(EVENTS, labels=(random.random(2000) < rate).astype(np.float32)), ctr)
    assert not gate.is_young
    assert "predicted" in gate.objection(True)


def test_a_stream_of_nothing_but_clicks_is_not_served():
    clicks = EVENTS[EVENTS.labels > 0]
    assert "only clicks" in gate_after(0.99, events=clicks).objection(True)
    assert "defaults" in gate_after(0.99, events=clicks[:5]).objection(True, unlabelled=40)
    assert gate_after(RATE).objection(True, unlabelled=100_000) is None


def test_a_model_is_not_served_before_its_first_click():
    gate = gate_after(0.0001, rounds=1, events=EVENTS[EVENTS.labels == 0])
    assert "no click" in gate.objection(True)
    gate.record(EVENTS[EVENTS.labels > 0][:1], np.full(1, 0.0001, np.float32))
    assert gate.objection(True) is None
