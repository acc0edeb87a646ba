"""Stops at what can be read, but is probably not what was meant."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import pyarrow as pa

from onnstream.model.encoding.paths import argument_of, lookup
from onnstream.model.encoding.values import COUNTED_TIME, BadValue, parse_number
from onnstream.model.errors import Failure
from onnstream.stream.files.blocks import Block, TableBlock
from onnstream.stream.files.categories import rounded_id
from onnstream.stream.files.dates import packed_format
from onnstream.stream.files.names import MissingColumn, counts_impressions, letters, plain
from onnstream.stream.files.records import Record, absent_names, flatten, is_blank
from onnstream.stream.files.selection import Selection

log = logging.getLogger(__name__)

BACKSLASH_ESCAPES = 'a quote is written as \\", as Spark does. Set [files] quotes = "backslash"'
_FIRST_EVENTS = 1000
_TOO_FEW_SECONDS = re.compile(r"\d{5,8}(\.\d*)?")  # a spreadsheet's count of days, or a date in another order
_IN_ENVELOPE = re.compile(r"(payload\.|)after\.").match  # as Debezium writes a row
_WORDS_OF_LIST = re.compile(r"[\w.+-]+")


def doubt_about_ids(name: str, values: Iterable[Any]) -> str | None:
    if found := rounded_id(values):
        return (
            f'"{name}" holds IDs such as {found}, which pandas, R or a spreadsheet has turned into floating-point '
            "numbers. They will not match the same IDs written in full. Export the column as text or as integers"
        )
    return None


def doubt_about_times(name: str, values: Iterable[Any]) -> str | None:
    given = [value for value in values if isinstance(value, str | int | float) and not is_blank(value)]
    texts = [value.strip() if isinstance(value, str) else str(value) for value in given]
    sizes = Counter(len(text.removesuffix(".0")) for text in texts)
    usual = [text.removesuffix(".0") for text in texts if 2 * sizes[len(text.removesuffix(".0"))] > len(texts)]

    def key(form: str) -> str:
        return f'[features] time_formats = {{ "{name}" = "{form}" }}'

    if form := packed_format(dict.fromkeys(usual)):
        advice = f"set {key(form)}"
    elif texts and 10 * sum(map(bool, map(_TOO_FEW_SECONDS.fullmatch, texts))) > 9 * len(texts):
        usual, advice = [*filter(_TOO_FEW_SECONDS.fullmatch, texts)], "save them as 2024-01-31 13:00:00"
    else:
        return None
    return (
        f'"{name}" holds times such as {usual[0]}. If they are dates, {advice}. '
        f"If they are a count since 1970 or since the log began, set {key(COUNTED_TIME)}"
    )


def doubt_about_totals(records: Sequence[Record], selection: Selection) -> str | None:
    """A label of 3 counts as one click, which is right only where a row is one showing."""
    if not (label := selection.label) or selection.impressions:
        return None
    for name in filter(counts_impressions, dict.fromkeys(key for record in records for key in record)):
        counts = list(_counts(records, label, name))
        if not counts or any(clicks > shown for clicks, shown in counts) or max(shown for _, shown in counts) < 2:
            continue
        is_unused = name not in selection.names or name == selection.weight
        if max(counts)[0] > 1 or (is_unused and plain(label).endswith("clicks")):
            return (
                f'the rows look like totals, with "{label}" out of "{name}". If they are, set [features] impressions = '
                f'"{name}". If each is one showing, write the label as 1 or 0, in a column named "click"'
            )
    return None


def doubt_about_changes(records: Sequence[Record], label: str | None) -> str | None:
    """For a configuration that was written by hand. `init` knows many more envelopes."""
    if (row := _IN_ENVELOPE(label or "")) and any(lookup(record, f"{row[1]}op") == "u" for record in records):
        return (
            "these are change events, and a row comes again when it is clicked, so a click would be learned as a "
            "non-click too. Give the table's rows as they finally stand, or send the updates to a topic for [join]"
        )
    return None


def _counts(records: Sequence[Record], label: str, name: str) -> Iterator[tuple[float, float]]:
    for record in records:
        with suppress(BadValue):
            clicks, shown = parse_number(lookup(record, label)), parse_number(lookup(record, name))
            if clicks is not None and shown is not None:
                yield clicks, shown


def doubts_about(records: Sequence[Record], selection: Selection) -> Iterator[str]:
    times = [name for name in selection.times if name != selection.converted_at]  # which has a check of its own
    yield from filter(None, (doubt_about_times(name, (lookup(row, name) for row in records)) for name in times))
    yield from _doubts_about_ids(records, selection)
    yield from filter(None, [doubt_about_totals(records, selection), doubt_about_changes(records, selection.label)])


def _doubts_about_ids(records: Sequence[Record], selection: Selection) -> Iterator[str]:
    for name in (*selection.categories, *selection.lists) if records else ():
        values = [lookup(record, name) for record in records]
        if name in selection.lists:
            values = [_WORDS_OF_LIST.findall(value) if isinstance(value, str) else value for value in values]
        if doubt := doubt_about_ids(name, values):
            yield doubt


class Doubts:
    """Watches the blocks of one file. `told` is shared by a run's files, so that each absent name is logged once."""

    def __init__(self, file: str, selection: Selection, told: set[str], *, quiet: bool) -> None:
        self.file = file
        self.selection = selection
        self._told = told
        self._quiet = quiet
        self._has_seen_rows = False

    def watch(self, block: Block) -> None:
        """With no names, the file is only being looked at, and whoever does that judges it."""
        selection = self.selection
        if not selection.names:
            return
        for fault in block.faults:
            if fault.detail == BACKSLASH_ESCAPES:
                raise Failure(f"{block.place_of(fault)}: {fault.detail}")
        if not self._has_seen_rows and len(block.lines):
            self._look_at_first(block)
        self._stop_at(_doubts_about_ids(block.with_floats({*selection.categories, *selection.lists}), selection))

    def _look_at_first(self, block: Block) -> None:
        """A table's plain fields are spared an object for each cell: it has them, and `with_floats` finds their IDs."""
        selection = self.selection
        if isinstance(block, TableBlock):
            fields = {field.name for field in block.table.schema if not pa.types.is_nested(field.type)}
            fields = {name for name in fields.intersection(selection.names) if not _is_telling(name, selection)}
            block = replace(block, table=block.table.drop_columns([*fields - {block.table.column_names[0]}]))
            names, categories = (
                [name for name in own if name not in fields] for own in (selection.names, selection.categories)
            )
            selection = replace(selection, names=names, categories=categories, lists=set(selection.lists) - fields)
        if records := block.records(_FIRST_EVENTS):
            self._has_seen_rows = True
            self._look_for_names(records, selection.names)
            self._stop_at(doubts_about(records, selection))

    def _stop_at(self, doubts: Iterator[str]) -> None:
        if doubt := next(doubts, None):
            raise Failure(f"{self.file}: {doubt}")

    def _look_for_names(self, records: list[Record], names: Sequence[str]) -> None:
        """An event may lack any field. But where the events have a name much like it, that one was meant."""
        selection = self.selection
        absent = absent_names(records, names)
        if len(records) == 1 and len(absent) == len(selection.names):
            refuse_wrapper(records[0], self.file)
        present = list(flatten(records)) if absent else []
        for name in absent:
            if selection.may_lack(name) and selection.label in (None, name):
                continue  # the bidder has no position to give, and clicks are rare
            path = argument_of(name) or name
            missing = MissingColumn(path, self.file, present, name)
            if name in (selection.label, selection.impressions, *selection.kept):
                raise missing
            unused = [other for other in present if other not in selection.sources]
            if not selection.may_lack(name) and (meant := _other_spelling(path, unused, bool(selection.label))):
                raise Failure(
                    f'none of the first {len(records):,} events of {self.file} has "{path}", but some have "{meant}". '
                    "Mend the name. If it is right and only rare, give it a value under [features] defaults"
                )
            if not self._quiet and name not in self._told:
                self._told.add(name)
                log.warning("going by the first %d events, %s", len(records), missing)


