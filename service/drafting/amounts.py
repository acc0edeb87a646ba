"""Tells amounts from codes that are written as numbers."""

import re
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import numpy as np

from onnstream.model.encoding.values import BadValue, parse_number
from onnstream.service.drafting.words import CODE_WORDS, words_of

EDGES = 16

_AMOUNT_WORDS = {
    *("price", "bid", "floor", "cost", "amount", "revenue", "spend", "budget", "income", "balance", "cpm", "cpc"),
    *("micros", "cents", "usd", "eur", "count", "cnt", "num", "total", "sum", "avg", "mean", "quantity", "qty"),
    *("views", "pageviews", "visits", "sessions", "impressions", "imps", "clicks", "purchases", "orders"),
    *("frequency", "freq", "age", "duration", "elapsed", "latency", "delay", "recency", "tenure", "gap"),
    *("ms", "millis", "milliseconds", "sec", "secs", "seconds", "mins", "minutes", "hrs", "hours", "days", "weeks"),
    *("months", "years", "distance", "km", "miles", "bytes", "score"),
}
_SPAN_WORDS = {"since", "ago", "until"}
_RUN_TOGETHER = re.compile(r"\w+(price|floor|amount|cost|(?<!ac)count)|\w+since\w+").fullmatch
_LABEL_WORDS = {"id", "code", "type"}
_SPECIAL_VALUES = 3  # such as 0, -1 and a cap, which may be far commoner than their neighbours


def numbers_in(counts: Counter[str]) -> np.ndarray | None:
    """The column's values, if nearly all are numbers or missing. One with a leading zero is a code."""
    parsed = {}
    for text in counts:
        with suppress(BadValue):
            if not re.match(r"0\d", text):
                parsed[text] = parse_number(text)
    numbers = {text: number for text, number in parsed.items() if number is not None}
    repeats = [counts[text] for text in numbers]
    others = sum(count for text, count in counts.items() if text not in parsed)
    is_numeric = numbers and sum(repeats) >= 0.98 * (sum(repeats) + others)
    return np.repeat(list(numbers.values()), repeats) if is_numeric else None


def is_named_like_an_amount(name: str) -> bool:
    words = words_of(name)
    is_named = words & _AMOUNT_WORDS or any(map(_RUN_TOGETHER, words))
    return bool(words & _SPAN_WORDS or (is_named and not words & _LABEL_WORDS))


def is_named_like_a_version(name: str) -> bool:
    """Or like another code that may have a point in it."""
    return bool(words_of(name) & {"id", "code", "version", "ver", "osv"})


def why_an_amount(name: str, numbers: np.ndarray, is_grouped: bool) -> str | None:
    """Taking a code for an amount merges unrelated values, which costs more than the opposite mistake."""
    words = words_of(name)
    if (numbers % 1).any():
        return None if is_named_like_a_version(name) else "fractions"
    if is_named_like_an_amount(name):
        return "named like an amount"
    if words & CODE_WORDS:
        return None
    if is_grouped:
        return "grouped in thousands"
    if _spread_like_counts(numbers):
        return "spread like counts"
    return "spread like a measurement" if _spread_like_a_measurement(numbers) else None


def quantile_edges(numbers: np.ndarray) -> tuple[float, ...]:
    """For a range so narrow that the logarithmic buckets would lump it together."""
    edges = np.quantile(numbers, np.arange(1, EDGES) / EDGES, method="lower")
    above_least = numbers[numbers > numbers.min()].min()  # or a common least value would share its bucket
    return tuple(sorted({float(max(edge, above_least)) for edge in edges}))


def _spread_like_counts(numbers: np.ndarray) -> bool:
    """Counts have a long tail, and each small value is about as common as its neighbours. Codes are jagged."""
    small = np.bincount(numbers[(numbers >= 1) & (numbers <= 20)].astype(int), minlength=21)[1:]
    jumps = sum(abs(right - left) for left, right in pairwise(small))
    far = 10 * max(2, np.median(numbers))
    is_smooth = jumps <= 1.5 * small.max() or np.quantile(numbers, 0.95) > max(far, 10_000)  # too thin to tell
    return bool(small.all() and is_smooth and numbers.max() > far)


def _spread_like_a_measurement(numbers: np.ndarray) -> bool:
    """It thins out towards large values, and next-door values differ in number only by chance.

    Hashes and row numbers fill their range evenly, and a popular code says nothing about the next one.
    """
    values, counts = np.unique(numbers, return_counts=True)
    if len(values) < 50 or np.abs(values).max() >= 1e11:
        return False
    usual = np.sort(np.argsort(counts)[:-_SPECIAL_VALUES])
    values, counts = values[usual], counts[usual]
    gaps = np.diff(values).astype(np.int64)
    next_door = np.where(gaps == np.gcd.reduce(gaps), counts[1:], 0)
    jaggedness = np.mean((counts[:-1] - next_door) ** 2 / (counts[:-1] + next_door))  # about 1 by chance alone
    low, median, third, top = np.quantile(np.repeat(values, counts), [0.01, 0.5, 0.75, 0.99])
    return bool(jaggedness < 2 and top - third > 1.6 * (third - median) > 0 and top > 1.5 * low)
