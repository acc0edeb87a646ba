"""Recognises a database's change events, in which an impression comes once when it is shown and again when clicked."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from onnstream.model.errors import Failure
from onnstream.service.drafting.kinds import cell_text
from onnstream.service.drafting.label import Label
from onnstream.service.drafting.sample import Sample
from onnstream.service.drafting.words import own_words, words_of

# As Debezium, Maxwell, Canal, AWS DMS, GoldenGate, wal2json, MongoDB, DynamoDB, Datastream, Delta and Flink write them.
_OPERATIONS = {
    "insert": r"c|i|\+i|create|insert",
    "read": r"r|read|load|init|snapshot|refresh|bootstrap-insert",
    "change": r"u|d|[-+]u|-d|update([-_][a-z]+)?|upsert|modify|replace|delete|remove",
    "other": r"t|m|b|truncate|query|alter|erase|ddl|heartbeat|begin|commit|[a-z]+[-_](table|start|complete|watermark)"
    r"|(table|database)-[a-z]+",
}
_OPERATION_WORDS = {"op", "operation", "optype"}
_KIND_WORDS = {"type", "kind", "action", "change", "event", "name", "metadata", "cdc", "dms", "row", "header"}
_ROW = re.compile(r"(.+\.)?(after|data|fullDocument|NewImage|payload)\.")
_ROWS_IN_A_LIST = re.compile(r"(.+\.)?(data|change|columns)\[")
_FLAT_MARKS = ("_", "METADATA$")
_ADVICE = (
    "Give the table's rows as they finally stand, one for each impression. On Kafka, send the inserts to one topic "
    "and the updates that set the click to another, and give --topic and --clicks-topic"
)
_TWICE = "A row comes again each time it changes, so a click would be learned as a non-click too"


def without_envelopes(sample: Sample) -> Sample:
    """The columns of the table itself, if rows are only ever added to it. Otherwise it stops."""
    if "struct" in sample.columns.get("schema.type", ()):  # Kafka Connect's JSON, which describes itself
        sample = _with_only(sample, [name for name in sample.columns if not name.startswith("schema.")])
    names = list(sample.columns)
    marker, operations = next(
        ((name, found) for name in names if (found := _operations_in(name, sample))), (None, None)
    )
    if not (marker and operations):
        for name in names:
            if (later := re.sub(r"(^|\.)before\.", r"\1after.", name)) != name and later in names:
                raise _refusal(sample, f'it has "{name}" beside "{later}"', _TWICE)
        return sample
    if "change" in operations:
        raise _refusal(sample, f'"{marker}" shows updates or deletes', _TWICE)
    if "insert" not in operations:
        raise _refusal(sample, f'"{marker}" shows only the first copy of a table', f"Updates follow it. {_TWICE}")
    if any(map(_ROWS_IN_A_LIST.match, names)):
        raise _refusal(sample, f'"{marker}" shows inserts', "Each holds a list, and an event must be one row")
    prefixes = Counter(row[0] for name in names if name != marker and (row := _ROW.match(name)))
    prefix = max(prefixes, key=lambda each: (not each.endswith("payload."), prefixes[each]), default="")
    own = [name for name in names if name.startswith(prefix) and name != marker]
    sample = _with_only(sample, [name for name in own if not name.removeprefix(prefix).startswith(_FLAT_MARKS)])
    return replace(sample, inserts=[operation == "insert" for operation in operations])


def doubt_about_inserts(sample: Sample, label: Label) -> str | None:
    """Stops if no row is inserted with its click, which must then come in an update."""
    if not sample.inserts:
        return None
    inserted = {value for value, is_insert in zip(label.values, sample.inserts, strict=True) if is_insert}
    if 0.0 in inserted and 1.0 not in inserted:
        raise _refusal(sample, f'"{label.name}" is true in no insert', _TWICE)
    return (
        "These are change events. The sample has only inserts, so their rows are drafted, without the envelope. "
        "Keep updates and deletes away from the learner, which would take each for another impression."
    )


def refuse_repeated_rows(sample: Sample, label: Label, fields: Sequence[str]) -> None:
    """Change events whose envelope was taken off bear no mark, but each click has an unclicked twin with its ID."""
    clicked, unclicked = ([n for n, value in enumerate(label.values) if value == outcome] for outcome in (1, 0))
    if not 5 <= len(clicked) <= len(unclicked):
        return
    for name, cells in sample.columns.items():
        if len({cell_text(cells[row]) for row in unclicked[:200]}) < 0.9 * len(unclicked[:200]):
            continue
        compared = [cells, *(sample.columns[field] for field in fields if field in sample.columns)]
        first_rows = {cell_text(cells[row]): row for row in reversed(unclicked)}
        pairs = [(row, first_rows[text]) for row in clicked if (text := cell_text(cells[row])) in first_rows]
        twins = sum(all(column[row] == column[twin] for column in compared) for row, twin in pairs)
        # Where nearly every unclicked row has a twin, they are pairs of another kind: no ad is always clicked.
        if len(first_rows) >= 0.9 * len(unclicked) > twins >= max(5, 0.5 * len(clicked)):
            raise Failure(
                f"{sample.origin} holds change events, or a row for each click beside its impression's: {twins:,} of "
                f'{len(clicked):,} clicks repeat an unclicked row with the same "{name}". '
                f"Each would be learned as a non-click too. {_ADVICE}"
            )


def _operations_in(name: str, sample: Sample) -> list[str | None] | None:
    """What each event did to its row, if this column says so."""
    words, cells = own_words(name), sample.columns[name]
    if name.rpartition(".")[2] == "__deleted":  # all that Debezium's flattening leaves, unless asked for more
        return ["change"] if any(cell_text(cell) == "true" for cell in cells) else None
    is_unnamed = name == "column1" and bool(sample.declared)  # DMS writes no header
    if not (is_unnamed or (words and words <= _OPERATION_WORDS | _KIND_WORDS)):
        return None
    texts = [cell_text(cell).lower().partition("|")[0] for cell in cells]
    meanings = {
        text: next((meaning for meaning, pattern in _OPERATIONS.items() if re.fullmatch(pattern, text)), None)
        for text in set(texts) - {""}
    }
    known = {text for text, meaning in meanings.items() if meaning not in (None, "other")}
    if not known or sum(meanings[text] is None for text in texts if text) > 0.02 * len(texts):
        return None
    # An ad's own `type` or `action` may be a letter, or "create".
    is_plain = words & _OPERATION_WORDS or known >= {"i", "u"} or any(re.search("insert|update", t) for t in known)
    is_wrapped = any(words_of(other) & {"table", "database"} for other in sample.columns)
    return [meanings.get(text) for text in texts] if is_plain or (is_wrapped and not is_unnamed) else None


def _with_only(sample: Sample, names: Sequence[str]) -> Sample:
    return replace(sample, columns={name: sample.columns[name] for name in names})


def _refusal(sample: Sample, evidence: str, harm: str) -> Failure:
    return Failure(
        f"{sample.origin} holds change events, as Debezium and other change-capture tools write: {evidence}. "
        f"{harm}. {_ADVICE}"
    )
