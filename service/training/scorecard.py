"""What a run over files measures of each event's first score."""

import math

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.validation.metrics import Metrics, Quality
from onnstream.model.validation.pricing import Pricing
from onnstream.model.validation.progressive import Validation
from onnstream.model.validation.slices import Slices
from onnstream.service.training.curve import Curve
from onnstream.stream.settings import MOST_MONITORED_VALUES, MonitorSettings

_EVENTS_AT_ONCE = 4096


class Scorecard:
    """The curves follow every event. The metrics and the `measured` curves cover those from `measured_from` on."""

    def __init__(self, measured_from: int, monitor: MonitorSettings, *, has_values: bool) -> None:
        """A click whose window has closed no longer `has_values` of the monitored fields."""
        self.curve, self.logged_curve = Curve(), Curve()
        self.measured, self.logged_measured = Curve(), Curve()
        self._measured_from = measured_from
        # No series is exported from here, so there is room for values that have come and gone too.
        slices = Slices(monitor.fields * has_values, MOST_MONITORED_VALUES, spans=[math.inf])
        self._validation = Validation(monitor.recent_events, slices, monitor.least_clicks)
        self._waiting: list[tuple[Batch, np.ndarray]] = []
        self._waiting_events = 0

    def record(self, batch: Batch, ctr: np.ndarray) -> None:
        self._waiting.append((batch, ctr))
        self._waiting_events += len(batch)
        if self._waiting_events >= _EVENTS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        batches, scores = zip(*self._waiting, strict=True)
        batch, ctr = Batch.concat(batches), np.concatenate(scores)
        self._waiting, self._waiting_events = [], 0
        unmeasured = max(0, self._measured_from - self.curve.events)
        _extend(self.curve, self.logged_curve, batch, ctr)
        if unmeasured < len(batch):
            _extend(self.measured, self.logged_measured, batch[unmeasured:], ctr[unmeasured:])
            self._validation.record(batch[unmeasured:], ctr[unmeasured:])

    def quality(self) -> Quality:
        return self._validation.quality()

    def pricing(self) -> Pricing:
        """Over all that was measured."""
        return self._validation.slices().pricing()


def _extend(ours: Curve, logged: Curve, batch: Batch, ctr: np.ndarray) -> None:
    ours.record(batch.labels, batch.weights, ctr, batch.impressions)
    logged.record(batch.labels, batch.weights, batch.logged_ctr)


def headline(metrics: Metrics) -> dict[str, float | None]:
    """The five metrics of the papers' tables, under their names in `--json`."""
    return {name: getattr(metrics, name) for name in ("logloss", "auc", "pearson_r", "rmse", "calibration")}
