"""What `train` prints."""

import logging
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from model.validation.metrics import Quality
from service.training.scorecard import headline
from service.training.tables import SILENT_CONVERSIONS, aligned, conversion_lines, delay_rows, quality_rows
from service.training.trial import Trial

log = logging.getLogger(__name__)


def summary(trial: Trial) -> str:
    rate = (
        f", {trial.events_per_second:,.0f} a second on {trial.learner.device_name}" if trial.events_per_second else ""
    )
    skipped = f", {trial.skipped:,} skipped by the breaker" if trial.skipped else ""
    return f"{trial.events:,} events, {trial.rejected:,} rejected{skipped}{rate}."


def as_text(trial: Trial) -> str:
    rows = quality_rows(trial.card.quality(), is_holdout=trial.plan.holdout_from is not None)
    warnings = "".join(f"\n\nWARNING {warning.kind}: {warning.message}." for warning in trial.warnings)
    parts = [summary(trial), *[aligned(rows)] * trial.has_clicks]
    if trial.conversions:
        status, totals = trial.conversions.status(), trial.conversions.totals()
        matured = quality_rows(trial.conversion_card.quality(), is_holdout=False)
        parts += ["\n".join(conversion_lines(status, totals)), *[aligned(matured)] * (len(matured) > 1)]
        parts += [aligned(delay_rows(status))] * bool(status.rates_by_delay)
        warnings += f"\n\nWARNING conversions_silent: {SILENT_CONVERSIONS}" * status.is_silent
    return "\n\n".join(parts) + warnings


def as_json(trial: Trial) -> dict[str, Any]:
    quality = trial.card.quality() if trial.has_clicks else Quality()
    logged = quality.logged_lifetime
    return {
        "events": trial.events,
        "rejected": trial.rejected,
        "skipped": trial.skipped,
        "warnings": msgspec.to_builtins(trial.warnings),
        "events_per_second": trial.events_per_second,
        **headline(quality.lifetime),
        "measured_events": round(quality.lifetime.events),
        "logged_ctr": {"measured_events": round(logged.events), **headline(logged)} if logged.events else None,
    } | ({"conversions": conversions_as_json(trial)} if trial.conversions else {})


def conversions_as_json(trial: Trial) -> dict[str, Any]:
    assert trial.conversions
    status, matured = trial.conversions.status(), trial.conversion_card.quality().lifetime
    return {
        **headline(matured),
        "matured_clicks": round(matured.events),
        "waiting_clicks": status.waiting_clicks,
        "calibration_so_far": status.calibration_so_far,
        "outcomes": trial.conversions.totals().outcomes,
        "shares_by_delay": status.shares_by_delay,
        "sampled_share": status.sampled_share,
        "silent": status.is_silent,
    }


def log_where_to_go_on(trial: Trial) -> None:
    """Kafka finds a start by whole milliseconds."""
    if trial.latest_time is not None and trial.plan.holdout_from is None:
        start = datetime.fromtimestamp(0, UTC) + timedelta(seconds=trial.latest_time, milliseconds=1)
        log.info(
            'for `learn` to go on after these rows, set [kafka] start = "%s"', start.isoformat("T", "milliseconds")
        )
