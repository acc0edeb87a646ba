"""The ranks' tables as one. Rank 0 is called like any table, and orders the others to join each call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnstream.model.errors import Failure
from onnstream.model.ranks.team import Call, Team
from onnstream.model.snapshot.sharing import owners_of_keys
from onnstream.model.state import Arrays, ExportKind, Shelf, part_of_rank
from onnstream.model.table.table import IdTable, ShardStats, TableStats
from onnstream.model.table.terms import Terms


class ShardedTable:
    def __init__(self, team: Team, own: IdTable) -> None:
        self._team, self._own = team, own
        self._exported: dict[str, Arrays] = {}  # until the snapshot's folder is known

    def stats(self) -> TableStats:
        self._team.lead(Call.STATS)
        own = self._own.stats()
        shard = ShardStats(own.ids, own.capacity, self._team.waiting_seconds)
        shards, counts = zip(*self._team.collect((shard, (own.admitted, own.evicted))), strict=True)
        ids, capacity = sum(each.ids for each in shards), sum(each.capacity for each in shards)
        admitted, evicted = map(sum, zip(*counts, strict=True))
        return TableStats(ids, capacity, admitted, evicted, shards)

    def is_finite(self) -> bool:
        self._team.lead(Call.IS_FINITE)
        return all(self._team.collect(self._own.is_finite()))

    def average_rows(self, terms: Terms | None) -> np.ndarray:
        if terms is None:
            return self._own.average_rows(None)
        self._team.lead(Call.AVERAGE, terms)
        is_own = owners_of_keys(terms.keys, self._team.size) == self._team.rank
        return np.sum(self._team.collect(self._own.average_rows(terms, is_own)), axis=0)

    def evidence_of(self, terms: Terms) -> np.ndarray:
        self._team.lead(Call.EVIDENCE, terms)
        of_ranks = np.array(self._team.collect(self._own.evidence_of(terms)))
        return of_ranks[owners_of_keys(terms.keys, self._team.size), np.arange(len(terms.keys))]

    def evidence_of_fields(self) -> np.ndarray:
        return self._own.evidence_of_fields()

    def forget(self, keys: np.ndarray) -> None:
        self._team.lead(Call.FORGET, keys)
        self._own.forget(keys)

    def export(self, kind: ExportKind, events: int) -> dict[str, Arrays]:
        """Rank 0's parts. The others keep theirs for `write_elsewhere`."""
        team = self._team
        team.lead(Call.EXPORT, kind, events)
        parts = self._own.export(kind, events)
        if team.rank:
            self._exported = {part_of_rank(part, team.rank): arrays for part, arrays in parts.items()}
        team.collect(None)  # so that none is asked to write before it has its copy
        return parts

    def write_elsewhere(self, shelf: Shelf) -> Callable[[], dict[str, Any]]:
        self._team.saving_turn.acquire()
        self._team.tell(shelf, saving=True)

        def wait() -> dict[str, Any]:
            results = self._team.collect({}, saving=True)
            self._team.saving_turn.release()
            for rank, result in enumerate(results):
                if isinstance(result, Failure):
                    raise type(result)(f"on rank {rank}: {result}")
            return {part: file for files in results for part, file in files.items()}

        return wait

    def write_own(self, shelf: Shelf) -> None:
        """The other ranks' side of `write_elsewhere`."""
        parts, self._exported = self._exported, {}
        try:
            files = {part: shelf(part, arrays) for part, arrays in parts.items()}
        except Failure as failure:
            self._team.collect(failure, saving=True)
        else:
            self._team.collect(files, saving=True)
