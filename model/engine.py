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
from onnstream.model.step.narrow import NarrowStep, is_narrow
from onnstream.model.step.passes import AutogradPass, DirectPass
from onnstream.model.step.runners import GraphRunner, Scores, WaitingRunner
from onnstream.model.step.step import Step
from onnstream.model.table.plan import Plan, PlanSize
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

    def __init__(self, design: Design) -> None:
        self._features, settings = design.features, design.step
        self.layout = layout = Layout(design.features.inputs, design.model)
        self.device = device = devices.choose_device(settings)
        use_threads(settings.threads or default_threads())
        self._threads = numba.get_num_threads()
        gains = devices.has_native_bfloat16(device) and not (device.type == "cpu" and is_narrow(layout))
        self.in_bfloat16 = gains if settings.precision == "auto" else settings.precision == "bfloat16"
        self.backend = devices.choose_backend(layout, settings, device)
        self.table, self.dense = IdTable(layout, design.table, device), Dense(layout, device)
        self.is_direct = settings.kernels == "fused" and layout.is_fusable and not layout.trains_otherwise
        self.passes = (DirectPass if self.is_direct else AutogradPass)(
            layout, self.backend, self.dense, torch.bfloat16 if self.in_bfloat16 else torch.float32
        )
        precision = "bfloat16" if self.in_bfloat16 else "float32"
        log.info("learning on %s in %s, with %d CPU thread(s)", devices.name_of(device), precision, self._threads)

    def terms_of(self, batch: Batch, magnitudes: np.ndarray) -> Terms:
        numba.set_num_threads(self._threads)  # Numba keeps this for each calling thread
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
    def __init__(self, design: Design) -> None:
        self._replica = replica = Replica(design)
        device, layout, settings = replica.device, replica.layout, design.step
        is_in_kernels = isinstance(replica.backend, CpuBackend) and replica.is_direct and not replica.in_bfloat16
        step_type = NarrowStep if is_in_kernels and is_narrow(layout) else Step
        self.table = replica.table
        self.step = step_type(replica.backend, self.table.rows, replica.dense, replica.passes, layout)
        self.grown_batch_size = schedule.grown_batch_size(design.model, settings, is_wide=device.type == "cuda")
        self._waiting = WaitingRunner(device, self.step.learn)
        self._runner: WaitingRunner | GraphRunner = self._waiting
        if replica.is_direct and device.type == "cuda":
            self._runner = GraphRunner(device, self.step.learn, settings.batch_size or self.grown_batch_size)
        self.device_name, self.steps_in_flight = devices.name_of(device), self._runner.steps_in_flight

    def learn(self, batch: Batch, magnitudes: np.ndarray, age: schedule.Age) -> Scores:
        terms = self._replica.terms_of(batch, magnitudes)
        self._replica.seed_dropout(age.steps)

        def write(plan: Plan[np.ndarray]) -> None:
            plan.labels[: len(batch)], plan.weights[: len(batch)] = batch.labels, batch.weights
            plan.rates[:] = schedule.rates(self._replica.layout, age, len(batch))
            self.table.plan_learning(terms, plan, age.events, age.patience)

        return self._runner.run(PlanSize.of(terms), write)

    def score(self, batch: Batch, magnitudes: np.ndarray) -> np.ndarray:
        terms = self._replica.terms_of(batch, magnitudes)
        plan = self._waiting.plan(PlanSize.of(terms), lambda plan: self.table.plan_scoring(terms, plan))
        return self.step.score(plan).cpu().numpy()

    def restore(self, checkpoint: ModelSnapshot) -> dict[str, Arrays]:
        parts = self._replica.fitted(checkpoint)
        self.table.restore(parts["rows"], parts["learner"])
        self.step.restore(parts["dense"], parts["learner"])
        return parts
