"""One self-contained page about a run of `train`."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files
from string import Template

from matplotlib import rc_context
from matplotlib.figure import Figure

from onnstream.service.training import outcome, plots
from onnstream.service.training.curve import Curve
from onnstream.service.training.tables import (
    LOGGED,
    OURS,
    conversion_lines,
    cvr_notices,
    delay_rows,
    measured,
    quality_columns,
)
from onnstream.service.training.trial import Trial

_MOST_BARS = 20
_ENOUGH_CLICKS = 100  # chance alone moves a rate of this many by a tenth
_SCOPES = {"all": "All events", "latest": "The latest events", "holdout": "The holdout, which was not learned"}


def render_report(trial: Trial, title: str, summary: str) -> str:
    return _template("report.html").substitute(
        title=escape(title),
        summary=escape(summary),
        notices="".join(f"<li>{escape(notice)}</li>" for notice in _notices(trial)),
        clicks=_clicks(trial) if trial.has_clicks else "",
        conversions=_conversions(trial),
    )


def _template(name: str) -> Template:
    return Template((files(__package__) / name).read_text(encoding="utf-8"))


def _conversions(trial: Trial) -> str:
    if not trial.conversions:
        return ""
    status, card = trial.conversions.status(), trial.conversion_card
    quality, lines = card.quality(), conversion_lines(status, trial.conversions.totals())
    sections = {"By delay": _table(delay_rows(status))}
    if quality.lifetime.events:
        sections["Clicks whose window has closed"] = _table(quality_columns({"cvr": quality.lifetime}))
        sections["Their logloss, by the score at the click"] = _svg(plots.loss_panel({"cvr": card.curve}, None))
    columns = "".join(f"<section><h3>{heading}</h3>{body}</section>" for heading, body in sections.items())
    return f'<h2>Conversions</h2><p>{escape(" ".join(lines))}</p><div class="columns" id="conversions">{columns}</div>'


def _clicks(trial: Trial) -> str:
    card, quality, holdout_from = trial.card, trial.card.quality(), trial.plan.holdout_from
    curves = {OURS: card.curve} | ({LOGGED: card.logged_curve} if quality.logged_lifetime.events else {})
    tables = (
        f"<section><h2>{_SCOPES[scope]}</h2>{_table(quality_columns(scores))}</section>"
        for scope, scores in measured(quality, is_holdout=holdout_from is not None).items()
        if scores
    )
    calibration = plots.calibration_panel(quality.calibration_curve)
    return _template("report_clicks.html").substitute(
        metrics="".join(tables),
        loss=_svg(plots.loss_panel(curves, holdout_from)),
        saving=_svg(plots.saving_panel(curves, holdout_from)),
        recent_events=f"{quality.recent.events:,.0f}",
        calibration=_svg(calibration) if calibration else "<p>They hold too few clicks to draw this.</p>",
        importance=_importance(trial),
    )


def _notices(trial: Trial) -> Iterator[str]:
    quality = trial.card.quality()
    if trial.conversions:
        yield from cvr_notices(trial.conversions.status())
    if shortage := trial.has_clicks and _shortage(trial.card.measured):
        yield f"There are {shortage}. The figures below are mostly chance, so use more rows."
    whole, latest = quality.lifetime, quality.recent
    if whole.events and (whole.logloss or 0) > (whole.constant_logloss or 0):
        scores = f"its logloss is {whole.logloss:.5f}, and a constant gets {whole.constant_logloss:.5f}"
        recovered = (latest.logloss or 0) < (latest.constant_logloss or 0) and not shortage
        yield f"The model is worse than a constant: {scores}.{' It is better on the latest events.' * recovered}"
    for warning in trial.warnings:
        yield f"Warning {warning.kind}, after {warning.events:,} events: {warning.message}"
    yield from filter(None, [outcome.uncounted(trial)])
    if trial.skipped:
        yield f"The breaker kept {trial.skipped:,} events from the model, since their click rate changed abruptly."


def _shortage(curve: Curve) -> str | None:
    for name, count in (("clicks", curve.clicks), ("non-clicks", curve.non_clicks)):
        if count < _ENOUGH_CLICKS:
            found = f"{count:,} in {curve.events:,} rows"
            return f"too few {name} to judge a model: {found}, where {_ENOUGH_CLICKS} are needed"
    return None


def _importance(trial: Trial) -> str:
    if _shortage(trial.card.curve):
        return "<p>The fields are not ranked: with so little to learn from, their order would be chance.</p>"
    assert trial.card.latest_events is not None
    importance = trial.learner.importance(trial.card.latest_events)
    pairs = {" \N{MULTIPLICATION SIGN} ".join(pair): value for pair, value in importance.pairs.items()}
    return (
        "<p>Each bar shows how far the score moves, in log odds, when a field takes its value from another of the "
        "latest events. For a pair, it shows the part of the move that neither field explains alone.</p>"
        f'<div class="columns"><section><h3>Fields</h3>{_bars(importance.fields)}'
        f"{_history(trial, importance.fields)}</section>"
        f"<section><h3>Pairs of fields</h3>{_bars(pairs)}</section></div>"
    )


def _history(trial: Trial, moves: Mapping[str, float]) -> str:
    if not (entries := trial.learner.features.history_entries):
        return ""
    ranked = sorted(moves, key=lambda name: -moves[name])
    rows = [
        [name, f"{math.expm1(moves[name]):.0%}", f"{1 + ranked.index(name)} of {len(ranked)}"]
        for name in ranked
        if name in entries
    ]
    return (
        '<h3 id="history">History</h3><p>An entry tells the model how often its value, '
        "or its combination of values, was lately shown and clicked, and how long ago. "
        f"{escape(outcome.staleness(trial) or '')} For the logloss that an entry saves, have "
        "<code>onnstream compare</code> vary <code>features.history</code>.</p>"
        f"{_table([['', 'moves the odds by', 'rank among the fields'], *rows])}"
    )


def _table(rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line(rows[0], 'th')}{''.join(line(row, 'td') for row in rows[1:])}</table>"


def _bars(values: Mapping[str, float]) -> str:
    ranked = sorted(values.items(), key=lambda item: -item[1])
    if not ranked or ranked[0][1] <= 0:
        return "<p>None of them moves this model's scores.</p>"
    rows = (
        f'<tr><td>{escape(name)}</td><td><div style="width:{max(0, value) / ranked[0][1]:.1%}"></div></td>'
        f"<td>{value:.4f}</td></tr>"
        for name, value in ranked[:_MOST_BARS]
    )
    return f'<table class="bars">{"".join(rows)}</table>'


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):  # labels stay text, which the page can colour
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]
