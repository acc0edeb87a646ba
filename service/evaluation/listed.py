"""Encodes logged choices that list their candidates, with the scanner and the rules of a request to the server."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnstream.model.batch import Batch, Candidates
from onnstream.model.encoding import spans
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.json import syntax, tokens
from onnstream.model.encoding.json.outline import find_candidates
from onnstream.model.encoding.request import Requests, lay_over_contexts
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.encoding.values import BadValue, category_text
from onnstream.service.evaluation import answers, entries
from onnstream.service.evaluation.choices import LoggedChoices, digests_of, marks_of, rows_of, with_own_bags
from onnstream.service.evaluation.entries import ChoiceEntry, EntryReader
from onnstream.stream.files.blocks import Block, Fault
from onnstream.stream.files.records import as_json, is_blank
from onnstream.stream.files.selection import Selection
from onnstream.stream.formats.interface import encode_messages
from onnstream.stream.formats.json import JsonFormat

log = logging.getLogger(__name__)

_NO_CANDIDATES = "the event has none. Log the list that was sent, or take them from the log with --candidate-fields"
_UNKNOWN = -1  # in place of a choice that the log leaves out


class _Answer(NamedTuple):
    choice: int
    propensity: float
    propensities: list[float] | None  # where the propensity was taken from them
    values: list[float] | None


class ListedChoices:
    def __init__(self, features: FeatureSettings, limits: LimitSettings) -> None:
        assert features.propensity
        self._limits, self._fields, self._propensity = limits, features.fields, features.propensity
        self._events = Encoder(features, limits, carried=(features.propensity,))
        self._rows = Encoder(features, limits, scoring=True)
        self._missing = marks_of(self._rows.encode_records([{}]).batch)[0]
        is_features_named = any(name.partition(".")[0] == "features" for name in self._events.names)
        self._entries = EntryReader(limits, opens_features=not is_features_named)
        self._has_looked_for_fields = False
        whole = Selection.for_learning(features)
        self.selection = replace(  # a field may stand in the candidates alone
            whole,
            names=[name for name in (features.label, features.weight) if name],
            optional=[*(name for name in whole.names if name != features.label), features.propensity, *entries.KEYS],
            numbers={*whole.numbers, features.propensity},
        )

    def choices_in(self, block: Block, first_line: int, faults: list[Fault]) -> Iterator[LoggedChoices]:
        """From `first_line` on. The rows that are left out are added to `faults`."""
        for run in self._entries.runs_in(block, faults):
            run = [entry for entry in run if entry.line >= first_line]
            encoded = encode_messages([entry.event for entry in run], JsonFormat(self._limits), self._events)
            faults += [Fault(run[bad.origin].line, bad.reason, bad.detail, bad.field) for bad in encoded.rejections]
            if len(encoded.batch):
                yield from self._encode([run[origin] for origin in encoded.origins.tolist()], encoded.batch, faults)

    def _encode(self, run: list[ChoiceEntry], events: Batch, faults: list[Fault]) -> Iterator[LoggedChoices]:
        scan = _ScannedEntries(run, self._rows)
        given = {}
        for number, (entry, size, propensity) in enumerate(zip(run, scan.sizes, events.carried[:, 0], strict=True)):
            try:
                if number not in scan.failed:
                    given[number] = self._answer_in(entry, size, propensity)
            except BadValue as bad:
                scan.failed[number] = bad
        kept, logged = np.array(list(given), np.int64), None
        if given:
            logged = self._with_choices(scan, kept, events[kept], list(given.values()))
        faults += [Fault(run[number].line, bad.reason, bad.detail, bad.field) for number, bad in scan.failed.items()]
        if logged:
            yield logged

    def _answer_in(self, entry: ChoiceEntry, size: int, logged: str) -> _Answer:
        """The propensity's own column comes first, since it may have been put right for what followed the answer."""
        choice = answers.parse_choice(entry.choice, size)
        values = None if _is_absent(entry.values) else answers.parse_values(entry.values, size)
        if logged or _is_absent(entry.propensities):
            propensity = answers.parse_propensity(logged, self._propensity)
            return _Answer(_UNKNOWN if choice is None else choice, propensity, None, values)
        chances = answers.parse_propensities(entry.propensities, size)
        if choice is None:
            return _Answer(_UNKNOWN, math.nan, chances, values)
        return _Answer(choice, answers.parse_propensity(chances[choice], "propensities"), chances, values)

    def _with_choices(
        self, scan: "_ScannedEntries", kept: np.ndarray, events: Batch, given: list[_Answer]
    ) -> LoggedChoices:
        """`kept` numbers the events of the scan that have not failed so far."""
        sizes = np.array(scan.sizes)[kept]
        starts, event_of = sizes.cumsum() - sizes, np.arange(len(kept)).repeat(sizes)
        candidates, is_own = scan.laid_over(events.times[event_of])
        marks, logged_marks = marks_of(candidates.batch), marks_of(events)
        self._look_for_fields(is_own, logged_marks)
        choices = np.array([answer.choice for answer in given])
        propensities = np.array([answer.propensity for answer in given])
        values = np.ones(len(event_of))
        for start, answer in zip(starts.tolist(), given, strict=True):
            if answer.values:
                values[start : start + len(answer.values)] = answer.values

        # A request's own context says nothing of what was shown, and an event may leave the chosen one's fields out.
        is_flat = np.array([not scan.run[number].is_request for number in kept.tolist()])
        is_stated = (logged_marks != self._missing) & is_flat[:, None] | (choices == _UNKNOWN)[:, None]
        differs = is_own & is_stated[event_of] & (marks != logged_marks[event_of])
        fits = ~differs.any(axis=1)
        is_shown = np.zeros(len(event_of), bool)
        is_shown[(starts + choices)[choices != _UNKNOWN]] = True
        digests = digests_of(marks)
        has_twin = np.add.reduceat(digests == digests[starts + choices][event_of], starts) > 1
        has_list = np.array([answer.propensities is not None for answer in given])

        is_good = np.ones(len(kept), bool)
        for at in np.flatnonzero((choices == _UNKNOWN) | ~fits[starts + choices] | (has_twin & has_list)).tolist():
            own, answer = slice(starts[at], starts[at] + sizes[at]), given[at]
            try:
                places = self._places_shown(scan.run[kept[at]], answer, differs[own])
                choices[at], is_shown[own][places] = places[0], True
                if answer.propensities:
                    total = min(1.0, sum(answer.propensities[place] for place in places))
                    propensities[at] = answers.parse_propensity(total, "propensities")
            except BadValue as bad:
                scan.failed[kept[at]], is_good[at], choices[at] = bad, False, 0

        # What the event has from the chosen candidate is not the context's, so it must not reach the others.
        from_choice = is_own[starts + choices] & is_flat[:, None]
        if (from_choice[event_of] & ~is_own).any():
            candidates = scan.without_in_contexts(kept, from_choice, events.times[event_of])
        batch, shared, _ = candidates
        shown = with_own_bags(*rows_of(batch, shared, starts + choices))
        shown = replace(shown, labels=events.labels, weights=events.weights, times=events.times)
        lines = np.array([scan.run[number].line for number in kept.tolist()])
        logged = LoggedChoices(shown, lines, propensities, choices, sizes, batch, shared, values, is_shown)
        return logged if is_good.all() else logged[is_good]

    def _places_shown(self, entry: ChoiceEntry, answer: _Answer, differs: np.ndarray) -> list[int]:
        """The choice, and then its duplicates. `differs` has the cells in which each candidate is unlike the event."""
        if answer.choice != _UNKNOWN:
            if (fields := np.flatnonzero(differs[answer.choice])).size:
                name = self._fields[fields[0]]
                raise BadValue("bad_choice", f"choice: the event's {name} is not candidates[{answer.choice}]'s", name)
            candidates = syntax.decode(entry.candidates)
            chosen, values = candidates[answer.choice], answer.values or [1] * len(candidates)
            twins = (at for at, each in enumerate(candidates) if each == chosen and values[at] == values[answer.choice])
            return list(dict.fromkeys([answer.choice, *twins]))
        if not (places := np.flatnonzero(~differs.any(axis=1)).tolist()):
            raise BadValue("bad_choice", "choice: it is missing, and no candidate has the event's values", "choice")
        return places if len(places) == 1 else _most_alike(entry, places)

    def _look_for_fields(self, is_own: np.ndarray, logged_marks: np.ndarray) -> None:
        if not self._has_looked_for_fields:
            self._has_looked_for_fields = True
            is_there = is_own.any(axis=0) | (logged_marks != self._missing).any(axis=0)
            if absent := [f'"{name}"' for name, found in zip(self._fields, is_there, strict=True) if not found]:
                log.warning("the first events and their candidates have no value for %s", ", ".join(absent))
            if not is_own.any():
                log.warning("the first events' candidates have none of the model's fields, so it scores them alike")


