"""Proposes the entries of `[features] history`: by what the sample shows, or by names where it cannot show it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnstream.model.encoding.keys import bucket_of
from onnstream.model.encoding.paths import argument_of
from onnstream.model.encoding.values import BadValue, parse_number
from onnstream.service.drafting.kinds import Verdict, cell_text
from onnstream.service.drafting.recency import Combination, Past, Recency, Slope, Worth, combined
from onnstream.service.drafting.sample import Sample
from onnstream.service.drafting.words import words_of

MOST_EVENTS = 150_000  # from the sample's start

# The likeliest first.
_USER_WORDS = (
    *("user", "userid", "uid", "visitor", "customer", "member", "cookie", "buyeruid", "viewer", "reader"),
    *("ifa", "idfa", "gaid", "aaid", "device", "deviceid", "ip", "session"),
)
_AD_WORDS = (
    *("ad", "adid", "creative", "crid", "item", "itemid", "article", "product", "sku", "offer", "banner", "listing"),
    *("video", "news", "content", "doc", "adgroup", "campaign", "cid", "advertiser"),
)
_ID_WORDS = {"id", "uuid", "guid", "hash", "hashed", "key", "code", "no", "number", "address", "ext", "imp"}
_FEWEST_USERS, _FEWEST_ADS = 50, 3  # with fewer values, a `device` is a kind of device

_MOST_SINGLES, _MOST_PAIRS, _PAIRED_IDS, _FINALISTS = 16, 14, 3, 8
_FEWEST_CLICKS = 20  # and non-clicks, to test at all
_TELLING_CLICKS, _TELLING_SECONDS = 200, 600  # with less, finding nothing says little
_USUAL_FATIGUE = 0.4  # as a slope: a second showing has three quarters of the first one's odds
_SURE_ERRORS = 2.5  # standard errors
_RECURRING = 0.05  # the share of events that must have a past. A request's own ID has none
_CHI_SQUARE, _CHI_SQUARE_IF_NAMED = 40, 24  # chance passes these about 3 times in a million, and twice in a thousand
_ENOUGH, _FOR_A_THIRD = Worth(0, 0.15), Worth(200, 0.3)  # every entry costs speed
_BARS = (_ENOUGH, _ENOUGH, _FOR_A_THIRD)
MOST_ENTRIES = len(_BARS)
_LATE_SECONDS, _LATE_SHARE = 600, 0.1


@dataclass(frozen=True)
class HistoryDraft:
    entries: dict[Combination, str] = field(default_factory=dict)  # each with its reason
    why_none: str = ""
    to_try: Combination = ()  # the entry that came nearest


def draft_history(
    sample: Sample, fields: Sequence[Verdict], times: np.ndarray, labels: Sequence[float | None], delay: float
) -> HistoryDraft:
    """`times` are those of the first events, with NaN for none. No label is known where a join will supply them."""
    outcomes = np.array(labels[: len(times)], float)
    is_labelled = not np.isnan(outcomes).all()
    rows = np.flatnonzero(np.isfinite(times) & ~(np.isnan(outcomes) & is_labelled))
    if len(rows) < 2:
        return HistoryDraft(why_none="too few of the sample's events have a time")
    ordered = _as_counted(times[rows])
    if (ordered - times[rows] > max(_LATE_SECONDS, delay)).mean() > _LATE_SHARE:
        return HistoryDraft(why_none="the sample is not in order of time. Sort the log, and run `init` again")
    if not sample.is_topic and ordered[0] == ordered[-1]:
        return HistoryDraft(why_none="the sample's events all have one time. Give a finer one, and run `init` again")

    codes = {v.name: _codes_of(v, sample, times)[rows] for v in fields if v.kind != "multi_valued"}
    sizes = {v.name: v.ids for v in fields if v.kind == "categorical" and v.name in sample.columns and v.ids > 1}
    named, outcomes = _named_pair(sizes), outcomes[rows]
    recency, span = None, ordered[-1] - ordered[0]
    if span > 2 * delay and min((outcomes == 0).sum(), (outcomes == 1).sum()) >= _FEWEST_CLICKS:
        recency = Recency(codes, ordered, outcomes, delay)
    shown = _by_evidence(recency, _candidates(sizes, codes, named), named) if recency else HistoryDraft()

    is_brief = span < max(_TELLING_SECONDS, 3 * delay)
    lack = "has no labels" if not is_labelled else "covers too little time" if is_brief else "has too few clicks"
    if named and len(shown.entries) < 2 and not any(named[0] in entry for entry in shown.entries):
        beside = [recency.past_of(entry) for entry in shown.entries] if recency else []
        slope = recency.fatigue(recency.past_of(named), beside) if recency else Slope(0, math.inf)
        if slope.estimate < min(-_SURE_ERRORS * slope.error, -_USUAL_FATIGUE / 2):
            reason = "named like a user and an ad, and the sample's users click an ad less when they have seen it"
            return HistoryDraft(shown.entries | {named: reason})
        # An entry that tells nothing costs a little accuracy, so names decide only where the sample can't.
        has_more = not sample.is_whole or len(times) < len(sample) or not is_labelled
        may_recur = is_brief or _recurs(codes, named, ordered, delay)
        if has_more and may_recur and slope.error > _USUAL_FATIGUE:
            reason = f"named like a user and an ad, and users tire of ads. The sample {lack} to test it"
            return HistoryDraft(shown.entries | {named: reason})
    if shown.entries:
        return shown
    is_telling = recency and not is_brief and outcomes.sum() >= _TELLING_CLICKS
    why = "in the sample they add too little to the fields" if is_telling else f"the sample {lack} to show a gain"
    return HistoryDraft(why_none=why, to_try=named or shown.to_try or tuple(sorted(sizes, key=sizes.__getitem__)[-1:]))


def _by_evidence(recency: Recency, candidates: Iterator[Combination], named: Combination) -> HistoryDraft:
    """Takes the best, and then the one that adds most to it."""
    pasts: dict[Combination, Past] = {}
    worths: dict[Combination, Worth] = {}

    def merit(entry: Combination) -> float:
        """A pair needs far more memory than a single field, and so must be clearly better."""
        return worths[entry].effect * (1 if len(entry) == 1 or entry == named else 0.8)

    def passes(entry: Combination, bar: Worth) -> bool:
        least = _CHI_SQUARE_IF_NAMED if set(entry) <= set(named) else _CHI_SQUARE
        return worths[entry].chi_square >= max(least, bar.chi_square) and worths[entry].effect >= bar.effect

    for entry in candidates:
        if (past := recency.past_of(entry)).is_seen.mean() >= _RECURRING:
            pasts[entry], worths[entry] = past, recency.worth(past)
    nearest, entries = max(worths, key=merit, default=()), dict[Combination, str]()
    for bar in _BARS:
        if entries:
            finalists = [each for each in worths if each not in entries and passes(each, _ENOUGH)]
            beside = [pasts[entry] for entry in entries]
            worths = {each: recency.worth(pasts[each], beside) for each in sorted(finalists, key=merit)[-_FINALISTS:]}
        if not (best := max((each for each in worths if passes(each, bar)), key=merit, default=None)):
            break
        whose = "its" if len(best) == 1 else "this pair's"
        further = " a further" if entries else ""
        entries[best] = (
            f"in the sample, {whose} recent showings and clicks move the odds by{further} "
            f"{math.expm1(worths[best].effect):.0%} or so"
        )
    return HistoryDraft(entries, to_try=nearest)


def _candidates(sizes: Mapping[str, int], codes: Mapping[str, np.ndarray], named: Combination) -> Iterator[Combination]:
    """Whatever their names, users and ads are among the fields with the most values."""
    names = sorted(sizes, key=lambda name: (name not in named, -sizes[name]))
    yield from ((name,) for name in names[:_MOST_SINGLES])
    ranks = [(first, second) for second in range(len(names)) for first in range(min(second, _PAIRED_IDS))]
    ranks.sort(key=lambda pair: (pair[0] + 1) * pair[1])
    pairs = ((names[first], names[second]) for first, second in ranks if sizes[names[first]] >= _FEWEST_USERS)
    # Where one field follows from the other, their pair is no more than that field.
    apart = (p for p in pairs if len(np.unique(combined(codes, p))) > 1.2 * max(codes[name].max() for name in p))
    yield from (pair for _, pair in zip(range(_MOST_PAIRS), apart, strict=False))


def _named_pair(sizes: Mapping[str, int]) -> Combination:
    """The user and the ad, if both are among these fields."""
    user = named_user([name for name, size in sizes.items() if size >= _FEWEST_USERS])
    ad = _named([name for name, size in sizes.items() if size >= _FEWEST_ADS], _AD_WORDS)
    return (user, ad) if user and ad else ()


def named_user(names: Sequence[str]) -> str | None:
    return _named(names, _USER_WORDS)


def _named(names: Sequence[str], words: Sequence[str]) -> str | None:
    """Neither `user_age` nor `ad_type` names an ID."""
    cores = {name: words_of(name) - _ID_WORDS for name in names}
    return next((name for word in words for name, core in cores.items() if word in core and core <= set(words)), None)


def _recurs(codes: Mapping[str, np.ndarray], fields: Combination, times: np.ndarray, delay: float) -> bool:
    keys = combined(codes, fields)
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
    return bool(((times - times[firsts][which] > delay) & (keys > 0)).mean() >= _RECURRING)


def _as_counted(times: np.ndarray) -> np.ndarray:
    """Times that never fall. As for the learner, a stray one counts at the time of the events around it."""
    around = np.lib.stride_tricks.sliding_window_view(np.pad(times, 4, "reflect"), 9)
    return np.maximum.accumulate(np.minimum(times, np.median(around, axis=1)))


def _codes_of(verdict: Verdict, sample: Sample, times: np.ndarray) -> np.ndarray:
    """Numbers the field's values from 1, with 0 for none."""
    if verdict.name not in sample.columns and argument_of(verdict.name):
        unit, cycle = (3600, 24) if verdict.name.startswith("hour") else (86_400, 7)
        return (np.nan_to_num(times) // unit % cycle).astype(np.int64) + 1
    cells = sample.columns[verdict.name][: len(times)]
    if {list, dict} & set(map(type, cells)):
        cells = list(map(cell_text, cells))
    numbers: dict[Any, int] = {"": 0}
    code_of = {cell: numbers.setdefault(_value_of(cell, verdict), len(numbers)) for cell in dict.fromkeys(cells)}
    return np.fromiter(map(code_of.__getitem__, cells), np.int64, len(cells))


def _value_of(cell: Any, verdict: Verdict) -> object:
    if verdict.kind == "categorical":
        return cell_text(cell)
    with suppress(BadValue):
        if (number := parse_number(cell)) is not None:
            return bucket_of(number, verdict.edges)
    return ""
