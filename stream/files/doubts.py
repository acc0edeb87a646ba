"""Finds what can be read, but is probably not what was meant."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onnstream.model.encoding.paths import argument_of, lookup
from onnstream.model.errors import Failure
from onnstream.stream.files.blocks import Block
from onnstream.stream.files.dates import packed_format
from onnstream.stream.files.names import MissingColumn
from onnstream.stream.files.records import Record, absent_names, flatten, is_blank
from onnstream.stream.files.selection import Selection

log = logging.getLogger(__name__)

_FIRST_EVENTS = 1000
_WITH_EXPONENT = re.compile(r"\d(\.\d+)?[eE]\+\d+")  # with no plus, it may well be a hash
_TOO_FEW_SECONDS = re.compile(r"\d{5,8}(\.\d*)?")  # a spreadsheet's count of days


def doubt_about_ids(name: str, values: Iterable[Any]) -> str | None:
    if found := next((v for v in values if isinstance(v, str) and _WITH_EXPONENT.fullmatch(v)), None):
        return (
            f'"{name}" holds IDs such as {found}, as R and spreadsheets write long numbers. They are read as text, '
            "and will not match the same IDs written in full. Export the column as text"
        )
    return None


def doubt_about_times(name: str, values: Iterable[Any]) -> str | None:
    texts = list(
        dict.fromkeys(str(value) for value in values if isinstance(value, str | int | float) and not is_blank(value))
    )
    if form := packed_format(texts):
        advice = f'set [features] time_formats = {{ "{name}" = "{form}" }}'
    elif texts and all(map(_TOO_FEW_SECONDS.fullmatch, texts)):
        advice = "save them as 2024-01-31 13:00:00"
    else:
        return None
    return f'"{name}" holds times such as {texts[0]}, which are read as seconds since 1970. If they are dates, {advice}'


def doubts_about(records: Sequence[Record], selection: Selection) -> Iterator[tuple[str, str]]:
    """Each with the name that it concerns."""
    times = [name for name in selection.times if name != selection.converted_at]  # which has a check of its own
    for names, find in ((times, doubt_about_times), (selection.categories, doubt_about_ids)):
        for name in names:
            if doubt := find(name, (lookup(record, name) for record in records)):
                yield name, doubt


class Doubts:
    """Watches the blocks of one file. `raised` is shared by a run's files, so that each doubt is logged once."""

    def __init__(self, file: str, selection: Selection, raised: set[str], *, quiet: bool) -> None:
        self.file = file
        self.selection = selection
        self._raised = raised
        self._quiet = quiet
        self._has_seen_rows = False

    def watch(self, block: Block) -> None:
        if not self._has_seen_rows and self.selection.names and (records := block.records(_FIRST_EVENTS)):
            self._has_seen_rows = True
            self._look_for_names(records)
            for name, doubt in doubts_about(records, self.selection):
                self._warn(name, f"{self.file}: {doubt}")
        if not self._quiet and (names := [name for name in self.selection.categories if name not in self._raised]):
            records = block.with_exponents(set(names))
            for name in names:
                if about_ids := doubt_about_ids(name, (lookup(record, name) for record in records)):
                    self._warn(name, f"{self.file}: {about_ids}")

    def about_quote(self, line: int, lines: int) -> None:
        self._warn(
            "a quote",
            f"{self.file}: lines {line} to {line + lines - 1} are read as one row, since quotes enclose the line "
            'breaks. If they are separate rows, and quotes are only text, set [files] quotes = "none"',
        )

    def _look_for_names(self, records: list[Record]) -> None:
        """An event may lack any field, so one that all the first events lack is only worth a warning."""
        selection = self.selection
        absent = absent_names(records, selection.names)
        if len(records) == 1 and len(absent) == len(selection.names):
            refuse_wrapper(records[0], self.file)
        for name in absent:
            if selection.may_lack(name) and selection.label in (None, name):
                continue  # the bidder has no position to give, and clicks are rare
            missing = MissingColumn(argument_of(name) or name, self.file, list(flatten(records)), name)
            if name == selection.label:
                raise missing
            self._warn(f"no {name}", f"going by the first {len(records)} events, {missing}")

    def _warn(self, subject: str, message: str) -> None:
        if not self._quiet and subject not in self._raised:
            self._raised.add(subject)
            log.warning("%s", message)


def refuse_wrapper(record: Record, file: str) -> None:
    """For a file whose only event has none of the names, as an API's answer such as {"events": [...]} has not."""
    for key, value in record.items():
        if isinstance(value, list) and len(value) > 1 and all(isinstance(member, dict) for member in value):
            raise Failure(f"{file} is one JSON object with a list inside. Take the events out, as jq '.{key}' does")
