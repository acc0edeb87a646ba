import json
import math
import random
import tracemalloc
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.errors import ConfigError
from tests.model.encoding.twins import assert_same_batch
from tests.stream.formats.decoding import (
    assert_walk_equals_library,
    avro_bytes,
    encode,
    mutations,
    opened,
    reasons,
    varint,
)
from tests.support.bids import array, record

ONE_FIELD = FeatureSettings(label="click", categorical=("x",))


def logical(kind, name, /, **properties):
    return {"type": kind, "logicalType": name, **properties}


@pytest.fixture
def bare(tmp_path):
    def open_schema(schema, **limits):
        (tmp_path / "event.avsc").write_text(json.dumps(schema))
        return opened(LimitSettings(**limits), schema_file=tmp_path / "event.avsc")

    return open_schema


@pytest.mark.parametrize(
    ("kind", "written", "in_json"),
    [
        ("boolean", True, True),
        ("long", -(2**63), -(2**63)),
        ("float", 0.1, 0.1),
        ("float", 1e-7, 1e-7),
        ("double", 7.0, 7),
        ("string", "Zürich", "Zürich"),
        ("bytes", b"a91", "a91"),
        ("bytes", b"\xff\x01", "ff01"),
        ({"type": "fixed", "name": "F", "size": 2}, b"\xff\x01", "ff01"),
        ({"type": "enum", "name": "E", "symbols": ["PHONE", "TABLET"]}, "TABLET", "TABLET"),
        (["null", "int", "string"], None, None),
        (["null", "int", "string"], 7, 7),
        (["string", "null"], "7", "7"),
        ({"type": "string", "avro.java.string": "String"}, "a", "a"),
        (logical("bytes", "decimal", precision=20, scale=9), Decimal("100000.000000000"), "100000"),
        (logical("fixed", "decimal", name="D", size=16, precision=38, scale=2), Decimal("-0.50"), "-0.5"),
        (logical("bytes", "decimal", precision=38, scale=1), Decimal("9" * 30 + ".1"), "9" * 30 + ".1"),
        (logical("string", "uuid"), "not a UUID", "not a UUID"),
        (logical("fixed", "uuid", name="U", size=16), uuid.UUID(int=5).bytes, str(uuid.UUID(int=5))),
        (logical("int", "date"), date(2024, 2, 29), "2024-02-29"),
        (logical("int", "time-millis"), time(13, 45), "13:45:00"),
        (logical("long", "time-micros"), time(13, 45, 0, 1), "13:45:00.000001"),
        (logical("long", "timestamp-millis"), datetime(2025, 3, 1, 0, 0, 0, 120_000, UTC), "2025-03-01T00:00:00.120Z"),
        (logical("long", "timestamp-micros"), -1, "1969-12-31T23:59:59.999999Z"),
        (logical("long", "timestamp-nanos"), 1740787200_000000001, "2025-03-01T00:00:00.000000001Z"),
        (logical("long", "local-timestamp-millis"), 1740787200_000, "2025-03-01T00:00:00"),
        (logical("long", "some-later-type"), 5, 5),
    ],
)
def test_value_has_the_key_that_it_has_in_json(bare, kind, written, in_json):
    schema = record("Event", x=kind, click="boolean")
    avro, message = bare(schema), avro_bytes(schema, {"x": written, "click": True})
    assert avro.parse(message) == {"x": in_json, "click": True}
    encoded, _ = assert_walk_equals_library(avro, [message], ONE_FIELD)
    assert_same_batch(encoded.batch, Encoder(ONE_FIELD).encode_records([{"x": in_json, "click": 1}]).batch)


def test_time_beyond_the_calendar_is_bad_only_where_it_is_used(bare):
    schema = record("Event", x="int", ends=logical("long", "timestamp-millis"), click="int")
    message = avro_bytes(schema, {"x": 1, "ends": 2**63 - 1, "click": 0})
    assert len(assert_walk_equals_library(bare(schema), [message], ONE_FIELD)[0].batch) == 1
    timed = FeatureSettings(label="click", categorical=("x",), time="ends")
    assert reasons(assert_walk_equals_library(bare(schema), [message], timed)[0]) == ["bad_time"]


