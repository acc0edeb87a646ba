"""The clicks that wait out their window, in bounded memory.

They lie in blocks that only grow. A checkpoint therefore takes a view of their keys, and copies a few bytes a click.
"""

import logging
import math
from collections.abc import Iterator

import numpy as np

from onnstream.model.conversions.slots import Slots
from onnstream.model.conversions.weights import SPANS
from onnstream.model.kernels.compiling import kernel
from onnstream.model.state import Arrays, State, gather, scatter
from onnstream.model.table.forgotten import ForgottenValues

log = logging.getLogger(__name__)

NOT_CONVERTED = 255
# In `watched`: no turn has seen it yet; it waits only to be found, and teaches nothing; added where its score was sure.
FRESH, IGNORED, SETTLED = 255, 254, 16
_FIXED = {"ids": np.uint64, "times": np.float64, "weights": np.float32, "cvr": np.float32}
_CHANGING = {"closed": np.uint8, "converted_in": np.uint8, "watched": np.uint8}
_FLAGS = "is_finished", "is_as_written"
BYTES_BESIDE_KEYS = 29  # those, and a place in the block's order of IDs
_BLOCK_CLICKS, _FEWEST_BLOCKS = 1 << 15, 16
_REMEMBERED_CLICKS = 1 << 20  # after their window, so that a late conversion is told from a stray one
_REMEMBERED_WHOLE = 1 << 18  # of those, with their keys, so that one which is delivered late is still learned
_ROOMY = 0.35  # under this share of the bound, the sample doubles again


class ClickBlock:
    """Its arrays may be longer than `count`."""

    keys: np.ndarray  # [clicks, slots], and [clicks, 0] some time after every window has closed
    tags: np.ndarray  # [clicks, monitored fields]: of their values. They go with the keys
    ids: np.ndarray
    times: np.ndarray
    weights: np.ndarray
    cvr: np.ndarray  # the score at the time of the click
    closed: np.ndarray  # how many of its spans have closed
    converted_in: np.ndarray  # a span, SPANS for after the window, or NOT_CONVERTED
    watched: np.ndarray  # how many of its spans the model knew well enough to expect anything of

    def __init__(self, arrays: Arrays, count: int, plain: int, share: float) -> None:
        vars(self).update(arrays)
        self.count, self.plain, self.share = count, plain, share  # `share` of the clicks were kept
        self.is_finished = False  # it is full, and all its windows have closed
        self.is_as_written = False  # its IDs were hashed as they were written
        self.fresh = int(np.count_nonzero(self.watched[:count] == FRESH))
        self.next_due = -math.inf  # no span closes before
        self._order = np.empty(0, np.uint16)

    @staticmethod
    def with_room(room: int, like: Slots, tags: int, share: float) -> "ClickBlock":
        arrays = {name: np.zeros(room, dtype) for name, dtype in (_FIXED | _CHANGING).items()}
        arrays["converted_in"][:] = NOT_CONVERTED
        arrays |= {"keys": np.zeros((room, like.keys.shape[1]), np.uint64), "tags": np.zeros((room, tags), np.uint32)}
        return ClickBlock(arrays, 0, like.plain, share)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.keys.shape[1], self.plain, self.tags.shape[1]

    @property
    def bytes(self) -> int:
        return self.count * _click_bytes(self.keys.shape[1], self.tags.shape[1])

    def arrays(self) -> Arrays:
        return {name: getattr(self, name)[: self.count] for name in ("keys", "tags", *_FIXED, *_CHANGING)}

    def find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these it holds, and where."""
        own = self.ids[: self.count]
        if len(self._order) < self.count:  # a stable sort makes use of the run that is in order already
            order = np.r_[self._order, np.arange(len(self._order), self.count, dtype=np.uint16)]
            self._order = order[np.argsort(own[order], kind="stable")]
        places = self._order[_first_not_below(own, self._order, ids)]
        found = np.flatnonzero(own[places] == ids)
        return found, places[found]

    def thinned(self, share: float) -> "ClickBlock":
        kept = np.flatnonzero(is_sampled(self.ids[: self.count], share))
        block = ClickBlock({name: array[kept] for name, array in self.arrays().items()}, len(kept), self.plain, share)
        block.is_as_written = self.is_as_written
        return block

    def ignore(self, places: np.ndarray) -> None:
        self.closed[places], self.watched[places] = SPANS, IGNORED


def is_sampled(ids: np.ndarray, share: float) -> np.ndarray:
    """IDs are hashes, which know nothing of an outcome."""
    return (ids >> np.uint64(40)) < share * 2**24


@kernel
def _first_not_below(ids: np.ndarray, order: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Places in `order`, or its last. NumPy's own search would first copy the order into wider integers."""
    found = np.empty(len(wanted), np.int64)
    for at in range(len(wanted)):
        low, high = 0, len(order) - 1
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if ids[order[middle]] < wanted[at] else (low, middle)
        found[at] = low
    return found


