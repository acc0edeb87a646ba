"""A server's view of `[features] history`: the counts as they stood at its snapshot, whatever the time is now."""

import copy

import numpy as np

from onnstream.model.errors import Failure
from onnstream.model.history import records
from onnstream.model.history.entries import NO_KEY, Entries, combine
from onnstream.model.kernels import simd
from onnstream.model.kernels.compiling import kernel, part
from onnstream.model.serving.evidence import ServedEvidence
from onnstream.model.serving.kernels import gather
from onnstream.model.serving.rows import REMOVED, ServedRows
from onnstream.model.state import Arrays
from onnstream.model.table import doubt
from onnstream.model.table.priors import Priors

_NUMBERS = np.arange(records.BUCKETS)  # in place of the buckets' keys


class ServedHistory:
    """The buckets are few, so each version looks all their rows up once."""

    def __init__(self, entries: Entries) -> None:
        self.entries, self.counts, self._stream = entries, ServedRows.none(), np.zeros(records.WIDTH)

    def with_delta(
        self, own: Arrays, rows: ServedRows, evidence: ServedEvidence, priors: Priors, width: int
    ) -> "ServedHistory":
        """`own` is the snapshot's part, and the others are the click model's."""
        counts, stream = own["weights"], np.array(own["stream"], np.float64)
        fits = (counts.shape, counts.dtype) == ((len(own["keys"]), records.SERVED_WIDTH), np.float32)
        if not fits or stream.shape != (records.WIDTH,):  # the kernel reads them by address
            raise Failure("the snapshot's history does not fit its model")
        newer = copy.copy(self)
        newer.counts, newer._stream = self.counts.with_delta(own | {"shared": counts[:0]}), stream
        newer._find_buckets(rows, evidence, priors, width)
        return newer

    def _find_buckets(self, rows: ServedRows, evidence: ServedEvidence, priors: Priors, width: int) -> None:
        keys, entries = self.entries.bucket_keys, len(self.entries.names)
        found, starts = rows.find(keys.ravel()), records.BUCKETS * np.arange(entries + 1)
        variances = doubt.term_variances(evidence.of(found), starts, priors.by_field[-entries:], priors.events)
        self.bucket_variances = variances.reshape(keys.shape) * (_NUMBERS > 0)
        addresses = np.where(found > REMOVED, found, rows.shared[-entries:].repeat(records.BUCKETS))
        distinct, places = np.unique(addresses, return_inverse=True)
        self.rows, self.row_of = np.empty((len(distinct), width), np.float32), places.reshape(keys.shape)
        gather(distinct, self.rows)

    def buckets_of(self, field_keys: np.ndarray) -> np.ndarray:
        """[events, entries, inputs]"""
        return self.buckets_under(combine(field_keys, self.entries.combining))

    def buckets_under(self, keys: np.ndarray) -> np.ndarray:
        """Takes the keys that the counts are kept under."""
        return _buckets_of(self.counts.find(keys.ravel()), keys, self._stream, _NUMBERS)

    def embed(self, buckets: np.ndarray, own_cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cells of the events' own fields and then of the entries, and what keeps the sums among those alive."""
        return _embed(buckets, self.row_of, self.rows, own_cells)

    def variances(self, buckets: np.ndarray) -> np.ndarray:
        """Of each event's log odds, from all its entries."""
        of_buckets = self.bucket_variances[np.arange(buckets.shape[1])[:, None], buckets]
        return (of_buckets.sum(axis=2) / np.count_nonzero(buckets, axis=2) ** 2).sum(axis=1)


@kernel
def _buckets_of(addresses: np.ndarray, keys: np.ndarray, stream: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    buckets = np.zeros((*keys.shape, records.MOST_INPUTS), np.int64)
    _write_buckets(addresses.reshape(keys.shape), keys, stream, numbers, np.empty(records.WIDTH), buckets)
    return buckets


@part
def _write_buckets(
    addresses: np.ndarray,
    keys: np.ndarray,
    stream: np.ndarray,
    numbers: np.ndarray,
    record: np.ndarray,
    buckets: np.ndarray,
) -> None:
    for address in addresses.flat:
        simd.prefetch(np.int64(address))
    for event in range(len(keys)):
        for entry in range(keys.shape[1]):
            address, key = np.int64(addresses[event, entry]), keys[event, entry]
            if event and key == keys[event - 1, entry]:  # it is the context's
                for at in range(records.MOST_INPUTS):
                    buckets[event, entry, at] = buckets[event - 1, entry, at]
            elif address > REMOVED and records.has_showings(stream):
                for at in range(records.WIDTH):
                    record[at] = simd.load(address + at * simd.FLOAT_BYTES)
                record[records.LAST] += simd.load(address + records.WIDTH * simd.FLOAT_BYTES)
                records.write_inputs(record, stream, numbers, buckets[event, entry])
            else:
                buckets[event, entry, 0] = numbers[records.MISSING if key == NO_KEY else records.NEVER_SHOWN]


@kernel
def _embed(
    buckets: np.ndarray, row_of: np.ndarray, rows: np.ndarray, own_cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    (events, entries, _), fields = buckets.shape, len(own_cells)
    cells, means = (
        np.empty((fields + entries, events), np.uint64),
        np.empty((entries, events, rows.shape[1]), np.float32),
    )
    for field in range(fields):
        for event in range(events):
            cells[field, event] = own_cells[field, event]
    for entry in range(entries):
        _average(buckets[:, entry], row_of[entry], rows, means[entry], cells[fields + entry])
    return cells, means


@part
def _average(buckets: np.ndarray, row_of: np.ndarray, rows: np.ndarray, means: np.ndarray, cells: np.ndarray) -> None:
    """A list like the one before gets its address, so that one which all events share is taken for context."""
    used = 0
    for event in range(len(buckets)):
        is_repeat = event > 0
        for at in range(records.MOST_INPUTS if is_repeat else 0):
            is_repeat &= buckets[event, at] == buckets[event - 1, at]
        if is_repeat:
            cells[event] = cells[event - 1]
        elif not buckets[event, 1]:
            cells[event] = simd.address_of(rows[row_of[buckets[event, 0]]])
        else:
            first, second = rows[row_of[buckets[event, 0]]], rows[row_of[buckets[event, 1]]]
            third, fourth = rows[row_of[buckets[event, 2]]], rows[row_of[buckets[event, 3]]]
            mean = means[used]
            for at in range(len(mean)):
                mean[at] = np.float32(0.25) * ((first[at] + second[at]) + (third[at] + fourth[at]))
            cells[event], used = simd.address_of(mean), used + 1
