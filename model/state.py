"""What the parts of a learner hand to the store, and get back from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol
from urllib.parse import quote, unquote

import numpy as np

Arrays = dict[str, np.ndarray]
ExportKind = Literal["delta", "full", "checkpoint"]
Output = Literal["ctr", "cvr"]
SPREAD_NAMES: dict[Output, str] = {"ctr": "spread", "cvr": "cvr_spread"}  # in answers and files
CVR, CVR_LEARNER = "cvr", "cvr_learner"  # the conversion model's parts: for servers, and in a checkpoint
HISTORY, HISTORY_LEARNER = "history", "history_learner"  # the same for the counts of `[features] history`
LEVEL_OFFSET = "level_offset"  # in `dense`: what servers add to the log odds, and a learner doesn't


@dataclass(frozen=True)
class State:
    """One part's share of a checkpoint: JSON values, and numeric arrays for whatever is bulky."""

    values: dict[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class ModelSnapshot:
    """A model as it is stored: its definition goes in the manifest, and each part in a safetensors file.

    The click model's parts are `dense` and `rows`, which a server needs, and in a checkpoint `learner` too. Each rank
    but the first adds its own, as `rows-1` and `learner-1`. The conversion model and history have two each.
    """

    definition: dict[str, Any]
    parts: Mapping[str, Arrays]
    unfit: dict[Output, str] = field(default_factory=dict)  # the outputs that are served as null, and why
    write_elsewhere: "WriteElsewhere | None" = None

    @property
    def ranks(self) -> int:
        return sum(name.partition("-")[0] == "rows" for name in self.parts)


class Erasure(NamedTuple):
    """Values that are to be forgotten."""

    field: str
    until: float  # the time of the last event that it covers
    keys: np.ndarray


# Stores one part. It can be pickled, so that another process may be given it.
Shelf = Callable[[str, Arrays], Any]
# Has the other ranks start to put their parts on a shelf. Its result waits for them, and gives what the shelf did.
WriteElsewhere = Callable[[Shelf], Callable[[], dict[str, Any]]]


def part_of_rank(part: str, rank: int) -> str:
    return f"{part}-{rank}" if rank else part


class Stateful(Protocol):
    def state(self) -> State:
        """Shares nothing that later changes, so that another thread may write it."""

    def restore(self, state: State) -> None: ...


def gather(parts: Mapping[str, State]) -> State:
    """A part's values go under its name, and its arrays are named `part/array`."""
    return State(
        {name: part.values for name, part in parts.items()},
        {f"{quote(name, safe='')}/{key}": array for name, part in parts.items() for key, array in part.arrays.items()},
    )


def scatter(state: State) -> dict[str, State]:
    parts = {name: State(values) for name, values in state.values.items()}
    for path, array in state.arrays.items():
        name, _, key = path.partition("/")
        parts[unquote(name)].arrays[key] = array
    return parts


def part_of(state: State, name: str) -> State | None:
    """One part of a state that may hold other things too."""
    if state.values.get(name) is None:
        return None
    prefix = f"{name}/"
    arrays = {path.removeprefix(prefix): array for path, array in state.arrays.items() if path.startswith(prefix)}
    return State(state.values[name], arrays)


def with_parts(state: State, parts: Mapping[str, State]) -> State:
    added = gather(parts)
    return State(state.values | added.values, state.arrays | added.arrays)


def restore_parts(parts: Mapping[str, Stateful], saved: Mapping[str, State]) -> None:
    """A part that has been added since the checkpoint starts anew."""
    for name, part in parts.items():
        if name in saved:
            part.restore(saved[name])