def _is_telling(name: str, selection: Selection) -> bool:
    """Whether a doubt about times, totals or changes needs its values."""
    return name == selection.label or name in selection.times or counts_impressions(name) or name.endswith("op")


def _other_spelling(name: str, others: Sequence[str], may_be_mistyped: bool) -> str | None:
    """siteId for site_id. A model that is only scoring has met its names before, so none of them is mistyped."""
    if alike := [other for other in others if letters(other) == letters(name)]:
        return alike[0]
    parent, _, key = name.rpartition(".")
    beside = {other.rpartition(".")[2]: other for other in others if other.rpartition(".")[0] == parent}
    numbered = re.sub(r"\d", "", key)  # C12 is no misspelling of C1
    unlike = [other for other in beside if re.sub(r"\d", "", other) != numbered]
    return next((beside[match] for match in get_close_matches(key, unlike, 1, 0.8) if may_be_mistyped), None)


def refuse_wrapper(record: Record, file: str) -> None:
    """For a file whose only event has none of the names, as an API's answer such as {"events": [...]} has not."""
    for key, value in record.items():
        if isinstance(value, list) and len(value) > 1 and all(isinstance(member, dict) for member in value):
            raise Failure(f"{file} is one JSON object with a list inside. Take the events out, as jq '.{key}' does")
