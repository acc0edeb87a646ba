"""A model that learns: `score(batch)` and `learn(batch)`, and its state for the store."""

import logging
from typing import NamedTuple

import numba
import numpy as np
import torch

from onnstream.model.batch import Batch
from onnstream.model.conversions.learner import ConversionLearner
from onnstream.model.conversions.served import sample_of
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import ConfigError
from onnstream.model.kernels.threads import default_threads, use_threads
from onnstream.model.network.layout import Layout
from onnstream.model.settings import ConversionModelSettings, ModelSettings, StepSettings, TableSettings
from onnstream.model.snapshot.carry_over import carry_over
from onnstream.model.snapshot.definition import define, read_definition
from onnstream.model.snapshot.recent import RecentEvents
from onnstream.model.snapshot.sharing import share_of
from onnstream.model.snapshot.stored_settings import require_same
from onnstream.model.state import CVR, CVR_LEARNER, LEVEL_OFFSET, Arrays, ExportKind, ModelSnapshot
from onnstream.model.step import devices, schedule
from onnstream.model.step.backends.cpu import CpuBackend
from onnstream.model.step.backends.interface import Backend
from onnstream.model.step.dense import Dense
from onnstream.model.step.narrow import NarrowStep, is_narrow
from onnstream.model.step.passes import AutogradPass, DirectPass
from onnstream.model.step.runners import GraphRunner, Scores, WaitingRunner
from onnstream.model.step.step import Step
from onnstream.model.table.plan import Plan, PlanSize
from onnstream.model.table.table import IdTable, TableStats
from onnstream.model.table.terms import Terms, note_magnitudes, terms_of
from onnstream.model.validation.importance import Importance, importance_of

log = logging.getLogger(__name__)

SCORING_EVENTS = 4096


class RankStats(NamedTuple):
    ids: int
    capacity: int
    waiting_seconds: float  # for the other ranks, and for what they send


