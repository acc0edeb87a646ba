"""Scores batches from a snapshot, on a CPU."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch, SharedBags
from onnstream.model.conversions.served import ServedConversions
from onnstream.model.encoding.encoder import missing_keys
from onnstream.model.serving.clicks import ServedClicks, cells_with
from onnstream.model.serving.explaining import Shares
from onnstream.model.serving.layers import Precision
from onnstream.model.snapshot.definition import outputs_of, read_definition
from onnstream.model.state import ModelSnapshot, Output


class Scored(NamedTuple):
    scores: dict[Output, np.ndarray | None]  # None for an output that is not fit to bid on
    unknown: dict[Output, np.ndarray]  # for each field, its values that have no row
    missing: np.ndarray
    # Where they were asked for. float32 [events, fields + 1]: each field's share of the variance of the log odds, and
    # then the share that is no one field's.
    variances: dict[Output, np.ndarray | None]

    @property
    def spreads(self) -> dict[Output, np.ndarray | None]:
        return {output: None if own is None else np.sqrt(own.sum(axis=1)) for output, own in self.variances.items()}

    @property
    def ctr(self) -> np.ndarray | None:
        return self.scores.get("ctr")

    @property
    def cvr(self) -> np.ndarray | None:
        return self.scores.get("cvr")


class ModelScorer:
    """One version of a model. It never changes, and neither copies nor writes the snapshot's rows."""

    def __init__(self, snapshot: ModelSnapshot, precision: Precision = "float32") -> None:
        self.features, layout = read_definition(snapshot.definition)
        self.settings, self.outputs = layout.settings, outputs_of(snapshot.definition)
        self.models: dict[Output, ServedClicks | ServedConversions] = {
            output: ServedClicks(self.features, layout, snapshot, precision)
            if output == "ctr"
            else ServedConversions(self.features, snapshot)
            for output in self.outputs
        }
        self.unfit = self._unfit_in(snapshot)

    @property
    def ids(self) -> int:
        return self.models[self.outputs[0]].rows.count

    def with_delta(self, delta: ModelSnapshot) -> "ModelScorer":
        newer = copy.copy(self)
        newer.models = {output: model.with_delta(delta) for output, model in self.models.items()}
        newer.unfit = newer._unfit_in(delta)
        return newer

    def _unfit_in(self, snapshot: ModelSnapshot) -> dict[Output, str]:
        """The outputs that give no scores, and why."""
        is_broken = isinstance(model := self.models.get("cvr"), ServedConversions) and not model.is_finite
        return {"cvr": "its weights are not finite", **snapshot.unfit} if is_broken else snapshot.unfit

    def score(
        self, batch: Batch, shared: SharedBags | None = None, cuts: Sequence[int] = (), *, spread: bool = False
    ) -> Scored:
        """It takes the parts of Candidates."""
        scored = {output: model.score(batch, shared, cuts, spread) for output, model in self.models.items()}
        return Scored(
            {output: None if output in self.unfit else own.scores for output, own in scored.items()},
            {output: own.unknown for output, own in scored.items()},
            scored[self.outputs[0]].missing,
            {output: None if output in self.unfit else own.variances for output, own in scored.items() if spread},
        )

    def new_variances(self, output: Output) -> np.ndarray:
        """Each field's share of a variance, where its ID has no evidence."""
        return self.models[output].new_variances

    def warm_up(self) -> None:
        for model in self.models.values():
            model.warm_up()

    def shares(self, batch: Batch, shared: SharedBags | None = None, output: Output = "ctr") -> Shares:
        """Each input's share of each score's logit."""
        return self.models[output].shares(batch, shared)

    def inputs_of(self, output: Output) -> tuple[str, ...]:
        return self.features.inputs if output == "ctr" else self.features.fields

    def missing_cells(self, batch: Batch, shared: SharedBags | None = None) -> np.ndarray:
        """bool [events, fields]"""
        return cells_with(lambda keys: np.isin(keys, missing_keys(self.features.fields)), batch, shared)

    def unknown_cells(self, batch: Batch, shared: SharedBags | None = None, output: Output = "ctr") -> np.ndarray:
        """bool [events, fields]: where a value, or a member of a list, has no row. A missing value is not unknown."""
        return self.models[output].unknown_cells(batch, shared)
