"""Counts what requests lack and what the model doesn't know, since a renamed field otherwise fails in silence."""

import collections
import threading
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from itertools import groupby

import numpy as np
from prometheus_client import Counter

from onnstream.model.encoding import paths
from onnstream.model.encoding.json.routes import Routes, Scanned
from onnstream.model.encoding.reader import ColumnReader
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.serving.query import Query
from onnstream.model.state import Output

_MAX_NAMES, _MAX_NAME_LENGTH = 50, 64  # callers choose these labels
_LIKENESS = 0.8
_FEW_STRANGERS = 200  # a scan that lists fewer has listed all
_FEW_SUSPECTS = 8  # to search a request for more would take as long as to scan it
_OTHER = "(other)"


def _by_field(name: str, meaning: str) -> Counter:
    return Counter(f"onnstream_predict_{name}", meaning, ["field"], registry=None)


_MISSING_VALUES = _by_field("missing_values", "Rows scored with no value for this field.")
_UNKNOWN_VALUES = _by_field("unknown_values", "Values of this field that have no embedding of their own.")
_CVR_UNKNOWN_VALUES = _by_field("cvr_unknown_values", "Beside `ctr`: the same for the conversion model.")
_UNKNOWN_FIELDS = _by_field("unknown_fields", "Requests that hold this name, which is no field of the model.")
_unknown_names = {_OTHER: _UNKNOWN_FIELDS.labels(_OTHER)}


# Writing a counter for each field would cost a small request as much as its score, so another thread does it in bulk.
_unwritten: collections.deque[tuple["FieldCounts", list[np.ndarray]]] = collections.deque()
_writing = threading.Lock()


def write_counts() -> None:
    with _writing:
        requests = [_unwritten.popleft() for _ in range(len(_unwritten))]
        for owner, owned in groupby(requests, key=lambda request: request[0]):
            totals = np.sum([counts for _, counts in owned], axis=0).ravel().tolist()
            for counter, count in zip(owner.counters, totals, strict=True):
                if count:
                    counter.inc(count)


class FieldCounts:
    def __init__(self, features: FeatureSettings, outputs: tuple[Output, ...]) -> None:
        kinds = _MISSING_VALUES, *(_UNKNOWN_VALUES, _CVR_UNKNOWN_VALUES)[: len(outputs)]
        self.counters = [kind.labels(name) for kind in kinds for name in features.fields]
        # A caller may well send whole events, and their label or time is no mistake.
        roles = (features.label, features.time, features.weight, features.logged_ctr)
        names = [f".{name}" for name in (*features.fields, *filter(None, roles))]
        self._known = {name[:at] for name in names for at, letter in enumerate(f"{name}.") if letter in ".["}
        self._reads_lists = any(isinstance(step, int) for name in features.fields for step in paths.steps(name))

    def record(
        self, query: Query, reader: ColumnReader, missing: np.ndarray, unknown: dict[Output, np.ndarray]
    ) -> None:
        _unwritten.append((self, [missing, *unknown.values()]))
        if not (strangers := query.scanned.strangers):
            return
        scans: Iterable[Scanned] = [query.scanned]
        if query.faults.is_gathered:  # each request counts once, and only those that may count are scanned again
            suspects = [key for stop, key, _ in strangers if self._may_count(reader.routes, stop, key)]
            are_all_listed = len(strangers) < _FEW_STRANGERS
            if are_all_listed and not suspects:
                return
            scans = query.scans_of_those_with(
                suspects if are_all_listed and len(suspects) < _FEW_SUSPECTS else [], reader
            )
        labels = collections.Counter[str]()
        for scanned in scans:
            labels.update({_label(name[1:]) for name in self._unknown_names(scanned, reader.routes)})
        for label, requests in labels.items():
            _unknown_names[label].inc(requests)

    def _may_count(self, routes: Routes, stop: int, key: bytes) -> bool:
        name, alike = _describe(routes, stop, key[: _MAX_NAME_LENGTH * 4])
        return name not in self._known and bool(alike or not self._reads_lists)

    def _unknown_names(self, scanned: Scanned, routes: Routes) -> list[str]:
        """Most of a whole document, such as a bid request, is rightly left unread.

        In one, a name counts only where it looks like another spelling of a field that the request lacks.
        """
        named = [
            (_describe(routes, stop, key[: _MAX_NAME_LENGTH * 4]), nested) for stop, key, nested in scanned.strangers
        ]
        strangers = [(name, alike, nested) for (name, alike), nested in named if name not in self._known]
        if not (self._reads_lists or any(nested for _, _, nested in strangers)):
            return [name for name, _, _ in strangers]
        if not (suspects := [(name, alike) for name, alike, _ in strangers if alike]):
            return []
        is_given = np.count_nonzero(scanned.spans.forms.reshape(len(scanned.depths), -1), axis=0)
        return [name for name, alike in suspects if not is_given[alike].all()]


@lru_cache(maxsize=4096)
def _describe(routes: Routes, stop: int, key: bytes) -> tuple[str, list[int]]:
    """A key's whole name, and the columns behind the keys beside it that it resembles."""
    text, keys = key.decode(errors="replace"), routes.keys[stop]
    columns = {_letters(known): columns for known, columns in keys.items()}
    alike = get_close_matches(_letters(text), columns, 1, _LIKENESS)
    return f"{routes.places[stop]}.{text}", columns[alike[0]] if alike else []


def _letters(key: str) -> str:
    return key.casefold().replace("_", "").replace("-", "").replace(".", "")


def _label(name: str) -> str:
    label = name[:_MAX_NAME_LENGTH]
    if label not in _unknown_names:
        if len(_unknown_names) > _MAX_NAMES or not label or not label.isprintable():
            return _OTHER
        _unknown_names[label] = _UNKNOWN_FIELDS.labels(label)
    return label
