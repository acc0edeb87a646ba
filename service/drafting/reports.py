"""A report's counts of impressions and clicks, and the columns that were worked out from them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnstream.model.encoding.values import BadValue, parse_number
from onnstream.service.drafting.kinds import cell_text
from onnstream.service.drafting.label import Label, is_named_like_a_click
from onnstream.service.drafting.leaks import AFTER_A_CLICK_WORDS, is_nothing, is_only_on_clicks
from onnstream.service.drafting.sample import Sample
from onnstream.service.drafting.words import CODE_WORDS, own_words, words_of

CLICK_WORDS = {"clicks", "clks", "klicks", "clics", "cliques", "clic", "clickthroughs", "taps", "successes"}
IMPRESSION_WORDS = {"impressions", "imps", "impr", "imprs", "impressionen", "impresiones", "impressioni", "trials"}
counts_non_clicks = re.compile(r"(num_|n_|total_)?no[nt]?[-_ ]?(clicks|clks)|failures", re.IGNORECASE).fullmatch
_RESULT_WORDS = {
    *(*CLICK_WORDS, *IMPRESSION_WORDS, *AFTER_A_CLICK_WORDS),
    *("ctr", "cvr", "rate", "ratio", "share", "cpc", "ecpc", "cpm", "ecpm", "rpm", "cpa", "cpi", "cpv", "roas", "roi"),
    *("cost", "costs", "kosten", "spend", "spent", "earnings", "profit", "reach", "frequency", "results", "orders"),
    *("views", "engagements", "interactions", "actions", "sessions", "bounces", "avg", "average"),
}
_BEFOREHAND_WORDS = {
    *("bid", "max", "min", "target", "floor", "budget", "cap", "goal", "id", "type", "name", "aspect", "bit", "frame"),
    *("predicted", "served", "logged", "historical", "hist", "past", "prior", "prev", "previous", "last"),
}
_A_WINDOW = re.compile(r"\d+ ?(d|h|days?)\b").search  # as in ctr_7d


@dataclass(frozen=True)
class ReportCounts:
    name: str  # of the impressions' column
    label: Label
    impressions: np.ndarray
    clicks: np.ndarray

    def why_a_result(self, name: str, sample: Sample) -> str | None:
        """For a column that sums or rates what happened in the row."""
        words, numbers = words_of(name), reported_numbers(sample.columns[name])
        if np.isnan(numbers).all() or sum(map(_is_text, sample.columns[name][:1000])) > 0.5 * min(1000, len(sample)):
            return None
        is_set_beforehand = words & _BEFOREHAND_WORDS or _A_WINDOW(name)
        if counts_non_clicks(name) or (own_words(name) & _RESULT_WORDS and not is_set_beforehand):
            return "named like a result of the row's impressions, which no request for a score could hold"
        if self._follows_from_the_clicks(numbers, name, sample):
            return "worked out from the row's clicks, so it gives the outcome away"
        if not (is_set_beforehand or words & CODE_WORDS) and correlation(numbers, self.impressions) > 0.9:
            return "it grows with the row's impressions, like a sum over them"
        return None

    def _follows_from_the_clicks(self, numbers: np.ndarray, name: str, sample: Sample) -> bool:
        rates = self.clicks / np.where(self.impressions > 0, self.impressions, np.nan)
        if correlation(1e3 * numbers, 1e3 * rates) > 0.98 or correlation(numbers, self.clicks) > 0.98:
            return len(np.unique(numbers)) > 5 or is_named_like_a_click(name)
        labels = (self.clicks > 0).astype(float).tolist()
        if is_named_like_a_click(name) and ((numbers > 0) == (self.clicks > 0)).all():
            return True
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
                np.allclose(products, reported_numbers([cells[row] for row in rows.nonzero()[0][:100]]), rtol=0.05)
                for cells in others
            )
        )


def reported_numbers(cells: Sequence[Any]) -> np.ndarray:
    """NaN where there is none. Reports write 2.5% and $0.35."""

    def read(text: str) -> float | None:
        with suppress(BadValue):
            return parse_number(text.strip("%$€£ ").replace(",", "" if "." in text else "."))
        return None

    texts = list(map(cell_text, cells))
    known = {text: read(text) for text in set(texts)}
    return np.array([known[text] for text in texts], float)


def _is_text(cell: Any) -> bool:
    return not is_nothing(text := cell_text(cell)) and bool(np.isnan(reported_numbers([text])[0]))


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Of their logarithms, and 0 where the rows are too few to tell."""
    rows = (first >= 0) & (second >= 0)
    logs = np.log1p(np.stack([first[rows], second[rows]]))
    return float(np.corrcoef(logs)[0, 1]) if rows.sum() >= 10 and np.ptp(logs, axis=1).all() else 0.0
