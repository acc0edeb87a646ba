"""The conversion model in a snapshot, and a server's view of it."""

from dataclasses import dataclass

import numpy as np

from model.batch import Batch, SharedBags
from model.conversions import kernels
from model.conversions.slots import slots_of
from model.errors import Failure
from model.serving.rows import ServedRows
from model.state import Arrays, ModelSnapshot

PREFIX = "conversion:"  # of its arrays, which lie among the click model's


def own_arrays(part: Arrays) -> Arrays:
    return {name.removeprefix(PREFIX): array for name, array in part.items() if name.startswith(PREFIX)}


@dataclass(frozen=True)
class ServedConversions:
    _rows: ServedRows
    _bias: float = 0.0

    @staticmethod
    def of(base: ModelSnapshot) -> "ServedConversions":
        return ServedConversions(ServedRows.none()).with_delta(base)

    def with_delta(self, delta: ModelSnapshot) -> "ServedConversions":
        rows = own_arrays(delta.parts["rows"])
        if rows["weights"].shape != (len(rows["keys"]), kernels.SERVED_WIDTH) or rows["weights"].dtype != np.float32:
            raise Failure("the snapshot's rows for conversions do not fit its model")
        bias = float(own_arrays(delta.parts["dense"])["common"][0, kernels.BIAS])
        return ServedConversions(self._rows.with_delta(rows | {"shared": rows["weights"][:0]}), bias)

    def score(self, batch: Batch, shared: SharedBags | None) -> np.ndarray:
        slots = slots_of(batch, shared)
        return kernels.score(*slots, self._rows.find(slots.keys.ravel()).reshape(slots.keys.shape), self._bias)