ANY = record(
    "Any",
    v=["null", "boolean", "long", "double", "string", "bytes", array("Any"), {"type": "map", "values": "Any"}],
)
WIDE = record(
    "Wide",
    a=ANY,
    f="float",
    d=logical("bytes", "decimal", precision=38, scale=4),
    day=logical("int", "date"),
    ts=logical("long", "timestamp-micros"),
    tags=array(["null", "string", "int", {"type": "enum", "name": "E", "symbols": ["X", "Y"]}]),
    m={"type": "map", "values": ["null", "int", array("int"), {"type": "map", "values": ["int", array("int")]}]},
    click="boolean",
)
WIDE_FEATURES = [
    FeatureSettings(
        label="click",
        categorical=("f", "d", "day", "ts", "tags[1]", "m.a.b", "a.v.a.v", "a.v[0].v[1].v", "absent"),
        multi_valued=("tags", "m.b", "a.v[*].v"),
        defaults={"tags[1]": "none", "m.b": ["p", "q"]},
    ),
    FeatureSettings(
        label="click",
        categorical=("hour(ts)", "m.a[0]"),
        numeric=("f", "d"),
        multi_valued=("tags[*]", "m.a.b[*]", "a.v[*].v[*].v", "a.v"),
        time="day",
    ),
]
_KEYS = st.sampled_from(["a", "b", "a.b", "a[0]", ""])
_TEXT = st.sampled_from(["", "a|b", "7.0", " NA", "True"]) | st.text(max_size=4)
_INTS = st.integers(-(2**31), 2**31 - 1)
_ANY = st.recursive(
    st.builds(dict, v=st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats() | _TEXT | st.binary()),
    lambda inner: st.builds(dict, v=st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=2)),
    max_leaves=5,
)
_WIDE = st.builds(
    dict,
    a=st.builds(dict, v=_INTS) | _ANY,
    f=st.floats(-1000, 1000, width=32) | st.floats(width=32),
    d=(_INTS | st.integers(-(2**70), 2**70)).map(lambda number: number.to_bytes(10, signed=True)),
    day=st.integers(0, 30_000) | st.integers(-800_000, 3_000_000),
    ts=st.integers(0, 2**40) | st.integers(-(2**58), 2**58),
    tags=st.lists(st.none() | _TEXT | _INTS | st.just(("E", "Y")), max_size=3),
    m=st.dictionaries(
        _KEYS, st.none() | _INTS | st.lists(_INTS, max_size=2) | st.dictionaries(_KEYS, _INTS), max_size=3
    ),
    click=st.booleans(),
)


def test_walk_equals_the_library_on_generated_and_mutated_messages(bare):
    messages = []

    @settings(max_examples=100)
    @given(_WIDE)
    def collect(value):
        messages.append(avro_bytes(WIDE, value))

    collect()
    for features, nesting in zip(WIDE_FEATURES, (16, 4), strict=True):
        avro = bare(WIDE, nesting=nesting)
        _, left = assert_walk_equals_library(avro, messages, features)
        assert left < 0.8 * len(messages)
        encoded, _ = assert_walk_equals_library(avro, mutations(messages, 5000), features)
        assert len(encoded.batch) > 100
        assert reasons(encoded).count("not_avro") > 1000


def test_walk_spells_floats_dates_and_decimals_as_the_library_side_does(bare):
    schema = record("Event", x="float", day=WIDE["fields"][3]["type"], d=WIDE["fields"][2]["type"], click="int")
    rng = random.Random(0)
    floats = [sign * 2.0**power for power in range(-13, 16) for sign in (1, -1)] + [10.0**n for n in range(-3, 5)]
    floats += [float(f"{math.exp(rng.uniform(-8.5, 11)):.{rng.randint(1, 9)}g}") for _ in range(3000)]
    values = [
        {"x": x, "day": rng.randint(-719162, 2932896), "d": Decimal(rng.randint(-999, 999)).scaleb(rng.randint(-4, 9))}
        for x in floats
    ]
    messages = [avro_bytes(schema, value | {"click": 0}) for value in values]
    features = FeatureSettings(label="click", categorical=("x", "day", "d"))
    encoded, left = assert_walk_equals_library(bare(schema), messages, features)
    assert (len(encoded.batch), left) == (len(messages), 0)


HUGE = varint(2**61)


