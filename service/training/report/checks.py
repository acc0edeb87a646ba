"""The section about what was not checked, so that silence is not taken for health."""

from collections.abc import Iterator

from onnstream.service.training.report import markup
from onnstream.service.training.report.run import FinishedRun
from onnstream.service.training.tables import spell_duration
from onnstream.stream.status import CHECKS, Check


def render(run: FinishedRun) -> str:
    items = "".join(f"<li>{markup.words(text)}</li>" for text in _gaps(run))
    if not items:
        return ""
    lead = markup.paragraph("A fault of these kinds would have raised no warning.")
    return markup.section("checks", "Checks that could not run", lead, f"<ul>{items}</ul>")


def render_pointer(run: FinishedRun) -> str:
    """For the top of the page."""
    if not (count := len(_never_ran(run))):
        return ""
    return f'<p>The run was too short for {count} of the guard\'s checks. <a href="#checks">See which.</a></p>'


def _never_ran(run: FinishedRun) -> list[Check]:
    return [check for check in run.guard.waiting_checks() if check not in run.chronicle.ready_at]


def _gaps(run: FinishedRun) -> Iterator[str]:
    trial, places, waiting = run.trial, run.places, run.guard.waiting_checks()
    for check, what in CHECKS.items():
        if check in _never_ran(run):
            yield f"The run was too short for the guard to judge {what}."
        elif ready_at := run.chronicle.ready_at.get(check):
            again = " It started anew after a change, and could not at the end either." * (check in waiting)
            yield f"Before event {ready_at:,}, the guard could not judge {what}.{again}"
        elif check in waiting:
            yield f"At the end, the guard could not judge {what}, since it had started anew after a change."
    if not trial.learner.features.time:
        yield "The order of the rows was not checked, since `[features] time` is not set."
    elif not places.is_in_order:
        yield "The charts show no times, since the rows' times are missing, all alike or out of order."
    if trial.has_clicks and not trial.has_breaker:
        cause = "with `--epochs`" if trial.plan.epochs > 1 else "in the configuration"
        yield f"The breaker is off {cause}, so events with broken click tracking were learned too."
    if trial.plan.holdout_from is not None:
        yield f"The guard does not look at the holdout, from event {trial.plan.holdout_from:,} on."
    if trial.conversions:
        window, closed = spell_duration(trial.conversions.window), places.closed_by(trial.conversions.window)
        clicks = f"The clicks after about event {closed:,} have not" if closed else "No click has"
        yield f"{clicks} had the whole window of {window}, so the loss of late conversions would not show there yet."