class Learner:
    def __init__(
        self,
        features: FeatureSettings,
        model: ModelSettings,
        table: TableSettings,
        step: StepSettings,
        conversions: ConversionModelSettings | None = None,
    ) -> None:
        self.features, self.settings = features, model
        self.conversions = ConversionLearner(conversions, len(features.fields), model.seed) if conversions else None
        self.events = 0
        self.restored_offset = 0.0  # of the checkpoint's level
        self._steps, self._clicks = 0, schedule.ClickShare()
        self._table_settings, self._batch_size = table, step.batch_size
        self._layout = layout = Layout(features.fields, model)
        self._definition = define(features, layout, conversions)

        device = devices.choose_device(step)
        use_threads(step.threads or default_threads())
        self._threads = numba.get_num_threads()
        gains_by_bfloat16 = devices.has_native_bfloat16(device) and not (device.type == "cpu" and is_narrow(layout))
        bfloat16 = self._in_bfloat16 = gains_by_bfloat16 if step.precision == "auto" else step.precision == "bfloat16"
        backend = devices.choose_backend(layout, step, device)
        self._table, self._dense = IdTable(layout, table, device), Dense(layout, device)
        self._magnitudes, self._recent = np.zeros((len(layout.fields), 2)), RecentEvents()
        is_direct = step.kernels == "fused" and layout.is_fusable and not layout.trains_otherwise
        self._passes = (DirectPass if is_direct else AutogradPass)(
            layout, backend, self._dense, torch.bfloat16 if bfloat16 else torch.float32
        )
        self._step = self._new_step(backend)
        self._grown_batch = step.max_batch_size or schedule.grown_batch_size(model, is_wide=self._is_wide(device))
        self._waiting = WaitingRunner(device, self._step.learn)
        self._runner: WaitingRunner | GraphRunner = self._waiting
        if is_direct and device.type == "cuda":
            self._runner = GraphRunner(device, self._step.learn, step.batch_size or self._grown_batch)
        self.steps_in_flight = self._runner.steps_in_flight
        self.device_name = devices.name_of(device)
        precision = "bfloat16" if bfloat16 else "float32"
        log.info("learning on %s in %s, with %d CPU thread(s)", self.device_name, precision, self._threads)

    def _is_wide(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def _new_step(self, backend: Backend) -> Step:
        is_direct_on_cpu = isinstance(backend, CpuBackend) and isinstance(self._passes, DirectPass)
        if is_direct_on_cpu and is_narrow(self._layout) and not self._in_bfloat16:
            return NarrowStep(backend, self._table.rows, self._dense, self._passes, self._layout)
        return Step(backend, self._table.rows, self._dense, self._passes, self._layout)

    def next_batch_size(self) -> int:
        return self._batch_size or schedule.batch_size(self.settings, self.events, self._grown_batch)

    def score(self, batch: Batch) -> np.ndarray:
        """Changes nothing."""
        pieces = [self._score(batch[start : start + SCORING_EVENTS]) for start in range(0, len(batch), SCORING_EVENTS)]
        return np.concatenate([np.empty(0, np.float32), *pieces])

    def learn(self, batch: Batch) -> Scores:
        """Returns the scores from before the update."""
        if not len(batch):
            return Scores(torch.empty(0))
        terms, size = self._prepare(batch)
        self.events += len(batch)
        self._steps += 1
        self._clicks.add(len(batch), int(np.count_nonzero(batch.labels)))
        note_magnitudes(batch, self._magnitudes)
        self._recent.add(batch, self._steps)
        if isinstance(self._passes, AutogradPass):
            self._passes.random.manual_seed(self.settings.seed + self._steps)

        def write(plan: Plan[np.ndarray]) -> None:
            plan.labels[: len(batch)], plan.weights[: len(batch)] = batch.labels, batch.weights
            plan.rates[:] = schedule.rates(self._layout, self._steps, len(batch), self._clicks.share)
            self._table.plan_learning(terms, plan, self.events)

        return self._runner.run(size, write)

    def remember(self, batch: Batch) -> None:
        """In place of `learn` where every event is a click: an explanation's baseline needs a sample of them."""
        self._steps += 1
        note_magnitudes(batch, self._magnitudes)
        self._recent.add(batch, self._steps)

    def importance(self, batch: Batch) -> Importance:
        return importance_of(self._layout.fields, batch, self.score)

    def _prepare(self, batch: Batch) -> tuple[Terms, PlanSize]:
        numba.set_num_threads(self._threads)  # Numba keeps this for each calling thread
        terms = terms_of(batch, self._magnitudes)
        return terms, PlanSize(len(batch), len(self._layout.fields), len(terms.keys))

    def _score(self, batch: Batch) -> np.ndarray:
        terms, size = self._prepare(batch)
        plan = self._waiting.plan(size, lambda plan: self._table.plan_scoring(terms, plan))
        return self._step.score(plan).cpu().numpy()

    def _served_state(self) -> dict[str, torch.Tensor]:
        return self._dense.network.state_dict() | {"magnitudes": torch.from_numpy(self._magnitudes)}

    def _learning_state(self) -> dict[str, torch.Tensor]:
        return (
            self._dense.optimizer_state()
            | {
                "level_precision": self._step.level_precision,
                "skipped": self._step.skipped,
                "click_share": torch.from_numpy(self._clicks.counts),
            }
            | ({"upsets": self._step.upsets.state} if self._step.upsets else {})
        )

    @property
    def skipped_steps(self) -> int:
        return int(self._step.skipped)

    @property
    def size_bytes(self) -> int:
        """Of the weights that a server needs."""
        rows = self.table_stats().ids * self._layout.width * np.dtype(self._table_settings.served_rows).itemsize
        return rows + 4 * (len(self._dense.weights) + len(self._layout.fields) * self._layout.width)

    def table_stats(self) -> TableStats:
        return self._table.stats()

    def rank_stats(self) -> list[RankStats]:
        """As of the last `table_stats`, where there are several ranks."""
        return []

    def is_finite(self) -> bool:
        """Of the click model's dense weights, and of its rows that changed since the last export."""
        return all(tensor.isfinite().all() for tensor in self._served_state().values()) and self._table.is_finite()

    def export(self, kind: ExportKind) -> ModelSnapshot:
        """A copy. A delta holds the rows that changed since the last export of any kind."""
        parts = {
            "dense": _to_arrays(self._served_state()),
            "rows": self._table.export_rows(self.events, changed_only=kind == "delta"),
        }
        if kind == "checkpoint":
            counts = {"counts": np.array([self.events, self._steps])}
            parts["learner"] = counts | _to_arrays(self._learning_state()) | self._table.export_learner_state()
            parts["learner"] |= self._recent.state()
        parts["dense"]["average_rows"] = self._average_rows()
        if self.conversions:
            own = self.conversions.export(kind)
            parts[CVR] = own["dense"] | own["rows"] | sample_of(self._recent.batch())
            parts |= {CVR_LEARNER: own["learner"]} if kind == "checkpoint" else {}
        return ModelSnapshot(self._definition, parts)

    def _average_rows(self) -> np.ndarray:
        """Each field's embedding, averaged over a sample of recent events: the baseline of an explanation."""
        sample = self._recent.batch()
        return self._table.average_rows(terms_of(sample, self._magnitudes) if sample else None)

    def restore(self, checkpoint: ModelSnapshot) -> None:
        """Goes on from a checkpoint, with fields added or retired as the configuration now has them."""
        self._take_up(self._fitted(share_of(checkpoint, 0, 1)))

    def _fitted(self, share: ModelSnapshot) -> ModelSnapshot:
        """Changes nothing, and refuses what cannot be taken up."""
        parts = carry_over(share, self.features, self._layout)
        if self.conversions and (stored := share.definition.get("conversions")):
            window = self.conversions.settings.window_seconds
            require_same("[conversions] window_seconds", stored["window_seconds"], window)
        ids = len(parts["rows"]["keys"])
        if ids > self._table.capacity:
            needed = ((ids + len(self._layout.fields)) * self._layout.bytes_per_id >> 20) + 1
            raise ConfigError(
                f"[table] memory_mb = {self._table_settings.memory_mb} cannot hold the checkpoint's {ids:,} IDs: "
                f"give it {needed} or more"
            )
        return ModelSnapshot(share.definition, parts)

    def _take_up(self, checkpoint: ModelSnapshot) -> None:
        parts = checkpoint.parts
        self._table.restore(parts["rows"], parts["learner"])
        _load(self._served_state(), parts["dense"])
        lacking_before = {"upsets": np.zeros(2, np.float32), "click_share": self._clicks.counts}
        _load(self._learning_state(), lacking_before | parts["learner"])
        self.restored_offset = float(parts["dense"].get(LEVEL_OFFSET, [0.0])[0])
        self.events, self._steps = parts["learner"]["counts"].tolist()
        if read_definition(checkpoint.definition)[0].fields == self.features.fields:
            self._recent.restore(parts["learner"])
        if self.conversions and CVR in parts:
            self.conversions.restore({"dense": parts[CVR], "rows": parts[CVR], "learner": parts[CVR_LEARNER]})


def _to_arrays(tensors: dict[str, torch.Tensor]) -> Arrays:
    return {name: np.atleast_1d(tensor.to("cpu", copy=True).numpy()) for name, tensor in tensors.items()}


def _load(tensors: dict[str, torch.Tensor], arrays: Arrays) -> None:
    """In place, since CUDA graphs hold the tensors' addresses."""
    for name, tensor in tensors.items():
        tensor.copy_(torch.tensor(arrays[name]).view(tensor.shape))