@pytest.mark.parametrize(
    ("kind", "claim"),
    [
        ("string", HUGE),
        ("string", varint(2**31)),
        ("bytes", varint(2**61 + 1)),
        (array("null"), HUGE),
        (array("null"), varint(2**64 - 1) + b"\0"),
        (array("null"), varint(2000) * 100_000),
        (array(record("Nothing")), HUGE),
        (array(array("null")), b"\x7e" + (varint(2000) + b"\0") * 63),
        (array("long"), HUGE),
        ({"type": "map", "values": "null"}, HUGE),
        ({"type": "fixed", "name": "F", "size": 2**31 - 1}, b""),
        (["null", "int"], b"\x01"),
    ],
    ids=lambda value: None if isinstance(value, str) else "",
)
def test_what_a_message_only_claims_is_neither_allocated_nor_looped_over(bare, kind, claim):
    avro = bare(record("Event", click="int", x=kind))
    encode(avro, [b"\1"], ONE_FIELD)
    tracemalloc.start()
    encoded = encode(avro, [b"\2" + claim + b"\0"], ONE_FIELD)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reasons(encoded) == ["not_avro"]
    assert peak < 2 << 20


def test_schema_that_doubles_at_each_level_or_never_ends_gives_rejections(bare):
    doubling = record("Level0")
    for level in range(1, 60):
        doubling = record(f"Level{level}", left=doubling, right=f"Level{level - 1}")
    assert reasons(encode(bare(doubling, nesting=200), [b"\0"], ONE_FIELD)) == ["not_avro"]
    assert reasons(encode(bare(record("Loop", x="Loop")), [b"\0"], ONE_FIELD)) == ["too_deep"]


def test_limits_count_as_in_json(bare):
    schema = record("Link", click="int", x="string", next=["null", "Link"])

    def chain(links, x="a"):
        return b"\2".join([avro_bytes("int", 1) + avro_bytes("string", x)] * links) + b"\0"

    messages = [chain(3), chain(4), chain(20_000), chain(1, "a" * 100_000), None, b""]
    encoded, _ = assert_walk_equals_library(bare(schema, nesting=3, event_bytes=100_000), messages, ONE_FIELD)
    assert encoded.origins.tolist() == [0]
    assert reasons(encoded) == ["too_deep", "too_deep", "too_large", "empty", "empty"]


def test_message_may_hold_an_array_or_a_union_of_events_or_plain_json(bare):
    event = record("Event", x="string", click="int")
    schema = [event, array(["Event", "int"]), "string"]
    values = [{"x": "a", "click": 1}, [{"x": "b", "click": 0}, 5, {"x": "c", "click": 1}], "text"]
    messages = [*(avro_bytes(schema, value) for value in values), b'{"x": "d", "click": 0}']
    encoded, _ = assert_walk_equals_library(bare(schema), messages, ONE_FIELD)
    assert list(zip(encoded.origins, encoded.items, strict=True)) == [(0, 0), (1, 0), (1, 2), (3, 0)]
    assert [rejection[:3] for rejection in encoded.rejections] == [(1, 1, "not_object"), (2, 0, "not_object")]


def test_framed_message_among_bare_ones_names_the_registry(bare):
    schema = record("Event", x="string", click="int")
    (rejection,) = encode(
        bare(schema), [b"\0\0\0\0\1" + avro_bytes(schema, {"x": "a", "click": 1})], ONE_FIELD
    ).rejections
    assert "schema_registry" in rejection.detail


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_schema_file_is_read_as_an_editor_saved_it_and_with_defaults_that_fastavro_dislikes(tmp_path, encoding):
    schema = {"type": "record", "name": "E", "fields": [{"name": "x", "type": "string", "default": None}]}
    (tmp_path / "Event.AVSC").write_text(json.dumps(schema, indent=2).replace("\n", "\r\n"), encoding)
    assert opened(schema_file=tmp_path / "Event.AVSC").parse(b"\2a") == {"x": "a"}


@pytest.mark.parametrize(
    ("text", "clue"),
    [
        (None, "No such file"),
        ("{", "line 1"),
        (json.dumps(record("E", site="Site")), "type Site"),
        ('{"type": "record", "name": "E"}', "fields"),
        ('{"type": "object", "properties": {}}', "JSON Schema"),
        ("[" * 100_000, "recursion"),
        (json.dumps(record("string", x="string")), "primitive"),
    ],
    ids=range(7),
)
def test_bad_schema_file_is_one_line_at_the_start(tmp_path, text, clue):
    if text:
        (tmp_path / "event.avsc").write_text(text)
    with pytest.raises(ConfigError, match=rf"^schema_file: .*event\.avsc.*{clue}.*$"):
        opened(schema_file=tmp_path / "event.avsc")
