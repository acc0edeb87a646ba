"""Finds the columns that are known only after the outcome, which no request for a score could hold."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from onnstream.service.drafting.words import own_words
from onnstream.stream.files.records import is_blank

AFTER_A_CLICK_WORDS = {
    *("install", "installs", "installed", "conversion", "conversions", "conv", "converted", "attributed", "booked"),
    *("purchase", "purchases", "purchased", "sale", "sales", "signup", "signups", "lead", "leads", "revenue", "payout"),
}
_BESIDE_THEM = {"is", "has", "was", "did", "flag", "count", "cnt", "num", "n", "value", "amount", "usd", "post", "view"}
_ZERO = re.compile(r"[$€£]? ?-?0+([.,]0*)? ?[%$€£]?|false|no|-+").fullmatch
_RARE = 5  # sightings of a value, below which its own click rate says nothing
_TOO_LATE = "so it is probably known only after the outcome"


def why_a_leak(name: str, texts: Sequence[str], labels: Sequence[float | None]) -> str | None:
    if _gives_label_away(texts, labels):
        return f"gives the label away, {_TOO_LATE}"
    unclicked = Counter(text for text, label in zip(texts, labels, strict=True) if label == 0)
    if not unclicked:
        return None
    words = own_words(name)
    is_named = bool(words & AFTER_A_CLICK_WORDS) and words <= AFTER_A_CLICK_WORDS | _BESIDE_THEM
    unset = {unclicked.most_common(1)[0][0], *filter(is_nothing, set(texts))}
    outcomes = [label for text, label in zip(texts, labels, strict=True) if text not in unset and label is not None]
    # A few conversions follow a mere view, or a click that was lost.
    if is_only_on_clicks(outcomes, labels, *((0.5, 0.05) if is_named else (0.95, 1e-4))):
        return f"a leak: it gives the label away where it is set, {_TOO_LATE}"
    if is_named and not outcomes:
        return f"a leak: it is named like what follows a click, {_TOO_LATE}"
    return None


def is_nothing(text: str) -> bool:
    return is_blank(text) or bool(_ZERO(text.lower()))


def is_only_on_clicks(outcomes: Sequence[float], labels: Sequence[float | None], least: float, chance: float) -> bool:
    """Whether at least so large a share of `outcomes` are clicks, which chance would seldom give."""
    if not outcomes:
        return False
    share, rate = sum(outcomes) / len(outcomes), labels.count(1.0) / (len(labels) - labels.count(None))
    if share < least or 1 - share > (1 - rate) * (1 - least) * 1.5:
        return False
    # Chernoff's bound on a binomial's tail.
    divergence = sum(seen * math.log(seen / usual) for seen, usual in ((share, rate), (1 - share, 1 - rate)) if seen)
    return math.exp(-len(outcomes) * divergence) < chance


def _gives_label_away(texts: Sequence[str], labels: Sequence[float | None]) -> bool:
    """Whether guessing the label from this column alone would almost never be wrong."""
    counts = Counter(texts)
    groups = Counter(
        (text if counts[text] >= _RARE or not text else None, label) for text, label in zip(texts, labels, strict=True)
    )
    mistakes = sum(min(groups[group, 0.0], groups[group, 1.0]) for group in {group for group, _ in groups})
    rarer_outcomes = min(labels.count(0.0), labels.count(1.0))
    return rarer_outcomes >= _RARE and mistakes <= 0.03 * rarer_outcomes
