"""Tells rows of totals from single impressions, and finds the columns that count them."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from onnstream.model.errors import ConfigError
from onnstream.service.drafting.kinds import cell_text
from onnstream.service.drafting.label import Label, choose_label, flag_named_like_a_label, is_flag
from onnstream.service.drafting.reports import (
    CLICK_WORDS,
    IMPRESSION_WORDS,
    ReportCounts,
    correlation,
    counts_non_clicks,
    reported_numbers,
)
from onnstream.service.drafting.sample import Sample
from onnstream.service.drafting.words import own_words, words_of
from onnstream.stream.files.names import MissingColumn, find
from onnstream.stream.files.records import is_blank

_ONE_CLICK = {"click", "clk", "clicked", "label"}
_PERHAPS_IMPRESSIONS = {
    *("impression", "imp", "views", "view", "shows", "show", "shown", "displays", "display", "exposures", "exposure"),
    *("pv", "pvs", "served", "delivered", "sends", "sent"),
}
_SUM_WORDS = {"total", "sum", "num", "number", "n", "nb", "count", "cnt"}
_BESIDE_A_COUNT = _SUM_WORDS | {"of", "ad", "server", "all", "link", "metrics", "metric", "column"}
_MANY_CLICKS = 5  # on one impression


def read_outcomes(
    sample: Sample, label: str | None, impressions: str | None
) -> tuple[Sample, Label, ReportCounts | None]:
    """`label` and `impressions` are names that the user gave."""
    if sample.is_vowpal:
        return *choose_label(sample, label or "label"), None
    unnamed = _unnamed_totals(sample) if sample.declared and not impressions else None
    if unnamed and (label == unnamed[0] or label not in sample.columns):
        sample = sample.renamed(unnamed[0], label or unnamed[0])
        label, impressions = label or unnamed[0], unnamed[1]
    if not impressions and (flag := _label_beside_past_counts(sample)) and label in (None, flag):
        return *choose_label(sample, flag), None
    if totals := _find_totals(sample, label, impressions and _column(impressions, sample)):
        return sample, totals.label, totals
    return *choose_label(sample, label), None


def _label_beside_past_counts(sample: Sample) -> str | None:
    """Beside `clicked`, a column `clicks` is the ad's past, unless the one merely says that the other is not 0."""
    flag, counted = flag_named_like_a_label(sample), _named(sample, CLICK_WORDS)
    if not (flag and counted):
        return None
    clicked, clicks = (reported_numbers(sample.columns[name]) > 0 for name in (flag, counted[0]))
    return None if (clicked == clicks).all() else flag


def _unnamed_totals(sample: Sample) -> tuple[str, str] | None:
    """With no header and no label at either end: two columns side by side, as in KDD Cup 2012."""
    names = list(sample.columns)
    if any(is_flag(sample, name) for name in (names[0], names[-1])):
        return None
    counts = {name: _counts(cells[:5000]) for name, cells in sample.columns.items()}
    for neighbours in pairwise(names):
        for pair in (neighbours, (neighbours[1], neighbours[0])):
            clicks, shown = map(counts.get, pair)
            if clicks is not None and shown is not None and _grow_with(clicks, shown) and not clicks.all():
                return pair
    return None


def _find_totals(sample: Sample, label: str | None, impressions: str | None) -> ReportCounts | None:
    if label and (not sample.declared or label in sample.columns):
        candidates = [_column(label, sample)]
    else:
        candidates = _named(sample, CLICK_WORDS) or _named(sample, _ONE_CLICK)
    if not candidates or (clicks := _counts(sample.columns[name := candidates[0]])) is None:
        if impressions:
            raise ConfigError(f"--impressions needs a column of {sample.origin} that counts clicks. Give it as --label")
        return None
    guesses = _named(sample, IMPRESSION_WORDS) + _named(sample, _PERHAPS_IMPRESSIONS) + _named(sample, _SUM_WORDS)
    for other in [impressions] if impressions else guesses:
        shown = _counts(sample.columns[other])
        if other == name or shown is None or np.mean(clicks > shown) > 0.1 or not shown.any():
            continue
        if impressions or _are_totals(name, clicks, other, shown):
            reason = f"a count of clicks: {clicks.sum() / shown.sum():.2%} of the sample's impressions"
            is_left_blank = any(map(is_blank, sample.columns[name]))
            values = (clicks > 0).astype(float).tolist()
            return ReportCounts(other, Label(name, values, reason, is_left_blank), shown, clicks)
    if impressions:
        raise ConfigError(f'--impressions "{impressions}" does not hold whole numbers, each at least "{name}"')
    _refuse_totals_without_impressions(sample, name, clicks)
    return None


