"""The metrics of `cvr`."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import Metric

from onnstream.service.metrics.families import Families
from onnstream.stream.status import ConversionOutcome, ConversionStatus, ConversionTotals


def conversion_metrics(families: Families, status: ConversionStatus, totals: ConversionTotals) -> Iterator[Metric]:
    outcomes = dict.fromkeys(get_args(ConversionOutcome), 0) | totals.outcomes
    yield families.counter("messages", "Conversions, by what became of them.", outcomes, ("outcome",))
    recent, matured = status.recent, "of recent clicks whose window has closed, by their score at the click"
    for name, meaning, value in (
        ("logloss", f"Logloss {matured}.", recent.logloss),
        ("constant_logloss", "Logloss of the best constant prediction, on the same clicks.", recent.constant_logloss),
        ("predicted_cvr", f"Mean {matured}.", recent.predicted_ctr),
        ("observed_cvr", "The conversion rate of the same clicks.", recent.observed_ctr),
        ("calibration", f"Predicted over observed conversions {matured}.", recent.calibration),
        (
            "calibration_so_far",
            "Expected over observed conversions, in the parts of windows that have lately passed.",
            status.calibration_so_far,
        ),
        ("unfit", "1 while cvr is not fit to bid on, and is served as null.", status.unfit_because is not None),
        ("held", "1 while a warning keeps cvr as it was before a change.", bool(status.held_by)),
        ("lateness_seconds", "How long after its own time a conversion may still come.", status.lateness_seconds),
        (
            "learned_until_timestamp_seconds",
            "The event time up to which the clicks' outcomes have been learned.",
            status.learned_until,
        ),
        ("silent", "1 while clicks come and conversions don't.", status.is_silent),
        ("waiting_clicks", "Clicks whose window is open.", status.waiting_clicks),
        ("waiting_bytes", "The memory that waiting clicks take.", status.waiting_bytes),
        ("waiting_messages", "Conversions that have not found their click yet.", status.waiting_conversions),
        (
            "sampled_share",
            "The share of clicks that wait. Under 1, [conversions] memory_mb is full.",
            status.sampled_share,
        ),
    ):
        yield families.gauge(name, meaning, value)
    for name, meaning, value in (
        ("matured_clicks", "Weighted clicks whose window has closed.", totals.matured.weight),
        ("matured_observed", "Their conversions.", totals.matured.clicks),
        ("matured_predicted", "The sum of their scores at the click.", totals.matured.predicted_clicks),
        ("matured_loss", "The sum of their logloss.", totals.matured.loss),
        ("expected", "Conversions expected in all the parts of windows that have passed.", totals.expected_so_far),
        ("observed", "Conversions that came in those.", totals.observed_so_far),
    ):
        yield families.counter(name, meaning, value)
    for name, meaning, pairs in (
        ("rate_by_delay", "The share of clicks that convert within so many seconds.", status.rates_by_delay),
        ("share_by_delay", "The share of conversions that come within so many seconds.", status.shares_by_delay),
    ):
        yield families.gauge(name, meaning, {f"{delay:.10g}": share for delay, share in pairs}, ("seconds",))
