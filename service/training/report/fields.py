"""The section about the fields, pairs and entries of history that matter."""

from collections.abc import Mapping
from html import escape

from onnstream.model.validation.importance import PAIRED_FIELDS, Importance
from onnstream.service.training import outcome
from onnstream.service.training.report import markup, quality
from onnstream.service.training.report.run import FinishedRun

_MOST_PAIRS = 12


def render(run: FinishedRun) -> str:
    if not run.trial.has_clicks:
        return ""
    survey = run.chronicle.survey
    if quality.shortage(quality.CLICKS, run.trial.card.curve) or not survey.has_events:
        text = "The fields are not ranked: with so little to learn from, their order would be chance."
        return markup.section("matters", "What matters", markup.paragraph(text))
    fields = survey.fields()
    how = (
        "It was tried all along the run, on events that the model had yet to learn."
        if survey.has_tried
        else "It is the final model's own estimate, for events from the whole run. `onnstream train --report` "
        "measures it on events that the model has yet to learn, which is fairer to fields with many values."
    )
    return markup.section(
        "matters",
        "What matters",
        markup.columns(
            markup.block(
                "fields",
                "Fields",
                markup.paragraph(
                    f"How much the logloss rises when a field takes its value from another event. {how} "
                    "Where two intervals overlap, their order may be chance. "
                    "Where one includes 0, the field may not help."
                ),
                _field_bars(fields),
            ),
            f"<div>{_pairs(run, fields)}{_history(run, fields)}</div>",
        ),
    )


def _field_bars(fields: Mapping[str, Importance]) -> str:
    longest = max(max(rise, *(interval or (0,))) for rise, interval in fields.values())
    rows = (
        _row(
            name,
            _bar(rise, longest, interval),
            f"{rise:z.2%}",
            f"{100 * interval.low:z.2f} to {interval.high:z.2%}" if interval else "",
        )
        for name, (rise, interval) in fields.items()
    )
    return f'<table class="bars"><tr><th></th><th></th><th>rise</th><th>95% interval</th></tr>{"".join(rows)}</table>'


def _pairs(run: FinishedRun, fields: Mapping[str, Importance]) -> str:
    if not (pairs := run.chronicle.survey.pairs([*fields][:PAIRED_FIELDS])):
        return ""
    longest = max(pairs.values())
    rows = [
        _row(" \N{MULTIPLICATION SIGN} ".join(pair), _bar(size, longest), f"{size:.3f}") for pair, size in pairs.items()
    ]
    shown, rest = (f'<table class="bars">{"".join(part)}</table>' for part in (rows[:_MOST_PAIRS], rows[_MOST_PAIRS:]))
    among = f" Only the first {PAIRED_FIELDS} fields are paired." * (len(fields) > PAIRED_FIELDS)
    return markup.block(
        "pairs",
        "Pairs of fields",
        markup.paragraph(
            "How far the final model's score moves, in log odds, when both take their values from another event, "
            f"beyond what each explains alone.{among}"
        ),
        shown,
        markup.folded(f"{len(rows) - _MOST_PAIRS} weaker pairs", rest) if rows[_MOST_PAIRS:] else "",
    )


def _history(run: FinishedRun, fields: Mapping[str, Importance]) -> str:
    if not (entries := run.trial.learner.features.history_entries):
        return ""
    rows = [
        [name, f"{importance.rise:z.2%}", f"{rank} of {len(fields)}"]
        for rank, (name, importance) in enumerate(fields.items(), 1)
        if name in entries
    ]
    return markup.block(
        "history",
        "History",
        markup.paragraph(
            "An entry tells the model how often its value, or its combination of values, was lately shown and clicked, "
            f"and how long ago. {outcome.staleness(run.trial) or ''} For the logloss that an entry saves, have "
            "`onnstream compare` vary `features.history`."
        ),
        markup.table([["", "rise", "rank"], *rows]),
    )


def _row(name: str, bar: str, *cells: str) -> str:
    return f"<tr>{''.join(f'<td>{cell}</td>' for cell in (escape(name), bar, *cells))}</tr>"


def _bar(size: float, longest: float, interval: tuple[float, float] | None = None) -> str:
    def x(value: float) -> str:
        return f"{max(0, value) / max(longest, 1e-4):.1%}"  # so that rounding errors fill no bar

    whisker = f'<line x1="{x(interval[0])}" x2="{x(interval[1])}" y1="50%" y2="50%"/>' if interval else ""
    return f'<svg><rect width="{x(size)}" height="100%"/>{whisker}</svg>'
