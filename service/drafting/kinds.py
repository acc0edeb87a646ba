"""Decides what each column of a sample is, and says why."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnstream.model.encoding.keys import bucket_of
from onnstream.model.encoding.values import BadValue, category_list, category_text
from onnstream.service.drafting.amounts import EDGES, numbers_in, quantile_edges, why_an_amount
from onnstream.service.drafting.leaks import why_a_leak
from onnstream.service.drafting.lists import are_lists, vector_length
from onnstream.service.drafting.words import own_words, words_of

Kind = Literal["categorical", "numeric", "multi_valued", "logged_ctr", "propensity", "weight", "time", "left_out"]

_SCORE_NAMES = {"pctr", "p_ctr", "logged_ctr", "predicted_ctr", "served_ctr", "prediction", "true_ctr"}
_CHANCE_WORDS = {"propensity", "pscore", "prob", "probability", "proba", "p"}
_CHOICE_WORDS = {
    *("propensity", "pscore", "action", "choice", "chosen", "selection", "selected", "policy", "logging"),
    *("behavior", "behaviour", "exploration", "explore", "arm", "bandit", "serving", "assignment", "treatment"),
}
_BESIDE_A_CHOICE = {"score", "logged", "log", "served", "of", "ad", "item"}
_INVERSE_WORDS = {"inverse", "inv", "ipw", "ips"}
_WEIGHT_NAMES = [{word, "weight"} for word in ("sample", "sampling", "importance", "example", "instance", "row")]
_ROW_WORDS = {"row", "index", "unnamed"}
ROW_ID = "different in nearly every row, like a row ID"
_NEARLY_ALL = 0.98


@dataclass(frozen=True)
class Verdict:
    name: str
    kind: Kind
    reason: str
    ids: int = 0  # that the sample would put in the table
    edges: tuple[float, ...] = ()


def judge(
    name: str, cells: Sequence[Any], labels: Sequence[float | None] | None, *, is_grouped: bool = False
) -> Verdict:
    """Rows of totals have no `labels`. `is_grouped` says that the file set the thousands of these numbers apart."""
    texts = [cell_text(cell) for cell in cells]
    counts = Counter(text for text in texts if text)
    present = counts.total()
    if not counts:
        has_objects = any(isinstance(cell, dict) and cell for cell in cells)
        return Verdict(
            name, "left_out", "too many keys to draft a path for each" if has_objects else "empty in the sample"
        )
    if length := vector_length(counts):
        reason = f"a vector of {length} numbers, which are no categories. To use some, give each a column of its own"
        return Verdict(name, "left_out", reason)
    numbers = numbers_in(counts)
    if labels is not None and (leak := why_a_leak(name, texts, labels)):
        return Verdict(name, "left_out", leak)
    if any(isinstance(cell, list) for cell in cells) or are_lists(name, counts):
        return _judge_lists(name, counts)
    if numbers is not None and (verdict := _role_of(name, numbers) or _as_amount(name, numbers, is_grouped)):
        return verdict
    words = words_of(name)
    # In totals, an ad that has one row was still shown many times.
    may_name_rows = bool(words & _ROW_WORDS) if labels is None else present >= 100 or words == {"id"}
    if len(counts) >= _NEARLY_ALL * present and may_name_rows:
        return Verdict(name, "left_out", ROW_ID)
    form = "text" if numbers is None else "numbers that look like codes, not amounts"
    return Verdict(name, "categorical", f"{form}; {len(counts):,} distinct", len(counts))


def cell_text(cell: object) -> str:
    if isinstance(cell, str) and "," in cell:  # as a category, 10,20 would be spelt 10.20
        return cell.strip()
    try:
        return "|".join(map(category_text, cell)) if isinstance(cell, list) else category_text(cell)
    except BadValue:
        return ""


def _role_of(name: str, numbers: np.ndarray) -> Verdict | None:
    """What the server logs about its own choice, it cannot send beforehand. A `purchase_propensity` is a field."""
    words, are_chances = own_words(name), 0 <= numbers.min() <= numbers.max() <= 1
    if are_chances and name.rpartition(".")[2].lower() in _SCORE_NAMES:
        return Verdict(name, "logged_ctr", "named like a served score: measured beside ours, never learned from")
    if words in _WEIGHT_NAMES and numbers.min() > 0:
        return Verdict(name, "weight", "named like the number of events that each stands for")
    if not words <= _CHANCE_WORDS | _CHOICE_WORDS | _BESIDE_A_CHOICE | _INVERSE_WORDS | {"weight"}:
        return None
    if (words & _CHANCE_WORDS and words & _CHOICE_WORDS) or words == {"p", "score"} or words & {"ipw", "ips"}:
        if are_chances and not words & _INVERSE_WORDS:
            return Verdict(name, "propensity", "the chance with which the ad was chosen: never learned from")
        if words != {"ips"}:  # which may count addresses
            return Verdict(name, "left_out", "it tells how the ad was chosen, but a propensity lies between 0 and 1")
    if are_chances and words & (_CHANCE_WORDS - {"p"}):
        return Verdict(
            name, "left_out", "a served score or the chance of a choice. Name it as logged_ctr or propensity"
        )
    return None


def _as_amount(name: str, numbers: np.ndarray, is_grouped: bool) -> Verdict | None:
    if not (reason := why_an_amount(name, numbers, is_grouped)):
        return None
    distinct = np.unique(numbers)
    buckets = len({bucket_of(number, ()) for number in distinct})
    edges = quantile_edges(numbers) if buckets < min(len(distinct), EDGES // 2) else ()
    return Verdict(name, "numeric", f"{reason}, {numbers.min():g} to {numbers.max():g}", len(edges) or buckets, edges)


def _judge_lists(name: str, counts: Counter[str]) -> Verdict:
    members: Counter[str] = Counter()
    for text, count in counts.items():
        with suppress(BadValue):
            members.update(dict.fromkeys(filter(None, category_list(text)), count))
    if not members:
        return Verdict(name, "left_out", "empty in the sample")
    if len(members) >= _NEARLY_ALL * members.total() >= 100:
        return Verdict(name, "left_out", ROW_ID)
    return Verdict(name, "multi_valued", f"lists, of {len(members):,} values in all", len(members))