def _evidence(clicks: np.ndarray, shown: np.ndarray) -> float:
    """The log of how much likelier the clicks are if they grow with this count than if it has no bearing on them."""
    return float(clicks @ np.log(np.maximum(shown, 1) / shown.mean()))


def _grow_with(clicks: np.ndarray, shown: np.ndarray) -> bool:
    """By their values alone."""
    return bool(shown.all() and (clicks <= shown).all() and clicks.max() > 1 and _evidence(clicks, shown) > 20)


def _are_totals(clicks_name: str, clicks: np.ndarray, name: str, shown: np.ndarray) -> bool:
    """In a log of single impressions, `impressions` may be how often the user has seen the ad."""
    is_named = bool(own_words(name) & IMPRESSION_WORDS)
    if is_named and own_words(clicks_name) & CLICK_WORDS:
        return bool(shown.max() > 1 or clicks.max() <= 1)
    is_id = own_words(name) <= {"impression", "imp", "n", "number"} and len(np.unique(shown)) == len(shown) >= 20
    if shown.max() <= 1 or (is_id and np.ptp(shown) < 2 * len(shown)) or shown.min() > 1e8:
        return False
    evidence = _evidence(clicks, shown)
    if clicks.max() <= 1 and ((shown * clicks.sum() / shown.sum()) ** 2).sum() > 20:
        return False  # some of such totals would have had two clicks
    if own_words(clicks_name) & CLICK_WORDS or clicks.max() > 1:
        return is_named or evidence > (-10 if own_words(name) & _PERHAPS_IMPRESSIONS else 5)
    return evidence >= (0 if is_named else 5)


def _refuse_totals_without_impressions(sample: Sample, name: str, clicks: np.ndarray) -> None:
    if own_words(name) & CLICK_WORDS and (other := next(filter(counts_non_clicks, sample.columns), None)):
        raise ConfigError(
            f'{sample.origin} holds totals of "{name}" and "{other}". Add a column "impressions" with their sum'
        )
    others = (_counts(cells) for other, cells in sample.columns.items() if other != name and clicks.max() > 1)
    if own_words(name) & (CLICK_WORDS | _ONE_CLICK) and (
        (clicks > _MANY_CLICKS).sum() > 0.1 * (clicks > 0).sum()
        or any(shown is not None and _grow_with(clicks, shown) and correlation(clicks, shown) > 0.4 for shown in others)
    ):
        raise ConfigError(
            f'"{name}" in {sample.origin} counts up to {clicks.max():,.0f} clicks, so its rows seem to be totals. '
            "Name the column that counts their impressions with --impressions"
        )


def _column(name: str, sample: Sample) -> str:
    names = list(sample.columns)
    if (place := find(name, names, sample.origin)) is None:
        raise MissingColumn(name, sample.origin, names)
    return names[place]


def _named(sample: Sample, words: set[str]) -> list[str]:
    """The plainest name first. One such as user_clicks or clicks_7d counts something else."""
    names = [name for name in sample.columns if not re.search(r"\d", name)]
    fitting = [name for name in names if own_words(name) & words and own_words(name) <= words | _BESIDE_A_COUNT]
    return sorted(
        (name for name in fitting if not words_of(name) & {"user", "history"}), key=lambda name: len(words_of(name))
    )


def _counts(cells: Sequence[Any]) -> np.ndarray | None:
    """With 0 for an empty cell, if nearly all the others are whole numbers."""
    if any(cell_text(cell) in ("true", "false") for cell in cells[:100]):
        return None
    numbers = reported_numbers(cells)
    is_count = (numbers >= 0) & (numbers % 1 == 0)
    others = sum(bool(cell_text(cells[row])) for row in (~is_count).nonzero()[0])
    return np.where(is_count, numbers, 0) if is_count.any() and others <= 0.05 * len(cells) else None
