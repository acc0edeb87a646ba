"""Takes a file's rows apart into an event, its candidates and its answer, whatever the file's format."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from onnstream.model.encoding.encoder import Rejection
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.service.evaluation.choices import MOST_CANDIDATES
from onnstream.stream.files.blocks import Block, Fault, JsonBlock
from onnstream.stream.files.records import Record, as_json, is_blank
from onnstream.stream.formats.interface import events_in
from onnstream.stream.formats.json import JsonFormat

KEYS = ("candidates", "choice", "values", "propensities", "features")


class ChoiceEntry(NamedTuple):
    """`event` and `candidates` are JSON."""

    line: int
    event: bytes
    candidates: bytes  # empty for none
    choice: object
    values: object
    propensities: object
    is_request: bool  # its context came apart, as `features`, and so holds nothing of the chosen candidate


class _Keys(msgspec.Struct, gc=False):
    candidates: Raw = Raw()
    choice: Any = None
    values: Any = None
    propensities: Any = None
    features: Raw = Raw()


_decode_keys = msgspec.json.Decoder(_Keys).decode


class EntryReader:
    """With `opens_features`, the members of an object named `features` are taken for the event's own."""

    def __init__(self, limits: LimitSettings, *, opens_features: bool) -> None:
        self._limits, self._json, self._opens_features = limits, JsonFormat(limits), opens_features

    def runs_in(self, block: Block, faults: list[Fault]) -> Iterator[list[ChoiceEntry]]:
        """Short enough to be encoded at once. The rows that have no entry are added to `faults`."""
        run, objects = [], 0
        for entry in self._entries(block, faults):
            run.append(entry)
            if (objects := objects + 1 + entry.candidates.count(b"{")) >= MOST_CANDIDATES:
                yield run
                run, objects = [], 0
        if run:
            yield run

    def _entries(self, block: Block, faults: list[Fault]) -> Iterator[ChoiceEntry]:
        lines = block.lines.tolist()
        if isinstance(block, JsonBlock):
            for line, message in zip(lines, block.messages, strict=True):
                yield from self._of_message(line, message, faults)
        else:
            for line, record in zip(lines, block.each_record(), strict=True):
                yield from self._of_record(line, _without_nulls(dict(record)), faults)

    def _of_message(self, line: int, message: bytes, faults: list[Fault]) -> Iterator[ChoiceEntry]:
        try:
            keys = _decode_keys(message)
        except (ValueError, RecursionError):  # a list of events, a bare NaN, or no JSON at all
            keys = None
        # A warehouse exports a nested column as text.
        if keys is None or (candidates := bytes(keys.candidates)).startswith(b'"'):
            rejections: list[Rejection] = []
            for record, _, _ in events_in([message], [0], self._json, rejections):
                yield from self._of_record(line, record, faults)
            faults += [Fault(line, bad.reason, bad.detail) for bad in rejections]
            return
        features = bytes(keys.features)
        if is_request := self._opens_features and features.startswith(b"{"):
            message = _merged(message, features)
        yield ChoiceEntry(line, message, candidates, keys.choice, keys.values, keys.propensities, is_request)

    def _of_record(self, line: int, record: Record, faults: list[Fault]) -> Iterator[ChoiceEntry]:
        try:
            candidates = self._as_json(record.pop("candidates", None), "candidates")
            context = self._context_in(record) if self._opens_features else b""
        except BadValue as bad:
            faults.append(Fault(line, bad.reason, bad.detail, bad.field))
            return
        answer = record.get("choice"), record.get("values"), record.get("propensities")
        yield ChoiceEntry(line, _merged(as_json(record), context), candidates, *answer, is_request=bool(context))

    def _context_in(self, record: Record) -> bytes:
        """Parquet's reader gives each member of a struct as a column."""
        members = {name.partition(".")[2]: value for name, value in record.items() if name.startswith("features.")}
        given = members or record.get("features")
        is_object = isinstance(given, dict) or (isinstance(given, str) and given.startswith("{"))
        return self._as_json(given, "features") if is_object else b""

    def _as_json(self, cell: object, name: str) -> bytes:
        if not isinstance(cell, str):
            return b"" if cell is None else as_json(cell)
        if is_blank(cell):
            return b""
        if not self._json.is_valid(text := cell.strip().encode(errors="replace")):
            advice = "In pandas, map such a column with json.dumps before you save it"
            raise BadValue("not_json", f"{name}: the cell is not JSON. {advice}", name)
        return text


def _without_nulls(record: Record) -> Record:
    """A schema gives every candidate every key, so its null is one that was left out, and replaces nothing."""
    if isinstance(candidates := record.get("candidates"), list):
        record["candidates"] = [
            {key: value for key, value in each.items() if value is not None}
            if isinstance(each, dict) and None in each.values()
            else each
            for each in candidates
        ]
    return record


def _merged(event: bytes, context: bytes) -> bytes:
    """Of two objects, where the first has a key. Of two keys that are alike, the decoder takes the later."""
    return event.rstrip()[:-1] + b"," + context[1:] if context[1:-1].strip() else event