class WaitingClicks:
    def __init__(self, memory_mb: int) -> None:
        self.blocks: list[ClickBlock] = []  # oldest first
        self.share = 1.0  # of new clicks that are kept
        self._bound = memory_mb << 20
        self._room = 0  # in the last block

    @property
    def bytes(self) -> int:
        return sum(block.bytes for block in self.blocks)

    @property
    def lowest_share(self) -> float:
        return min((block.share for block in self.blocks), default=1.0)

    def count(self) -> int:
        """Of those whose window is open."""
        return sum(int((each.closed[: each.count] < SPANS).sum()) for each in self.blocks if not each.is_finished)

    def add(self, slots: Slots, is_learned: np.ndarray, tags: np.ndarray, **columns: np.ndarray) -> None:
        # Even those that teach nothing are fresh, since a conversion may be waiting for them.
        columns |= {"keys": slots.keys, "closed": SPANS * ~is_learned, "watched": np.full(len(is_learned), FRESH)}
        columns["tags"] = tags
        while len(columns["ids"]):
            if not self._room or self.blocks[-1].shape != (slots.keys.shape[1], slots.plain, tags.shape[1]):
                self._start_block(slots, tags.shape[1])
            block, kept = self.blocks[-1], np.flatnonzero(is_sampled(columns["ids"], self.share))
            fitting, others = kept[: self._room], kept[self._room :]
            for name, column in columns.items():
                getattr(block, name)[block.count : block.count + len(fitting)] = column[fitting]
            block.count, block.next_due, self._room = block.count + len(fitting), -math.inf, self._room - len(fitting)
            block.fresh += len(fitting)
            columns = {name: column[others] for name, column in columns.items()}

    def remove_those_with(self, values: ForgottenValues) -> int:
        """Says how many of them were still to be learned from. Their IDs stay, or their conversions would be strays."""
        removed = 0
        for block in self.blocks:
            if len(places := np.flatnonzero(values.among(block.keys[: block.count]).any(axis=1))):
                removed += int(np.count_nonzero(block.closed[places] < SPANS))
                block.keys, block.tags = block.keys.copy(), block.tags.copy()  # a checkpoint may have a view of them
                block.keys[places] = block.tags[places] = 0
                block.closed[places], block.next_due = SPANS, -math.inf
                block.ignore(places[block.watched[places] != FRESH])  # the next turn sees to the fresh ones
        return removed

    def clear(self) -> None:
        self.blocks, self._room = [], 0

    def due(self, time: float) -> Iterator[ClickBlock]:
        """The blocks in which a span may have closed by then."""
        return (block for block in self.blocks if block.next_due <= time and block.count and not block.is_finished)

    def finish(self, block: ClickBlock) -> None:
        """Says that all its windows have closed."""
        if block is not self.blocks[-1]:
            block.is_finished = True
            self._forget(_REMEMBERED_CLICKS)

    def state(self) -> State:
        def of_block(block: ClickBlock) -> State:
            arrays = {name: array.copy() if name in _CHANGING else array for name, array in block.arrays().items()}
            return State({name: getattr(block, name) for name in ("plain", "share", *_FLAGS)}, arrays)

        blocks = {str(number): of_block(block) for number, block in enumerate(self.blocks)}
        return gather({"own": State({"share": self.share, "room": self._room})} | blocks)

    def restore(self, state: State) -> None:
        """It keeps no view of the checkpoint's file, or all of that would stay in memory until the last block went."""
        saved = scatter(state)
        own = saved.pop("own").values
        self.share, self._room, self.blocks = own["share"], own["room"], []
        for number, block in enumerate(saved.values(), 1):
            count, room = len(block.arrays["ids"]), self._room * (number == len(saved))
            arrays = {name: _with_room(array, room, name) for name, array in block.arrays.items()}
            self.blocks.append(ClickBlock(arrays, count, block.values["plain"], block.values["share"]))
            vars(self.blocks[-1]).update({flag: block.values[flag] for flag in _FLAGS})

    def _start_block(self, like: Slots, tags: int) -> None:
        each = _click_bytes(like.keys.shape[1], tags)
        room = max(1, min(_BLOCK_CLICKS, self._bound // (_FEWEST_BLOCKS * each)))
        self.blocks = [block for block in self.blocks if block.count]
        if self.blocks:
            self.blocks[-1].next_due = -math.inf  # it may be finished now
        if self.bytes + room * each > self._bound:
            self._forget(0)
        if self.share < 1 and self.bytes < _ROOMY * self._bound:
            self.share *= 2
            log.info("There is room again for %.3g %% of the clicks to wait for their conversions", 100 * self.share)
        while self.bytes + room * each > self._bound:
            self._halve()
        self.blocks.append(ClickBlock.with_room(room, like, tags, self.share))
        self._room = room

    def _halve(self) -> None:
        self.share = max(block.share for block in self.blocks) / 2
        for number, block in enumerate(self.blocks):  # one at a time, so that memory never holds them all twice
            if block.share > self.share:
                self.blocks[number] = block.thinned(self.share)
        self.blocks = [block for block in self.blocks if block.count]
        log.warning(
            "The clicks that wait for conversions have filled [conversions] memory_mb, so a random %.3g %% of them "
            "is kept. That biases no score. Give it more to learn from them all",
            100 * self.share,
        )

    def _forget(self, remembered: int) -> None:
        newer = 0
        for block in reversed([block for block in self.blocks if block.is_finished]):
            if newer >= remembered:
                self.blocks.remove(block)
            elif newer >= _REMEMBERED_WHOLE:
                block.keys, block.tags = np.empty((block.count, 0), np.uint64), np.empty((block.count, 0), np.uint32)
            newer += block.count


def _click_bytes(keys: int, tags: int) -> int:
    return BYTES_BESIDE_KEYS + 8 * keys + 4 * tags


def _with_room(array: np.ndarray, room: int, name: str) -> np.ndarray:
    spare = np.full((room, *array.shape[1:]), NOT_CONVERTED * (name == "converted_in"), array.dtype)
    return np.concatenate([array, spare])
