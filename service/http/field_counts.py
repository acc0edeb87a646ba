"""Counts what requests lack and what the model doesn't know, since a renamed field otherwise fails in silence."""

import numpy as np
from prometheus_client import Counter

from model.encoding.settings import FeatureSettings
from service.http.query import Event

_MAX_NAMES, _MAX_NAME_LENGTH = 50, 64  # callers choose these labels
_OTHER = "(other)"


def _by_field(name: str, meaning: str) -> Counter:
    return Counter(f"onnstream_predict_{name}", meaning, ["field"], registry=None)


_MISSING_VALUES = _by_field("missing_values", "Rows scored with no value for this field.")
_UNKNOWN_VALUES = _by_field("unknown_values", "Values of this field that have no embedding of their own.")
_UNKNOWN_FIELDS = _by_field("unknown_fields", "Requests that hold this name, which is no field of the model.")
_unknown_names = {_OTHER: _UNKNOWN_FIELDS.labels(_OTHER)}


class FieldCounts:
    def __init__(self, features: FeatureSettings) -> None:
        self._missing = [_MISSING_VALUES.labels(name) for name in features.fields]
        self._unknown = [_UNKNOWN_VALUES.labels(name) for name in features.fields]
        # A caller may well send whole events, and their label or time is no mistake.
        roles = (features.label, features.time, features.weight, features.logged_ctr)
        self._names = {*features.fields, *filter(None, roles)}
        self._branches = {name[:at] for name in self._names for at, letter in enumerate(name) if letter == "."}

    def record(self, events: list[Event], missing: np.ndarray, unknown: np.ndarray) -> None:
        for counters, counts in ((self._missing, missing), (self._unknown, unknown)):
            for counter, count in zip(counters, counts.tolist(), strict=True):
                if count:
                    counter.inc(count)
        for label in {_label(name) for name in self._strangers(events, "")}:
            _unknown_names[label].inc()

    def _strangers(self, events: list[Event], path: str) -> set[str]:
        """The dotted names under `path` that lead to no field."""
        names = {path + key for key in set().union(*events)}
        strangers = names - self._names - self._branches
        for branch in names & self._branches:
            key = branch.removeprefix(path)
            inner = [value for event in events if type(value := event.get(key)) is dict]
            strangers |= self._strangers(inner, f"{branch}.")
        return strangers


def _label(name: str) -> str:
    label = name[:_MAX_NAME_LENGTH]
    if label not in _unknown_names:
        if len(_unknown_names) > _MAX_NAMES or not label or not label.isprintable():
            return _OTHER
        _unknown_names[label] = _UNKNOWN_FIELDS.labels(label)
    return label
