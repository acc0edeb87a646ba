"""The entries of `[features] history` inside a graph. The counts stand still, so each one's buckets are known ahead."""

from typing import NamedTuple

import numpy as np

from onnstream.model.export.fields import TermGroup
from onnstream.model.export.graph import Graph, integers
from onnstream.model.export.lookup import KeyIndex
from onnstream.model.export.sides import signed
from onnstream.model.history.entries import MIXER
from onnstream.model.history.records import BUCKETS, MISSING, MOST_INPUTS, NEVER_SHOWN
from onnstream.model.serving.history import ServedHistory

_SHORT_LISTS = NEVER_SHOWN, MISSING  # in the first slots. Each is one bucket, which stands here four times


class EmbeddedFields(NamedTuple):
    names: list[str]
    rows: str  # [rows, fields * width]
    variance: str  # [rows]


class HistoryGraph:
    def __init__(self, graph: Graph, history: ServedHistory, fields: tuple[str, ...]) -> None:
        self._graph, self._history, self._fields = graph, history, fields
        keys = history.counts.keys()
        self._index = KeyIndex(graph, keys, len(_SHORT_LISTS))
        buckets = history.buckets_under(keys[:, None])[:, 0]
        table = self._index.table(np.where(buckets > 0, buckets, buckets[:, :1]).astype(np.int16))
        table[: len(_SHORT_LISTS)] = np.array(_SHORT_LISTS)[:, None]
        shares = np.where(np.isin(np.arange(BUCKETS), _SHORT_LISTS), 1 / MOST_INPUTS, 1 / MOST_INPUTS**2)
        self._buckets, self._row_of = graph.constant(table), graph.constant(history.row_of.ravel())
        self._rows = graph.constant(history.rows / MOST_INPUTS)
        self._variances = graph.constant((history.bucket_variances * shares).astype(np.float32).ravel())

    def embed(self, entries: list[int], groups: list[TermGroup]) -> EmbeddedFields:
        """The groups hold those entries' fields."""
        graph, count = self._graph, len(entries)
        keys, lacks_field = self._combined(entries, groups)
        slots = graph.reshape(self._index.find(keys), -1, count)
        slots = graph.Where(lacks_field, np.int64(_SHORT_LISTS.index(MISSING)), slots)
        places = graph.Add(
            graph.cast(graph.Gather(self._buckets, slots), np.int64), BUCKETS * integers(*entries)[:, None]
        )
        rows = graph.Gather(self._rows, graph.take(self._row_of, places, -1, count, MOST_INPUTS))
        means = graph.sum_over(rows, 2)
        variance = graph.sum_over(graph.take(self._variances, places, -1, count * MOST_INPUTS), 1)
        return EmbeddedFields([self._history.entries.names[each] for each in entries], graph.Flatten(means), variance)

    def _combined(self, entries: list[int], groups: list[TermGroup]) -> tuple[str, str]:
        """An entry's key is linear in its fields' keys, in arithmetic that wraps around."""
        graph, (columns, seeds, missing) = self._graph, self._history.entries.combining
        factors, constants = np.zeros((len(self._fields), len(entries)), np.uint64), []
        for at, entry in enumerate(entries):
            own = columns[entry][columns[entry] >= 0]
            factors[own, at] = [pow(MIXER, power, 2**64) for power in reversed(range(len(own)))]
            constants.append(int(seeds[entry]) * MIXER ** len(own) % 2**64)
        keys, lacking = graph.constant(signed(constants)), []
        for group in groups:
            own = [self._fields.index(name) for name in group.names]
            keys = graph.Add(keys, graph.MatMul(group.keys, signed(factors[own])))
            is_missing = graph.cast(graph.Equal(group.keys, signed(missing[own])), np.float32)
            lacking.append(graph.MatMul(is_missing, (factors[own] > 0).astype(np.float32)))
        return keys, graph.Greater(graph.total(lacking), np.float32(0))
