"""Recognises a report, whose rows count impressions and clicks, and the columns that were worked out from those."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnstream.model.encoding.values import BadValue, parse_number
from onnstream.model.errors import ConfigError
from onnstream.service.drafting.kinds import cell_text
from onnstream.service.drafting.label import Label, choose_label, flag_named_like_a_label
from onnstream.service.drafting.leaks import AFTER_A_CLICK_WORDS, is_nothing, is_only_on_clicks
from onnstream.service.drafting.sample import Sample
from onnstream.service.drafting.words import CODE_WORDS, own_words, words_of
from onnstream.stream.files.names import MissingColumn, find

_CLICKS = {"clicks", "clks", "klicks", "clics", "cliques", "clic", "clickthroughs", "taps", "successes"}
_ONE_CLICK = {"click", "clk", "clicked", "label"}
_IMPRESSIONS = {"impressions", "imps", "impr", "imprs", "impressionen", "impresiones", "impressioni", "trials"}
_PERHAPS_IMPRESSIONS = {
    *("impression", "imp", "views", "view", "shows", "show", "shown", "displays", "display", "exposures", "exposure"),
    *("pv", "pvs", "served", "delivered", "sends", "sent"),
}
_SUM_WORDS = {"total", "sum", "num", "number", "n", "nb", "count", "cnt"}
_BESIDE_A_COUNT = _SUM_WORDS | {"of", "ad", "server", "all", "link", "metrics", "metric", "column"}
_NON_CLICKS = re.compile(r"(num_|n_|total_)?no[nt]?[-_ ]?(clicks|clks)|failures", re.IGNORECASE).fullmatch
_RESULT_WORDS = {
    *(*_CLICKS, *_IMPRESSIONS, *AFTER_A_CLICK_WORDS),
    *("ctr", "cvr", "rate", "ratio", "share", "cpc", "ecpc", "cpm", "ecpm", "rpm", "cpa", "cpi", "cpv", "roas", "roi"),
    *("cost", "costs", "kosten", "spend", "spent", "earnings", "profit", "reach", "frequency", "results", "orders"),
    *("views", "engagements", "interactions", "actions", "sessions", "bounces", "avg", "average"),
}
_BEFOREHAND_WORDS = {
    *("bid", "max", "min", "target", "floor", "budget", "cap", "goal", "id", "type", "name", "aspect", "bit", "frame"),
    *("predicted", "served", "logged", "historical", "hist", "past", "prior", "prev", "previous", "last"),
}
_A_WINDOW = re.compile(r"\d+ ?(d|h|days?)\b").search  # as in ctr_7d
_MANY_CLICKS = 5  # on one impression


@dataclass(frozen=True)
class Totals:
    name: str  # of the impressions' column
    label: Label
    impressions: np.ndarray
    clicks: np.ndarray

    def why_a_result(self, name: str, sample: Sample) -> str | None:
        """For a column that sums or rates what happened in the row."""
        words, numbers = words_of(name), _numbers(sample.columns[name])
        if np.isnan(numbers).all() or sum(map(_is_text, sample.columns[name][:1000])) > 0.5 * min(1000, len(sample)):
            return None
        is_set_beforehand = words & _BEFOREHAND_WORDS or _A_WINDOW(name)
        if _NON_CLICKS(name) or (own_words(name) & _RESULT_WORDS and not is_set_beforehand):
            return "named like a result of the row's impressions, which no request for a score could hold"
        if self._follows_from_the_clicks(numbers, name, sample):
            return "worked out from the row's clicks, so it gives the outcome away"
        if not (is_set_beforehand or words & CODE_WORDS) and _correlation(numbers, self.impressions) > 0.9:
            return "it grows with the row's impressions, like a sum over them"
        return None

    def _follows_from_the_clicks(self, numbers: np.ndarray, name: str, sample: Sample) -> bool:
        rates = self.clicks / np.where(self.impressions > 0, self.impressions, np.nan)
        if _correlation(1e3 * numbers, 1e3 * rates) > 0.98 or _correlation(numbers, self.clicks) > 0.98:
            return len(np.unique(numbers)) > 5
        labels = (self.clicks > 0).astype(float).tolist()
        outcomes = [label for label, number in zip(labels, numbers, strict=True) if number > 0]
        if len(np.unique(numbers[numbers > 0])) > 1 and is_only_on_clicks(outcomes, labels, 1, 1e-4):
            return True
        # A cost per click: with the clicks, it multiplies to another column.
        rows = (self.clicks > 1) & (numbers > 0)
        others = (cells for other, cells in sample.columns.items() if other not in (name, self.label.name))
        products = (numbers * self.clicks)[rows][:100]
        return (
            len(products) >= 5
            and "bid" not in words_of(name)
            and any(
                np.allclose(products, _numbers([cells[row] for row in rows.nonzero()[0][:100]]), rtol=0.05)
                for cells in others
            )
        )


def read_outcomes(sample: Sample, label: str | None, impressions: str | None) -> tuple[Sample, Label, Totals | None]:
    """`label` and `impressions` are names that the user gave."""
    if not impressions and (flag := flag_named_like_a_label(sample)) and _named(sample, _CLICKS):
        label = label or flag  # the counts beside it are the ad's past
        if label == flag:
            return *choose_label(sample, label), None
    if totals := _find_totals(sample, label, impressions and _column(impressions, sample)):
        return sample, totals.label, totals
    return *choose_label(sample, label), None


def _find_totals(sample: Sample, label: str | None, impressions: str | None) -> Totals | None:
    if label and (not sample.declared or label in sample.columns):
        candidates = [_column(label, sample)]
    else:
        candidates = _named(sample, _CLICKS) or _named(sample, _ONE_CLICK)
    if not candidates or (clicks := _counts(sample.columns[name := candidates[0]])) is None:
        if impressions:
            raise ConfigError(f"--impressions needs a column of {sample.origin} that counts clicks. Give it as --label")
        return None
    guesses = _named(sample, _IMPRESSIONS) + _named(sample, _PERHAPS_IMPRESSIONS) + _named(sample, _SUM_WORDS)
    for other in [impressions] if impressions else guesses:
        shown = _counts(sample.columns[other])
        if other == name or shown is None or np.mean(clicks > shown) > 0.1 or not shown.any():
            continue
        if impressions or _are_totals(name, clicks, other, shown):
            reason = f"a count of clicks: {clicks.sum() / shown.sum():.2%} of the sample's impressions"
            is_left_blank = any(not cell_text(cell) for cell in sample.columns[name])
            values = (clicks > 0).astype(float).tolist()
            return Totals(other, Label(name, values, reason, is_left_blank), shown, clicks)
    if impressions:
        raise ConfigError(f'--impressions "{impressions}" does not hold whole numbers, each at least "{name}"')
    _refuse_totals_without_impressions(sample, name, clicks)
    return None


def _are_totals(clicks_name: str, clicks: np.ndarray, name: str, shown: np.ndarray) -> bool:
    """In a log of single impressions, `impressions` may be how often the user has seen the ad."""
    is_id = own_words(name) <= {"impression", "imp", "n", "number"} and len(np.unique(shown)) == len(shown) >= 20
    if shown.max() <= 1 or (is_id and np.ptp(shown) < 2 * len(shown)) or shown.min() > 1e8:
        return False
    # The log of how much likelier the clicks are if they grow with this count than if they have nothing to do with it.
    evidence = float(clicks @ np.log(np.maximum(shown, 1) / shown.mean()))
    is_named = bool(own_words(name) & _IMPRESSIONS)
    if own_words(clicks_name) & _CLICKS or clicks.max() > 1:
        return is_named or evidence > (-10 if own_words(name) & _PERHAPS_IMPRESSIONS else 5)
    return evidence >= (0 if is_named else 5)


def _refuse_totals_without_impressions(sample: Sample, name: str, clicks: np.ndarray) -> None:
    if own_words(name) & _CLICKS and (other := next(filter(_NON_CLICKS, sample.columns), None)):
        raise ConfigError(
            f'{sample.origin} holds totals of "{name}" and "{other}". Add a column "impressions" with their sum'
        )
    if own_words(name) & (_CLICKS | _ONE_CLICK) and (clicks > _MANY_CLICKS).sum() > 0.1 * (clicks > 0).sum():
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


def _numbers(cells: Sequence[Any]) -> np.ndarray:
    """NaN where there is none. Reports write 2.5% and $0.35."""

    def read(text: str) -> float | None:
        with suppress(BadValue):
            return parse_number(text.strip("%$€£ ").replace(",", "" if "." in text else "."))
        return None

    texts = list(map(cell_text, cells))
    known = {text: read(text) for text in set(texts)}
    return np.array([known[text] for text in texts], float)


def _is_text(cell: Any) -> bool:
    return not is_nothing(text := cell_text(cell)) and bool(np.isnan(_numbers([text])[0]))


def _counts(cells: Sequence[Any]) -> np.ndarray | None:
    """With 0 for an empty cell, if nearly all the others are whole numbers."""
    if any(cell_text(cell) in ("true", "false") for cell in cells[:100]):
        return None
    numbers = _numbers(cells)
    is_count = (numbers >= 0) & (numbers % 1 == 0)
    others = sum(bool(cell_text(cells[row])) for row in (~is_count).nonzero()[0])
    return np.where(is_count, numbers, 0) if is_count.any() and others <= 0.05 * len(cells) else None


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Of their logarithms, and 0 where the rows are too few to tell."""
    rows = (first >= 0) & (second >= 0)
    logs = np.log1p(np.stack([first[rows], second[rows]]))
    return float(np.corrcoef(logs)[0, 1]) if rows.sum() >= 10 and np.ptp(logs, axis=1).all() else 0.0
