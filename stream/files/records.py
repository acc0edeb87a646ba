"""Events as plain records, for looking at a sample or sending rows on. Learning goes through the encoder."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from onnstream.model.encoding.paths import ABSENT, argument_of, lookup
from onnstream.model.encoding.values import BadValue, parse_number

Record = dict[str, Any]

NOT_JSON = "is not JSON. In pandas, map such a column with json.dumps before you save it"

_MOST_COLUMNS = 1000
_MOST_KEYS = 300  # an object whose keys are IDs would give a column for each
_MOST_LEVELS = 16
_OF_ONE = {"imp", "imps", "seatbid", "bid"}
_OF_MANY = {"data", "segment", "segments", "eids", "uids", "deals"}


def objects_in(message: bytes) -> list[Record] | None:
    """None unless the message is an object or an array of them."""
    decoded = from_json(message)
    objects = decoded if isinstance(decoded, list) else [decoded]
    return objects if all(isinstance(item, dict) for item in objects) else None


def from_json(text: str | bytes) -> Any:
    """None if it is not JSON. Unlike msgspec, `json` takes a bare NaN, which costs an event only in a field."""
    try:
        return json.loads(text if isinstance(text, str) else text.decode())
    except (ValueError, RecursionError):
        return None


def as_json(record: object) -> bytes:
    """A NaN stays one, where msgspec would write null: the learner rejects the first and learns the second."""
    return json.dumps(record, ensure_ascii=False, separators=(",", ":"), default=str).encode(errors="backslashreplace")


def is_blank(cell: Any) -> bool:
    """Whether it is empty, or a word such as NA that stands for nothing."""
    try:
        return parse_number(cell) is None
    except BadValue:
        return False


def absent_names(records: Sequence[Record], names: Sequence[str]) -> list[str]:
    """Those that no record has. A function is there if its argument is."""
    return [
        name
        for name in names
        if all(lookup(record, path) is ABSENT for path in {name, argument_of(name) or name} for record in records)
    ]


def flatten(records: Sequence[Record]) -> dict[str, list[Any]]:
    """The records by column, under the paths that a configuration would name, with None where a record lacks one."""
    keys = dict.fromkeys(key for record in records for key in record)
    columns = (column for key in keys for column in _columns(key, [record.get(key) for record in records], 0))
    return dict(islice(columns, _MOST_COLUMNS))


def _columns(path: str, cells: list[Any], level: int) -> Iterator[tuple[str, list[Any]]]:
    kinds = set(map(type, cells)) if level < _MOST_LEVELS else set()
    keys = dict.fromkeys(key for cell in cells if type(cell) is dict for key in cell) if dict in kinds else {}
    lists = [cell if type(cell) is list else [] for cell in cells] if list in kinds else []
    if 0 < len(keys) <= _MOST_KEYS:
        for key in keys:
            inner = [cell.get(key) if type(cell) is dict else None for cell in cells]
            yield from _columns(f"{path}.{key}", inner, level + 1)
    elif not any(type(member) in (dict, list) for members in lists for member in members):
        yield path + "[*]" * (bool(lists) and "[*]" in path and level > 0), cells
    elif _is_a_set(path, lists):
        for name, values in _columns(f"{path}[*]", [member for members in lists for member in members], level + 1):
            remaining = iter(values)
            yield name, [_joined(islice(remaining, len(members))) or None for members in lists]
    else:
        yield from _columns(f"{path}[0]", [members[0] if members else None for members in lists], level + 1)


def _is_a_set(path: str, lists: list[list[Any]]) -> bool:
    """Whether all of a list's members count, or only its first. OpenRTB's lists are known by name."""
    name = path.rpartition(".")[2].lower()
    if name in _OF_ONE or name in _OF_MANY:
        return name in _OF_MANY
    return sum(len(members) > 1 for members in lists) > 0.05 * sum(map(bool, lists))


def _joined(values: Iterable[Any]) -> list[Any]:
    return [member for value in values for member in (value if type(value) is list else [value]) if member is not None]
