"""Reads Vowpal Wabbit's text format, as in `1 0.5 'tag|ad id=7 price:1.5 |words red shoes`."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from onnstream.stream.files.blocks import Contents, Fault, RecordBlock, too_long
from onnstream.stream.files.opening import UNDECODED, WRONG_ENCODING, Lines, as_bytes
from onnstream.stream.files.records import Record

_NUMBER = r"[-+]?(?:\d++(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_HEAD = re.compile(rf" *+(?:{_NUMBER}(?:\s+{_NUMBER}){{0,2}}(?: ++\S++|\t'\S*+)?|'\S*+)?\s*+").fullmatch
_HAS_FEATURES = re.compile(r"\S*+\s++\S").match
_NAMED_VALUE = re.compile(r"\s*+\w++[=:]\S").match
_IS_NUMBER = re.compile(_NUMBER).fullmatch
_HEAD_COLUMNS = ("label", "weight", "tag")
_SAMPLE_LINES = 100


def is_vowpal(text: str) -> bool:
    """A table with bars has a header, or cells that hold no space, or spaces around every bar and no named values."""
    lines = [line.split("|") for line in text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES] if _is_example(line)]
    fits = [len(parts) > 1 and bool(_HEAD(parts[0])) for parts in lines]
    namespaces = [part for parts in lines for part in parts[1:]]
    is_padded = len(namespaces) >= 2 * len(lines) and all(part.startswith(" ") for part in namespaces)
    is_padded &= not all(_NAMED_VALUE(part) for part in namespaces if part.strip())
    has_features = 3 * sum(map(bool, map(_HAS_FEATURES, namespaces))) > 2 * len(namespaces)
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
        prefix = f"{name}." if name else ""
        for word in words:
            feature, _, amount = word.rpartition(":")
            if not (feature and _IS_NUMBER(amount)):
                feature, amount = word, ""
            field, equals, value = feature.partition("=")
            if field and equals and amount and not float(amount):
                continue  # a weight of 0 switches a feature off
            if field and (equals or amount):
                _add(record, _apart_from_head(prefix + field, f"features.{field}"), value if equals else amount)
            else:
                _add(record, _apart_from_head(name or "words", f"{name}.words"), [word])
    return record


def _head_of(head: str) -> Record:
    """A tag starts with an apostrophe, or is a word after the label that touches the bar."""
    words = head.split()
    has_tag = words and (words[-1].startswith("'") or (len(words) > 1 and not head[-1].isspace()))
    tag = {"tag": words.pop().removeprefix("'")} if has_tag else {}
    return {"label": None, "weight": "1"} | dict(zip(("label", "weight"), words, strict=False)) | tag


def _apart_from_head(name: str, instead: str) -> str:
    return instead if name in _HEAD_COLUMNS else name


def _add(record: Record, name: str, value: str | list[str]) -> None:
    """A name that is given several times becomes a list."""
    if (earlier := record.setdefault(name, value)) is not value:
        record[name] = members = earlier if isinstance(earlier, list) else [earlier]
        members += value if isinstance(value, list) else [value]
