"""One step on several ranks. A slice's distinct keys go to their owners, rows come back, and gradients go out."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from onnstream.model.kernels.compiling import kernel
from onnstream.model.network.layout import Layout
from onnstream.model.ranks.team import Team
from onnstream.model.snapshot.sharing import OWNER_BITS
from onnstream.model.step.backends.interface import Backend
from onnstream.model.step.backends.reference_evidence import lessons_by_row
from onnstream.model.step.dense import Dense
from onnstream.model.step.passes import AutogradPass, DirectPass
from onnstream.model.step.runners import WaitingRunner, WritePlan
from onnstream.model.step.step import Step
from onnstream.model.table.grouping import PlanWriter
from onnstream.model.table.ids import AdmissionRule
from onnstream.model.table.plan import MAX_SQUARED_GRADIENT, ROWS, Plan, PlanSize
from onnstream.model.table.table import IdTable
from onnstream.model.table.terms import Terms

KEY, FIELD, SIGHTINGS = range(3)  # what an owner is told of each key


class _Answered(NamedTuple):
    """What an owner found for the keys that it was asked for."""

    rows: np.ndarray  # its field's shared row, where a key has none
    unowned: np.ndarray  # how many of its first sightings in that slice came before it had a row


class SharedStep(Step):
    """The shared rows and the network are the same on every rank, since each applies the same summed gradient."""

    def __init__(
        self,
        team: Team,
        backend: Backend,
        table: IdTable,
        dense: Dense,
        passes: AutogradPass | DirectPass,
        layout: Layout,
    ) -> None:
        super().__init__(backend, table.rows, dense, passes, layout)
        self._team, self._table, self._plans = team, table, PlanWriter()
        self._runners = [WaitingRunner(team.device, self.learn) for _ in range(2)]
        self._buffers: dict[str, Tensor] = {}

    def plan(self, terms: Terms, is_padding: bool, rule: AdmissionRule | None, write: WritePlan) -> Plan[Tensor]:
        """Fetches a slice's rows, and plans while they cross. With a `rule` it is to be learned, and admits IDs.

        A rank whose slice is empty takes part with an event of no weight, which asks for nothing.
        """
        team, fields = self._team, len(terms.field_starts) - 1
        asked, numbers, turns, sizes = _distinct(terms.keys, terms.field_starts, team.size)
        asked, sizes = (asked[:0], 0 * sizes) if is_padding else (asked, sizes)
        ones = [1] * team.size
        self._sizes, self._expected = sizes.tolist(), team.swap_arrays(sizes, ones, ones).tolist()
        wanted = team.swap_arrays(asked, self._sizes, self._expected)
        answered = self._answer(wanted, fields, rule)

        read = np.where(self._table.is_new(answered.rows), wanted[:, FIELD], answered.rows)
        sent, local = self._buffer("owned", len(read)), self._buffer("local", fields + len(asked))
        torch.index_select(self._rows.weights, 0, torch.from_numpy(read).to(team.device), out=sent)
        unowned, of_shared_rows = self._tell_unowned(answered.unowned, wanted[:, FIELD], fields)
        wait_for_rows = team.start_swap(sent, self._expected, local[fields:], self._sizes)
        local[:fields] = self._rows.weights[:fields]
        self._local = self._rows._replace(weights=local)

        def write_slice(plan: Plan[np.ndarray]) -> None:
            write(plan)
            self._plans.write(plan, terms, _local_rows(numbers, turns, unowned, terms.field_starts))

        def write_update(plan: Plan[np.ndarray]) -> None:
            shared = np.arange(fields, dtype=np.int32)
            rows, of_fields = np.r_[shared, answered.rows], np.r_[shared, wanted[:, FIELD]]
            sightings = np.r_[of_shared_rows, wanted[:, SIGHTINGS] - answered.unowned]
            self._table.plan_updating(rows, of_fields, sightings, plan, rule.events if rule else 0)

        plan = self._runners[0].plan(PlanSize.of(terms), write_slice)
        if rule:
            room = 1 << (fields + len(wanted)).bit_length()  # a size that seldom changes keeps its buffer
            self._update = self._runners[1].plan(PlanSize(1, room, room), write_update)._replace(rates=plan.rates)
        wait_for_rows()
        return plan

    def _answer(self, wanted: np.ndarray, fields: int, rule: AdmissionRule | None) -> _Answered:
        """Sightings are counted in the order of the batch, slice by slice, so an ID is admitted as on one rank."""
        repeats = np.minimum(wanted[:, SIGHTINGS], rule.most_sightings if rule else 1)
        keys, none = wanted[:, KEY].view(np.uint64).repeat(repeats), np.empty(0, np.float32)
        terms = Terms(len(keys), 1, keys, np.array([0, len(keys)]), none, none)
        rows = (
            self._table.find_or_admit(terms, rule, wanted[:, FIELD].repeat(repeats))
            if rule
            else self._table.find(terms)
        )
        ends = repeats.cumsum()
        last, lacking = rows[ends - 1], np.r_[0, (rows < fields).cumsum()]
        unowned = np.where(last < fields, wanted[:, SIGHTINGS], lacking[ends] - lacking[ends - repeats])
        return _Answered(np.where(last < fields, wanted[:, FIELD], last).astype(np.int32), unowned)

    def _tell_unowned(self, unowned: np.ndarray, of_fields: np.ndarray, fields: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns those of this rank's own keys, and for each field their sum over all ranks."""
        totals = np.bincount(of_fields, unowned, fields).astype(np.int64)
        message = np.concatenate(
            [part for run in np.split(unowned, np.cumsum(self._expected)[:-1]) for part in (totals, run)]
        )
        sizes, expected = ([fields + size for size in each] for each in (self._expected, self._sizes))
        runs = np.split(self._team.swap_arrays(message, sizes, expected), np.cumsum(expected)[:-1])
        return np.concatenate([run[fields:] for run in runs]), np.sum([run[:fields] for run in runs], axis=0)

    def _buffer(self, name: str, rows: int) -> Tensor:
        if len(self._buffers.get(name, ())) <= rows:
            self._buffers[name] = self._rows.weights.new_empty(rows + rows // 4 + 1, self._rows.weights.shape[1])
        return self._buffers[name][:rows]

    def _gather(self, plan: Plan[Tensor]) -> Tensor:
        return self._backend.gather(self._local, plan)

    def _over_the_batch(self, *sums: Tensor) -> Iterable[Tensor]:
        self._team.start_adding_up(stacked := torch.stack(sums))()
        return stacked.unbind()

    def _forget(self, plan: Plan[Tensor], memory: Tensor) -> None:
        super()._forget(self._update, memory)

    def _update_rows(self, plan: Plan[Tensor], group_gradients: Tensor, squared_slopes: Tensor) -> Tensor:
        team, fields, dense = self._team, len(plan.group_of), self.dense.gradient
        sums, received = self._local.weights, self._buffer("owned", fields + sum(self._expected))
        sums[:fields] = 0
        self._backend.sum_by_row(group_gradients, plan, sums)
        common = torch.cat([dense, sums[:fields].flatten(), squared_slopes[None]])
        wait_for_rows = team.start_swap(sums[fields:], self._sizes, received[fields:], self._expected)
        team.start_adding_up(common)()
        dense.copy_(common[: len(dense)])
        received[:fields] = common[len(dense) : -1].view(fields, -1)
        is_finite = dense.dot(dense) + common[-1] < MAX_SQUARED_GRADIENT
        wait_for_rows()
        self._backend.update_rows(self._rows, self._update, self._backend.as_groups(received), is_finite)
        return is_finite

    def _weigh_evidence(self, plan: Plan[Tensor], lessons: Tensor, is_finite: Tensor) -> None:
        """What fell on the shared rows stays here, since it only adds to the fields' sums."""
        team, fields = self._team, len(plan.group_of)
        sent, received = (lessons.new_zeros(fields + sum(sizes), 2) for sizes in (self._sizes, self._expected))
        sent[plan.row[: plan.counts[ROWS]]] = lessons_by_row(plan, lessons)
        team.start_swap(sent[fields:], self._sizes, received[fields:], self._expected)()
        received[:fields] = sent[:fields]
        sums = self._backend.weigh_evidence(self._rows, self._update, received, is_finite)
        team.start_adding_up(sums)()
        self._backend.follow_fields(self._rows, sums)


@kernel
def _distinct(keys: np.ndarray, field_starts: np.ndarray, ranks: int) -> tuple[np.ndarray, ...]:
    """The distinct keys by owner; each term's place among them, and among its key's terms; each owner's count."""
    found, numbers, turns = (
        np.empty((len(keys), 3), np.int64),
        np.empty(len(keys), np.int32),
        np.empty(len(keys), np.int32),
    )
    slots, sizes, count = np.empty(2 * len(keys), np.int32), np.zeros(ranks, np.int64), 0
    for field in range(len(field_starts) - 1):
        room = 2 * (field_starts[field + 1] - field_starts[field])
        slots[:room] = -1
        for term in range(field_starts[field], field_starts[field + 1]):
            key = np.int64(keys[term])
            slot = (key & 0xFFFFFFFF) * room >> 32
            while slots[slot] >= 0 and found[slots[slot], KEY] != key:
                slot = slot + 1 if slot + 1 < room else 0
            if slots[slot] < 0:
                slots[slot], found[count, KEY], found[count, FIELD], found[count, SIGHTINGS] = count, key, field, 0
                sizes[np.int64(keys[term] >> uint64(64 - OWNER_BITS)) * ranks >> OWNER_BITS] += 1
                count += 1
            numbers[term], turns[term] = slots[slot], found[slots[slot], SIGHTINGS]
            found[slots[slot], SIGHTINGS] += 1
    asked, next_place = np.empty((count, 3), np.int64), np.cumsum(sizes) - sizes
    for number in range(count):
        owner = np.int64(uint64(found[number, KEY]) >> uint64(64 - OWNER_BITS)) * ranks >> OWNER_BITS
        slots[number], next_place[owner] = next_place[owner], next_place[owner] + 1
        for column in range(3):
            asked[slots[number], column] = found[number, column]
    for term in range(len(keys)):
        numbers[term] = slots[numbers[term]]
    return asked, numbers, turns, sizes


@kernel
def _local_rows(numbers: np.ndarray, turns: np.ndarray, unowned: np.ndarray, field_starts: np.ndarray) -> np.ndarray:
    """Each term's row in a table of the shared rows and then the fetched ones, if any were."""
    rows, fields = np.empty(len(numbers), np.int32), len(field_starts) - 1
    for field in range(fields):
        for term in range(field_starts[field], field_starts[field + 1]):
            is_owned = len(unowned) and turns[term] >= unowned[numbers[term]]
            rows[term] = fields + numbers[term] if is_owned else field
    return rows
