"""The conversion model in a snapshot, and a server's view of it."""

import copy
from collections.abc import Sequence

import numpy as np

from onnstream.model.batch import Batch, SharedBags
from onnstream.model.conversions import doubt, kernels
from onnstream.model.conversions.slots import Slots, fields_of_slots, slots_of
from onnstream.model.conversions.weights import SCORING_WIDTH, SERVED_WIDTH
from onnstream.model.encoding.encoder import missing_keys
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import Failure
from onnstream.model.kernels.compiling import kernel
from onnstream.model.serving.clicks import OutputScores
from onnstream.model.serving.explaining import Shares
from onnstream.model.serving.kernels import gather
from onnstream.model.serving.rows import REMOVED, ServedRows, addresses_of
from onnstream.model.state import CVR, Arrays, ModelSnapshot

_SAMPLE = "sample"
_NO_ROW = np.zeros((1, SCORING_WIDTH), np.float32)


def sample_of(events: Batch | None) -> Arrays:
    """The keys that an explanation's baseline averages over. Each field's are sorted, which takes the events apart."""
    if not events:
        return {}
    keys, plain = slots_of(events)
    return {_SAMPLE: np.hstack([np.sort(keys[:, :plain], axis=0), keys[:, plain:]])}


class ServedConversions:
    def __init__(self, features: FeatureSettings, base: ModelSnapshot) -> None:
        self._blank = slots_of(_blank_event(features))
        self._field_of_slot = fields_of_slots(self._blank)
        self._first_slots = np.unique(self._field_of_slot, return_index=True)[1]
        self.rows, self.is_finite, self.assumed_evidence = ServedRows.none(), True, 0.0
        self._lay_over(base.parts[CVR])

    def with_delta(self, delta: ModelSnapshot) -> "ServedConversions":
        newer = copy.copy(self)
        newer._lay_over(delta.parts[CVR])
        return newer

    def _lay_over(self, part: Arrays) -> None:
        weights, self._sample = part["weights"], part.get(_SAMPLE, np.zeros_like(self._blank.keys))
        self.new_variances, (self.lessons, closed_windows) = part["priors"].astype(np.float32), part["counts"].tolist()
        assumed = float(part["assumed_evidence"][0]) if "assumed_evidence" in part else 0.0
        fits = weights.shape == (len(part["keys"]), SCORING_WIDTH if assumed else SERVED_WIDTH)
        fits &= weights.dtype == np.float32 and self.new_variances.shape == self._first_slots.shape
        if not fits or self._sample.shape[1:] != self._field_of_slot.shape:
            raise Failure("the snapshot's rows for conversions do not fit its model")
        self.rows = self.rows.with_delta(part | {"shared": weights[:0]})
        self.assumed_evidence = assumed or self.assumed_evidence  # as long as any row may lack its own
        self.bias = float(part["common"][0, kernels.BIAS])
        self.common_variance = doubt.common_variance(len(self.new_variances), closed_windows)
        # The kernel clips a logit, and so could pass a NaN off as a price.
        self.is_finite &= all(np.isfinite(each).all() for each in (self.bias, self.new_variances, weights))

    def score(self, batch: Batch, shared: SharedBags | None, cuts: Sequence[int], spread: bool) -> OutputScores:
        slots = slots_of(batch, shared)
        addresses = self._find(slots.keys)
        unknown, missing = self._count(slots, addresses).sum(axis=1, dtype=np.int64)
        variances = self._variances(slots, addresses) if spread else None
        return OutputScores(kernels.score(*slots, addresses, self.bias), unknown, missing, variances)

    def _variances(self, slots: Slots, addresses: np.ndarray) -> np.ndarray:
        of_snapshot = self.new_variances, self.common_variance, float(self.lessons), self.assumed_evidence
        return doubt.variances(*slots, addresses, *of_snapshot)

    def warm_up(self) -> None:
        """Has the kernels loaded that only explanations and spreads need."""
        self._variances(self._blank, self._find(self._blank.keys))
        self._by_field(self._blank.keys)

    def unknown_cells(self, batch: Batch, shared: SharedBags | None) -> np.ndarray:
        slots = slots_of(batch, shared)
        return self._count(slots, self._find(slots.keys))[0] > 0

    def shares(self, batch: Batch, shared: SharedBags | None) -> Shares:
        """Shapley's values, exactly: a field has its own term, and half of what it does in each of its pairs."""
        factors, own = self._by_field(slots_of(batch, shared).keys)
        mean_factors, mean_own = (each.mean(axis=0) for each in self._by_field(self._sample))
        midway = (factors + mean_factors) / 2
        in_pairs = ((factors - mean_factors) * (midway.sum(axis=1, keepdims=True) - midway)).sum(axis=2)
        mean_pairs = (np.square(mean_factors.sum(axis=0)).sum() - np.square(mean_factors).sum()) / 2
        return Shares(float(self.bias + mean_own.sum() + mean_pairs), own - mean_own + in_pairs)

    def _by_field(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each field's factors [events, fields, factors], and what it adds to the logit by itself [events, fields]."""
        addresses, rows = self._find(keys).ravel(), np.empty((keys.size, SCORING_WIDTH), np.float32)
        gather(np.where((addresses > REMOVED) & (keys.ravel() != 0), addresses, addresses_of(_NO_ROW)), rows)
        members = np.add.reduceat(keys != 0, self._first_slots, axis=1).clip(1)
        weighted = rows.reshape(*keys.shape, -1) / members[:, self._field_of_slot, None]
        sums, squares = (np.add.reduceat(each, self._first_slots, axis=1) for each in (weighted, weighted**2))
        among_members = (sums**2 - squares)[..., : kernels.FACTORS].sum(axis=2) / 2
        return sums[..., : kernels.FACTORS], sums[..., kernels.LINEAR] + among_members

    def _find(self, keys: np.ndarray) -> np.ndarray:
        return self.rows.find(keys.ravel()).reshape(keys.shape)

    def _count(self, slots: Slots, addresses: np.ndarray) -> np.ndarray:
        return _unknown_and_missing(slots.keys, addresses, self._blank.keys[0], self._field_of_slot)


def _blank_event(features: FeatureSettings) -> Batch:
    """One in which every field is missing."""
    keys, bags = missing_keys(features.fields), len(features.multi_valued)
    scales = np.full((1, len(features.scaled)), np.nan, np.float32)
    return Batch(keys[None], scales, np.ones((1, bags), np.int32), keys[len(keys) - bags :], *[np.empty(1)] * 5)


@kernel
def _unknown_and_missing(
    keys: np.ndarray, addresses: np.ndarray, blank: np.ndarray, field_of_slot: np.ndarray
) -> np.ndarray:
    """uint8 [2, events, fields]: how many of a cell's values are unknown, and how many are missing."""
    counts = np.zeros((2, len(keys), field_of_slot[-1] + 1), np.uint8)
    for event in range(len(keys)):
        for slot, key in enumerate(keys[event]):
            if key and (key == blank[slot] or addresses[event, slot] <= REMOVED):
                counts[int(key == blank[slot]), event, field_of_slot[slot]] += 1
    return counts
