"""What `train` prints."""

import logging
from typing import Any

import msgspec

from onnstream.model.errors import Failure
from onnstream.model.validation.metrics import Quality
from onnstream.service.config import Config
from onnstream.service.mispricing import pricing_table
from onnstream.service.stored import chosen_model
from onnstream.service.training.scorecard import headline
from onnstream.service.training.tables import (
    aligned,
    causes_of_cvr_hold,
    conversion_lines,
    cvr_notices,
    delay_note,
    delay_rows,
    quality_rows,
    spell_duration,
)
from onnstream.service.training.trial import Trial
from onnstream.stream.kafka.handover import doubt_about_end
from onnstream.stream.status import spell_time, spell_waiting

log = logging.getLogger(__name__)


def summary(trial: Trial) -> str:
    rate = (
        f", {trial.events_per_second:,.0f} a second on {trial.learner.device_name}" if trial.events_per_second else ""
    )
    skipped = f", {trial.skipped:,} skipped by the breaker" if trial.skipped else ""
    return f"{trial.events:,} events, {trial.rejected:,} rejected{skipped}{rate}.{passed_over(trial)}"


def passed_over(trial: Trial) -> str:
    text = f" Passed over {trial.already_read:,} rows that were already learned." * bool(trial.already_read)
    if trial.taught_by_topic:
        text += f" Passed over {trial.taught_by_topic:,} rows from times that the topic has already taught."
    return text + " There was nothing new to learn." * trial.found_nothing_new


def staleness(trial: Trial) -> str | None:
    if not (counts := trial.counts):
        return None
    text = f"The learner saw history {spell_duration(counts.delay_seconds)} late, as a server would."
    if trial.plan.holdout_from is not None:
        text += " For the holdout the counts stand still, which understates their worth."
    return text


def uncounted(trial: Trial) -> str | None:
    if not ((counts := trial.counts) and counts.uncounted_events):
        return None
    return (
        f"History left {counts.uncounted_events:,} events uncounted, since only {counts.waiting_capacity:,} can wait "
        "out its delay. Raise [table] history_mb, or check that the rows' times rise."
    )


def as_text(trial: Trial) -> str:
    rows = quality_rows(trial.card.quality(), is_holdout=trial.plan.holdout_from is not None)
    warnings = "".join(f"\n\nWARNING {warning.kind}: {warning.message}." for warning in trial.warnings)
    warnings += f"\n\nWARNING {lack}" if (lack := uncounted(trial)) else ""
    parts = ["\n".join(filter(None, [summary(trial), staleness(trial)]))]
    parts += [aligned(rows)] * (trial.has_clicks and trial.events > 0)
    if trial.conversions:
        status, totals = trial.conversions.status(), trial.conversions.totals()
        matured = quality_rows(trial.conversion_card.quality(), is_holdout=False)
        parts += ["\n".join(conversion_lines(status, totals)), *[aligned(matured)] * (len(matured) > 1)]
        if status.rates_by_delay:
            parts += [aligned(delay_rows(status)), delay_note(status, trial.conversion_card.quality().lifetime)]
        parts += cvr_notices(status)
    for output, pricing in trial.pricing().items():
        table = pricing_table(output, pricing)
        parts += [table.verdict, *[aligned([table.headings, *table.rows])] * bool(table.rows)]
        parts += filter(None, ["\n".join(table.limits)])
    parts += filter(None, [spell_waiting(trial.loop.trainer.guard.waiting_checks())])
    return "\n\n".join(parts) + warnings


def as_json(trial: Trial) -> dict[str, Any]:
    quality = trial.card.quality() if trial.has_clicks else Quality()
    logged = quality.logged_lifetime
    mispriced = {output: msgspec.to_builtins(list(each.mispriced)) for output, each in trial.pricing().items()}
    return {
        "events": trial.events,
        "rejected": trial.rejected,
        "skipped": trial.skipped,
        "already_learned": trial.already_read + trial.taught_by_topic,
        "warnings": msgspec.to_builtins(trial.warnings),
        "waiting_checks": trial.loop.trainer.guard.waiting_checks(),
        "events_per_second": trial.events_per_second,
        **headline(quality.lifetime),
        "measured_events": round(quality.lifetime.events),
        "logged_ctr": {"measured_events": round(logged.events), **headline(logged)} if logged.events else None,
        **({"mispriced": mispriced} if mispriced else {}),
        **({"history": msgspec.to_builtins(trial.counts)} if trial.counts else {}),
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
        "unfit_because": status.unfit_because,
        "held_by": status.held_by,
    }


def overlap(trial: Trial) -> str | None:
    if not trial.from_taught_times:
        return None
    return (
        f"{trial.from_taught_times:,} rows are from times that other files have taught. If those held the same events, "
        "they are now learned twice: rewind, and give only the new rows"
    )


def log_where_to_go_on(trial: Trial) -> None:
    assert trial.history
    period, has_offsets = trial.history.files_period(), trial.history.has_offsets
    if not has_offsets and trial.plan.config.kafka.states_start:
        return
    if doubt := doubt_about_end(period, has_offsets=has_offsets):
        log.info("`learn` will need [kafka] start to go on from these files, since %s", doubt)
    elif not has_offsets:
        log.info("`learn` will go on from %s, where these files end", spell_time(period.last))
    elif trial.events and period.untimed_events and period.has_untimed_end:
        log.warning("these rows have no times, so any that the topic holds too are learned from both")


def name_option(trial: Trial, config: Config, name: str) -> str:
    """What a command needs to act on the model that the trial has saved under that name, if it has."""
    return chosen_model(config, name).option if trial.checkpoint else ""


def require_served(trial: Trial, option: str) -> None:
    if reason := why_unserved(trial, option, causes_of_cvr_hold(trial.loop.status())):
        raise Failure(reason)


def why_unserved(trial: Trial, option: str, cvr_causes: str) -> str | None:
    """With what to do about it. `cvr_causes` is empty unless cvr is held."""
    return _why_unpublished(trial, option) or _why_cvr_is_stale(trial, option, cvr_causes)


def _why_unpublished(trial: Trial, option: str) -> str | None:
    if not (held := trial.held_checkpoint):
        return None
    cause = held.held_because or "the breaker is open"
    served = "" if held.held_at is None else f" Servers use snapshot {held.held_at}, from before the change."
    step = (
        f"To serve it all the same, run `onnstream snapshots pin {held.version}{option}`"
        if held.held_by == "gate"
        else f"If the change is real, run `onnstream accept{option}`"
    )
    return f"checkpoint {held.version} is saved, but is not served: {cause}.{served} {step}"


def _why_cvr_is_stale(trial: Trial, option: str, causes: str) -> str | None:
    if not (trial.checkpoint and causes):
        return None
    fresh = " Its ctr is not held." * trial.has_clicks
    return (
        f"checkpoint {trial.checkpoint.version} is saved, but its cvr is held as it was before a change.{fresh} "
        f"{causes} If the change is real, run `onnstream accept{option}`"
    )
