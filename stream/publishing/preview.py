"""A trainer's model as a server would have it, with no store between the two."""

from onnstream.model.scorer import ModelScorer
from onnstream.stream.trainer import Trainer

_MOST_DELTAS = 50


class Preview:
    """It takes the trainer's deltas for itself, so it is of no use once anything else has had an export."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._is_stale = trainer, True
        self._scorer: ModelScorer | None = None
        self._base_events = self._deltas = 0

    def note_change(self) -> None:
        self._is_stale = True

    def scorer(self) -> ModelScorer:
        trainer, older = self._trainer, self._scorer
        if older and not self._is_stale:
            return older
        self._scorer = None  # an export that is interrupted leaves a gap among the deltas
        # The gate is told only of the rows that changed since the last export, and so must see these.
        trainer.guard.objection(changes_are_finite=trainer.learner.is_finite(), rejected={})
        most_changed = (trainer.events - self._base_events) * len(trainer.learner.features.inputs)
        if older and most_changed <= older.ids and self._deltas < _MOST_DELTAS:
            scorer, self._deltas = older.with_delta(trainer.export("delta")), self._deltas + 1
        else:
            del older  # so that two copies of the table are never in memory
            scorer, self._base_events, self._deltas = ModelScorer(trainer.export("full")), trainer.events, 0
        self._scorer, self._is_stale = scorer, False
        return scorer
