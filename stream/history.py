"""What a model has learned from files and from its topic. It lies in the source's position, whichever source runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnstream.model.state import State, gather, scatter
from onnstream.stream.period import Period

_KEY = "history"
_NO_MARKS = np.empty(0, np.uint64)


@dataclass(frozen=True)
class History:
    fields: Sequence[str]
    rest: State  # of the position: the offsets, the join's clicks and the counts of rejected events
    parts: Mapping[str, State]
    lacks_marks: bool = False  # it comes from a release that didn't remember its files

    @classmethod
    def of(cls, position: State | None, fields: Sequence[str], event_time: float | None = None) -> Self:
        """`event_time` is the guard's, which is all that a checkpoint from before there were histories has."""
        if position is None:
            return cls(fields, State({"kind": "files"}), {})
        if _KEY not in position.values:
            return cls(fields, position, _guessed(position, fields, event_time), position.values["kind"] == "files")
        values, arrays = dict(position.values), dict(position.arrays)
        own = {name: arrays.pop(name) for name in position.arrays if name.startswith(f"{_KEY}/")}
        saved = scatter(State({_KEY: values.pop(_KEY)}, own))[_KEY]
        return cls(fields, State(values, arrays), scatter(saved))

    @property
    def has_files(self) -> bool:
        return "files" in self.parts

    @property
    def has_offsets(self) -> bool:
        return bool(self.rest.values.get("topics"))

    @property
    def rejected(self) -> dict[str, int]:
        return dict(self.rest.values.get("rejected", {}))

    @property
    def marks(self) -> np.ndarray:
        """How far each file was read."""
        return self.parts["marks"].arrays["marks"] if "marks" in self.parts else _NO_MARKS

    @property
    def epochs(self) -> State | None:
        """Of a run of several that did not reach its end."""
        return self.parts.get("epochs")

    def with_marks(self, marks: np.ndarray) -> Self:
        return replace(self, parts={**self.parts, "marks": State({}, {"marks": marks})})

    def with_epochs(self, epochs: State | None) -> Self:
        others = {name: part for name, part in self.parts.items() if name != "epochs"}
        return replace(self, parts=others | ({"epochs": epochs} if epochs else {}))

    def files_period(self) -> Period:
        """Of the files' events that the topic may yet deliver. Each call gives a new copy."""
        return Period(self.fields, self.parts.get("files"))

    def topic_period(self) -> Period:
        return Period(self.fields, self.parts.get("topic"))

    def after_files(self, marks: np.ndarray, period: Period, rejected: Mapping[str, int]) -> Self:
        parts = {**self.with_marks(marks).parts, "files": period.state()}
        return replace(self, rest=State(self.rest.values | {"rejected": dict(rejected)}, self.rest.arrays), parts=parts)

    def after_topic(self, rest: State, period: Period, of_files: Period) -> Self:
        parts = {**self.parts, "topic": period.state()} | ({"files": of_files.state()} if self.has_files else {})
        return replace(self, rest=rest, parts=parts).with_epochs(None)

    def position(self) -> State:
        own = gather({_KEY: gather(self.parts)})
        return State(self.rest.values | own.values, self.rest.arrays | own.arrays)


def _guessed(position: State, fields: Sequence[str], event_time: float | None) -> dict[str, State]:
    """Such a checkpoint doesn't say which events had its last time, so all that have it count as taught."""

    def period(first: float | None, last: float | None) -> State:
        if last is None:
            return Period(fields).state()
        first = -math.inf if first is None else math.nextafter(first, -math.inf)
        return Period.between(fields, first, math.nextafter(last, math.inf)).state()

    if position.values["kind"] == "files":
        return {"files": period(None, event_time)}
    if not (topic := next(iter(position.values.get("topics", {}).values()), None)):
        return {}
    times = [time for _, _, time, *_ in topic["partitions"] if time is not None]
    return {"topic": period(topic["not_before"], max(times, default=None))}
