"""What `train` prints."""

import logging
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from service.training.scorecard import headline
from service.training.tables import aligned, quality_rows
from service.training.trial import Trial

log = logging.getLogger(__name__)


def summary(trial: Trial) -> str:
    rate = (
        f", {trial.events_per_second:,.0f} a second on {trial.learner.device_name}" if trial.events_per_second else ""
    )
    skipped = f", {trial.skipped:,} skipped by the breaker" if trial.skipped else ""
    return f"{trial.card.curve.events:,} events, {trial.rejected:,} rejected{skipped}{rate}."


def as_text(trial: Trial) -> str:
    rows = quality_rows(trial.card.quality(), is_holdout=trial.plan.holdout_from is not None)
    warnings = "".join(f"\n\nWARNING {warning.kind}: {warning.message}." for warning in trial.warnings)
    return f"{summary(trial)}\n\n{aligned(rows)}{warnings}"


def as_json(trial: Trial) -> dict[str, Any]:
    quality = trial.card.quality()
    logged = quality.logged_lifetime
    return {
        "events": trial.card.curve.events,
        "rejected": trial.rejected,
        "skipped": trial.skipped,
        "warnings": msgspec.to_builtins(trial.warnings),
        "events_per_second": trial.events_per_second,
        **headline(quality.lifetime),
        "measured_events": round(quality.lifetime.events),
        "logged_ctr": {"measured_events": round(logged.events), **headline(logged)} if logged.events else None,
    }


def log_where_to_go_on(trial: Trial) -> None:
    """Kafka finds a start by whole milliseconds."""
    if trial.card.latest_time is not None and trial.plan.holdout_from is None:
        start = datetime.fromtimestamp(0, UTC) + timedelta(seconds=trial.card.latest_time, milliseconds=1)
        log.info(
            'for `learn` to go on after these rows, set [kafka] start = "%s"', start.isoformat("T", "milliseconds")
        )
