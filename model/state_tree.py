"""Joins the states of named parts into one, and splits it again."""

from collections.abc import Mapping
from typing import Protocol
from urllib.parse import quote, unquote

from model.state import State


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
