"""Adds scored events to arrays of sums and to a histogram of scores."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from onnstream.model.kernels.compiling import kernel, part
from onnstream.model.state import State
from onnstream.model.validation.metrics import Metrics, Sums

SUMS = len(Sums.__struct_fields__)

# A score's bin is the leading bits of its odds as a float32, so neighbouring bins differ by at most 0.1 % in odds.
# Equal steps in probability would put all scores of a log with rare clicks in a few bins, and spoil its AUC.
_DROPPED_BITS = 13
_MIN_ODDS, _MAX_ODDS = 2.0**-30, 2.0**20
_FIRST_BIN, _LAST_BIN = (int(np.float32(odds).view(np.uint32)) >> _DROPPED_BITS for odds in (_MIN_ODDS, _MAX_ODDS))
_COARSE_BITS = 3  # a coarse bin spans up to 0.8 % in odds
COARSE_BINS = (_LAST_BIN - _FIRST_BIN >> _COARSE_BITS) + 1
_MIN_LIKELIHOOD = 1e-15  # keeps the loss of a certain and wrong score finite


class Outcomes(NamedTuple):
    """Three float32 columns. An event whose score is NaN is not counted. A row of totals has a share as its label."""

    ctr: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


class Tally:
    """All that the metrics need of any number of events, in a fixed size."""

    def __init__(self) -> None:
        self.sums = np.zeros(SUMS)
        self.histogram = np.zeros((_LAST_BIN - _FIRST_BIN + 1, 2))  # weight by score and label

    def add(self, scored: Outcomes) -> None:
        _tally(*scored, self.sums, self.histogram, 0)

    def add_summed(self, sums: np.ndarray, coarse_histogram: np.ndarray) -> None:
        self.sums += sums
        middles = (np.arange(COARSE_BINS) << _COARSE_BITS) + (1 << _COARSE_BITS - 1)
        self.histogram[middles.clip(max=len(self.histogram) - 1)] += coarse_histogram

    def metrics(self) -> Metrics:
        auc = _auc(self.histogram) if self.sums.any() else None
        return replace(Metrics(*self.sums.tolist()), auc=auc)

    def state(self) -> State:
        used = np.flatnonzero(self.histogram.any(axis=1))
        return State(arrays={"sums": self.sums.copy(), "bins": used, "weights": self.histogram[used]})

    def restore(self, state: State) -> None:
        self.sums[:] = state.arrays["sums"]
        self.histogram.fill(0)
        self.histogram[state.arrays["bins"]] = state.arrays["weights"]


def add_to_coarse_histogram(scored: Outcomes, histogram: np.ndarray) -> None:
    _tally(*scored, np.zeros(SUMS), histogram, _COARSE_BITS)


def sums_by_group(scored: Outcomes, groups: np.ndarray, count: int) -> np.ndarray:
    """[count, SUMS]: the sums of the events in each group."""
    sums = np.zeros((count, SUMS))
    add_to_groups(scored, groups, sums)
    return sums


def add_to_groups(scored: Outcomes, groups: np.ndarray, sums: np.ndarray) -> None:
    """To the first SUMS columns of each event's row, in the events' order."""
    _add_to_groups(*scored, groups, sums)


def _auc(histogram: np.ndarray) -> float | None:
    others, clicks = histogram.T
    pairs = others.sum() * clicks.sum()
    return float((clicks * (np.cumsum(others) - others / 2)).sum() / pairs) if pairs else None


@part
def _add(sums: np.ndarray, ctr: float, label: float, weight: float) -> None:
    """In the order of the fields of Sums."""
    sums[0] += 1.0
    sums[1] += weight
    sums[2] += weight * label
    sums[3] += weight * ctr
    if label > 0:
        sums[4] -= weight * label * np.log(max(ctr, _MIN_LIKELIHOOD))
    if label < 1:
        sums[4] -= weight * (1.0 - label) * np.log(max(1.0 - ctr, _MIN_LIKELIHOOD))
    sums[5] += weight * ctr * ctr
    sums[6] += weight * ((ctr - label) ** 2 + label * (1.0 - label))


@kernel
def _tally(
    ctrs: np.ndarray, labels: np.ndarray, weights: np.ndarray, sums: np.ndarray, histogram: np.ndarray, coarseness: int
) -> None:
    for event in range(len(ctrs)):
        ctr = np.float64(ctrs[event])
        if np.isnan(ctr):
            continue
        _add(sums, ctr, np.float64(labels[event]), np.float64(weights[event]))
        odds = np.float32(min(max(ctr / max(1.0 - ctr, _MIN_LIKELIHOOD), _MIN_ODDS), _MAX_ODDS))
        score_bin = (odds.view(np.uint32) >> _DROPPED_BITS) - _FIRST_BIN
        histogram[score_bin >> coarseness, 0] += weights[event] * (np.float32(1) - labels[event])
        histogram[score_bin >> coarseness, 1] += weights[event] * labels[event]


@kernel
def _add_to_groups(
    ctrs: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray, sums: np.ndarray
) -> None:
    for event in range(len(ctrs)):
        if not np.isnan(ctrs[event]):
            _add(sums[groups[event]], np.float64(ctrs[event]), np.float64(labels[event]), np.float64(weights[event]))
