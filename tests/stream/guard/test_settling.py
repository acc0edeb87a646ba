"""A step's scores come late, by any number of batches, and a status asks for them at any time."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from onnstream.model.batch import Batch
from onnstream.model.learner import ModelLearner
from onnstream.model.settings import StepSettings
from onnstream.stream.settings import MonitorSettings
from onnstream.stream.simulator import Simulator
from onnstream.stream.source import Cause, News
from onnstream.stream.status import Status
from tests.support.faults import with_times
from tests.support.streams import new_loop, simulated

SIZE = 128
EVENTS = with_times(simulated(100 * SIZE))


def new_trainer():
    step = StepSettings(device="cpu", batch_size=SIZE)
    return new_loop(Simulator.features, step=step, monitor=MonitorSettings(recent_events=1000)).trainer


def course(settle, accept_at):
    """Of an incident in which events are rejected: the hold before each batch, and all that a checkpoint has."""
    trainer, holds = new_trainer(), []
    for number in range(len(EVENTS) // SIZE):
        rejected = Counter({Cause("bad_label"): SIZE} if 20 <= number < 35 else {})
        trainer.step(EVENTS[number * SIZE : (number + 1) * SIZE], News(rejected))
        settle(trainer, number)
        if number == accept_at:
            trainer.guard.accept(trainer.guard.suspicions())
        holds.append((trainer.guard.hold.since, trainer.guard.hold.is_shedding))
    trainer.settle()
    state, weights = trainer.state(), trainer.learner.export("checkpoint").parts["dense"]
    return holds, state.values, {name: array.tobytes() for name, array in {**state.arrays, **weights}.items()}


def now_and_then_for_a_status(trainer, number):
    trainer.settle(3)
    if number % 7 == 0:
        trainer.guard.complete(trainer.complete(Status(0.0)))


@pytest.mark.parametrize("accept_at", [None, 33])
def test_no_hold_and_no_checkpoint_depends_on_when_the_scores_are_recorded(accept_at):
    prompt = course(lambda trainer, _: trainer.settle(), accept_at)
    assert {shedding for since, shedding in prompt[0] if since is not None} >= {False, accept_at is None}
    assert prompt[0][-1] == (None, False)
    for settle in (lambda trainer, _: trainer.settle(6), now_and_then_for_a_status, lambda *_: None):
        assert course(settle, accept_at) == prompt


def test_the_gate_forgets_late_scores_from_before_an_accepted_leap():
    def gate_after(steps_left):
        trainer = new_trainer()
        events = Batch.concat(
            [EVENTS[: 30 * SIZE], replace(EVENTS[30 * SIZE :], labels=EVENTS.labels[30 * SIZE :] * 0)]
        )
        for start in range(0, len(events), SIZE):
            trainer.step(events[start : start + SIZE], News(Counter()))
            trainer.settle(steps_left)
            if trainer.guard.breaker.is_open:
                break
        assert trainer.guard.accept(trainer.guard.suspicions())
        trainer.settle()
        return trainer.guard.gate.state().values

    assert gate_after(5) == gate_after(0)


def test_steady_traffic_is_learned_without_a_look_at_its_scores(monkeypatch):
    class Unready:
        @property
        def ctr(self):
            raise AssertionError("the loop waited for the step")

    learned = []
    monkeypatch.setattr(ModelLearner, "learn", lambda _, batch, patience: learned.append(len(batch)) or Unready())
    monkeypatch.setattr(ModelLearner, "score", lambda *_: Unready().ctr)
    trainer = new_trainer()
    steady = replace(EVENTS, labels=(np.arange(len(EVENTS)) % 5 == 0).astype(np.float32))
    for start in range(0, len(steady), SIZE):
        trainer.step(steady[start : start + SIZE], News(Counter()))
    assert learned == [SIZE] * 100 and not trainer.guard.watch.rates.is_young