def _is_absent(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and is_blank(cell))


def _most_alike(entry: ChoiceEntry, places: list[int]) -> list[int]:
    """Of candidates that the model's fields do not tell apart, by all their keys."""
    event, candidates = syntax.decode(entry.event), syntax.decode(entry.candidates)

    def text(value: Any) -> str | bytes:
        return as_json(value) if isinstance(value, list | dict | float) else category_text(value)

    counts = [
        sum(key in event and text(event[key]) == text(value) for key, value in (candidates[place] or {}).items())
        for place in places
    ]
    best = [place for place, count in zip(places, counts, strict=True) if count == max(counts)]
    if any(candidates[place] != candidates[best[0]] for place in best):
        raise BadValue("bad_choice", "choice: it is missing, and several candidates have the event's values", "choice")
    return best


class _ScannedEntries:
    """A run of events, each as the context of its own candidates. They are numbered by their place in the run."""

    def __init__(self, run: list[ChoiceEntry], encoder: Encoder) -> None:
        self.run, self._encoder, reader = run, encoder, encoder.reader
        self.failed: dict[int, BadValue] = {}
        self.sizes: list[int] = []
        json = b"".join([*(piece for entry in run for piece in (entry.event, entry.candidates)), tokens.PADDING])
        data = tokens.buffer_of(json)
        bounds = self._find_candidates(data)
        self._replaced = reader.routes.none_replaced(len(bounds))
        self._found = reader.routes.scan(data, bounds[:, 0].copy(), len(json), replaced=self._replaced).spans
        self._values = reader.json_values(json, bounds, self._found)
        self._cells = reader.read_spans(self._found, self._values)
        for row, bad in self._cells.faults.items():
            detail = f"{self._requests.place_of(row)}.{bad.detail}"
            self.failed.setdefault(self._requests.number_of(row), BadValue(bad.reason, detail, bad.field))

    def _find_candidates(self, data: np.ndarray) -> np.ndarray:
        """Gives the bounds of each event, and after it those of its candidates."""
        most, at, starts = self._encoder.limits.candidates, 0, [0]
        bounds = np.empty((sum(1 + min(most, len(entry.candidates) // 3) for entry in self.run), 2), np.int64)
        for number, entry in enumerate(self.run):
            first, end = starts[-1], at + len(entry.event)
            bounds[first] = end - len(entry.event.lstrip()), end
            if entry.candidates.startswith(b"["):
                size = find_candidates(data, end, bounds[first + 1 :])
            else:
                size = 0 if entry.candidates in (b"", b"null") else -1
            if not 0 < size <= most:
                self.failed[number], size = _bad_candidates(size, most), 0
            self.sizes.append(size)
            starts.append(first + 1 + size)
            at = end + len(entry.candidates)
        self._requests = Requests(starts, [True] * len(self.run))
        return bounds[: starts[-1]]

    def laid_over(self, times: np.ndarray) -> tuple[Candidates, np.ndarray]:
        """The candidates of the events that have not failed, and which of their fields' values are their own."""
        self._left_out = set(self.failed)
        is_own = self._found.forms != spans.NOWHERE
        is_own = (is_own | self._replaced if len(self._replaced) else is_own).reshape(self._cells.keys.shape)
        starts = np.array(self._requests.starts)
        is_kept = np.isin(np.arange(len(self.run)), list(self._left_out), invert=True).repeat(np.diff(starts))
        is_kept[starts[:-1]] = False
        return self._lay_over(times), is_own[is_kept, : len(self._encoder.fields)]

    def without_in_contexts(self, events: np.ndarray, cells: np.ndarray, times: np.ndarray) -> Candidates:
        """The same candidates, had these events lacked the values that `cells` marks."""
        at, fields = np.nonzero(cells)
        contexts = np.array(self._requests.starts)[events]
        self._found.forms.reshape(self._cells.keys.shape)[contexts[at], fields] = spans.NOWHERE
        self._cells = self._encoder.reader.read_spans(self._found, self._values)
        return self._lay_over(times)

    def _lay_over(self, times: Any) -> Candidates:
        return lay_over_contexts(self._encoder, self._cells, self._replaced, times, self._requests, self._left_out)


def _bad_candidates(size: int, most: int) -> BadValue:
    too_many = f"there are {size}, and [limits] candidates allows {most}"
    detail = "it must be a list of objects" if size < 0 else too_many if size else _NO_CANDIDATES
    return BadValue("bad_candidates", f"candidates: {detail}", "candidates")
