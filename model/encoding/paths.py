"""Where a name leads in a nested event: `site.domain`, `imp[0].banner.w`, `user.data[*].id` and `hour(ts)`.

Any stretch of a name may be one flat key. The part of a name that is still to be followed is called its rest. A rest
starts with a dot before a key or a bracket before an index, and is empty at the end.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

ABSENT: Any = object()
EACH = -1  # the index [*]

_INDEXES = re.compile(r"\[(\*|[0-9]{1,9})\](?=(\[(\*|[0-9]{1,9})\])*(\.|\Z))")
_CALL = re.compile(r"(hour|weekday)\((.+)\)")


def function_of(name: str) -> str | None:
    return call[1] if (call := _CALL.fullmatch(name)) else None


def argument_of(name: str) -> str | None:
    """The name of the time in `hour(ts)` or `weekday(ts)`."""
    return call[2].strip() if (call := _CALL.fullmatch(name)) else None


@cache
def next_keys(rest: str) -> tuple[tuple[str, str], ...]:
    """Each key that can come next, with the rest after it. The whole rest is tried first, and then the shortest."""
    cuts = [at for at in range(1, len(rest)) if rest[at] == "." or _INDEXES.match(rest, at)]
    return tuple((rest[1:at], rest[at:]) for at in (len(rest), *cuts))


@cache
def next_index(rest: str) -> tuple[int, str]:
    index, _, after = rest[1:].partition("]")
    return EACH if index == "*" else int(index), after


def steps(name: str) -> tuple[str | int, ...]:
    """The keys and indexes of a name in an event that has no flat key for any stretch of it."""
    found: list[str | int] = []
    rest = f".{name}"
    while rest:
        step, rest = next_keys(rest)[:2][-1] if rest[0] == "." else next_index(rest)
        found.append(step)
    return tuple(found)


def is_path(name: str) -> bool:
    return len(next_keys(f".{name}")) > 1


def keys_over(name: str, is_bag: Mapping[str, bool]) -> list[str]:
    """The shorter keys that a name lies under: `imp`, `imp[0]` and `imp[0].banner` for `imp[0].banner.w`.

    `is_bag` has all the names that are read. Nothing lies under one of those but a list's members: where `ad` is a
    category, `ad.size` is just a column with a dot in its name.
    """
    return [key for key, rest in next_keys(f".{name}")[1:] if key not in is_bag or (is_bag[key] and rest[0] == "[")]


def lookup(record: Mapping[str, Any], name: str) -> Any:
    """The value that a name leads to, or ABSENT. All that a `[*]` finds comes as one flat list."""
    return _follow(record, f".{name}")


def _follow(value: Any, rest: str) -> Any:
    if not rest:
        return value
    if rest[0] == ".":
        for key, after in next_keys(rest) if isinstance(value, dict) else ():
            if key in value and (found := _follow(value[key], after)) is not ABSENT:
                return found
        return ABSENT
    if not isinstance(value, list | tuple):
        return ABSENT
    index, after = next_index(rest)
    if index != EACH:
        return _follow(value[index], after) if index < len(value) else ABSENT
    matches = [found for member in value if (found := _follow(member, after)) is not ABSENT]
    if not matches:
        return ABSENT
    return [member for found in matches for member in (found if isinstance(found, list | tuple) else (found,))]
