"""A model that learns: `score(batch)` and `learn(batch)`, and its state for the store."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from onnstream.model.batch import Batch
from onnstream.model.conversions.learner import ConversionLearner
from onnstream.model.conversions.served import sample_of
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.engine import Design, Engine, OneDevice
from onnstream.model.history.counts import Counts
from onnstream.model.history.records import SERVED_BYTES
from onnstream.model.network.layout import Layout
from onnstream.model.settings import ConversionModelSettings, ModelSettings, StepSettings, TableSettings
from onnstream.model.snapshot.definition import define, read_definition
from onnstream.model.snapshot.recent import RecentEvents
from onnstream.model.snapshot.stored_settings import require_same
from onnstream.model.state import CVR, CVR_LEARNER, LEVEL_OFFSET, ExportKind, ModelSnapshot
from onnstream.model.step import schedule
from onnstream.model.step.runners import Scores
from onnstream.model.step.step import Step
from onnstream.model.table.doubt import variances_of
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.model.table.ids import NO_PATIENCE, Patience
from onnstream.model.table.priors import Priors, priors_of
from onnstream.model.table.table import Table, TableStats
from onnstream.model.table.terms import note_magnitudes, terms_of

SCORING_EVENTS = 4096


class ModelLearner:
    def __init__(
        self,
        features: FeatureSettings,
        model: ModelSettings,
        table: TableSettings,
        step: StepSettings,
        conversions: ConversionModelSettings | None = None,
        start_engine: Callable[[Design], Engine] = OneDevice,
    ) -> None:
        self.features, self.settings = features, model
        self.conversions = ConversionLearner(conversions, len(features.fields), model.seed) if conversions else None
        self.history = Counts(features, table.history_mb) if features.history else None
        self.events = 0
        self.restored_offset = 0.0  # of the checkpoint's level
        self._steps, self._clicks = 0, schedule.ClickShare()
        self._row_type, self._batch_size = np.dtype(table.served_rows), step.batch_size
        self._layout = Layout(features.inputs, model)
        self._definition = define(features, self._layout, conversions)
        self._magnitudes, self._recent = np.zeros((len(features.inputs), 2)), RecentEvents()
        self._engine = engine = start_engine(Design(features, model, table, step))
        self.device_name, self.steps_in_flight = engine.device_name, engine.steps_in_flight

    @property
    def _table(self) -> Table:
        return self._engine.table

    @property
    def _step(self) -> Step:
        return self._engine.step

    def next_batch_size(self) -> int:
        if self.features.label is None:  # no click model takes steps, and each batch has a fixed cost
            return self._batch_size or schedule.GROWN_BATCH
        return self._batch_size or schedule.batch_size(self.settings, self.events, self._engine.grown_batch_size)

    def score(self, batch: Batch) -> np.ndarray:
        """Changes nothing."""
        batch = self.with_history(batch)
        pieces = (batch[start : start + SCORING_EVENTS] for start in range(0, len(batch), SCORING_EVENTS))
        return np.concatenate(
            [np.empty(0, np.float32), *(self._engine.score(each, self._magnitudes) for each in pieces)]
        )

    def variances(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Of some events' log odds, and of new IDs, as a ModelScorer gives them."""
        terms, priors = terms_of(self.with_history(batch), self._magnitudes), self._priors()
        variances, fields = variances_of(terms, self._table.evidence_of(terms), priors), len(self.features.fields)
        of_no_field = variances[:, fields:].sum(axis=1)  # a bucket of history is no ID to try out
        return np.column_stack([variances[:, :fields], of_no_field]), priors.new_variances[:fields]

    def with_history(self, batch: Batch) -> Batch:
        """Events that bring none get what a server would give them."""
        lacks_it = batch.history_keys is None and len(batch) > 0
        return replace(batch, history_keys=self.history.read_fresh(batch)) if self.history and lacks_it else batch

    def _priors(self) -> Priors:
        return priors_of(self._table.evidence_of_fields(), schedule.rarity(self._clicks.share), self.events)

    def learn(self, batch: Batch, patience: Patience = NO_PATIENCE) -> Scores:
        """Returns the scores from before the update."""
        if not len(batch):
            return Scores(torch.empty(0))
        self.events, batch = self.events + len(batch), self.with_history(batch)
        self._clicks.add(len(batch), int(np.count_nonzero(batch.labels)))
        age = schedule.Age(self.events, self._steps + 1, self._clicks.share, self._clicks.clicks, patience)
        scores = self._engine.learn(batch, self._magnitudes, age)
        self.remember(batch)
        return scores

    def remember(self, batch: Batch) -> None:
        """All that is learned where every event is a click: an explanation's baseline needs a sample of them."""
        self._steps += 1
        note_magnitudes(batch, self._magnitudes)
        self._recent.add(batch, self._steps)

    def forget(self, values: ForgottenValues) -> int:
        """Says how many had a row. A delta would name their keys, so the next export is to be a base."""
        ids = self.table_stats().ids
        self._table.forget(values.keys)
        self._recent.forget(values)
        if self.history:
            self.history.forget(values.keys)
        return max(ids - self.table_stats().ids, self.conversions.forget(values.keys) if self.conversions else 0)

    @property
    def skipped_steps(self) -> int:
        return int(self._step.skipped)

    @property
    def size_bytes(self) -> int:
        """Of the weights that a server needs."""
        rows = (self.table_stats().ids + len(self._layout.fields)) * self._layout.width * self._row_type.itemsize
        rows += self.history.stats().rows * SERVED_BYTES if self.history else 0
        return rows + 4 * len(self._step.dense.weights)

    def table_stats(self) -> TableStats:
        return self._table.stats()

    def is_finite(self) -> bool:
        """Of the click model's dense weights, and of its rows that changed since the last export."""
        return self._step.is_finite() and bool(np.isfinite(self._magnitudes).all()) and self._table.is_finite()

    def export(self, kind: ExportKind) -> ModelSnapshot:
        """A copy. A delta holds the rows that changed since the last export of any kind."""
        parts = {"dense": self._step.served_state() | {"magnitudes": self._magnitudes.copy()}}
        parts["dense"][LEVEL_OFFSET] = np.zeros(1, np.float32)  # until the guard sets it
        parts["dense"] |= self._priors().arrays()
        parts |= self._table.export(kind, self.events)
        if kind == "checkpoint":
            counts = {"counts": np.array([self.events, self._steps]), "click_share": self._clicks.counts.copy()}
            parts["learner"] |= counts | self._step.learning_state() | self._recent.state()
        # Each field's embedding, averaged over a sample of recent events, is the baseline of an explanation.
        sample = self._recent.batch()
        parts["dense"]["average_rows"] = self._table.average_rows(
            terms_of(sample, self._magnitudes) if sample else None
        )
        if self.history:
            parts |= self.history.export(kind)
        if self.conversions:
            own = self.conversions.export(kind)
            parts[CVR] = own["dense"] | own["rows"] | sample_of(sample)
            parts |= {CVR_LEARNER: own["learner"]} if kind == "checkpoint" else {}
        return ModelSnapshot(self._definition, parts, write_elsewhere=self._table.write_elsewhere)

    def restore(self, checkpoint: ModelSnapshot) -> None:
        """Goes on from a checkpoint, with fields added or retired as the configuration now has them."""
        if self.conversions and (of_cvr := checkpoint.definition.get("conversions")):
            window = self.conversions.settings.window_seconds
            require_same("[conversions] window_seconds", of_cvr["window_seconds"], window)
        parts = self._engine.restore(checkpoint)
        self._magnitudes[:] = parts["dense"]["magnitudes"]
        self._clicks.counts[:] = parts["learner"]["click_share"]
        self.restored_offset = float(parts["dense"][LEVEL_OFFSET][0])
        self.events, self._steps = parts["learner"]["counts"].tolist()
        stored = read_definition(checkpoint.definition)[0]
        if stored.inputs == self.features.inputs:
            self._recent.restore(parts["learner"])
        if self.history:
            self.history.restore(checkpoint.parts, tuple(stored.history_entries))
        if self.conversions and CVR in parts:
            self.conversions.restore({"dense": parts[CVR], "rows": parts[CVR], "learner": parts[CVR_LEARNER]})
            self.conversions.renumber_fields(stored.fields, self.features.fields)
