"""Charts along the stream. They are laid out in percent, so that they fill any width and their text keeps its size."""

from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.ticker import EngFormatter, MaxNLocator

from onnstream.service.training.report.places import EventSpan, Places
from onnstream.stream.status import spell_time

# In pixels.
_PLOT, _STRIP, _LANE, _LINE = 150, 18, 22, 15
_BADGE_SHARE = 0.085  # of a phone's plot
_MOST_LANES = 4
_ROUND_STEPS = 1, 2, 2.5, 5, 10
_CLOCK_SECONDS = 10 * 86400  # a longer run needs no time of day


class Line(NamedTuple):
    name: str
    style: Literal["first", "second", "third", "dashed"]
    ends: np.ndarray  # of the stretches
    heights: np.ndarray  # NaN leaves a gap


class ChartMark(NamedTuple):
    number: int  # of its notice
    title: str
    span: EventSpan


class Shade(NamedTuple):
    name: str
    span: EventSpan


class Strip(NamedTuple):
    name: str
    note: str
    ends: np.ndarray
    shares: np.ndarray


class Chart(NamedTuple):
    """What a section's charts have in common."""

    places: Places
    marks: Sequence[ChartMark] = ()
    shades: Sequence[Shade] = ()

    def of_rates(self, lines: Sequence[Line]) -> str:
        return self.of_lines(lines, lambda rate: f"{100 * rate:g}%")

    def of_lines(self, lines: Sequence[Line], spell: Callable[[float], str] = "{:g}".format) -> str:
        """It always shows zero."""
        heights = np.concatenate([[0], *(line.heights[np.isfinite(line.heights)] for line in lines)])
        ticks = np.round(MaxNLocator(4, steps=_ROUND_STEPS).tick_values(heights.min(), heights.max() or 1e-3), 12)

        def y_of(height: np.ndarray) -> np.ndarray:
            return _PLOT * (ticks[-1] - height) / (ticks[-1] - ticks[0])

        scale = "".join(
            f'<line class="{"rule" if tick else "zero"}" x2="100%" y1="{y:.1f}" y2="{y:.1f}"/>'
            f'<text x="-6" y="{y + 4:.1f}" text-anchor="end">{spell(tick + 0.0)}</text>'
            for tick, y in zip(ticks, y_of(ticks), strict=True)
        )
        paths = "".join(
            f'<path class="{line.style}" d="{self._through(line.ends, y_of(line.heights))}"/>' for line in lines[::-1]
        )
        legend = "".join(f'<span class="{line.style}">{escape(line.name)}</span>' for line in lines)
        legend += "".join(f'<span class="shade">{escape(shade.name)}</span>' for shade in self.shades)
        shades = "".join(self._rectangle(shade.span, _PLOT) for shade in self.shades)
        behind = f'<g class="shade">{shades}</g>{self._bands(_PLOT)}{scale}'
        plot = f'<svg class="plot" height="{_PLOT}">{behind}{_stretched(paths, _PLOT)}</svg>'
        return f'<div class="legend">{legend}</div><figure class="chart">{self._lanes()}{plot}{self._axis()}</figure>'

    def of_strips(self, strips: Sequence[Strip]) -> str:
        """Each is as high as a share of 100 %."""

        def drawn(strip: Strip) -> str:
            corners = zip(_STRIP * (1 - strip.shares), self._x(strip.ends), strict=True)
            area = f'<path d="M0 {_STRIP}{"".join(f"V{y:.1f}H{x:.1f}" for y, x in corners)}V{_STRIP}"/>'
            return (
                f'<div class="strip"><b>{escape(strip.name)}</b> {escape(strip.note)}<svg height="{_STRIP}">'
                f'<rect class="whole" width="100%" height="100%"/>{_stretched(area, _STRIP)}{self._bands(_STRIP)}'
                "</svg></div>"
            )

        return f'<figure class="chart">{self._lanes()}{"".join(map(drawn, strips))}{self._axis()}</figure>'

    def _x(self, events: np.ndarray | float) -> np.ndarray:
        """In percent."""
        return 100 * np.asarray(events) / self.places.events

    def _through(self, ends: np.ndarray, ys: np.ndarray) -> str:
        """The middle of each stretch. A lone point is a dot."""
        middles, is_drawn = self._x((np.append(0, ends)[:-1] + ends) / 2), np.isfinite(ys)
        points = zip(middles, ys, is_drawn, np.append(False, is_drawn), strict=False)
        return "".join(f"L{x:.1f} {y:.1f}" if on else f"M{x:.1f} {y:.1f}h0" for x, y, drawn, on in points if drawn)

    def _rectangle(self, span: EventSpan, height: int) -> str:
        return f'<rect x="{self._x(span.start):.2f}%" width="{self._x(span.end - span.start):.2f}%" height="{height}"/>'

    def _bands(self, height: int) -> str:
        places = {self._x(at).item() for mark in self.marks for at in mark.span if 0 < at < self.places.events}
        edges = "".join(f'<line class="edge" x1="{x:.2f}%" x2="{x:.2f}%" y2="{height}"/>' for x in sorted(places))
        return f'<g class="bands">{"".join(self._rectangle(mark.span, height) for mark in self.marks)}</g>{edges}'

    def _lanes(self) -> str:
        """Above the plot, each mark's number and a line that is as long as it lasted."""
        lanes = self._share_out_marks()
        drawn = (self._mark(marks, _LANE * place + _LANE // 2) for place, lane in enumerate(lanes) for marks in lane)
        return f'<svg height="{_LANE * len(lanes) + 8}">{"".join(drawn)}</svg>'

    def _share_out_marks(self) -> list[list[list[ChartMark]]]:
        """By lane, those that are drawn as one. A mark that finds no room joins the one before it."""
        lanes: list[list[list[ChartMark]]] = []
        latest, badge = list[ChartMark](), _BADGE_SHARE * self.places.events
        for mark in sorted(self.marks, key=lambda mark: mark.span.start):
            taken_until = [max(max(end + badge / 2, start + badge) for *_, (start, end) in lane[-1]) for lane in lanes]
            place = next((place for place, until in enumerate(taken_until) if until <= mark.span.start), len(lanes))
            if place == _MOST_LANES:
                latest.append(mark)
                continue
            lanes += [[]] * (place == len(lanes))
            lanes[place].append(latest := [mark])
        return lanes

    def _mark(self, marks: Sequence[ChartMark], y: int) -> str:
        first, title = marks[0], "\n".join(f"{mark.number}: {mark.title}" for mark in marks)
        start, end = (f"{self._x(at):.2f}%" for at in (first.span.start, max(mark.span.end for mark in marks)))
        return (
            f'<a class="mark" href="#notice-{first.number}"><title>{escape(title)}</title>'
            f'<line x1="{start}" x2="{end}" y1="{y}" y2="{y}"/><line x1="{end}" x2="{end}" y1="{y - 5}" y2="{y + 5}"/>'
            f'<circle cx="{start}" cy="{y}" r="10"/>'
            f'<text x="{start}" y="{y + 4}" text-anchor="middle">{first.number}{"+" * (len(marks) > 1)}</text></a>'
        )

    def _axis(self) -> str:
        ticks = MaxNLocator(8, steps=_ROUND_STEPS, integer=True).tick_values(0, self.places.events)
        drawn = []
        for number, tick in enumerate(tick for tick in ticks if 0 <= tick <= self.places.events):
            x, labels = f"{self._x(tick):.2f}%", list(self._labels(tick))
            texts = (f'<text x="{x}" y="{_LINE * row + 3}">{label}</text>' for row, label in enumerate(labels, 1))
            line = f'<line class="zero" x1="{x}" x2="{x}" y2="5"/>'
            drawn.append(f'<g class="{"spare" if number % 2 else "tick"}">{line}{"".join(texts)}</g>')
        return f'<svg height="{_LINE * len(labels) + 8}" text-anchor="middle">{"".join(drawn)}</svg>'

    def _labels(self, events: float) -> Iterator[str]:
        yield EngFormatter(sep="")(events) if events else "event 0"
        if (time := self.places.time_at(events)) is not None:
            day, _, clock = spell_time(time).partition("T")
            yield day
            if self.places.seconds < _CLOCK_SECONDS:
                yield f"{clock[:5]} UTC"


def _stretched(paths: str, height: int) -> str:
    return f'<svg viewBox="0 0 100 {height}" preserveAspectRatio="none">{paths}</svg>'
