"""Finds where a sample's conversions are: in a column of times, or on a topic."""

from dataclasses import dataclass

from service.drafting.kinds import words_of
from service.drafting.label import Label
from service.drafting.sample import Sample
from service.drafting.times import time_column
from stream.files.records import is_blank
from stream.files.settings import DateOrder

_WORDS = {"conversion", "conv", "converted", "purchase", "purchased", "install", "installed", "attributed", "booked"}


@dataclass(frozen=True)
class ConversionDraft:
    keys: dict[str, tuple[str, str]]  # each with its value and the reason
    advice: str | None = None  # why the section is only suggested


def conversion_column(sample: Sample, order: DateOrder | None) -> str | None:
    """Named like one, holding times, and empty in some rows."""
    named = (name for name, cells in sample.columns.items() if words_of(name) & _WORDS and any(map(is_blank, cells)))
    return next((name for name in named if time_column(name, sample, order)), None)


def draft_column(sample: Sample, column: str, label: Label, *, has_time: bool) -> ConversionDraft:
    keys = {"column": (column, "the time of the row's conversion")}
    clicked = [cell for cell, value in zip(sample.columns[column], label.values, strict=True) if value]
    if not has_time:
        return ConversionDraft(
            keys, "To learn conversions as they come, name the row's own time under [features], and add:"
        )
    if label.name and not any(map(is_blank, clicked)):
        return ConversionDraft(
            keys, "The label seems to be the conversion. To learn it as late as it comes, remove `label`, and add:"
        )
    return ConversionDraft(keys)
