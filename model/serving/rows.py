"""A server's view of the ID table: the rows of a base and its deltas, read where they lie."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onnstream.model.kernels.compiling import kernel
from onnstream.model.state import Arrays
from onnstream.model.table import keymap

REMOVED = 1  # no row has this address
IS_HALF = 1  # added to the address of a row of float16, which is even
INDEX = "index"  # in a base's first file, if its index has been made already
_ROW_BITS = 40
_AHEAD = 64  # keys, most of which are repeats that take no time
_NO_FILES = np.empty(0, np.uint64)


def addresses_of(rows: np.ndarray) -> np.ndarray:
    if rows.dtype not in (np.float16, np.float32) or not (rows.flags.c_contiguous and rows.flags.aligned):
        raise ValueError("rows must be contiguous float16 or float32")
    first = rows.ctypes.data + IS_HALF * (rows.dtype == np.float16)
    return first + np.arange(len(rows), dtype=np.uint64) * np.uint64(rows.itemsize * rows.shape[1])


def index_of(files: Sequence[Arrays]) -> np.ndarray:
    """A map from a base's keys to their files and rows. It has no addresses, so processes can share it."""
    index = keymap.empty_map(sum(len(file["keys"]) for file in files))
    for number, file in enumerate(files):
        first = (number << _ROW_BITS) + 1
        keymap.put(index, np.array(file["keys"]), np.arange(first, first + len(file["keys"]), dtype=np.uint64))
    return index


class _Base(NamedTuple):
    slots: np.ndarray  # of `index_of`
    starts: np.ndarray  # for each file, the address that a row before its first would have
    row_bytes: np.ndarray


@dataclass(frozen=True)
class ServedRows:
    """Never changed, so a request in flight keeps the version that it began with."""

    shared: np.ndarray  # the address of each field's shared row
    count: int
    _base: _Base | None
    _maps: tuple[np.ndarray, ...]  # of the deltas: from key to address, newest first
    _held: tuple[np.ndarray, ...]  # keeps the memory behind those addresses alive

    @staticmethod
    def none() -> "ServedRows":
        return ServedRows(np.empty(0, np.uint64), 0, None, (), ())

    def with_delta(self, *files: Arrays) -> "ServedRows":
        """The first is the base. A snapshot has a file of rows from each rank that wrote it."""
        weights = [file["weights"] for file in files]
        held = (files[0]["shared"], *weights, *self._held[1:])
        newer = replace(self, shared=addresses_of(files[0]["shared"]), _held=held)
        if not self._base:
            slots = files[0][INDEX] if INDEX in files[0] else index_of(files)
            slots.flags.writeable = False  # as a mapped one is, so that one kernel serves both
            sizes = np.array([rows.itemsize * rows.shape[1] for rows in weights], np.uint64)
            starts = np.array([addresses_of(rows[:1]).sum() for rows in weights]) - sizes
            return replace(newer, count=sum(map(len, weights)), _base=_Base(slots, starts, sizes))
        keys, removed = (np.concatenate([file[name] for file in files]) for name in ("keys", "removed"))
        removed = np.setdiff1d(np.unique(removed), keys, assume_unique=True)
        count = (
            self.count + np.count_nonzero(self.find(keys) <= REMOVED) - np.count_nonzero(self.find(removed) > REMOVED)
        )
        entries = [
            (removed, np.full(len(removed), REMOVED, np.uint64)),
            (keys, np.concatenate([*map(addresses_of, weights)])),
        ]
        # Maps of like size are merged. A key is then copied a logarithmic number of times, and there are as few maps.
        maps = list(self._maps)
        while maps and len(maps[0]) <= 8 * sum(len(keys) for keys, _ in entries) + 1:
            older = maps.pop(0)
            entries.insert(0, tuple(np.ascontiguousarray(older[older[:, 1] != 0].T)))
        newest = keymap.empty_map(sum(len(keys) for keys, _ in entries))
        for keys, addresses in entries:
            keymap.put(newest, keys, addresses)
        newest.flags.writeable = False
        return replace(newer, count=int(count), _maps=(newest, *maps))

    def keys(self) -> np.ndarray:
        """Those that have a row, sorted."""
        assert self._base
        keys = np.sort(np.concatenate([slots[slots[:, 1] != 0, 0] for slots in (*self._maps, self._base.slots)]))
        keys = keys[np.r_[True, keys[1:] != keys[:-1]][: len(keys)]]
        return keys[self.find(keys) > REMOVED]

    def scatter(self, addresses: np.ndarray, places: np.ndarray, table: np.ndarray) -> None:
        """Copies the rows at those addresses to those places of the table. Its first row is left with rubbish."""
        for rows in filter(len, self._held[1:]):
            numbers = (addresses - addresses_of(rows[:1])) // np.uint64(rows[0].nbytes)
            place_of_row, is_here = np.zeros(len(rows), np.int64), numbers < len(rows)
            place_of_row[numbers[is_here]] = places[is_here]
            table[place_of_row] = rows

    def without(self, keys: np.ndarray) -> "ServedRows":
        return self.with_delta(
            {"keys": keys[:0], "removed": keys, "weights": self._held[0][:0], "shared": self._held[0]}
        )

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's address; at most REMOVED where it has none."""
        addresses = np.zeros(len(keys), np.uint64)
        keys = keys if keys.flags.writeable else keys.copy()  # or the kernels would be compiled again for mapped keys
        for slots in self._maps:
            _fill_in(slots, _NO_FILES, _NO_FILES, keys, addresses)
        if self._base:
            _fill_in(*self._base, keys, addresses)
        return addresses


@kernel
def _fill_in(
    slots: np.ndarray, starts: np.ndarray, row_bytes: np.ndarray, keys: np.ndarray, addresses: np.ndarray
) -> None:
    """Looks up the keys that have no address yet. With no files, the map holds addresses, as a delta's does."""
    for at in range(len(keys)):
        if at + _AHEAD < len(keys):
            keymap.prefetch(slots, keys[at + _AHEAD])
        if at and keys[at] == keys[at - 1]:  # as a context's are
            addresses[at] = addresses[at - 1]
        elif not addresses[at]:
            place = slots[keymap.slot_of(slots, keys[at]), 1]
            if place and len(starts):
                file, row = place >> np.uint64(_ROW_BITS), place & np.uint64((1 << _ROW_BITS) - 1)
                place = starts[file] + row * row_bytes[file]
            addresses[at] = place
