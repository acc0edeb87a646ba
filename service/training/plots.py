"""Learning curves and calibration as pictures."""

from collections.abc import Mapping, Sequence
from itertools import cycle, product

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator

from model.validation.metrics import CalibrationBin
from service.training.curve import Curve

_FEWEST_CLICKS_IN_A_BIN = 3


def learning_curves(curves: Mapping[str, Curve], holdout_from: int | None) -> Figure:
    """The first curve is the reference of the right-hand panel."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    absolute, relative = figure.subplots(1, 2, sharex=True)
    first_name, first = next(iter(curves.items()))
    events, reference, constant = first.points()
    reference_name = first_name
    if len(curves) == 1:
        reference, reference_name = constant, "a constant"
    absolute.plot(events, constant, color="0.55", linestyle=":", label="a constant")
    styles = cycle(product(("-", "--", "-."), colormaps["tab10"](range(10))))
    for (name, curve), (linestyle, color) in zip(curves.items(), styles, strict=False):
        _, logloss, _ = curve.points()
        absolute.plot(events, logloss, color=color, linestyle=linestyle, label=_literal(name))
        relative.plot(events, logloss - reference, color=color, linestyle=linestyle)
    relative.axhline(0, color="0.55", linewidth=0.8, zorder=0)
    for axes, title in ((absolute, "Logloss in each stretch"), (relative, f"Less that of {reference_name}")):
        _dress(axes, _literal(title), "events", None)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if len(curves) > 1:
            _cut_off_early_peaks(axes)
        if holdout_from is not None:
            label = "holdout" if axes is absolute else None
            axes.axvspan(holdout_from, first.events, color="0.92", zorder=-1, label=label)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def calibration(bins: Sequence[CalibrationBin]) -> Figure:
    figure = Figure(figsize=(5, 4.2), layout="constrained")
    axes = figure.subplots()
    _dress(axes, None, "predicted click rate", "observed click rate")
    filled = [item.sums for item in bins if item.sums.clicks >= _FEWEST_CLICKS_IN_A_BIN]
    if filled:
        predicted, observed, weight = np.array([(s.predicted_ctr, s.observed_ctr, s.weight) for s in filled]).T
        ends = (0.7 * min(predicted.min(), observed.min()), 1.3 * max(predicted.max(), observed.max()))
        axes.loglog(ends, ends, color="0.55", linestyle=":")
        axes.scatter(predicted, observed, s=15 + 200 * weight / weight.max(), alpha=0.8)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if ends[1] < 200 * ends[0] else (1,)))
            axis.set_major_formatter(lambda rate, _: f"{100 * rate:g} %")
            axis.set_minor_locator(NullLocator())
    return figure


def _cut_off_early_peaks(axes: Axes) -> None:
    """One model's bad start would squeeze the differences that matter into a line."""
    lines = [np.asarray(line.get_ydata(), float) for line in axes.lines]
    low = np.nanmin(np.concatenate(lines))
    span = np.nanmax(np.concatenate([line[len(line) // 2 :] for line in lines])) - low
    if span > 0 and low + 1.5 * span < axes.get_ylim()[1]:
        axes.set_ylim(low - 0.05 * span, low + 1.5 * span)


def _dress(axes: Axes, title: str | None, x_label: str, y_label: str | None) -> None:
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.9")
    axes.set_axisbelow(True)


def _literal(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")
