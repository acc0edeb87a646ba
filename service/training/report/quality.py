"""How good an output's scores are, in words and figures that clicks and conversions share."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from onnstream.model.validation.metrics import Metrics
from onnstream.service.training.curve import Course, Curve
from onnstream.service.training.report import markup
from onnstream.service.training.report.charts import Chart, Line
from onnstream.service.training.scorecard import Scorecard
from onnstream.service.training.tables import METRIC_HEADINGS, metric_cells, spell_rate

_ENOUGH = 100  # of each label. Chance alone moves a rate of this many by a tenth
_MOST_POINTS, _FEWEST_POINTS, _IN_A_POINT = 64, 8, 40  # of a drawn rate, and the clicks that each should hold


class OutputWords(NamedTuple):
    """An output's words."""

    model: str
    rate: str
    events: str
    hits: str
    misses: str
    rows: str  # what the hits are counted in


CLICKS = OutputWords("The model", "click rate", "events", "clicks", "non-clicks", "rows")
CONVERSIONS = OutputWords(
    "The model of conversions",
    "conversion rate",
    "clicks",
    "conversions",
    "clicks without a conversion",
    "clicks whose window has closed",
)


def shortage(terms: OutputWords, curve: Curve) -> str | None:
    for name, count in ((terms.hits, curve.clicks), (terms.misses, curve.non_clicks)):
        if count < _ENOUGH:
            found = f"{count:,} in {curve.events:,} {terms.rows}"
            return f"too few {name} to judge a model: {found}, where {_ENOUGH} are needed"
    return None


def doubts(terms: OutputWords, card: Scorecard, *, has_changed: bool) -> Iterator[str]:
    quality = card.quality()
    whole, latest = quality.lifetime, quality.recent
    if lack := shortage(terms, card.measured):
        yield f"There are {lack}. Its figures below are mostly chance, so use more rows."
    if whole.events and _saving(whole) < 0:
        recovered = f" It is better on the latest {terms.events}." * (_saving(latest) > 0 and not (lack or has_changed))
        yield f"{terms.model} is worse than a constant: {_losses(whole)}.{recovered}"
    elif latest.events and _saving(latest) < 0 and not lack:
        where = f"the latest {latest.events:,.0f} {terms.events}"
        yield f"{terms.model} is worse than a constant on {where}: {_losses(latest)}."


def verdict(terms: OutputWords, card: Scorecard, *, has_changed: bool, is_over: bool = False) -> str:
    """`is_over` says that the rate's last change lies before the latest events."""
    quality = card.quality()
    whole, latest = quality.lifetime, quality.recent
    changed = f"The {terms.rate} changed abruptly in this run, so first see whether that was a fault."
    of_latest = f"{_against_a_constant(latest)} over the latest {latest.events:,.0f}"
    ratio = ""
    if latest.clicks:
        ratio = f" For those, it predicted {latest.calibration:.2f} times the {terms.hits} that came."
    if has_changed and not is_over:
        text = f"{changed} A lower logloss is no sign of progress here: with fewer {terms.hits}, any model's falls."
    elif shortage(terms, card.measured):
        rare = terms.hits if card.measured.clicks < _ENOUGH else terms.misses
        text = f"{terms.model} cannot be judged yet, for lack of {rare}."
    elif has_changed:
        text = f"{changed} {terms.model} {of_latest} {terms.events}, which came after it.{ratio}"
    else:
        text = f"{terms.model} {_against_a_constant(whole)} over all {whole.events:,.0f} measured {terms.events}"
        if latest.events < whole.events:
            text += f", and {of_latest}"
        text += f".{ratio}"
    return markup.verdict(text)


def figures(terms: OutputWords, scores: Mapping[str, Metrics]) -> str:
    """A row for each metric, so that it fits a phone."""
    rates = f"observed {terms.rate}", f"predicted {terms.rate}"
    columns: list[tuple[str, ...]] = [
        ("", terms.events, *rates, "logloss", "logloss of a constant", *METRIC_HEADINGS[1:])
    ]
    for name, metrics in scores.items():
        logloss, *others = metric_cells(metrics)
        observed, predicted = (spell_rate(rate or 0) for rate in (metrics.observed_ctr, metrics.predicted_ctr))
        constant = f"{metrics.constant_logloss:.5f}"
        columns.append((name, f"{metrics.events:,.0f}", observed, predicted, logloss, constant, *others))
    return markup.table(list(zip(*columns, strict=True)))


def rates_of(curve: Curve, until: int | None = None) -> Course:
    """In stretches that hold enough clicks to draw their rate."""
    points = min(curve.clicks, curve.non_clicks) // _IN_A_POINT
    return curve.course(min(max(points, _FEWEST_POINTS), _MOST_POINTS), until)


def loss_charts(name: str, terms: OutputWords, chart: Chart, courses: Mapping[str, Course]) -> str:
    """Of one or two scores. The first has a constant's loss drawn beside it."""
    first = next(iter(courses.values()))
    losses = [
        Line(score, "second" if place else "first", course.ends, course.logloss)
        for place, (score, course) in enumerate(courses.items())
    ]
    savings = [
        line._replace(heights=course.constant_logloss - course.logloss)
        for line, course in zip(losses, courses.values(), strict=True)
    ]
    if not np.isfinite(first.logloss).any():
        return ""
    return markup.columns(
        markup.block(
            f"{name}-loss",
            "Logloss",
            markup.paragraph(f"It falls whenever {terms.hits} get rarer, so only the gap to the constant counts."),
            chart.of_lines([*losses, Line("a constant", "dashed", first.ends, first.constant_logloss)]),
        ),
        markup.block(
            f"{name}-saving",
            "Logloss saved against a constant",
            markup.paragraph(f"Above zero, the model beats a constant that knows each stretch's {terms.rate}."),
            chart.of_lines(savings),
        ),
    )


def _saving(metrics: Metrics) -> float:
    """As a share of a constant's logloss, which is 0 where all labels are alike."""
    return 1 - (metrics.logloss or 0) / max(metrics.constant_logloss or 0, 1e-12)


def _losses(metrics: Metrics) -> str:
    return f"its logloss is {metrics.logloss:.5f}, and a constant gets {metrics.constant_logloss:.5f}"


def _against_a_constant(metrics: Metrics) -> str:
    if (saving := _saving(metrics)) <= 0:
        return "is worse than a constant"
    return f"has {spell_rate(saving)} less logloss than a constant"
