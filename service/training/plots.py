"""The picture of `compare`, and what it shares with the report's."""

import textwrap
from collections.abc import Callable, Mapping
from itertools import cycle, product

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from onnstream.service.training.curve import Course, Curve

GREY = "0.55"  # this, and any see-through shade of it, shows on a light page and on a dark one
_PANELS_INCHES = (11, 4.2)
_LEGEND_CHARACTERS = 120  # in a line, of all its columns


def learning_curves(curves: Mapping[str, Curve], holdout_from: int | None) -> Figure:
    """Two panels. The right one sets each curve against the first, or a lone curve against a constant."""
    figure = Figure(figsize=_PANELS_INCHES, layout="constrained")
    absolute, relative = figure.subplots(1, 2, sharex=True)
    courses = {name: curve.losses() for name, curve in curves.items()}
    first = next(iter(courses.values()))
    absolute.plot(first.ends, first.constant_logloss, color=GREY, linestyle=":", label="a constant")
    _draw(absolute, courses, lambda course: course.logloss, "logloss", holdout_from)
    absolute.set_title("Logloss along the stream")
    relative.axhline(0, color=GREY, linewidth=0.8, zorder=0)
    if len(curves) == 1:
        _draw(relative, courses, lambda course: course.constant_logloss - course.logloss, "logloss saved", holdout_from)
        relative.set_title("Logloss saved against a constant")
    else:
        _draw(relative, courses, lambda course: course.logloss - first.logloss, "extra logloss", holdout_from)
        relative.set_title("Extra logloss against the first model below")
        _cut_off_early_peaks(absolute)
        _cut_off_early_peaks(relative)
    _add_legend(figure, absolute)
    return figure


def dress(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(GREY)
    axes.tick_params(color=GREY)
    axes.grid(color=GREY, alpha=0.22)
    axes.set_axisbelow(True)


def _add_legend(figure: Figure, axes: Axes) -> None:
    """The figure grows by what the names need, so that they take no room from the panels."""
    lines, names = axes.get_legend_handles_labels()
    names = [textwrap.fill(name.replace("],", "], ").replace('",', '", '), _LEGEND_CHARACTERS) for name in names]
    columns = max(1, _LEGEND_CHARACTERS // (8 + max(map(len, names))))
    legend = figure.legend(lines, names, loc="outside lower center", ncols=columns, frameon=False)
    width, height = np.divide(legend.get_window_extent().size, figure.dpi)
    figure.set_size_inches(max(_PANELS_INCHES[0], 1.05 * width), _PANELS_INCHES[1] + 1.05 * height)


def _draw(
    axes: Axes,
    courses: Mapping[str, Course],
    height: Callable[[Course], np.ndarray],
    y_label: str,
    holdout_from: int | None,
) -> None:
    styles = cycle(product(("-", "--", "-."), colormaps["tab10"](range(10))))
    for (name, course), (linestyle, color) in zip(courses.items(), styles, strict=False):
        axes.plot(course.ends, height(course), color=color, linestyle=linestyle, label=_literal(name))
    if holdout_from is not None:
        end = next(iter(courses.values())).ends[-1]
        axes.axvspan(holdout_from, end, color=GREY, alpha=0.18, linewidth=0, zorder=-1, label="holdout")
    dress(axes, "events", y_label)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _cut_off_early_peaks(axes: Axes) -> None:
    """One model's bad start would squeeze the differences that matter into a line."""
    lines = [np.asarray(line.get_ydata(), float) for line in axes.lines]
    low = np.nanmin(np.concatenate(lines))
    span = np.nanmax(np.concatenate([line[len(line) // 2 :] for line in lines])) - low
    if span > 0 and low + 1.5 * span < axes.get_ylim()[1]:
        axes.set_ylim(low - 0.05 * span, low + 1.5 * span)


def _literal(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")
