"""Learning curves and calibration as pictures."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, product

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, Locator, LogLocator, MaxNLocator, NullLocator

from onnstream.model.validation.metrics import CalibrationBin
from onnstream.service.training.curve import Curve

_FEWEST_CLICKS_IN_A_BIN = 3
_PANEL_INCHES = (3.7, 3.3)  # as wide as a phone's page, so that no label is scaled down there
_LEGEND_CHARACTERS = 36
_GREY = "0.55"  # this, and any see-through shade of it, shows on a light page and on a dark one


def learning_curves(curves: Mapping[str, Curve], holdout_from: int | None) -> Figure:
    """Two panels. The right one sets each curve against the first, or a lone curve against a constant."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    absolute, relative = figure.subplots(1, 2, sharex=True)
    _draw_loss(absolute, curves, holdout_from)
    absolute.set_title("Logloss along the stream")
    if len(curves) == 1:
        _draw_saving(relative, curves, holdout_from)
        relative.set_title("Logloss saved against a constant")
    else:
        first_name, first = next(iter(curves.items()))
        _, reference, _ = first.points()
        _draw(relative, curves, lambda logloss, _: logloss - reference, "extra logloss", holdout_from)
        relative.axhline(0, color=_GREY, linewidth=0.8, zorder=0)
        relative.set_title(_literal(f"Extra logloss against {first_name if len(first_name) <= 20 else 'the first'}"))
        _cut_off_early_peaks(absolute)
        _cut_off_early_peaks(relative)
    lines, names = absolute.get_legend_handles_labels()
    names = [textwrap.fill(name.replace("],", "], ").replace('",', '", '), _LEGEND_CHARACTERS) for name in names]
    figure.legend(lines, names, loc="outside right upper", frameon=False)
    return figure


def loss_panel(curves: Mapping[str, Curve], holdout_from: int | None) -> Figure:
    figure, axes = _panel()
    _draw_loss(axes, curves, holdout_from)
    _legend_below(figure)
    return figure


def saving_panel(curves: Mapping[str, Curve], holdout_from: int | None) -> Figure:
    figure, axes = _panel()
    _draw_saving(axes, curves, holdout_from)
    _legend_below(figure)
    return figure


def calibration_panel(bins: Sequence[CalibrationBin]) -> Figure | None:
    """None if no bin has enough clicks to be drawn."""
    filled = [item.sums for item in bins if item.sums.clicks >= _FEWEST_CLICKS_IN_A_BIN]
    if not filled:
        return None
    figure, axes = _panel()
    _dress(axes, "predicted click rate", "observed click rate")
    predicted, observed, weight = np.array([(s.predicted_ctr, s.observed_ctr, s.weight) for s in filled]).T
    ends = (0.7 * min(predicted.min(), observed.min()), min(1, 1.3 * max(predicted.max(), observed.max())))
    axes.scatter(predicted, observed, s=15 + 150 * weight / weight.max(), alpha=0.8, label="latest events")
    axes.loglog(ends, ends, color=_GREY, linestyle=":", label="perfect")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(_round_rates(*ends))
        axis.set_major_formatter(lambda rate, _: f"{100 * rate:g}%")
        axis.set_minor_locator(NullLocator())
    _legend_below(figure)
    return figure


def _round_rates(low: float, high: float) -> Locator:
    """Three to five ticks, which is all that a panel has room for."""
    if high < 8 * low:
        return MaxNLocator(4)
    return LogLocator(subs=(1, 2, 5) if high < 30 * low else (1, 3) if high < 300 * low else (1,))


def _panel() -> tuple[Figure, Axes]:
    figure = Figure(figsize=_PANEL_INCHES, layout="constrained")
    return figure, figure.subplots()


def _legend_below(figure: Figure) -> None:
    figure.legend(loc="outside lower center", ncols=2, frameon=False)


def _draw_loss(axes: Axes, curves: Mapping[str, Curve], holdout_from: int | None) -> None:
    events, _, constant = next(iter(curves.values())).points()
    axes.plot(events, constant, color=_GREY, linestyle=":", label="a constant")
    _draw(axes, curves, lambda logloss, _: logloss, "logloss", holdout_from)


def _draw_saving(axes: Axes, curves: Mapping[str, Curve], holdout_from: int | None) -> None:
    axes.axhline(0, color=_GREY, linestyle=":", label="a constant")
    _draw(axes, curves, lambda logloss, constant: constant - logloss, "logloss saved", holdout_from)


def _draw(
    axes: Axes,
    curves: Mapping[str, Curve],
    height: Callable[[np.ndarray, np.ndarray], np.ndarray],
    y_label: str,
    holdout_from: int | None,
) -> None:
    """A line for each curve, at the `height` that follows from its logloss and a constant's on the same events."""
    styles = cycle(product(("-", "--", "-."), colormaps["tab10"](range(10))))
    for (name, curve), (linestyle, color) in zip(curves.items(), styles, strict=False):
        events, logloss, constant = curve.points()
        axes.plot(events, height(logloss, constant), color=color, linestyle=linestyle, label=_literal(name))
    if holdout_from is not None:
        end = next(iter(curves.values())).events
        axes.axvspan(holdout_from, end, color=_GREY, alpha=0.18, linewidth=0, zorder=-1, label="holdout")
    _dress(axes, "events", y_label)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _cut_off_early_peaks(axes: Axes) -> None:
    """One model's bad start would squeeze the differences that matter into a line."""
    lines = [np.asarray(line.get_ydata(), float) for line in axes.lines]
    low = np.nanmin(np.concatenate(lines))
    span = np.nanmax(np.concatenate([line[len(line) // 2 :] for line in lines])) - low
    if span > 0 and low + 1.5 * span < axes.get_ylim()[1]:
        axes.set_ylim(low - 0.05 * span, low + 1.5 * span)


def _dress(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(_GREY)
    axes.tick_params(color=_GREY)
    axes.grid(color=_GREY, alpha=0.22)
    axes.set_axisbelow(True)


def _literal(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")
