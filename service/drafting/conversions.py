"""Finds where a sample's conversions are: in a column of times, or on a topic."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnstream.model.encoding.conversion_times import parse_conversion_time
from onnstream.model.encoding.values import COUNTED_TIME, BadValue
from onnstream.service.drafting.join import JoinDraft
from onnstream.service.drafting.label import Label
from onnstream.service.drafting.sample import Sample
from onnstream.service.drafting.times import EVENT_WORDS, TimeColumn, can_order_events, event_time, text_of, time_column
from onnstream.service.drafting.words import words_of
from onnstream.stream.files.dates import as_iso, packed_format
from onnstream.stream.files.settings import DateOrder

_WORDS = {"conversion", "conv", "converted", "purchase", "purchased", "install", "installed", "attributed", "booked"}
_MOMENT_WORDS = {"at", "ts", "time", "timestamp", "date", "datetime", "dt", "epoch"}
_SALE_WORDS = _WORDS | {"order", "ordered", "sale", "transaction"}
_EARLIER_WORDS = {"impression", "imp", "request", "req", "auction", "bid", "served"}
_LIKELY_SECONDS = 1e9, 2.1e9  # 2001 to 2036
_DAY = 86_400


@dataclass(frozen=True)
class ConversionDraft:
    keys: dict[str, tuple[str, str]]  # each with its value and the reason
    advice: str | None = None  # why the section is only suggested


@dataclass(frozen=True)
class ConversionTimes:
    name: str
    cells: list[Any]  # None where there was no conversion
    clock: TimeColumn | None = None  # the rows' own time, in a log that counts seconds from its start


class ConversionTopic(NamedTuple):
    named: JoinDraft
    messages: Sample


def is_named_like_a_conversion_time(name: str) -> bool:
    words = words_of(name)
    return bool(words & _WORDS and words & _MOMENT_WORDS) and words <= _WORDS | EVENT_WORDS


def conversion_column(sample: Sample, order: DateOrder | None) -> ConversionTimes | None:
    """Named like one, with times in some rows and none in the others."""
    named = [name for name in sample.columns if words_of(name) & _WORDS]
    others = (time_column(name, sample, order) for name in sample.columns if named and name not in named)
    own, unseen = event_time(list(filter(None, others))), None
    for name in named:
        if not own and is_named_like_a_conversion_time(name) and (counted := _counted_from_the_start(sample, name)):
            return counted
        written = list(map(text_of, sample.columns[name]))
        cells = _without_placeholders(written)
        if None not in cells:
            continue
        if found := time_column(name, replace(sample, columns={name: cells}), order):
            if not (own and len(found.seconds)) or found.seconds.max() > own.seconds.min() - _DAY:
                return ConversionTimes(name, cells)
        elif own and is_named_like_a_conversion_time(name) and len(set(written)) == 1:
            unseen = unseen or ConversionTimes(name, cells)  # the sample is too short to hold one
    return unseen


def conversion_time(messages: Sample, of_the_events: str | None = None) -> TimeColumn | None:
    """A message's own time, by its name: it may hold its click's too. A bare date counts if it is named as a sale's."""

    def merit(time: TimeColumn) -> tuple[bool, bool, bool]:
        return (
            can_order_events(time, on_a_topic=True),
            bool(words_of(time.name) & _SALE_WORDS),
            time.name == of_the_events,
        )

    def is_named_so(name: str) -> bool:
        words = words_of(name)
        is_plain = words <= (_SALE_WORDS | EVENT_WORDS) - _EARLIER_WORDS and words & (_MOMENT_WORDS | {"created"})
        return bool(is_plain) or is_named_like_a_conversion_time(name.rpartition(".")[2])

    found = (time_column(name, messages, None) for name in filter(is_named_so, messages.columns))
    return max((time for time in found if time and time.filled >= 0.9 and any(merit(time))), key=merit, default=None)


def draft_topic(topic: ConversionTopic, of_the_events: str | None) -> ConversionDraft:
    named, messages = topic
    keys = {"topic": (named.clicks_topic, "each names its click's event"), "id": (named.id, named.reason)}
    time = conversion_time(messages, of_the_events)
    if time and time.name != of_the_events and not (time.form or time.obstacle):
        keys["time"] = time.name, "when the conversion happened, in place of Kafka's timestamp"
    return ConversionDraft(keys)


def draft_column(column: ConversionTimes, label: Label, *, has_time: bool) -> ConversionDraft:
    keys = {"column": (column.name, "the time of the row's conversion")}
    clicked = [cell for cell, value in zip(column.cells, label.values, strict=True) if value]
    if not has_time:
        return ConversionDraft(
            keys, "To learn conversions as they come, name the row's own time under [features], and add:"
        )
    if label.name and clicked and None not in clicked:
        return ConversionDraft(
            keys, "The label seems to be the conversion. To learn it as late as it comes, remove `label`, and add:"
        )
    return ConversionDraft(keys)


def _seconds(text: str) -> float | None:
    """0 for none, and None where it cannot be read."""
    with suppress(BadValue):
        return max(0, parse_conversion_time(text, packed_format([text])) or 0)
    iso = as_iso(text, "day-first") or as_iso(text, "month-first")
    return _seconds(iso) if iso and iso != text else None


def _without_placeholders(texts: list[str]) -> list[Any]:
    repeated = {text: _seconds(text) for text, count in Counter(texts).items() if count > 1 or len(text) <= 2}
    low, high = _LIKELY_SECONDS
    placeholders = {text for text, seconds in repeated.items() if seconds is not None and not low < seconds < high}
    return [None if text in placeholders else text for text in texts]


def _counted_from_the_start(sample: Sample, name: str) -> ConversionTimes | None:
    """Some column that is named like the rows' time rises, and no conversion comes before it."""

    def numbers(column: str) -> np.ndarray:
        texts = list(map(text_of, sample.columns[column]))
        read = {text: _seconds(text) for text in set(texts)}
        return np.array([read[text] for text in texts], float)

    converted_at = numbers(name)
    converts = converted_at > 0
    for other in sample.columns if converts.any() and not converts.all() else ():
        if words_of(other) & _MOMENT_WORDS and words_of(other) <= EVENT_WORDS:
            times = numbers(other)
            if np.ptp(times) > 0 and (np.diff(times) >= 0).all() and (converted_at >= times)[converts].all():
                cells = np.where(converts, converted_at, np.array(None)).tolist()
                return ConversionTimes(name, cells, TimeColumn(other, times, 1.0, COUNTED_TIME))
    return None
