"""What a model has learned from files and from its topic. It lies in the source's position, whichever source runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnstream.model.state import State, gather, part_of, scatter, with_parts
from onnstream.stream.period import Period

_KEY = "history"
_NO_MARKS = np.empty(0, np.uint64)


@dataclass(frozen=True)
class History:
    fields: Sequence[str]
    rest: State  # of the position: the offsets, the join's clicks and the counts of rejected events
    parts: Mapping[str, State]

    @classmethod
    def of(cls, position: State | None, fields: Sequence[str]) -> Self:
        position = position or State({"kind": "files"})
        values = {name: value for name, value in position.values.items() if name != _KEY}
        arrays = {name: array for name, array in position.arrays.items() if not name.startswith(f"{_KEY}/")}
        return cls(fields, State(values, arrays), scatter(part_of(position, _KEY) or State()))

    @property
    def lacks_marks(self) -> bool:
        """Whether it has learned from files, and does not know which."""
        return self.has_files and "marks" not in self.parts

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
        return with_parts(self.rest, {_KEY: gather(self.parts)})
