"""Finds the label in a sample, or says why the user must."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from onnstream.model.encoding.values import BadValue, parse_label, parse_number
from onnstream.model.errors import ConfigError
from onnstream.service.drafting.sample import Sample
from onnstream.service.drafting.words import words_of
from onnstream.stream.files.names import MissingColumn, find

_CLICK_NAMES = ("click", "clicked", "clicks", "clk")
_OUTCOME_NAMES = (*_CLICK_NAMES, "label", "target", "y", "converted", "conversion", "attributed", "outcome")
_AFFIXES = re.compile(r"^(is|has|was|did|num|n|ad)_|_(flag|count|cnt)$")
_TRAIT_WORDS = {
    *("is", "has", "in", "app", "mobile", "device", "user", "new", "returning", "logged", "premium", "subscriber"),
    *("gender", "male", "female", "weekend", "holiday", "video", "banner", "native", "position", "pos", "fold"),
    *("secure", "https", "instl", "interstitial", "test", "dnt", "lmt", "js", "coppa", "gdpr", "consent", "at", "id"),
}
_FORMS = "1/0, 1/-1, true/false, yes/no or a count of clicks"


@dataclass(frozen=True)
class Label:
    name: str
    values: Sequence[float | None]  # for each event of the sample; None where it would be rejected
    reason: str
    needs_default: bool = False
    doubt: str | None = None


@dataclass(frozen=True)
class _Candidate:
    name: str
    values: list[float | None]
    blank: int
    bad: int
    has_counts: bool

    @classmethod
    def of(cls, name: str, cells: Sequence[Any]) -> "_Candidate":
        read = [(None, "bad") if isinstance(cell, list | dict) else _read(cell) for cell in cells]
        forms = [form for _, form in read]
        return cls(name, [value for value, _ in read], forms.count("blank"), forms.count("bad"), "count" in forms)

    def _is_few(self, count: int) -> bool:
        return count <= min(0.05 * len(self.values) + 1, len(self.values) / 4)

    @property
    def is_flag(self) -> bool:
        return not self.has_counts and self._is_few(self.blank + self.bad)

    @property
    def could_be_label(self) -> bool:
        only_counts = self.has_counts and not self.blank and 0.0 not in self.values
        return self._is_few(self.bad) and self.bad <= len(self.values) - self.blank - self.bad and not only_counts

    def as_label(self, name: str, doubt: str | None = None) -> Label:
        needs_default = bool(self.blank) and 0.0 not in self.values
        values: list[float | None] = [value or 0.0 for value in self.values] if needs_default else self.values
        rate = values.count(1.0) / (len(values) - values.count(None))
        if not needs_default and not self._is_few(self.blank):
            doubt = (
                f'"{name}" is empty in {self.blank:,} events, which will be rejected. If they had no click, '
                f'add defaults = {{ "{name}" = 0 }} under [features].'
            )
        elif rate in (0, 1):
            doubt = f'"{name}" is the same in every event of the sample. Check that the log holds both outcomes.'
        return Label(name, values, f"{rate:.2%} positive in the sample", needs_default, doubt)


@lru_cache(maxsize=1024, typed=True)
def _read(cell: Any) -> tuple[float | None, str]:
    try:
        label = parse_label(cell)
    except BadValue as bad:
        return None, "blank" if bad.reason == "no_label" else "bad"
    is_word = isinstance(cell, bool) or str(cell).strip().isalpha()
    return label, "count" if not is_word and (parse_number(cell) or 0) > 1 else "flag"


def choose_label(sample: Sample, asked: str | None) -> tuple[Sample, Label]:
    """Where the file has no header, a name that is asked for and is none of ours is given to the label."""
    names = list(sample.columns)
    if asked and (not sample.declared or asked in names):
        if (place := find(asked, names, sample.origin)) is None:
            raise MissingColumn(asked, sample.origin, names)
        column = _Candidate.of(names[place], sample.columns[names[place]])
        if not column.could_be_label:
            raise ConfigError(f'--label "{column.name}" does not hold {_FORMS}. Name one that does')
        return sample, column.as_label(column.name)
    column, doubt = _guess(sample)
    return sample.renamed(column.name, asked or column.name), column.as_label(asked or column.name, doubt)


def is_named_like_a_click(name: str) -> bool:
    return _stem(name) in _CLICK_NAMES


def is_flag(sample: Sample, name: str) -> bool:
    return _Candidate.of(name, sample.columns[name][:2000]).is_flag


def has_flags(sample: Sample) -> bool:
    """Whether any column could be taken for a label."""
    return any(is_named_like_a_click(name) or is_flag(sample, name) for name in sample.columns)


def flag_named_like_a_label(sample: Sample) -> str | None:
    """One such as `clicked`, which no report has."""
    named = (name for name in sample.columns if _stem(name) in ("click", "clicked", "label", "target", "y"))
    return next((name for name in named if is_flag(sample, name)), None)


def _guess(sample: Sample) -> tuple[_Candidate, str | None]:
    flags = [name for name in sample.columns if is_flag(sample, name)]
    for usual in _OUTCOME_NAMES:
        named = [_Candidate.of(name, cells) for name, cells in sample.columns.items() if _stem(name) == usual]
        counts = usual in _CLICK_NAMES
        fitting = [c for c in named if c.could_be_label and c.blank < len(sample) and (counts or not c.has_counts)]
        plainest = [column for column in fitting if column.name.lower() == usual] or fitting
        if len(plainest) == 1:
            return plainest[0], None
        if plainest:
            raise _question(sample, [column.name for column in plainest])
        if named and counts:
            raise ConfigError(
                f'"{named[0].name}" in {sample.origin} is named like the label, but does not hold {_FORMS}. '
                f"Mend it, or name the label with --label. {_about_joining(sample)}"
            )
    first = next(iter(sample.columns))
    if sample.declared and (column := _Candidate.of(first, sample.columns[first])).could_be_label:
        if column.is_flag or not flags:
            return column, None
        raise _question(sample, [first, *flags])
    if len(flags) == 1 and not sample.is_topic and not words_of(flags[0]) & _TRAIT_WORDS and "." not in flags[0]:
        doubt = f'"{flags[0]}" is taken for the label only because no other column could be. Check that it is.'
        return _Candidate.of(flags[0], sample.columns[flags[0]]), doubt
    raise _question(sample, flags)


def _stem(name: str) -> str:
    """is_click, isClick and event.click_flag are all click."""
    last_step = name.rpartition(".")[2].strip()
    return _AFFIXES.sub("", re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", last_step).lower())


def _question(sample: Sample, candidates: Sequence[str]) -> ConfigError:
    if not candidates:
        asking = (
            f"no column of {sample.origin} holds labels: {_FORMS}. Give events with their outcome, and --label NAME"
        )
    elif len(candidates) == 1:
        asking = f"{sample.origin} has no name like a label's. If {candidates[0]} is the outcome, say so with --label"
    else:
        asking = f"the label of {sample.origin} could be any of {', '.join(candidates)}. Say which with --label"
    return ConfigError(f"{asking}. {_about_joining(sample)}")


def _about_joining(sample: Sample) -> str:
    source = "another topic" if sample.is_topic else "a topic"
    return f"If these are impressions whose clicks come on {source}, give --clicks-topic NAME to draft [join]"
