"""Finds the columns of a sample that hold times, and the one that says when each event happened."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnstream.model.encoding.values import COUNTED_TIME, BadValue, category_text, parse_time
from onnstream.service.drafting.kinds import Verdict
from onnstream.service.drafting.sample import Sample
from onnstream.service.drafting.words import CODE_WORDS, words_of
from onnstream.stream.files.dates import as_iso, date_order, packed_format
from onnstream.stream.files.records import is_blank
from onnstream.stream.files.settings import DateOrder

_TIME_WORDS = {"ts", "time", "timestamp", "date", "datetime", "dt", "day", "hour", "at", "epoch", "created"}
EVENT_WORDS = _TIME_WORDS | {
    *("event", "impression", "imp", "request", "req", "auction", "bid", "log", "logged", "served", "received"),
    *("utc", "unix", "s", "sec", "ms", "millis", "us", "micros", "ns", "nanos", "ext"),
}
_DATE = re.compile(
    r"\d{4}([-/.])\d\d?\1\d\d?(\b|T)"  # 2025-03-01
    r"|\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{4}\b"  # 01.03.2025, 1 March 2025
    r"|\d\d?[-/](\d\d?|[A-Za-z]{3})[-/]\d\d\b"  # 3/1/25, 01-Mar-25
    r"|([A-Z][a-z]{2},? )?([A-Z][a-z]{2,8} \d\d?,?|\d\d? [A-Z][a-z]{2}) \d{4}\b"  # Sat Mar 01 2025
)
_SAVE_AS_ISO = "save it as 2024-01-31 13:00:00"
_ROWS = 500  # spread over the sample
_SPELT_DATES = 5000
_HOUR, _DAY = 3600, 86_400


@dataclass(frozen=True)
class TimeColumn:
    name: str
    seconds: np.ndarray  # since 1970; none if they cannot be read as they stand
    filled: float  # the share of events that have one
    form: str | None = None  # for [features] time_formats
    order: DateOrder | None = None  # for [files] dates
    obstacle: str | None = None
    is_spelt: bool = False  # as a spreadsheet does

    def is_finer_than(self, span: int) -> bool:
        if self.form and self.form != COUNTED_TIME:
            return ("%H" if span == _DAY else "%M") in self.form
        return bool((self.seconds % span).any())

    @property
    def is_of_the_event(self) -> bool:
        """Unlike a user's day of signing up, it is named so, or it follows the order of the log."""
        if self.obstacle or self.filled < 0.9:
            return False
        steps = np.diff(self.seconds)
        is_in_order = steps.any() and min((steps < 0).mean(), (steps > 0).mean()) < 0.1
        return words_of(self.name) <= EVENT_WORDS or bool(is_in_order)

    def verdict(self) -> Verdict:
        advice = f". To use its hour, {self.obstacle}" if self.obstacle else ""
        return Verdict(self.name, "time", f"a timestamp, which never comes round again{advice}")


