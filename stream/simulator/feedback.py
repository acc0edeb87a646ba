"""The clicks and conversions of simulated events, delivered in the ways of other companies' systems.

What happens, and when, depends on the seed and the events' times alone. A way changes only what is told of it.
"""

import heapq
import math
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple
from uuid import UUID

import numpy as np

from onnstream.stream.simulator.traffic import Record, phases_of

_OF_EITHER_FEED = (
    *("late", "daily", "by-campaign", "repeated", "paused"),
    *("upper-case", "unknown-ids", "ahead", "1970", "lost", "half-lost"),
)
WAYS = (
    *(f"{feed}-{how}" for feed in ("clicks", "conversions") for how in _OF_EITHER_FEED),
    *("conversions-placeholders", "macro-id", "impression-2100"),
)
ODD_PLATFORM, MACRO = "tablet", "${AUCTION_ID}"

_HOUR, _DAY, _YEAR_2100 = 3600, 86_400, 4_102_444_800.0
_CLICK_SECONDS = 5.0  # the mean delay, where the join's window has room for it


class SimulatedMessage(NamedTuple):
    record: Record
    stamp: float  # when it is delivered, or its own time where the record has no name for that


class _Happening(NamedTuple):
    time: float
    serial: int
    id: str
    campaign: int
    platform: str
    dated_back: float  # as its impression was
    luck: float
    is_placeholder: bool = False


class _Report(NamedTuple):
    arrival: float
    rank: tuple[float, ...]  # among those that arrive together
    id: str
    dated: float


