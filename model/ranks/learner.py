"""The ranks behind the learner's interface. Rank 0 is called like any learner, and the others join each call."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch

from onnstream.model.batch import Batch
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import ConfigError, Failure
from onnstream.model.learner import Learner, RankStats
from onnstream.model.ranks.exchange import SharedStep
from onnstream.model.ranks.team import Team
from onnstream.model.settings import ConversionModelSettings, ModelSettings, StepSettings, TableSettings
from onnstream.model.snapshot.sharing import owners_of_keys, share_of
from onnstream.model.state import Arrays, ExportKind, ModelSnapshot, Shelf, part_of_rank
from onnstream.model.step import schedule
from onnstream.model.step.backends.interface import Backend
from onnstream.model.step.passes import AutogradPass
from onnstream.model.step.runners import Scores
from onnstream.model.table.plan import Plan
from onnstream.model.table.table import TableStats
from onnstream.model.table.terms import Terms, note_magnitudes, terms_of

Result = TypeVar("Result")
# An order's first number. The next is the events of a batch, and then come the keys in each slice's lists.
_STOP, _START, _CALL, _SCORE, _LEARN = range(5)


def follow(team: Team) -> None:
    """The life of every rank but the first."""
    order, learner = np.zeros(3 + team.size, np.int64), None
    shelving = threading.Thread(target=_shelve_for_ever, args=(team, lambda: learner), name="snapshots", daemon=True)
    shelving.start()
    while team.announce(order)[0] != _STOP:
        if order[0] == _START:
            learner = None  # first, so that two tables are never in memory
            with suppress(Failure):  # rank 0 reports it
                learner = _agreed(team, partial(RankLearner, team, *team.tell()))
        elif learner and order[0] == _CALL:
            name, arguments = team.tell()
            with suppress(Failure):
                getattr(learner, name)(*arguments)
        elif learner:
            learner.take_slice(order, None)
    shelving.join()


def _shelve_for_ever(team: Team, get_learner: Callable[[], "RankLearner | None"]) -> None:
    while shelf := team.tell(saving=True):
        learner = get_learner()
        assert learner
        parts, learner.exported = learner.exported, {}
        try:
            files = {part: shelf(part, arrays) for part, arrays in parts.items()}
        except Failure as failure:
            team.collect(failure, saving=True)
        else:
            team.collect(files, saving=True)
        del parts, learner


def dismiss(team: Team) -> None:
    with team.saving_turn:
        team.tell(None, saving=True)
    _order(team, _STOP)


def start_learner(
    team: Team,
    features: FeatureSettings,
    model: ModelSettings,
    table: TableSettings,
    step: StepSettings,
    conversions: ConversionModelSettings | None = None,
) -> "RankLearner":
    """On rank 0. The others take its settings, whatever their own files say."""
    if model.norm == "batch":
        raise ConfigError(
            '[model] norm = "batch" needs the whole batch in one place. Set it to "none", or use one device'
        )
    _order(team, _START)
    team.tell((features, model, table, step))
    return _agreed(team, partial(RankLearner, team, features, model, table, step, conversions))


def _order(team: Team, *numbers: int) -> np.ndarray:
    order = np.zeros(3 + team.size, np.int64)
    order[: len(numbers)] = numbers
    return team.announce(order)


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


class RankLearner(Learner):
    _step: SharedStep

    def __init__(self, team: Team, *settings: Any) -> None:
        self._team = team
        super().__init__(*settings)
        self.steps_in_flight = 0
        self.device_name = f"{team.size} ranks of {self.device_name}"
        self.exported: dict[str, Arrays] = {}  # until the snapshot's folder is known
        self._ranks: list[RankStats] = []

    def _is_wide(self, device: torch.device) -> bool:
        return True

    def _new_step(self, backend: Backend) -> SharedStep:
        return SharedStep(self._team, backend, self._table, self._dense, self._passes, self._layout)

    def learn(self, batch: Batch) -> Scores:
        if not len(batch):
            return Scores(torch.empty(0))
        ctr = self._share_out(_LEARN, batch)
        note_magnitudes(batch, self._magnitudes)
        self._recent.add(batch, self._steps)
        return Scores(torch.from_numpy(ctr))

    def _score(self, batch: Batch) -> np.ndarray:
        return self._share_out(_SCORE, batch)

    def _share_out(self, action: int, batch: Batch) -> np.ndarray:
        slices = [batch[start:end] for start, end in pairwise(self._bounds(len(batch)))]
        clicks = int(np.count_nonzero(batch.labels)) if action == _LEARN else 0
        order = _order(self._team, action, len(batch), clicks, *(len(each.bag_keys) for each in slices))
        return self.take_slice(order, slices)

    def _bounds(self, events: int) -> list[int]:
        return [-(-rank * events // self._team.size) for rank in range(self._team.size + 1)]

    def take_slice(self, order: np.ndarray, slices: list[Batch] | None) -> np.ndarray:
        """Returns, on rank 0, the whole batch's scores."""
        team, (action, events, clicks, *bag_keys) = self._team, order.tolist()
        counts = np.diff(self._bounds(events)).tolist()
        own = self._receive(slices, counts[team.rank], bag_keys[team.rank])
        terms, _ = self._prepare(own if len(own) else self._blank(1, len(self.features.multi_valued)))
        if action == _LEARN:
            self.events, self._steps = self.events + events, self._steps + 1
            self._clicks.add(events, clicks)
            if isinstance(self._passes, AutogradPass):
                self._passes.random.manual_seed(self.settings.seed + self._steps * team.size + team.rank)

        def write(plan: Plan[np.ndarray]) -> None:
            plan.labels[:], plan.weights[:] = (own.labels, own.weights) if len(own) else (0, 0)
            plan.rates[:] = schedule.rates(self._layout, max(self._steps, 1), events, self._clicks.share)

        plan = self._step.plan(terms, not len(own), self.events if action == _LEARN else None, write)
        ctr = (self._step.learn if action == _LEARN else self._step.score)(plan)[: len(own)].cpu().numpy()
        nothing = [0] * team.size
        return team.swap_arrays(ctr, [len(ctr), *nothing[1:]], nothing if team.rank else counts)

    def _receive(self, slices: list[Batch] | None, events: int, bag_keys: int) -> Batch:
        """This rank's slice. It also takes rank 0's units of the scaled fields."""
        team = self._team
        own = slices[0] if slices else self._blank(events, bag_keys)
        targets = [] if slices else [self._magnitudes, *_sent_columns(own)]
        messages = [[self._magnitudes, *_sent_columns(each)] for each in (slices or [])[1:]]
        sizes = [0, *(sum(column.nbytes for column in each) for each in messages)] if slices else [0] * team.size
        sent = np.concatenate([np.empty(0, np.uint8), *(_bytes_of(column) for each in messages for column in each)])
        received = team.swap_arrays(sent, sizes, [sum(column.nbytes for column in targets)] + [0] * (team.size - 1))
        for column in targets:
            _bytes_of(column)[:], received = np.split(received, [column.nbytes])
        return own

    def _blank(self, events: int, bag_keys: int) -> Batch:
        features, floats = self.features, partial(np.ones, dtype=np.float32)
        keys, scales = np.zeros((events, len(features.fields)), np.uint64), floats((events, len(features.scaled)))
        bags = np.ones((events, len(features.multi_valued)), np.int32), np.zeros(bag_keys, np.uint64)
        return Batch(keys, scales, *bags, *(floats(events) for _ in range(5)))

    def _with_the_others(self, name: str, *arguments: Any) -> None:
        if not self._team.rank:
            _order(self._team, _CALL)
            self._team.tell((name, arguments))

    def table_stats(self) -> TableStats:
        self._with_the_others("table_stats")
        tables, waits = zip(*self._team.collect((self._table.stats(), self._team.waiting_seconds)), strict=True)
        self._ranks = [RankStats(table.ids, table.capacity, wait) for table, wait in zip(tables, waits, strict=True)]
        return TableStats(*map(sum, zip(*tables, strict=True)))

    def rank_stats(self) -> list[RankStats]:
        return self._ranks

    def is_finite(self) -> bool:
        self._with_the_others("is_finite")
        return all(self._team.collect(super().is_finite()))

    def _average_rows(self) -> np.ndarray:
        sample = self._recent.batch()
        return self.add_up_rows(terms_of(sample, self._magnitudes)) if sample else self._table.average_rows(None)

    def add_up_rows(self, terms: Terms) -> np.ndarray:
        self._with_the_others("add_up_rows", terms)
        is_own = owners_of_keys(terms.keys, self._team.size) == self._team.rank
        return np.sum(self._team.collect(self._table.average_rows(terms, is_own)), axis=0)

    def export(self, kind: ExportKind) -> ModelSnapshot:
        self._with_the_others("export_own_rows", kind)
        # The others copy their rows meanwhile, and have done so once they take part in the next call.
        snapshot = replace(super().export(kind), write_elsewhere=self._write_elsewhere)
        self.table_stats()
        return snapshot

    def export_own_rows(self, kind: ExportKind) -> None:
        parts = {"rows": self._table.export_rows(self.events, changed_only=kind == "delta")}
        parts |= {"learner": self._table.export_learner_state()} if kind == "checkpoint" else {}
        self.exported = {part_of_rank(part, self._team.rank): arrays for part, arrays in parts.items()}

    def _write_elsewhere(self, shelf: Shelf) -> Callable[[], dict[str, Any]]:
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

    def restore(self, checkpoint: ModelSnapshot) -> None:
        """Each rank reads its own share from the store, and takes from rank 0 what they all hold."""
        team = self._team
        self._with_the_others("restore", checkpoint)
        share = _agreed(team, lambda: self._fitted(share_of(checkpoint, team.rank, team.size)))
        names = {*self._learning_state(), "counts"} & share.parts["learner"].keys()
        shared, state = team.tell(
            team.rank or (share.parts["rows"]["shared"], {name: share.parts["learner"][name] for name in names})
        )
        share.parts["rows"]["shared"] = shared
        share.parts["learner"].update(state)
        self._take_up(share)


def _sent_columns(batch: Batch) -> list[np.ndarray]:
    return [batch.keys, batch.scales, batch.bag_sizes, batch.bag_keys, batch.labels, batch.weights]


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