def time_column(name: str, sample: Sample, order: DateOrder | None) -> TimeColumn | None:
    cells = sample.columns[name][:: max(1, len(sample) // _ROWS)]
    texts = _filled(cells)
    filled = len(texts) / len(cells)
    texts = texts or _filled(filter(None, sample.columns[name]))[:_ROWS]
    if not texts:
        return None
    words = words_of(name)
    if sum(1 for text in texts if _DATE.match(text)) >= 0.98 * len(texts):
        return _dates(name, texts, filled, order, sample.is_table)
    is_named = bool(words & _TIME_WORDS)
    if not is_named and words & CODE_WORDS:
        return None
    length, count = Counter(map(len, texts)).most_common(1)[0]
    usual = {text for text in texts if len(text) == length or count < 0.98 * len(texts)}  # a few rows may be broken
    if (form := packed_format(usual)) and (is_named or length > 8 or len(usual) >= 5):
        return TimeColumn(name, _seconds(texts, form), filled, form)
    seconds = _seconds(texts)
    if words & {"date", "datetime", "timestamp"} and len(seconds) and 40_000 < seconds.min() <= seconds.max() < 55_000:
        return TimeColumn(name, np.empty(0), filled, obstacle=_SAVE_AS_ISO)  # a spreadsheet's count of days
    in_this_century = len(seconds) >= 0.98 * len(texts) and 9e8 < seconds.min() <= seconds.max() < 4e9
    return TimeColumn(name, seconds, filled) if in_this_century and (is_named or np.ptp(seconds) < 4e7) else None


def event_time(columns: Sequence[TimeColumn]) -> TimeColumn | None:
    def merit(column: TimeColumn) -> tuple[bool, ...]:
        return column.is_finer_than(_DAY), words_of(column.name) <= EVENT_WORDS, column.is_finer_than(_HOUR)

    return max((column for column in columns if column.is_of_the_event), key=merit, default=None)


def fields_of(time: TimeColumn, others: Sequence[str]) -> Iterator[Verdict]:
    """The parts of the time that do come round again, unless the log has them as columns of their own."""
    present = {name.rpartition(".")[2].lower().replace("_", "") for name in others}
    if time.is_finer_than(_DAY) and not present & {"hour", "hourofday"}:
        yield Verdict(f"hour({time.name})", "categorical", "0 to 23; in UTC unless timezone is set", 24)
    if not present & {"weekday", "dayofweek", "dow"}:
        yield Verdict(f"weekday({time.name})", "categorical", "the day of the week", 7)


def can_order_events(time: TimeColumn, on_a_topic: bool) -> bool:
    """Kafka's own timestamps are better than whole hours."""
    return time.is_finer_than(_HOUR if on_a_topic else _DAY)


def seconds_of(time: TimeColumn, cells: Sequence[Any], order: DateOrder | None) -> np.ndarray:
    """Each cell's time, or NaN. A spreadsheet's dates are slow to read, so one may stand for the next few."""
    texts = [cell if isinstance(cell, str) else text_of(cell) for cell in cells]
    distinct = list(dict.fromkeys(texts))
    if time.is_spelt:
        step = 1 + len(distinct) // _SPELT_DATES
        read = np.array([_read(as_iso(text, order or time.order)) for text in distinct[::step]], float).repeat(step)
    else:
        read = np.array([_read(text, time.form) for text in distinct], float)
    seconds = dict(zip(distinct, read.tolist(), strict=False))
    return np.array([seconds[text] for text in texts])


def text_of(cell: Any) -> str:
    """Empty for a list or an object."""
    with suppress(BadValue):
        return category_text(cell)
    return ""


def _filled(cells: Iterable[Any]) -> list[str]:
    return [text for cell in cells if not is_blank(cell) and (text := text_of(cell))]


def _dates(name: str, texts: list[str], filled: float, order: DateOrder | None, is_table: bool) -> TimeColumn:
    if len(seconds := _seconds(texts)) >= 0.98 * len(texts):
        return TimeColumn(name, seconds, filled)
    shown, unclear = date_order(texts)
    if not is_table:
        obstacle = "give its format under [features] time_formats"
    elif unclear and not order:
        obstacle = f'say how to read {unclear} with [files] dates = "day-first" or "month-first"'
    elif len(seconds := _seconds([as_iso(text, order or shown) for text in texts])) >= 0.98 * len(texts):
        return TimeColumn(name, seconds, filled, order=shown, is_spelt=True)
    else:
        obstacle = _SAVE_AS_ISO
    return TimeColumn(name, np.empty(0), filled, obstacle=obstacle)


def _seconds(texts: Sequence[str | None], form: str | None = None) -> np.ndarray:
    return np.array([seconds for text in texts if (seconds := _read(text, form)) is not None])


def _read(text: str | None, form: str | None = None) -> float | None:
    try:
        return parse_time(text, form)
    except BadValue:
        return None
