"""Paths, functions, defaults and typed columns mean in every kind of file what they mean in a JSON event."""

import csv
import io
import json
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet
import pytest

from onnstream.model.encoding.paths import ABSENT, lookup
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.files.records import flatten
from tests.stream.files.reading import assert_reads_as, read_events

FEATURES = FeatureSettings(
    label="outcome.click",
    categorical=["site.domain", "imp[0].banner.w", "imp[1].tagid", "position", "hour(ts)", "weekday(ts)"],
    numeric=["imp[0].bidfloor"],
    multi_valued=["user.data[*].segment[*].id"],
    time="ts",
    timezone="Europe/Berlin",
    defaults={"position": 1, "outcome.click": 0},
)
EVENTS = [
    {
        "outcome": {"click": 1},
        "ts": "2025-03-01T23:30:00Z",
        "site": {"domain": "a.example"},
        "imp": [{"tagid": "a3", "bidfloor": 0.1, "banner": {"w": 300}}, {"tagid": "b"}],
        "user": {"data": [{"segment": [{"id": "s1"}, {"id": "s2"}]}, {"segment": [{"id": "s3"}]}]},
    },
    {"ts": "2025-03-02T08:00:00Z", "imp": [{"tagid": "c"}], "user": {"data": [{"segment": []}]}},
    {"ts": "2025-07-02T08:00:00Z", "imp": []},
]


def as_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(table):
    file = io.BytesIO()
    pyarrow.parquet.write_table(table, file)
    return file.getvalue()


def with_cells(write):
    return [{key: value if key == "ts" else write(value) for key, value in event.items()} for event in EVENTS]


def flat(event):
    names = [FEATURES.label, "ts", *(name for name in FEATURES.fields if "." in name)]
    values = {name: value for name in names if (value := lookup(event, name)) is not ABSENT}
    return {name: "|".join(value) if isinstance(value, list) else value for name, value in values.items()}


FORMS = {
    "JSON Lines": lambda: "\n".join(map(json.dumps, EVENTS)),
    "nested Parquet": lambda: as_parquet(pa.Table.from_pylist(EVENTS)),
    "Parquet with JSON in its cells": lambda: as_parquet(pa.Table.from_pylist(with_cells(json.dumps))),
    "CSV with a column for each path": lambda: as_csv([flat(event) for event in EVENTS]),
    "CSV with JSON in its cells": lambda: as_csv(with_cells(json.dumps)),
}


@pytest.mark.parametrize("form", FORMS)
def test_nested_events_mean_the_same_in_every_kind_of_file(saved, form):
    assert_reads_as(saved(FORMS[form]()), EVENTS, FEATURES)


def test_object_as_python_prints_it_is_rejected_with_the_cause(saved):
    _, lines, faults = read_events(saved(as_csv(with_cells(repr)[:2])), FEATURES)
    assert (lines, len(faults)) == ([], 2)
    assert "is not JSON. In pandas, map such a column with json.dumps" in faults[0].detail


def test_hour_comes_from_a_column_of_its_name_or_else_from_a_time_in_any_spelling(saved):
    features = FeatureSettings(label="click", categorical=["hour(ts)"])
    events = [{"click": 1, "ts": "2025-01-31T14:05:00"}]
    assert_reads_as(saved("click,TS\n1,31/01/2025 2:05 PM\n"), events, features)
    assert_reads_as(saved("click,hour(ts)\n1,14\n"), events, features)
    with pytest.raises(ConfigError, match='"ts" is not a column'):
        read_events(saved("click,time\n1,14\n"), features)


def test_a_path_that_leads_nowhere_is_never_passed_in_silence(saved, caplog):
    features = FeatureSettings(label="click", categorical=["imp[0].tagId"])
    with pytest.raises(Failure, match=r'but some have "imp\[0\].tagid"'):
        read_events(saved(as_parquet(pa.table({"click": [1], "imp": [[{"tagid": "a"}]]}))), features)
    read_events(saved(as_parquet(pa.table({"click": [1], "imp": [[{"secure": "a"}]]}))), features)
    assert '"imp[0].tagId" is not a column' in caplog.text
    with pytest.raises(ConfigError, match=r'"imp\[0\].tagId" is not a column'):
        read_events(saved("click,imp\n1,banner\n"), features)
    assert read_events(saved("click,imp\n1,[]\n1,[{cut\n"), features)[2][0][:2] == (3, "bad_value")


