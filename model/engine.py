"""Where a model's rows and layers live, and its steps run: on one device here, and on several in `ranks`."""

import logging
from typing import NamedTuple, Protocol

import numba
import numpy as np
import torch

from onnstream.model.batch import Batch
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.kernels.threads import default_threads, use_threads
from onnstream.model.network.layout import Layout
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings
from onnstream.model.snapshot.carry_over import carry_over
from onnstream.model.snapshot.sharing import share_of
from onnstream.model.state import Arrays, ModelSnapshot
from onnstream.model.step import devices, schedule
from onnstream.model.step.backends.cpu import CpuBackend
from onnstream.model.step.dense import Dense
from onnstream.model.step.narrow.runner import ThreadRunner
from onnstream.model.step.narrow.step import NarrowStep, is_narrow
from onnstream.model.step.passes import AutogradPass, DirectPass
from onnstream.model.step.runners import GraphRunner, Scores, WaitingRunner
from onnstream.model.step.step import Step
from onnstream.model.table.plan import Plan, PlanSize, as_numpy
from onnstream.model.table.table import IdTable, Table
from onnstream.model.table.terms import Terms, terms_of

log = logging.getLogger(__name__)


class Design(NamedTuple):
    features: FeatureSettings
    model: ModelSettings
    table: TableSettings
    step: StepSettings


class Engine(Protocol):
    """`magnitudes` are the scaled fields' units, as `terms_of` takes them."""

    device_name: str
    steps_in_flight: int  # whose scores have not arrived when `learn` returns
    grown_batch_size: int

    @property
    def table(self) -> Table: ...

    @property
    def step(self) -> Step: ...

    def learn(self, batch: Batch, magnitudes: np.ndarray, age: schedule.Age) -> Scores: ...

    def score(self, batch: Batch, magnitudes: np.ndarray) -> np.ndarray: ...

    def restore(self, checkpoint: ModelSnapshot) -> dict[str, Arrays]:
        """Returns the parts, fitted to this model's fields. A refusal changes nothing."""


class Replica:
    """What one device holds: the layers, a table, and the kernels that work on them."""

    def __init__(self, design: Design, *, is_alone: bool = False) -> None:
        self._features, settings = design.features, design.step
        self.layout = layout = Layout(design.features.inputs, design.model)
        self.device = device = devices.choose_device(settings)
        gains = devices.has_native_bfloat16(device) and not (device.type == "cpu" and is_narrow(layout))
        self.in_bfloat16 = gains if settings.precision == "auto" else settings.precision == "bfloat16"
        self.backend = devices.choose_backend(layout, settings, device)
        self.is_direct = settings.kernels == "fused" and layout.is_fusable and not layout.trains_otherwise
        is_in_kernels = isinstance(self.backend, CpuBackend) and self.is_direct and not self.in_bfloat16
        self.is_one_kernel = is_alone and is_in_kernels and is_narrow(layout)
        threads = settings.threads or default_threads()
        use_threads(1 if self.is_one_kernel else threads)  # a pool's threads would spin on the step's own core
        self._pool_threads = numba.get_num_threads()
        self.threads = min(threads, 2) if self.is_one_kernel else self._pool_threads
        self.table, self.dense = IdTable(layout, design.table, device), Dense(layout, device)
        self.passes = (DirectPass if self.is_direct else AutogradPass)(
            layout, self.backend, self.dense, torch.bfloat16 if self.in_bfloat16 else torch.float32
        )
        precision = "bfloat16" if self.in_bfloat16 else "float32"
        log.info("learning on %s in %s, with %d CPU thread(s)", devices.name_of(device), precision, self.threads)

    def terms_of(self, batch: Batch, magnitudes: np.ndarray) -> Terms:
        numba.set_num_threads(self._pool_threads)  # Numba keeps this for each calling thread
        return terms_of(batch, magnitudes)

    def seed_dropout(self, draw: int) -> None:
        if isinstance(self.passes, AutogradPass):
            self.passes.random.manual_seed(self.layout.settings.seed + draw)

    def fitted(self, checkpoint: ModelSnapshot, rank: int = 0, ranks: int = 1) -> dict[str, Arrays]:
        """One rank's share, with fields added or retired as the configuration now has them."""
        parts = carry_over(share_of(checkpoint, rank, ranks), self._features, self.layout)
        self.table.require_room(len(parts["rows"]["keys"]))
        return parts


class OneDevice:
    """Whoever reads the table or the layers first waits for the steps that are on their way."""

    def __init__(self, design: Design) -> None:
        self._replica = replica = Replica(design, is_alone=True)
        device, layout, settings, rows = replica.device, replica.layout, design.step, replica.table.rows
        self._step = step = Step(replica.backend, rows, replica.dense, replica.passes, layout)
        pooled_fields = len(layout.fields) - len(design.features.categorical) - len(design.features.numeric)
        self._narrow = NarrowStep(step, rows, layout, pooled_fields) if replica.is_one_kernel else None
        self.grown_batch_size = schedule.grown_batch_size(design.model, settings, is_wide=device.type == "cuda")
        self._waiting, usual_events = WaitingRunner(device, step.learn), settings.batch_size or self.grown_batch_size
        self._runner: WaitingRunner | GraphRunner | ThreadRunner = self._waiting
        if self._narrow:
            self._runner = ThreadRunner(self._narrow, usual_events, has_second_core=replica.threads > 1)
        elif replica.is_direct and device.type == "cuda":
            self._runner = GraphRunner(device, step.learn, usual_events)
        self.device_name, self.steps_in_flight = devices.name_of(device), self._runner.steps_in_flight

    @property
    def table(self) -> IdTable:
        self._catch_up()
        return self._replica.table

    @property
    def step(self) -> Step:
        self._catch_up()
        return self._step

    def _catch_up(self) -> None:
        if isinstance(self._runner, ThreadRunner):  # a GPU's stream keeps that order by itself
            self._runner.finish()

    def learn(self, batch: Batch, magnitudes: np.ndarray, age: schedule.Age) -> Scores:
        terms = self._replica.terms_of(batch, magnitudes)
        self._replica.seed_dropout(age.steps)

        def write(plan: Plan[np.ndarray]) -> None:
            plan.labels[: len(batch)], plan.weights[: len(batch)] = batch.labels, batch.weights
            plan.rates[:] = schedule.rates(self._replica.layout, age, len(batch))
            self._replica.table.plan_learning(terms, plan, age.events, age.patience)

        return self._runner.run(PlanSize.of(terms), write)

    def score(self, batch: Batch, magnitudes: np.ndarray) -> np.ndarray:
        terms = self._replica.terms_of(batch, magnitudes)
        plan = self._waiting.plan(PlanSize.of(terms), lambda plan: self.table.plan_scoring(terms, plan))
        return self._narrow.score(as_numpy(plan)) if self._narrow else self.step.score(plan).cpu().numpy()

    def restore(self, checkpoint: ModelSnapshot) -> dict[str, Arrays]:
        parts = self._replica.fitted(checkpoint)
        self.table.restore(parts["rows"], parts["learner"])
        self.step.restore(parts["dense"], parts["learner"])
        return parts
