"""A model that learns from the log that it is judged on: in the loop of `train`, and after it has chosen."""

import threading
from collections.abc import Iterator
from dataclasses import replace

from onnstream.model.batch import Batch
from onnstream.model.learner import ModelLearner
from onnstream.model.state import State
from onnstream.service.config import Config
from onnstream.service.evaluation.choices import LoggedChoices, with_own_bags
from onnstream.service.evaluation.policies import Policies
from onnstream.service.training.assembly import trainer_for
from onnstream.stream.loop import Loop
from onnstream.stream.publishing.publisher import NoPublisher
from onnstream.stream.source import StillSource
from onnstream.stream.store.manifest import STREAM_PART, Manifest
from onnstream.stream.store.parts import StoredParts


def choose_and_learn(
    config: Config, start: tuple[str, Manifest] | None, log: Iterator[LoggedChoices], policies: Policies
) -> int:
    """`start` is a store's URL and a checkpoint in it. Returns how many events the breaker kept from the learner."""
    config.require_times_for_history()
    trainer = trainer_for(config)
    if start:
        checkpoint, parts = start[1], StoredParts(*start)
        trainer.learner.restore(checkpoint.snapshot_of(parts))
        trainer.restore(checkpoint.stream_of(parts[STREAM_PART])["trainer"])
    skipped_before = trainer.guard.skipped_events
    Loop(trainer).run(_ChoosingSource(log, trainer.learner, policies), threading.Event(), NoPublisher())
    return trainer.guard.skipped_events - skipped_before


class _ChoosingSource(StillSource):
    """The learner chooses among each event's candidates as the loop reads it, and so before any of its step."""

    def __init__(self, log: Iterator[LoggedChoices], learner: ModelLearner, policies: Policies) -> None:
        super().__init__(State())
        self._log, self._learner, self._policies = log, learner, policies
        self._run: LoggedChoices | None = None
        self._taken = 0  # of the run

    def read(self, count: int) -> Batch | None:
        batches = []
        while count:
            if self._run is None or self._taken >= len(self._run):
                self._run, self._taken = next(self._log, None), 0
            if self._run is None:
                break
            logged = self._run[self._taken : self._taken + count]
            candidates = with_own_bags(logged.candidates, logged.shared)
            if counts := self._learner.history:
                candidates = replace(candidates, history_keys=counts.read_stale(candidates))
            self._policies.add(logged, self._learner.score(candidates), *self._learner.variances(candidates))
            batches.append(logged.events)
            self._taken, count = self._taken + len(logged), count - len(logged)
        return Batch.concat(batches) if batches else None
