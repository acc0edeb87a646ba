"""The ranks as one engine. Rank 0 has the learner, and gives the others their orders and their slices of each batch."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from onnstream.model.batch import Batch
from onnstream.model.engine import Design, Replica
from onnstream.model.errors import ConfigError, Failure
from onnstream.model.history.records import MOST_INPUTS
from onnstream.model.ranks.exchange import SharedStep
from onnstream.model.ranks.table import ShardedTable
from onnstream.model.ranks.team import Call, Team
from onnstream.model.state import Arrays, ModelSnapshot
from onnstream.model.step import devices, schedule
from onnstream.model.step.runners import Scores
from onnstream.model.table.ids import AdmissionRule
from onnstream.model.table.plan import Plan

Result = TypeVar("Result")


def start_ranks(team: Team, design: Design) -> "RankEngine":
    """On rank 0. The others take its settings, whatever their own files say."""
    if design.model.norm == "batch":
        raise ConfigError(
            '[model] norm = "batch" needs the whole batch in one place. Set it to "none", or use one device'
        )
    team.lead(Call.START, design)
    return _agreed(team, partial(RankEngine, team, design))


def follow(team: Team) -> None:
    """The life of every rank but the first."""
    engine: RankEngine | None = None

    def write_when_asked() -> None:
        while shelf := team.tell(saving=True):
            assert engine
            engine.table.write_own(shelf)

    writing = threading.Thread(target=write_when_asked, name="snapshots", daemon=True)
    writing.start()
    for order, arguments in team.orders():
        with suppress(Failure):  # rank 0 reports it
            if order == Call.START:
                engine = None  # first, so that two tables are never in memory
                engine = _agreed(team, partial(RankEngine, team, *arguments))
            elif engine:
                engine.obey(order, arguments)
    writing.join()


def dismiss(team: Team) -> None:
    with team.saving_turn:
        team.tell(None, saving=True)
    team.lead(Call.STOP)


def _agreed(team: Team, attempt: Callable[[], Result]) -> Result:
    """If it fails on any rank, it does so on all."""
    failure = None
    try:
        result = attempt()
    except Failure as own:
        failure = type(own)(f"on rank {team.rank}: {own}") if team.rank else own
    if failures := [each for each in team.collect(failure) if each]:
        raise failures[0]
    return result


class _Slicing(NamedTuple):
    """What all ranks are told of a batch."""

    events: list[int]  # in each rank's slice
    bag_keys: list[int]
    age: schedule.Age | None  # None where it is only scored


class RankEngine:
    steps_in_flight = 0

    def __init__(self, team: Team, design: Design) -> None:
        self._team, self._features = team, design.features
        self._replica = replica = Replica(design)
        self.table = ShardedTable(team, replica.table)
        self.step = SharedStep(team, replica.backend, replica.table, replica.dense, replica.passes, replica.layout)
        self.grown_batch_size = schedule.grown_batch_size(design.model, design.step, is_wide=True)
        self.device_name = f"{team.size} ranks of {devices.name_of(replica.device)}"

    def obey(self, order: Call, arguments: tuple) -> None:
        joins: dict[Call, Callable[..., object]] = {
            Call.STEP: self._receive_slice,
            Call.RESTORE: self.restore,
            Call.STATS: self.table.stats,
            Call.IS_FINITE: self.table.is_finite,
            Call.AVERAGE: self.table.average_rows,
            Call.EVIDENCE: self.table.evidence_of,
            Call.EXPORT: self.table.export,
            Call.FORGET: self.table.forget,
        }
        joins[order](*arguments)

    def learn(self, batch: Batch, magnitudes: np.ndarray, age: schedule.Age) -> Scores:
        return Scores(torch.from_numpy(self._share_out(batch, magnitudes, age)))

    def score(self, batch: Batch, magnitudes: np.ndarray) -> np.ndarray:
        return self._share_out(batch, magnitudes, None)

    def restore(self, checkpoint: ModelSnapshot) -> dict[str, Arrays]:
        """Each rank reads its own share from the store, and takes from rank 0 what they all hold."""
        team = self._team
        team.lead(Call.RESTORE, checkpoint)
        parts = _agreed(team, lambda: self._replica.fitted(checkpoint, team.rank, team.size))
        if not team.rank:
            self.step.restore(parts["dense"], parts["learner"])
        parts["rows"]["shared"], *state = team.tell(
            (parts["rows"]["shared"], self.step.served_state(), self.step.learning_state())
        )
        self.step.restore(*state)
        self._replica.table.restore(parts["rows"], parts["learner"])
        return parts

    def _share_out(self, batch: Batch, magnitudes: np.ndarray, age: schedule.Age | None) -> np.ndarray:
        team = self._team
        bounds = [-(-rank * len(batch) // team.size) for rank in range(team.size + 1)]
        slices = [batch[start:end] for start, end in pairwise(bounds)]
        slicing = _Slicing([len(each) for each in slices], [len(each.bag_keys) for each in slices], age)
        team.lead(Call.STEP, slicing)
        messages = [np.concatenate([*map(_bytes_of, _sent(each, magnitudes))]) for each in slices[1:]]
        team.swap_arrays(np.concatenate(messages), [0, *map(len, messages)], [0] * team.size)
        return self._run(slices[0], magnitudes, slicing)

    def _receive_slice(self, slicing: _Slicing) -> None:
        team, magnitudes = self._team, np.empty((len(self._features.inputs), 2))
        own = self._blank(slicing.events[team.rank], slicing.bag_keys[team.rank])
        columns, nothing = _sent(own, magnitudes), [0] * team.size
        received = team.swap_arrays(np.empty(0, np.uint8), nothing, [sum(c.nbytes for c in columns), *nothing[1:]])
        for column in columns:
            _bytes_of(column)[:], received = np.split(received, [column.nbytes])
        self._run(own, magnitudes, slicing)

    def _run(self, own: Batch, magnitudes: np.ndarray, slicing: _Slicing) -> np.ndarray:
        """Returns, on rank 0, the whole batch's scores."""
        team, replica, age = self._team, self._replica, slicing.age
        terms = replica.terms_of(own if len(own) else self._blank(1, len(self._features.multi_valued)), magnitudes)

        def write(plan: Plan[np.ndarray]) -> None:
            if age:
                plan.labels[:], plan.weights[:] = (own.labels, own.weights) if len(own) else (0, 0)
                plan.rates[:] = schedule.rates(replica.layout, age, sum(slicing.events))
                replica.seed_dropout(age.steps * team.size + team.rank)

        rule = AdmissionRule(replica.table.admit_after, age.events, age.patience) if age else None
        plan = self.step.plan(terms, not len(own), rule, write)
        ctr = team.to_host((self.step.learn if age else self.step.score)(plan))[: len(own)]
        nothing = [0] * team.size
        return team.swap_arrays(ctr, [len(ctr), *nothing[1:]], nothing if team.rank else slicing.events)

    def _blank(self, events: int, bag_keys: int) -> Batch:
        features, floats = self._features, partial(np.ones, dtype=np.float32)
        keys, scales = np.zeros((events, len(features.fields)), np.uint64), floats((events, len(features.scaled)))
        bags = np.ones((events, len(features.multi_valued)), np.int32), np.zeros(bag_keys, np.uint64)
        history = np.zeros((events, len(features.history), MOST_INPUTS), np.uint64) if features.history else None
        return replace(Batch(keys, scales, *bags, *(floats(events) for _ in range(5))), history_keys=history)


def _sent(batch: Batch, magnitudes: np.ndarray) -> list[np.ndarray]:
    columns = batch.keys, batch.scales, batch.bag_sizes, batch.bag_keys, batch.labels, batch.weights, batch.history_keys
    return [magnitudes, *(column for column in columns if column is not None)]


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
