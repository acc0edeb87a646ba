"""The latest scored events: an exact count of them and, where those hold few clicks, earlier ones too."""

import numpy as np

from onnstream.model.state import State
from onnstream.model.validation.metrics import CalibrationBin, Metrics, Sums
from onnstream.model.validation.tally import COARSE_BINS, SUMS, Outcomes, Tally, add_to_coarse_histogram, sums_by_group

_CALIBRATION_EDGES = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0)
_LEAVING_AT_ONCE = 2048
# Earlier events are summed in blocks, and leave the window a block at a time.
_BLOCKS, _MOST_BLOCKS, _BLOCK_EVENTS = 16, 24, 100_000

Blocks = dict[str, np.ndarray]


class Window:
    """Covers `size` events, and reaches further back until it holds `clicks`, or by about 2.4 million events.

    The labels alone decide how far, so that two windows on one stream cover the same events.
    """

    def __init__(self, size: int, clicks: int = 0) -> None:
        self._size, self._least_clicks = size, clicks
        self._whole = np.empty((len(Outcomes._fields), size + max(_LEAVING_AT_ONCE, size // 8)), np.float32)
        self._count = 0
        self._blocks = _empty_blocks(0)  # oldest first

    @property
    def events(self) -> int:
        """About how many it covers, once it is full."""
        return self._size + int(self._blocks["counts"][:, 0].sum())

    @property
    def clicks(self) -> int:
        """That it covers, whatever their weights."""
        whole, blocks = self._covered()
        return int(np.count_nonzero(whole.labels) + blocks["counts"][:, 1].sum())

    def add(self, scored: Outcomes) -> None:
        start, room = 0, self._whole.shape[1]
        while start < len(scored.ctr):
            count = min(len(scored.ctr) - start, room - self._count)
            for row, column in zip(self._whole, scored, strict=True):
                row[self._count : self._count + count] = column[start : start + count]
            self._count, start = self._count + count, start + count
            if self._count == room:
                self._make_room()

    def metrics(self) -> Metrics:
        tally, (whole, blocks) = Tally(), self._covered()
        tally.add(whole)
        if len(blocks["sums"]):
            tally.add_summed(blocks["sums"].sum((0, 1)), blocks["histograms"].sum(0))
        return tally.metrics()

    def calibration_curve(self) -> tuple[CalibrationBin, ...]:
        whole, blocks = self._covered()
        sums = (_sums_by_bin(whole) + blocks["sums"].sum(0)).tolist()
        return tuple(CalibrationBin(upper, Sums(*row)) for upper, row in zip(_CALIBRATION_EDGES, sums, strict=True))

    def state(self) -> State:
        arrays = {"events": self._whole[:, : self._count]} | (self._blocks if len(self._blocks["counts"]) else {})
        return State(arrays={name: array.copy() for name, array in arrays.items()})

    def restore(self, state: State) -> None:
        """The saved window may have had another size."""
        self._blocks = {name: state.arrays.get(name, none).copy() for name, none in _empty_blocks(0).items()}
        self._count = 0
        self.add(Outcomes(*state.arrays["events"]))

    def _covered(self) -> tuple[Outcomes, Blocks]:
        whole = self._whole[:, : self._count]
        if np.count_nonzero(whole[1, -self._size :]) >= self._least_clicks:
            return Outcomes(*whole[:, -self._size :]), _empty_blocks(0)
        return Outcomes(*whole), self._needed(int(np.count_nonzero(whole[1])))

    def _needed(self, clicks_in_hand: int) -> Blocks:
        later = clicks_in_hand + np.cumsum([0, *self._blocks["counts"][::-1, 1]])[:-1]
        first = len(later) - min(int((later < self._least_clicks).sum()), _MOST_BLOCKS)
        return {name: array[first:] for name, array in self._blocks.items()}

    def _make_room(self) -> None:
        leaving, staying = Outcomes(*self._whole[:, : -self._size]), self._whole[:, -self._size :]
        if (clicks := int(np.count_nonzero(staying[1] != 0))) < self._least_clicks:
            self._sum_up(leaving)
        if len(self._blocks["counts"]):
            self._blocks = self._needed(clicks)
        for row, column in zip(self._whole, staying, strict=True):  # so that NumPy moves them with no copy between
            row[: self._size] = column
        self._count = self._size

    def _sum_up(self, leaving: Outcomes) -> None:
        counts = self._blocks["counts"]
        if not len(counts) or counts[-1, 0] >= _BLOCK_EVENTS or counts[-1, 1] * _BLOCKS >= self._least_clicks:
            self._blocks = {name: np.concatenate([self._blocks[name], new]) for name, new in _empty_blocks(1).items()}
        self._blocks["counts"][-1] += len(leaving.labels), np.count_nonzero(leaving.labels)
        self._blocks["sums"][-1] += _sums_by_bin(leaving)
        add_to_coarse_histogram(leaving, self._blocks["histograms"][-1])


def _empty_blocks(count: int) -> Blocks:
    return {
        "counts": np.zeros((count, 2), np.int64),  # events and clicks
        "sums": np.zeros((count, len(_CALIBRATION_EDGES), SUMS)),
        "histograms": np.zeros((count, COARSE_BINS, 2), np.float32),
    }


def _sums_by_bin(scored: Outcomes) -> np.ndarray:
    return sums_by_group(scored, np.searchsorted(_CALIBRATION_EDGES[:-1], scored.ctr), len(_CALIBRATION_EDGES))
