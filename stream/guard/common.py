"""The commonest values of each field, with their counts in each of the latest stretches.

It is Space-Saving (Metwally and others, 2005), in buckets: a new value takes the place with the fewest votes.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int32, types, uint64
from numba.extending import intrinsic

from onnstream.model.batch import Batch
from onnstream.model.kernels.compiling import kernel
from onnstream.model.kernels.simd import in_every_lane
from onnstream.model.state import Arrays
from onnstream.stream.guard.counting import blocks_of
from onnstream.stream.guard.odds import EVENTS
from onnstream.stream.guard.stretches import KEPT

COMMON_VALUES, WAYS = 256, 4
_FIELDS_AT_ONCE, _ROWS_AT_ONCE = 13, 256  # their tables and keys stay in the cache, and no count waits for the last
_WORDS, _KEYS, _FLOATS = (ir.VectorType(kind, 4) for kind in (ir.IntType(32), ir.IntType(64), ir.FloatType()))


class CommonValues:
    """A value's place counts through all the fields, with `COMMON_VALUES` for each."""

    def __init__(self, fields: int) -> None:
        shape = fields, COMMON_VALUES
        self.held, self._votes = np.zeros(shape, np.uint64), np.zeros(shape, np.int32)
        self._ages = np.zeros(shape, np.int32)  # the stretches that each value has held its place for
        self.counts = np.zeros((KEPT + 1, *shape, 4), np.float32)
        self.slots: list[int] = []  # of `counts`, for the stretches that have ended, oldest first
        self._in_hand = 0

    def add(self, batch: Batch) -> None:
        for fields, keys, events in blocks_of(batch):
            tables = self.held[fields], self._votes[fields], self._ages[fields], self.counts[self._in_hand, fields]
            count_common(keys, batch.labels[events], batch.weights[events], *tables)

    def end_stretch(self, least_events: float) -> np.ndarray:
        """Gives the places of the values that had so many events in it, and have been counted in all the stretches."""
        self.slots = [*self.slots[1 - KEPT :], self._in_hand]
        large = _age(self.counts[self._in_hand], self._votes, self._ages, least_events, len(self.slots))
        self._in_hand = (self._in_hand + 1) % len(self.counts)
        self.counts[self._in_hand].fill(0)
        return large

    def history_of(self, field: int, key: int) -> np.ndarray:
        """[stretch, 4]"""
        return self.counts[self.slots, field][:, self.held[field] == np.uint64(key)].sum(1, np.float64)

    def start_anew(self) -> None:
        self.slots = []
        self.counts[self._in_hand].fill(0)

    def forget(self, is_gone: np.ndarray) -> None:
        self.held[is_gone] = self._votes[is_gone] = self._ages[is_gone] = self.counts[:, is_gone] = 0

    def arrays(self) -> Arrays:
        own = {"held": self.held, "votes": self._votes, "ages": self._ages, "counts": self.counts[self._in_hand]}
        history = self.counts[self.slots] if self.slots else np.empty(0, np.float32)
        return {name: array.copy() for name, array in own.items()} | {"history": history}

    def restore(self, arrays: Arrays) -> None:
        self.held[:], self._votes[:], self._ages[:] = arrays["held"], arrays["votes"], arrays["ages"]
        self._in_hand = len(arrays["history"])
        self.slots = list(range(self._in_hand))
        for slot, counts in enumerate([*arrays["history"], arrays["counts"]]):
            self.counts[slot] = counts


@kernel
def count_common(
    keys: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    held: np.ndarray,
    votes: np.ndarray,
    ages: np.ndarray,
    counts: np.ndarray,
) -> None:
    """`held`, `votes` and `ages` are [fields, COMMON_VALUES], and `counts` has four numbers for each of those."""
    for start in range(0, len(keys), _ROWS_AT_ONCE):
        for first_field in range(0, len(held), _FIELDS_AT_ONCE):
            for row in range(uint64(start), uint64(min(start + _ROWS_AT_ONCE, len(keys)))):
                label, weight = np.float32(labels[row]), np.float32(weights[row])
                amounts = np.float32(1), label, weight, weight * label
                for field in range(uint64(first_field), uint64(min(first_field + _FIELDS_AT_ONCE, len(held)))):
                    key, of_field = keys[row, field], field * uint64(COMMON_VALUES)
                    first = (key & uint64(COMMON_VALUES // WAYS - 1)) * uint64(WAYS)
                    rank = _vote(held, votes, of_field + first, key)
                    place, stays = first + uint64(rank & WAYS - 1), int32(rank >> 31)
                    ages[field, place] &= stays
                    _add_counts(counts, (of_field + place) * uint64(4), stays, amounts)


def _vector_at(context: Any, builder: Any, kind: Any, array: Any, index: Any, vector: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


@intrinsic
def _vote(typing: Any, held: Any, votes: Any, first: Any, key: Any) -> Any:
    """Gives the key a place in its bucket, and a vote. Returns its way in the last two bits, negative if it had one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        at_keys = _vector_at(context, builder, held, arguments[0], arguments[2], _KEYS)
        at_votes = _vector_at(context, builder, votes, arguments[1], arguments[2], _WORDS)
        keys, counted = builder.load(at_keys, align=8), builder.load(at_votes, align=4)
        wanted = in_every_lane(builder, _KEYS, arguments[3])
        ranks = builder.select(builder.icmp_unsigned("==", keys, wanted), _WORDS(-1), counted)
        lowest = ranks = builder.or_(builder.shl(ranks, _WORDS(2)), _WORDS([0, 1, 2, 3]))
        for order in ([1, 0, 3, 2], [2, 3, 0, 1]):
            others = builder.shuffle_vector(lowest, lowest, _WORDS(order))
            lowest = builder.select(builder.icmp_signed("<", others, lowest), others, lowest)
        is_chosen = builder.icmp_signed("==", ranks, lowest)
        # The votes go first. Otherwise LLVM stores the keys under a mask, which is slow on AMD's processors.
        builder.store(builder.add(counted, builder.zext(is_chosen, _WORDS)), at_votes, align=4)
        builder.store(builder.select(is_chosen, wanted, keys), at_keys, align=8)
        return builder.extract_element(lowest, _WORDS.element(0))

    return types.int32(held, votes, types.uint64, types.uint64), generate


@intrinsic
def _add_counts(typing: Any, counts: Any, first: Any, stays: Any, amounts: Any) -> Any:
    """Adds four float32s. The sums start from 0 where `stays` is 0, and go on where it is -1."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        at, more = _vector_at(context, builder, counts, arguments[0], arguments[1], _WORDS), _FLOATS(ir.Undefined)
        for lane in range(4):
            more = builder.insert_element(more, builder.extract_value(arguments[3], lane), _WORDS.element(lane))
        kept = builder.and_(builder.load(at, align=4), in_every_lane(builder, _WORDS, arguments[2]))
        builder.store(builder.bitcast(builder.fadd(builder.bitcast(kept, _FLOATS), more), _WORDS), at, align=4)

    return types.void(counts, types.uint64, types.int32, types.UniTuple(types.float32, 4)), generate


@kernel
def _age(counts: np.ndarray, votes: np.ndarray, ages: np.ndarray, least_events: float, least_age: int) -> np.ndarray:
    large, found = np.empty(ages.size, np.int64), 0
    for field in range(len(ages)):
        for place in range(COMMON_VALUES):
            ages[field, place] += 1
            votes[field, place] >>= 1
        for place in range(COMMON_VALUES):
            if counts[field, place, EVENTS] >= least_events and ages[field, place] >= least_age:
                large[found], found = field * COMMON_VALUES + place, found + 1
    return large[:found]