class SimulatedFeed:
    """One topic of feedback. It tells each thing in the ways that hold when it happens."""

    def __init__(
        self, kind: Literal["clicks", "conversions"], id_name: str, time_name: str | None, window_seconds: float
    ) -> None:
        self.kind, self.id_name, self.time_name, self.window = kind, id_name, time_name, window_seconds
        self._start = self._now = math.inf
        self._coming: list[_Happening] = []
        self._paused: list[_Report] = []
        self._on_the_way: list[_Report] = []

    def expect(self, happening: _Happening) -> None:
        self._start = min(self._start, happening.time)
        heapq.heappush(self._coming, happening)

    def due(self, now: float, ways: Collection[str] = ()) -> list[SimulatedMessage]:
        hows = {way.removeprefix(f"{self.kind}-") for way in ways}
        if "paused" not in hows:
            self._resume()
        while self._coming and self._coming[0].time <= now:
            for told in self._told(heapq.heappop(self._coming), hows):
                heapq.heappush(self._paused if "paused" in hows else self._on_the_way, told)
        self._now = now
        return self._arrived(now)

    def rest(self) -> list[SimulatedMessage]:
        """All that has happened and is not delivered yet. So a run has the same feedback, however late it comes."""
        self._resume()
        return self._arrived(math.inf)

    def _told(self, what: _Happening, hows: set[str]) -> Iterator[_Report]:
        if "lost" in hows or ("half-lost" in hows and what.serial % 2):
            return
        name, dated, arrival = what.id, what.time - what.dated_back, what.time
        if "unknown-ids" in hows:
            name = name[::-1]
        if "upper-case" in hows and what.platform == ODD_PLATFORM:
            name = name.upper()
        if "ahead" in hows:
            dated += 3 * _HOUR
        if "1970" in hows or what.is_placeholder:
            dated = 0.0
        if "late" in hows:
            arrival += 6 * _HOUR * what.luck
        rank: tuple[float, ...] = (0, what.time)
        if hows & {"daily", "by-campaign"}:
            arrival = self._start + _DAY * (1 + (arrival - self._start) // _DAY)
            rank = (what.campaign, what.time) if "by-campaign" in hows else (0, what.luck)
        yield _Report(arrival, rank, name, dated)
        if "repeated" in hows:
            yield _Report(arrival + _HOUR * what.luck**4, rank, name, dated)  # most retries come soon

    def _resume(self) -> None:
        for arrival, rank, name, dated in self._paused:
            heapq.heappush(self._on_the_way, _Report(max(arrival, self._now), (-1, arrival, *rank), name, dated))
        self._paused = []

    def _arrived(self, until: float) -> list[SimulatedMessage]:
        messages = []
        while self._on_the_way and self._on_the_way[0].arrival <= until:
            arrival, _, name, dated = heapq.heappop(self._on_the_way)
            messages.append(_message({self.id_name: name}, self.time_name, dated, min(arrival, self._now)))
        return messages


class SimulatedFeedback:
    """Gives events their times and IDs, and has the feeds expect what comes of them. None falls after its window."""

    def __init__(
        self,
        time_name: str | None,
        clicks: SimulatedFeed | None,
        conversions: SimulatedFeed | None,
        seed: int = 0,
        id_seed: int | None = 0,
        advertiser_name: str = "advertiser",
    ) -> None:
        """With no `id_seed`, the IDs are new, so that a second run on the same topics reuses none."""
        self._advertiser_name = advertiser_name
        self._time_name, self._clicks, self._conversions = time_name, clicks, conversions
        self.feeds = [feed for feed in (clicks, conversions) if feed]
        self._luck, self._ids = np.random.default_rng([seed, 1]), np.random.default_rng(id_seed)
        self._serial, self._has_strayed = 0, False

    def show(
        self, events: list[Record], times: np.ndarray, ways: Collection[str] = (), dated_back: float = 0.0
    ) -> list[SimulatedMessage]:
        """The events as their topic gets them. They lose their label where clicks have a topic of their own."""
        dates = (times - dated_back).tolist()
        if "impression-2100" in ways and not self._has_strayed and any(labels := [each["click"] for each in events]):
            dates[labels.index(1)], self._has_strayed = _YEAR_2100, True
        if self.feeds:
            self._identify(events, ways)
            self._expect(events, times, ways, dated_back)
        return [
            _message(event, self._time_name, dated, sent)
            for event, dated, sent in zip(events, dates, times.tolist(), strict=True)
        ]

    def _identify(self, events: list[Record], ways: Collection[str]) -> None:
        names = [feed.id_name for feed in self.feeds]
        for event, halves in zip(events, self._ids.integers(2**64, size=(len(events), 2), dtype="<u8"), strict=True):
            is_unfilled = "macro-id" in ways and event["device"] == ODD_PLATFORM
            event |= dict.fromkeys(names, MACRO if is_unfilled else str(UUID(bytes=halves.tobytes(), version=4)))

    def _expect(self, events: list[Record], times: np.ndarray, ways: Collection[str], dated_back: float) -> None:
        clicks, conversions, advertiser = self._clicks, self._conversions, self._advertiser_name
        lucks, cvr = self._luck.random((len(events), 5)).tolist(), true_cvr(events, advertiser)
        # The advertisers' mean delays run from a hundredth of the window to a quarter.
        paces = 0.05 * 5 ** np.cos(phases_of(np.array([event[advertiser] for event in events]), 2))
        for at, (event, shown) in enumerate(zip(events, times.tolist(), strict=True)):
            if not (event.pop("click") if clicks else event["click"]):
                continue
            to_click, of_click, converts, to_convert, of_conversion = lucks[at]
            self._serial += 1
            about = self._serial, event[self.feeds[0].id_name], event[advertiser], event["device"], dated_back
            delay = 0.0
            if clicks:
                delay = _delay(to_click, min(_CLICK_SECONDS, clicks.window / 20), clicks.window)
                clicks.expect(_Happening(shown + delay, *about, of_click))
            if not conversions or delay >= conversions.window:
                continue
            if converts < cvr[at]:
                delay += _delay(to_convert, float(paces[at]) * conversions.window, conversions.window - delay)
                conversions.expect(_Happening(shown + delay, *about, of_conversion))
            elif "conversions-placeholders" in ways:
                conversions.expect(_Happening(shown + delay, *about, of_conversion, is_placeholder=True))


def true_cvr(events: list[Record], advertiser_name: str = "advertiser") -> np.ndarray:
    """The chance that a click on each converts."""
    advertisers = np.array([event[advertiser_name] for event in events])
    on_desktop = np.array([event["device"] == "desktop" for event in events])
    return 1 / (1 + np.exp(2.2 - np.cos(phases_of(advertisers, 1)) - 0.5 * on_desktop))


def _delay(luck: float, mean: float, window: float) -> float:
    """Exponential, and cut off just short of the window, since times are rounded."""
    return -mean * math.log1p(luck * math.expm1(-0.99 * window / mean))


def _message(record: Record, time_name: str | None, dated: float, sent: float) -> SimulatedMessage:
    if time_name:
        return SimulatedMessage(record | {time_name: round(dated, 3)}, sent)
    return SimulatedMessage(record, dated)