def test_a_default_does_not_hide_a_misspelt_label(saved):
    features = FeatureSettings(label="clik", categorical=["site"], defaults={"clik": 0})
    with pytest.raises(ConfigError, match='Did you mean "click"'):
        read_events(saved("click,site\n1,a\n"), features)


ID = uuid.UUID(int=0xFEDCBA98 << 96 | 7)
TYPED = {
    "UUID": (pa.array([ID.bytes], pa.uuid()), str(ID)),
    "decimal ID": (pa.array([Decimal(100000)], pa.decimal128(38, 9)), 100000),
    "long decimal ID": (pa.array([Decimal(10**24 + 10)], pa.decimal128(38, 0)), 10**24 + 10),
    "decimal fraction": (pa.array([Decimal("0.50")], pa.decimal128(9, 2)), 0.5),
    "decimal zero": (pa.array([Decimal(0)], pa.decimal128(38, 9)), 0),
    "tiny decimal": (pa.array([Decimal("0.00001")], pa.decimal128(9, 6)), 0.00001),
    "float32": (pa.array([0.1], pa.float32()), 0.1),
    "float16": (pa.array([0.5], pa.float32()).cast(pa.float16()), 0.5),
    "NaN": (pa.array([float("nan")]), None),
    "uint64": (pa.array([2**64 - 1], pa.uint64()), 2**64 - 1),
    "boolean": (pa.array([True]), True),
    "date": (pa.array([date(2025, 3, 1)]), "2025-03-01"),
    "text as bytes": (pa.array(["Köln".encode()]), "Köln"),
    "other bytes": (pa.array([b"\xff\x01"], pa.binary(2)), "ff01"),
    "dictionary": (pa.array(["a"]).dictionary_encode(), "a"),
    "large text": (pa.array(["a"], pa.large_string()), "a"),
    "null": (pa.nulls(1), None),
}


@pytest.mark.parametrize("kind", TYPED)
def test_parquet_type_is_spelt_as_in_json_wherever_it_stands(saved, kind):
    column, value = TYPED[kind]
    in_struct = pa.StructArray.from_arrays([column], ["v"])
    columns = {
        "click": [1],
        "v": column,
        "struct": in_struct,
        "list": pa.ListArray.from_arrays([0, 1], column),
        "structs": pa.ListArray.from_arrays([0, 1], in_struct),
        "map": pa.MapArray.from_arrays([0, 1], pa.array([7]), column),
    }
    event = {"click": 1, "v": value, "struct": {"v": value}, "list": [value], "structs": [{"v": value}]}
    features = FeatureSettings(
        label="click", categorical=["v", "struct.v", "structs[0].v", "map.7"], multi_valued=["list"]
    )
    assert_reads_as(saved(as_parquet(pa.table(columns))), [event | {"map": {"7": value}}], features)


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Kolkata"])
def test_parquet_timestamp_is_the_same_moment_in_any_unit_and_zone(saved, unit, zone):
    moment = datetime(2025, 3, 1, 23, 30, 0, 250_000, UTC)
    table = pa.table({"click": [1], "ts": pa.array([moment], pa.timestamp(unit, zone))})
    features = FeatureSettings(label="click", categorical=["hour(ts)"], time="ts")
    assert_reads_as(saved(as_parquet(table)), [{"click": 1, "ts": moment.timestamp()}], features)


def test_model_with_the_first_spelling_keeps_its_keys_for_parquet(saved):
    floor, tags = pa.array([Decimal("0.50")], pa.decimal128(9, 2)), pa.array([[0.1]], pa.list_(pa.float32()))
    path = saved(as_parquet(pa.table({"click": [1], "floor": floor, "tags": tags})))
    features = FeatureSettings(label="click", categorical=["floor"], multi_valued=["tags"], spelling=1)
    assert_reads_as(path, [{"click": 1, "floor": "0.50", "tags": [0.10000000149011612]}], features)


def test_each_path_that_flatten_gives_leads_to_its_values():
    events = [*EVENTS, {"items": [{"tags": ["a", "b"]}, {"tags": ["c"], "at": {"x": 1}}], "grid": [[1, 2], [3]]}]
    columns = flatten(events)
    assert {"imp[0].tagid", "user.data[*].segment[*].id", "items[*].tags[*]", "items[*].at.x"} <= set(columns)
    for path, cells in columns.items():
        assert [cell or None for cell in cells] == [
            None if (value := lookup(event, path)) is ABSENT else value or None for event in events
        ]
