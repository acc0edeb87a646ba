"""Reads Vowpal Wabbit's text format, as in `1 0.5 'tag|ad id=7 price:1.5 |words red shoes`."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from onnstream.stream.files.blocks import Contents, Fault, RecordBlock, too_long
from onnstream.stream.files.opening import UNDECODED, WRONG_ENCODING, Lines, as_bytes
from onnstream.stream.files.records import Record

NAMES = ":names"  # after a namespace: the list of the names in it that have a number

_NUMBER = r"[-+]?(?:\d++(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_HEAD = re.compile(rf" *+(?:{_NUMBER}(?:\s+{_NUMBER}){{0,2}}(?: ++\S++|\t'\S*+)?|'\S*+)?\s*+").fullmatch
_HAS_FEATURES = re.compile(r"\S*+\s++\S").match
_NAMED_VALUE = re.compile(r"\s*+\w++[=:]\S").match
_IS_NUMBER = re.compile(_NUMBER).fullmatch
_IS_LABEL = re.compile(r"\s*+[-+]?[01](?:\.0*+)?").fullmatch
_IS_EMPTY = re.compile(r"\w++ ").fullmatch
_NAME_AND_TEXT = re.compile(r"([^=:]++)[=:](.*)").fullmatch
_HEAD_COLUMNS = ("label", "weight", "tag")
_SAMPLE_LINES = 100


def is_vowpal(text: str) -> bool:
    """A table with bars has a header, or cells that hold no space, or spaces around every bar and no named values."""
    lines = [line.split("|") for line in text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES] if _is_example(line)]
    fits = [len(parts) > 1 and bool(_HEAD(parts[0])) for parts in lines]
    namespaces = [part for parts in lines for part in parts[1:]]
    is_padded = len(namespaces) >= 2 * len(lines) and all(part.startswith(" ") for part in namespaces)
    is_padded &= not all(_NAMED_VALUE(part) for part in namespaces if part.strip())
    filled = [part for part in namespaces if not _IS_EMPTY(part)]
    has_features = 3 * sum(map(bool, map(_HAS_FEATURES, filled))) > 2 * len(filled)
    return bool(fits) and fits[0] and 2 * sum(fits) > len(fits) and has_features and not is_padded


def _is_example(line: str) -> bool:
    return line.lstrip()[:1] not in ("", "#")


def read_vowpal(
    runs: Iterator[Lines], longest: int, constants: Mapping[str, str], with_contents: bool
) -> Iterator[RecordBlock]:
    """`constants` are added to each event that has no such key of its own."""
    for run in runs:
        lines = {number: line for number, line in enumerate(run.text.split("\n"), run.first) if _is_example(line)}
        rows, faults, written = {}, [], [as_bytes(line) for line in lines.values()]
        for (number, line), data in zip(lines.items(), written, strict=True):
            if len(data) > longest:
                faults.append(Fault(number, "too_large", too_long(longest)))
            elif "|" not in line:
                faults.append(Fault(number, "bad_row", "the row has no | before its features"))
            elif UNDECODED.search(line):
                faults.append(Fault(number, "bad_row", f"the row {WRONG_ENCODING}"))
            else:
                rows[number] = {**constants, **_record_of(line)}
        contents = Contents.of([data[:longest] + b"\n" for data in written]) if with_contents else None
        yield RecordBlock(
            np.array(list(rows), np.int64), faults, run.fraction_read, [*rows.values()], contents=contents
        )


def _record_of(line: str) -> Record:
    head, *namespaces = line.split("|")
    record = _head_of(head)
    for namespace in namespaces:
        words = namespace.split()
        name = words.pop(0).partition(":")[0] if words and not namespace[0].isspace() else ""
        for word in words:
            feature, _, amount = word.rpartition(":")
            if not (feature and _IS_NUMBER(amount)):
                feature, amount = word, ""
            is_on = not amount or float(amount)  # a weight of 0 switches a feature off
            if pair := _NAME_AND_TEXT(feature):
                if is_on:
                    _add(record, field_of(name, pair[1]), pair[2])
            elif amount:
                _add(record, field_of(name, feature), amount)
                if is_on:
                    _add(record, name + NAMES, [feature])
            else:
                _add(record, _apart_from_head(name or "words", f"{name}.words"), [word])
    return record


def field_of(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else _apart_from_head(name, f"features.{name}")


def tag_of(line: str) -> str:
    return _head_of(line.partition("|")[0]).get("tag", "")


def _head_of(head: str) -> Record:
    """A tag starts with an apostrophe, or touches the bar. A label alone may touch it too."""
    words = head.split()
    has_tag = words and (words[-1].startswith("'") or not (head[-1].isspace() or _IS_LABEL(head)))
    tag = {"tag": words.pop().removeprefix("'")} if has_tag else {}
    return {"label": None, "weight": "1"} | dict(zip(("label", "weight"), words, strict=False)) | tag


def _apart_from_head(name: str, instead: str) -> str:
    return instead if name in _HEAD_COLUMNS else name


def _add(record: Record, name: str, value: str | list[str]) -> None:
    """A name that is given several times becomes a list."""
    if (earlier := record.setdefault(name, value)) is not value:
        record[name] = members = earlier if isinstance(earlier, list) else [earlier]
        members += value if isinstance(value, list) else [value]
