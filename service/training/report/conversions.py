"""The section about `cvr`."""

from collections.abc import Sequence

from onnstream.service.training.report import calibration, markup, quality
from onnstream.service.training.report.charts import Chart, ChartMark, Line, Shade
from onnstream.service.training.report.places import EventSpan
from onnstream.service.training.report.quality import CONVERSIONS
from onnstream.service.training.report.run import FinishedRun
from onnstream.service.training.tables import conversion_lines, delay_note, delay_rows, spell_duration


def render(run: FinishedRun, marks: Sequence[ChartMark]) -> str:
    if not (tracker := run.trial.conversions):
        return ""
    status, card = tracker.status(), run.trial.conversion_card
    matured, closed = card.quality(), run.places.closed_by(tracker.window)
    chart = Chart(run.places, marks, [Shade("may still convert", EventSpan(closed, run.places.events))])
    tables = []
    if matured.lifetime.events:
        scores = {"all": matured.lifetime}
        scores |= {"latest": matured.recent} if matured.recent.events < matured.lifetime.events else {}
        held = markup.paragraph("These figures end where the hold of cvr began.") * bool(status.held_by)
        heading = "Clicks whose window has closed"
        tables.append(markup.block("conversions-all", heading, held, quality.figures(CONVERSIONS, scores)))
    if status.rates_by_delay:
        note = markup.paragraph(delay_note(status, matured.lifetime))
        tables.append(markup.block("delays", "By delay", markup.table(delay_rows(status)), note))
    losses = run.chronicle.converted[tracker.window].losses(closed)
    return markup.section(
        "conversions",
        "Conversions",
        quality.verdict(CONVERSIONS, card, has_changed=run.changed_until("cvr") > 0),
        *map(markup.paragraph, conversion_lines(status, tracker.totals())),
        _rates(run, chart, tracker.window),
        quality.loss_charts("conversions", CONVERSIONS, chart, {"cvr": losses}),
        markup.columns(*tables),
        calibration.render("conversions", CONVERSIONS, card),
    )


def _rates(run: FinishedRun, chart: Chart, window: float) -> str:
    lines = []
    for seconds, curve in run.chronicle.converted.items():
        rates, within = quality.rates_of(curve), spell_duration(seconds)
        known = quality.rates_of(curve, run.places.closed_by(seconds))
        lines.append(
            Line(f"observed within {within}", "first" if seconds == window else "third", known.ends, known.observed)
        )
        if seconds == window:
            lines.append(Line(f"predicted within {within}", "second", rates.ends, rates.predicted))
    return markup.block(
        "conversions-rate",
        "Conversion rate along the stream",
        markup.paragraph(
            "The share of the clicks at each place that went on to convert. "
            "An observed line ends where the clicks have not had that long yet."
        ),
        chart.of_rates(lines),
    )
