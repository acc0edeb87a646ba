"""Predicted against observed rates, in groups that leave no event out."""

import io
import math
from collections.abc import Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import Locator, LogLocator, MaxNLocator, NullLocator
from msgspec.structs import astuple

from onnstream.model.validation.metrics import CalibrationBin, Sums
from onnstream.service.training.plots import GREY, dress
from onnstream.service.training.report import markup
from onnstream.service.training.report.quality import OutputWords
from onnstream.service.training.scorecard import Scorecard
from onnstream.service.training.tables import spell_rate

_CLICKS_IN_A_GROUP, _MOST_GROUPS = 15, 12
_INCHES = (3.7, 3.3)  # as wide as a phone's page, so that no label is scaled down there
_BLUE = "#2b83c6"
_Z = 1.96


def render(name: str, terms: OutputWords, card: Scorecard) -> str:
    quality, click_weight = card.quality(), card.measured.click_weight
    if not (groups := grouped(quality.calibration_curve, click_weight)):
        return ""
    intervals = [_wilson(group, click_weight) for group in groups]
    rows = [
        [
            f"{group.events:,.0f}",
            *map(spell_rate, _rates(group)),
            " to ".join(map(spell_rate, interval)).replace("% ", " "),
        ]
        for group, interval in zip(groups, intervals, strict=True)
    ]
    headings = [terms.events, "predicted", "observed", "95% interval"]
    which = "All" if quality.recent.events == quality.lifetime.events else "All of the latest"
    return markup.block(
        f"{name}-calibration",
        "Calibration",
        markup.paragraph(
            f"{which} {quality.recent.events:,.0f} measured {terms.events}, in groups by score that are wide enough to "
            f"hold some {terms.hits}. A group is priced rightly if its bar, a 95% interval, crosses the dotted line."
        ),
        markup.columns(
            f'<div class="picture">{_svg(_figure(terms, groups, intervals))}</div>',
            f'<div class="small">{markup.table([headings, *rows])}</div>',
        ),
    )


def grouped(bins: Sequence[CalibrationBin], click_weight: float) -> list[Sums]:
    """Neighbours are merged until they have had enough clicks, or were expected to."""
    filled = [item.sums for item in bins if item.sums.weight > 0]
    least = max(_CLICKS_IN_A_GROUP * click_weight, sum(each.predicted_clicks for each in filled) / _MOST_GROUPS**2)

    def is_short(group: Sums) -> bool:
        return max(group.clicks, group.predicted_clicks) < least

    def joined(*parts: Sums) -> Sums:
        return Sums(*np.sum([astuple(part) for part in parts], axis=0).tolist())

    groups: list[Sums] = []
    for sums in filled:
        groups.append(joined(groups.pop(), sums) if groups and is_short(groups[-1]) else sums)
    if len(groups) > 1 and is_short(groups[-1]):
        groups[-2:] = [joined(*groups[-2:])]
    while len(groups) > _MOST_GROUPS:
        at = min(range(len(groups) - 1), key=lambda at: groups[at].predicted_clicks + groups[at + 1].predicted_clicks)
        groups[at : at + 2] = [joined(*groups[at : at + 2])]
    return groups


def _rates(group: Sums) -> tuple[float, float]:
    return group.predicted_clicks / group.weight, group.clicks / group.weight


def _wilson(group: Sums, click_weight: float) -> tuple[float, float]:
    count, rate = group.weight / click_weight, min(1.0, group.clicks / group.weight)
    middle, half = rate + _Z**2 / (2 * count), _Z * math.sqrt(rate * (1 - rate) / count + _Z**2 / (4 * count**2))
    low, high = (bound / (1 + _Z**2 / count) for bound in (middle - half, middle + half))
    return low if rate else 0.0, high


def _figure(terms: OutputWords, groups: Sequence[Sums], intervals: Sequence[tuple[float, float]]) -> Figure:
    figure = Figure(figsize=_INCHES, layout="constrained")
    axes = figure.subplots()
    dress(axes, f"predicted {terms.rate}", f"observed {terms.rate}")
    (predicted, observed), (lows, highs) = np.array([*map(_rates, groups)]).T, np.array(intervals).T
    shown = np.concatenate([predicted, lows, highs])
    ends = 0.7 * shown[shown > 0].min(), min(1, 1.3 * shown.max())
    weight, has_some = np.array([group.weight for group in groups]), observed > 0
    axes.loglog(ends, ends, color=GREY, linestyle=":")
    axes.vlines(predicted, lows.clip(ends[0]), highs, color=_BLUE)
    axes.scatter(predicted[has_some], observed[has_some], s=(12 + 70 * weight / weight.max())[has_some], color=_BLUE)
    if len(empty := predicted[~has_some]):  # a scale of logs has no place for zero
        axes.scatter(empty, np.full(len(empty), ends[0]), marker="v", color=_BLUE, label=f"no {terms.hits} at all")
        axes.legend(loc="upper left", frameon=False, handletextpad=0)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(_round_rates(*ends))
        axis.set_major_formatter(lambda rate, _: spell_rate(rate))
        axis.set_minor_locator(NullLocator())
    return figure


def _round_rates(low: float, high: float) -> Locator:
    """Three to five ticks, which is all that a panel has room for."""
    if high < 8 * low:
        return MaxNLocator(4)
    return LogLocator(subs=(1, 2, 5) if high < 30 * low else (1, 3) if high < 300 * low else (1,))


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):  # labels stay text, which the page can colour
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]
