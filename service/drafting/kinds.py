"""Decides what each column of a sample is, and says why."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from onnstream.model.encoding.keys import bucket_of
from onnstream.model.encoding.values import BadValue, category_list, category_text, list_in_text, parse_number

Kind = Literal["categorical", "numeric", "multi_valued", "logged_ctr", "time", "left_out"]

CODE_WORDS = {
    *("id", "ids", "code", "key", "type", "zip", "ip", "hash", "category"),
    *("site", "user", "ad", "app", "campaign", "advertiser", "publisher", "creative", "device", "slot"),
}
_AMOUNT_WORDS = {
    *("price", "bid", "floor", "bidfloor", "cost", "amount", "revenue", "spend", "budget", "income", "balance"),
    *("count", "num", "total", "quantity", "views", "visits", "age", "duration", "seconds", "days", "distance"),
    "score",
}
_SCORE_NAMES = {"pctr", "p_ctr", "logged_ctr", "predicted_ctr", "served_ctr", "prediction"}
_ROW_ID = "different in nearly every row, like a row ID"
_NEARLY_ALL = 0.98
_RARE = 5  # sightings of a value, below which its own click rate says nothing
_EDGES = 16


@dataclass(frozen=True)
class Verdict:
    name: str
    kind: Kind
    reason: str
    ids: int = 0  # that the sample would put in the table
    edges: tuple[float, ...] = ()


def words_of(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def judge(name: str, cells: Sequence[Any], labels: Sequence[float | None], *, is_grouped: bool = False) -> Verdict:
    """`is_grouped` says that the file set the thousands of these numbers apart."""
    texts = [_text(cell) for cell in cells]
    counts = Counter(text for text in texts if text)
    present = counts.total()
    words = words_of(name)
    if not counts:
        has_objects = any(isinstance(cell, dict) and cell for cell in cells)
        return Verdict(
            name, "left_out", "too many keys to draft a path for each" if has_objects else "empty in the sample"
        )
    if _gives_label_away(texts, labels):
        return Verdict(name, "left_out", "gives the label away, so it is probably known only after the outcome")
    written_as_lists = sum(count for text, count in counts.items() if "|" in text or list_in_text(text) is not None)
    if any(isinstance(cell, list) for cell in cells) or written_as_lists > 0.05 * present:
        return _judge_lists(name, counts)

    numbers = _numbers(counts)
    last_step = name.rpartition(".")[2].lower()
    if numbers is not None and last_step in _SCORE_NAMES and 0 <= numbers.min() <= numbers.max() <= 1:
        return Verdict(name, "logged_ctr", "named like a served score: measured beside ours, never learned from")
    if numbers is not None and (reason := _why_an_amount(numbers, words, is_grouped)):
        distinct = np.unique(numbers)
        buckets = len({bucket_of(number, ()) for number in distinct})
        edges = _quantile_edges(numbers) if buckets < min(len(distinct), _EDGES // 2) else ()
        return Verdict(
            name, "numeric", f"{reason}, {numbers.min():g} to {numbers.max():g}", len(edges) or buckets, edges
        )
    if len(counts) >= _NEARLY_ALL * present and (present >= 100 or words == {"id"}):
        return Verdict(name, "left_out", _ROW_ID)
    form = "text" if numbers is None else "numbers that look like codes, not amounts"
    return Verdict(name, "categorical", f"{form}; {len(counts):,} distinct", len(counts))


def _text(cell: object) -> str:
    try:
        return "|".join(map(category_text, cell)) if isinstance(cell, list) else category_text(cell)
    except BadValue:
        return ""


def _judge_lists(name: str, counts: Counter[str]) -> Verdict:
    members: Counter[str] = Counter()
    for text, count in counts.items():
        with suppress(BadValue):
            members.update(dict.fromkeys(filter(None, category_list(text)), count))
    if not members:
        return Verdict(name, "left_out", "empty in the sample")
    if len(members) >= _NEARLY_ALL * members.total() >= 100:
        return Verdict(name, "left_out", _ROW_ID)
    return Verdict(name, "multi_valued", f"lists, of {len(members):,} values in all", len(members))


def _gives_label_away(texts: Sequence[str], labels: Sequence[float | None]) -> bool:
    """Whether guessing the label from this column alone would almost never be wrong."""
    counts = Counter(texts)
    groups = Counter(
        (text if counts[text] >= _RARE or not text else None, label) for text, label in zip(texts, labels, strict=True)
    )
    mistakes = sum(min(groups[group, 0.0], groups[group, 1.0]) for group in {group for group, _ in groups})
    rarer_outcomes = min(labels.count(0.0), labels.count(1.0))
    return rarer_outcomes >= _RARE and mistakes <= 0.03 * rarer_outcomes


def _numbers(counts: Counter[str]) -> np.ndarray | None:
    """The column's values, if nearly all are numbers or missing. One with a leading zero is a code."""
    parsed = {}
    for text in counts:
        with suppress(BadValue):
            if not re.match(r"0\d", text):
                parsed[text] = parse_number(text)
    numbers = {text: number for text, number in parsed.items() if number is not None}
    repeats = [counts[text] for text in numbers]
    others = sum(count for text, count in counts.items() if text not in parsed)
    is_numeric = numbers and sum(repeats) >= _NEARLY_ALL * (sum(repeats) + others)
    return np.repeat(list(numbers.values()), repeats) if is_numeric else None


def _why_an_amount(numbers: np.ndarray, words: set[str], is_grouped: bool) -> str | None:
    """Taking a code for an amount merges unrelated values, which costs more than the opposite mistake."""
    if (numbers % 1).any():
        return None if words & {"id", "code", "version", "ver", "osv"} else "fractions"
    if words & _AMOUNT_WORDS and not words & {"id", "code", "type"}:
        return "named like an amount"
    if words & CODE_WORDS:
        return None
    return "grouped in thousands" if is_grouped else "spread like counts" if _spread_like_counts(numbers) else None


def _spread_like_counts(numbers: np.ndarray) -> bool:
    """Counts have a long tail, and each small value is about as common as its neighbours. Codes are jagged."""
    small = np.bincount(numbers[(numbers >= 1) & (numbers <= 20)].astype(int), minlength=21)[1:]
    jumps = sum(abs(right - left) for left, right in pairwise(small))
    far = 10 * max(2, np.median(numbers))
    is_smooth = jumps <= 1.5 * small.max() or np.quantile(numbers, 0.95) > max(far, 10_000)  # too thin to tell
    return bool(small.all() and is_smooth and numbers.max() > far)


def _quantile_edges(numbers: np.ndarray) -> tuple[float, ...]:
    """For a range so narrow that the logarithmic buckets would lump it together."""
    edges = np.quantile(numbers, np.arange(1, _EDGES) / _EDGES, method="lower")
    above_least = numbers[numbers > numbers.min()].min()  # or a common least value would share its bucket
    return tuple(sorted({float(max(edge, above_least)) for edge in edges}))
