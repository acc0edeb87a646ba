"""The section about `ctr`."""

from collections.abc import Sequence

from onnstream.service.training.report import calibration, markup, quality
from onnstream.service.training.report.charts import Chart, ChartMark, Line, Shade
from onnstream.service.training.report.places import EventSpan
from onnstream.service.training.report.quality import CLICKS
from onnstream.service.training.report.run import FinishedRun
from onnstream.service.training.tables import LOGGED, OURS, measured

_SCOPES = {"all": "All events", "latest": "The latest events", "holdout": "The holdout, which was not learned"}


def render(run: FinishedRun, marks: Sequence[ChartMark]) -> str:
    if not run.trial.has_clicks:
        return ""
    card, holdout_from, events = run.trial.card, run.trial.plan.holdout_from, run.places.events
    has_holdout = holdout_from is not None and holdout_from < events
    chart = Chart(run.places, marks, [Shade("holdout", EventSpan(holdout_from or 0, events))] * has_holdout)
    rates = quality.rates_of(card.curve)
    lines = [
        Line("observed", "first", rates.ends, rates.observed),
        Line("predicted", "second", rates.ends, rates.predicted),
    ]
    courses = {OURS: card.curve.losses()}
    if card.logged_curve.clicks + card.logged_curve.non_clicks:
        courses[LOGGED] = card.logged_curve.losses()
    tables = (
        markup.block(f"clicks-{scope}", _SCOPES[scope], quality.figures(CLICKS, scores))
        for scope, scores in measured(card.quality(), is_holdout=holdout_from is not None).items()
        if scores
    )
    changed_until = run.changed_until("ctr")
    is_over = changed_until <= events - card.quality().recent.events
    return markup.section(
        "clicks",
        "Clicks",
        quality.verdict(CLICKS, card, has_changed=changed_until > 0, is_over=is_over),
        markup.block("clicks-rate", "Click rate along the stream", chart.of_rates(lines)),
        quality.loss_charts("clicks", CLICKS, chart, courses),
        markup.columns(*tables),
        calibration.render("clicks", CLICKS, card),
    )
