"""What the learner and every server both export: the model's quality, the store's totals and the holds."""

import time
from collections.abc import Callable, Iterator
from typing import get_args

import numpy as np
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from onnstream.model.encoding.values import REASONS
from onnstream.model.validation.metrics import CalibrationBin, Metrics, Sums
from onnstream.service.metrics.conversions import conversion_metrics
from onnstream.service.metrics.families import Families, of_model
from onnstream.service.metrics.values import value_metrics
from onnstream.stream.settings import WarningKind
from onnstream.stream.status import Check, Hold, JoinTotals, Status, Totals

_OF_FIELDS = "segment_shift", "field_missing", "field_unknown"
_OF_FEEDBACK = "feedback_unmatched", "id_reused"


class StatusCollector(Collector):
    def __init__(self, get_status: Callable[[], tuple[str, Status | None]], prefix: str) -> None:
        """`get_status` also gives the model's name."""
        self._get_status = get_status
        self._prefix = prefix

    def collect(self) -> Iterator[Metric]:
        # Zeros before the first status would make a long-lived counter seem to leap when it comes.
        name, status = self._get_status()
        return of_model(name, self._families(status) if status else ())

    def _families(self, status: Status) -> Iterator[Metric]:
        own, logged = Families(self._prefix), Families(f"{self._prefix}_logged")
        yield own.gauge("age_seconds", "Time since the learner took these figures.", max(0, time.time() - status.time))
        holds = {hold: hold in status.holds for hold in get_args(Hold)}
        yield own.gauge("hold", "1 while this reason keeps the served model still.", holds, ("reason",))
        yield _warnings(own, status)
        waiting = {check: check in status.waiting_checks for check in get_args(Check)}
        yield own.gauge("check_waiting", "1 while this check has too little traffic to judge by.", waiting, ("check",))
        yield from _recent(own, status.quality.recent, "recent events")
        yield from _sums(own, status.totals.scored, "events scored")
        if status.totals.logged.events:
            yield from _recent(logged, status.quality.logged_recent, "recent events, by their logged_ctr")
            yield from _sums(logged, status.totals.logged, "events that carry logged_ctr")
        yield from _calibration_curve(own, status.quality.calibration_curve)
        yield from value_metrics(own, status.quality.slices, status.pricing)
        yield from _totals(own, status.totals)
        if status.source.join:
            yield from _join(own, status.totals.join)
        if status.conversions:
            yield from conversion_metrics(
                Families(f"{self._prefix}_conversion"), status.conversions, status.totals.conversions
            )


def _warnings(families: Families, status: Status) -> Metric:
    quiet = [(kind, "", "ctr") for kind in ("rate_shift", "time_reversed", "rejected", *_OF_FEEDBACK)]
    quiet += [(kind, field, "ctr") for kind in _OF_FIELDS for field in status.fields]
    quiet += [(kind, "", "cvr") for kind in ("conversion_shift", *_OF_FEEDBACK) if status.conversions]
    standing = [(warning.kind, warning.field or "", warning.output) for warning in status.warnings]
    values = {labels: labels in standing for labels in (*quiet, *standing)}
    meaning = "1 while this warning about the traffic stands."
    return families.gauge("warning", meaning, values, ("kind", "field", "output"))


def _recent(families: Families, metrics: Metrics, events: str) -> Iterator[Metric]:
    for name, meaning, value in (
        ("logloss", "Logloss", metrics.logloss),
        ("constant_logloss", "Logloss of the best constant prediction", metrics.constant_logloss),
        ("normalized_entropy", "Logloss over that of the best constant prediction", metrics.normalized_entropy),
        ("auc", "Area under the ROC curve", metrics.auc),
        ("pearson_r", "Correlation of scores and labels", metrics.pearson_r),
        ("rmse", "Root mean squared error", metrics.rmse),
        ("predicted_ctr", "Mean score", metrics.predicted_ctr),
        ("observed_ctr", "Click rate", metrics.observed_ctr),
        ("calibration", "Predicted over observed clicks", metrics.calibration),
    ):
        yield families.gauge(name, f"{meaning}, on {events}.", value)


def _sums(families: Families, sums: Sums, events: str) -> Iterator[Metric]:
    for name, meaning, value in (
        ("events", "Count", sums.events),
        ("weight", "Summed weight", sums.weight),
        ("clicks", "Weighted clicks", sums.clicks),
        ("predicted_clicks", "Weighted sum of the scores", sums.predicted_clicks),
        ("loss", "Weighted sum of the logloss", sums.loss),
        ("squared_error", "Weighted sum of the squared error", sums.squared_error),
    ):
        yield families.counter(name, f"{meaning} of all {events}.", value)


def _calibration_curve(families: Families, curve: tuple[CalibrationBin, ...]) -> Iterator[Metric]:
    # Without exponents, labels sort as text in the order of their numbers.
    bins = {np.format_float_positional(each.upper, 3, fractional=False, trim="-"): each.sums for each in curve}
    for name, meaning in (("predicted_ctr", "Mean score"), ("observed_ctr", "Click rate"), ("weight", "Weight")):
        values = {upper: getattr(sums, name) for upper, sums in bins.items()}
        yield families.gauge(f"bin_{name}", f"{meaning} of recent events, by bin of scores.", values, ("upper",))


def _totals(families: Families, totals: Totals) -> Iterator[Metric]:
    rejected = dict.fromkeys(REASONS, 0) | totals.rejected
    yield families.counter("rejected", "Messages and events that could not be used.", rejected, ("reason",))
    yield families.counter("learned_events", "Events that the model learned from.", totals.learned_events)
    yield families.counter("skipped_events", "Events that the breaker or a rewind skipped.", totals.skipped_events)
    yield families.counter("breaker_trips", "Times that the breaker opened.", totals.breaker_trips)
    raised = dict.fromkeys(get_args(WarningKind), 0) | totals.warnings
    yield families.counter("warnings", "Warnings that were raised.", raised, ("kind",))
    yield families.counter("missing_values", "Events with no value for this field.", totals.missing_values, ("field",))
    yield families.counter("table_admissions", "IDs that were given a row.", totals.admitted_ids)
    yield families.counter("table_evictions", "IDs that lost their row to another.", totals.evicted_ids)


def _join(families: Families, join: JoinTotals) -> Iterator[Metric]:
    outcomes = {
        "matched": join.matched_clicks,
        "repeated": join.repeated_clicks,
        "late": join.late_clicks,
        "unmatched": join.unmatched_clicks,
    }
    yield families.counter("join_clicks", "Clicks, by what became of them.", outcomes, ("outcome",))
    yield families.counter(
        "join_reused_impressions", "Impressions left out, since their ID stands on many.", join.reused_impressions
    )
    yield families.histogram(
        "join_delay_seconds", "Time from an impression to its click.", join.delay_counts, join.delay_seconds_sum
    )
