"""What went wrong, at the top of the page. A notice that has a place is numbered, and marked on the charts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnstream.model.state import Output
from onnstream.service.training import outcome
from onnstream.service.training.report import markup, quality
from onnstream.service.training.report.charts import ChartMark
from onnstream.service.training.report.places import EventSpan
from onnstream.service.training.report.run import FinishedRun
from onnstream.service.training.report.steps import RateStep
from onnstream.service.training.tables import causes_of_cvr_hold, cvr_notices, spell_duration, spell_rate
from onnstream.stream.warnings import BEGAN_AT, MOST_REMEMBERED

_MOST_SHOWN = 6
_MOST_CAUSES = 5
_SAME_PLACE = 0.05  # of the run


class PlacedNotice(NamedTuple):
    title: str
    text: str
    span: EventSpan
    output: Output = "ctr"
    ending: str = ""
    since: float | None = None
    until: float | None = None


def changes_of(run: FinishedRun) -> list[PlacedNotice]:
    """In the order of their numbers."""
    warnings = list(_warnings(run))
    return sorted([*_steps(run, warnings), *warnings, *_skips(run)], key=lambda change: change.span.start)


def marks_of(changes: Sequence[PlacedNotice], *outputs: Output) -> list[ChartMark]:
    return [ChartMark(n, change.title, change.span) for n, change in enumerate(changes, 1) if change.output in outputs]


def render(run: FinishedRun, changes: Sequence[PlacedNotice], texts: Sequence[str]) -> str:
    """`texts` come first. After the first few changes, those that have ended are folded away."""
    shown, ended = list[str](), list[str]()
    for number, (title, text, span, _, ending, since, until) in enumerate(changes, 1):
        where = f"{run.places.spell_span(span, since, until)} {ending}".strip()
        (ended if number > _MOST_SHOWN and span.end < run.places.events else shown).append(
            f'<li id="notice-{number}"><b class="number">{number}</b><b>{markup.words(title)}.</b> '
            f"{markup.words(text)}<small>{markup.words(where)}</small></li>"
        )
    rest = markup.folded(f"{len(ended)} more that ended before the run did", _list(ended)) if ended else ""
    items = [*map(_item, texts), *shown, *map(_item, _about_the_models(run))]
    return f'<div id="notices">{_list(items)}{rest}</div>'


def render_alone(text: str) -> str:
    return f'<div id="notices">{_list([_item(text)])}</div>'


def about_the_run(run: FinishedRun, option: str, logged: Sequence[str], cut: Exception | None) -> Iterator[str]:
    trial = run.trial
    if cut:
        yield f"{cut}. Nothing was saved, and this page covers only the {trial.events:,} events before that."
    if trial.was_stopped:
        yield f"The run was stopped after {trial.events:,} events. This page covers those, and not the rest."
    cvr_causes = "The warnings below say why." * bool(causes_of_cvr_hold(trial.loop.status()))
    lines = [outcome.why_unserved(trial, option, cvr_causes), _rejected(run), outcome.overlap(trial)]
    yield from map(markup.sentence, filter(None, [*lines, outcome.uncounted(trial), *logged]))


def _about_the_models(run: FinishedRun) -> Iterator[str]:
    """After the changes, which are often their cause."""
    trial = run.trial
    if trial.has_clicks:
        yield from quality.doubts(quality.CLICKS, trial.card, has_changed=run.changed_until("ctr") > 0)
    if trial.conversions:
        yield from cvr_notices(trial.conversions.status())
        yield from quality.doubts(quality.CONVERSIONS, trial.conversion_card, has_changed=run.changed_until("cvr") > 0)
    if len(trial.warnings) == MOST_REMEMBERED:
        yield f"Only the first {MOST_REMEMBERED} warnings are listed and marked. The log has any later ones."


def _item(text: str) -> str:
    return f"<li>{markup.words(text)}</li>"


def _list(items: Sequence[str]) -> str:
    return f'<ul class="notices">{"".join(items)}</ul>' if items else ""


def _rejected(run: FinishedRun) -> str | None:
    causes = sorted(run.chronicle.rejected.items(), key=lambda item: -item[1].count)
    if not (total := sum(rows.count for _, rows in causes)):
        return None
    parts = [
        f"{rows.count:,} for `{reason}`{f' in the field {field}' * bool(field)}, "
        + (f"at {rows.first}." if rows.count == 1 else f"the first at {rows.first} and the last at {rows.last}.")
        for (reason, field), rows in causes[:_MOST_CAUSES]
    ]
    if others := sum(rows.count for _, rows in causes[_MOST_CAUSES:]):
        parts.append(f"{others:,} for other reasons.")
    share = spell_rate(total / (total + run.trial.events))
    return (
        f"{total:,} {'row was' if total == 1 else 'rows were'} rejected, which is {share} of all, and no figure here "
        f"includes them. {' '.join(parts)} The log says what is wrong with the first few."
    )


def _warnings(run: FinishedRun) -> Iterator[PlacedNotice]:
    places, inherited = run.places, run.inherited
    for episode in run.episodes:
        warning, ended = episode.warning, episode.ended
        start = places.of_read(episode.began.events)
        if warning.output == "cvr" and warning.since is not None and places.is_in_order:  # those go by time alone
            start = min(start, places.of_time(warning.since)) if episode not in inherited else 0
        if ended:
            ending = "A later warning then took its place." if episode.is_superseded else "By then it had recovered."
        else:
            ending = "It had not recovered when the guard last looked."
            ending += " Until it does, a saved model is not served." * (warning in run.guard.holding_warnings())
        ending = "It stands from before this run. " * (episode in inherited) + ending
        span = EventSpan(start, max(start, places.of_read(ended.events)) if ended else places.events)
        until = ended.time if ended else None
        what = warning.message if episode in inherited else warning.message.rpartition(BEGAN_AT)[0]
        yield PlacedNotice(f"Warning {warning.kind}", f"{what}.", span, warning.output, ending, warning.since, until)


def _skips(run: FinishedRun) -> Iterator[PlacedNotice]:
    places, breaker = run.places, run.guard.breaker
    for read in run.chronicle.skips:
        start, end = map(places.of_read, read)
        text = f"It kept {end - start:,} events from the model, since their click rate changed abruptly."
        yield PlacedNotice("The breaker was open", text, EventSpan(start, end))
    if waiting := breaker.status().waiting_events:
        end = places.events if run.trial.plan.holdout_from is None else run.trial.plan.holdout_from
        start = places.of_read(run.guard.events_read - waiting)
        text = f"It kept the last {end - start:,} events from the model, since their click rate may have changed."
        yield PlacedNotice("The breaker was in doubt", text, EventSpan(start, end))


def _steps(run: FinishedRun, warnings: Sequence[PlacedNotice]) -> Iterator[PlacedNotice]:
    def told(step: RateStep) -> str:
        return f"{spell_rate(step.within)}, against {spell_rate(step.before)} before"

    def way(step: RateStep) -> str:
        return "rose" if step.within > step.before else "fell"

    if step := run.click_step:
        starts = (each.span.start for each in warnings if each.title.endswith("rate_shift"))
        if all(abs(start - step.span.start) > _SAME_PLACE * run.places.events for start in starts):
            text = f"It is {told(step)}. Unless the traffic changed there, check how the clicks were logged."
            yield PlacedNotice(f"The click rate {way(step)} abruptly", text, step.span)
    if run.conversion_step:
        seconds, step = run.conversion_step
        text = (
            f"The share of these clicks that convert within {spell_duration(seconds)} is {told(step)}. "
            "Unless the traffic changed there, check how the conversions were logged."
        )
        yield PlacedNotice(f"The conversion rate {way(step)} abruptly", text, step.span, "cvr")
