"""Decides whether the `name:number` features of a Vowpal Wabbit namespace are a field each, or one list."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from onnstream.stream.files.records import Record
from onnstream.stream.files.vowpal import NAMES, field_of

_MOST_OCCASIONAL = 20


def without_spare_columns(records: Sequence[Record]) -> list[Record]:
    """The reader gives both the fields and the list, since one line can't tell `price:1` from `user_17:1`."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        for column, names in record.items():
            if column.endswith(NAMES) and isinstance(names, list):
                counts[column].update(set(names))
    amounts = {name for record in records for name, value in record.items() if value not in ("0", "1", "0.0", "1.0")}
    spare = {name for column in counts for name in _spare(column, counts[column], amounts, len(records))}
    return [{name: value for name, value in record.items() if name not in spare} for record in records]


def _spare(column: str, counts: Counter[str], amounts: set[str], rows: int) -> Iterator[str]:
    """A namespace is sparse if it has many names that most rows lack, or if those are mere flags."""
    fields = {field_of(column.removesuffix(NAMES), name): count for name, count in counts.items()}
    occasional = {name for name, count in fields.items() if 2 * count < rows}
    if len(occasional) > _MOST_OCCASIONAL or (len(occasional) > 1 and not occasional & amounts):
        yield from (name for name in fields if name in occasional or name not in amounts)
    else:
        yield column
