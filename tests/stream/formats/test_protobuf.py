import json
import subprocess
import sys
import tracemalloc

import pytest
from google.protobuf import json_format, message_factory
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.errors import ConfigError
from onnstream.stream.formats.protobuf.descriptors import link_local
from onnstream.stream.formats.schema import ProtobufRules
from tests.model.encoding.twins import assert_same_batch
from tests.stream.formats.decoding import (
    assert_walk_equals_library,
    encode,
    mutations,
    opened,
    reasons,
    varint,
)
from tests.support import bids

WIDE = bids.PROTO.with_name("wide.proto")
SCALARS = ("i32", "i64", "u32", "u64", "s32", "s64", "f32", "f64", "sf32", "sf64", "text", "raw", "kind", "position")


@pytest.fixture(scope="module")
def wide():
    return opened(schema_file=WIDE)


@pytest.fixture(scope="module")
def write():
    wide_class = message_factory.GetMessageClass(link_local(WIDE, ProtobufRules()).root.message_types_by_name["Wide"])
    return lambda value: json_format.ParseDict(value, wide_class()).SerializeToString(deterministic=True)


def delimited(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


@pytest.mark.parametrize(
    ("name", "written", "in_json"),
    [
        ("i32", {}, 0),
        ("text", {}, None),
        ("kind", {}, "UNKNOWN"),
        ("position", {}, None),
        ("position", {"position": 0}, 0),
        ("child.i32", {}, None),
        ("child.i32", {"child": {}}, 0),
        ("boxed", {}, None),
        ("boxed", {"boxed": 0}, 0),
        ("i32", {"i32": -5}, -5),
        ("u64", {"u64": 2**64 - 1}, 2**64 - 1),
        ("s64", {"s64": -(2**63)}, -(2**63)),
        ("single", {"single": 0.7}, 0.7),
        ("raw", {"raw": "/wE="}, "ff01"),
        ("kind", {"kind": "BROKEN"}, "BROKEN"),
        ("kind", {"kind": 9}, 9),
        ("numbers[1]", {"numbers": [4, -4]}, -4),
        ("children[1].text", {"children": [{}, {"text": "é"}]}, "é"),
        ("counts.a.b", {"counts": {"a": 1, "a.b": 2}}, 2),
        ("numbered.7", {"numbered": {"7": "seven"}}, "seven"),
        ("ts", {"ts": "2025-03-01T01:00:00.5+01:00"}, "2025-03-01T00:00:00.500Z"),
        ("wait", {"wait": "1.5s"}, 1.5),
        ("ext.a[1].b", {"ext": {"a": [None, {"b": 300}]}}, 300),
        ("price", {"price": {"value": "AJY=", "scale": 2}}, "1.5"),
    ],
)
def test_value_has_the_key_that_it_has_in_json(wide, write, name, written, in_json):
    features = FeatureSettings(label="click", categorical=(name,))
    encoded, _ = assert_walk_equals_library(wide, [write(written | {"u32": 1})], features)
    assert_same_batch(encoded.batch, Encoder(features).encode_records([{name: in_json, "click": 0}]).batch)


def _sized(bits, *, signed=True):
    return st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else st.integers(0, 2**bits - 1)


_KEYS = st.sampled_from(["a", "b", "a.b", "a.i32"])
_TEXT = st.sampled_from(["a|b", "7.0", "True"]) | st.text(max_size=3)
_KINDS = st.sampled_from([0, 1, 1, -3, 9])
_REALS = st.floats(-1e6, 1e6) | st.sampled_from(["NaN", 1e20])
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(0, 9) | _TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=2),
    max_leaves=4,
)
_FIELDS = {
    "click": st.booleans(),
    **dict.fromkeys(("i32", "s32", "sf32", "position", "boxed"), _sized(32)),
    **dict.fromkeys(("i64", "s64", "sf64"), _sized(64)),
    **dict.fromkeys(("u32", "f32"), _sized(32, signed=False)),
    **dict.fromkeys(("u64", "f64"), _sized(64, signed=False)),
    **dict.fromkeys(("single", "real"), _REALS),
    "text": _TEXT,
    "raw": st.sampled_from(["/wE=", "YQ=="]),
    "kind": _KINDS,
    "numbers": st.lists(_sized(32), max_size=3),
    "kinds": st.lists(_KINDS, max_size=2),
    "reals": st.lists(_REALS, max_size=2),
    "tags": st.lists(_TEXT, max_size=3),
    "counts": st.dictionaries(_KEYS, st.integers(0, 2), max_size=3),
    "numbered": st.just({"7": "seven"}),
    "ts": st.datetimes().map(lambda time: time.isoformat() + "Z"),
    "wait": st.just("1.5s"),
    "ext": st.dictionaries(_KEYS, _JSON, max_size=3),
}


def _some_of(fields):
    pairs = st.one_of([st.tuples(st.just(name), values) for name, values in fields.items()])
    return st.lists(pairs, min_size=1, max_size=5).map(dict)


_INNER = _some_of(_FIELDS | {"word": _TEXT}) | st.just({})
_NESTED = {
    "child": _INNER,
    "children": st.lists(_INNER, max_size=3),
    "named": st.dictionaries(_KEYS, _INNER, max_size=2),
}
_WIDE = st.builds(lambda flat, nested: flat | nested, _some_of(_FIELDS), _some_of(_NESTED))
WIDE_FEATURES = [
    FeatureSettings(
        label="click",
        categorical=(*SCALARS, "single", "ts", "boxed", "word", "child.kind", "children[1].i32", "counts.a.b"),
        numeric=("real", "numbers[1]", "named.a.i32", "reals[0]"),
        multi_valued=("tags", "numbers", "kinds", "children[*].tags", "children[*].s32", "ext.a"),
        defaults={"position": 1},
    ),
    FeatureSettings(
        label="click",
        categorical=("ext.a.b", "ext.b[0]", "hour(child.ts)", "children[0].word", "child.wait", "child.numbered.7"),
        numeric=(*SCALARS[:10], "single"),
        multi_valued=("ext.a[*].b", "named.b.numbers[*]", "text", "child.reals"),
    ),
]


def test_walk_equals_the_library_on_generated_and_mutated_messages(wide, write):
    messages = []

    @settings(max_examples=100)
    @given(_WIDE)
    def collect(value):
        messages.append(write(value))

    collect()
    shallow = opened(LimitSettings(nesting=4), schema_file=WIDE)
    for features, protobuf in zip(WIDE_FEATURES, (wide, shallow), strict=True):
        _, left = assert_walk_equals_library(protobuf, messages, features)
        assert left < 0.6 * len(messages)
        encoded, _ = assert_walk_equals_library(protobuf, mutations(messages, 5000), features)
        assert len(encoded.batch) > 500
        assert reasons(encoded).count("not_protobuf") > 1000


def test_message_written_in_an_unusual_way_means_what_the_library_says(wide, write):
    features = FeatureSettings(label="click", categorical=("i32", "word", "child.i32", "counts.a", "numbers[2]"))
    pairs = [
        (write({"i32": 1}) + write({"i32": 2}), {"i32": 2}),
        (write({"word": "a"}) + write({"child": {"i32": 3}}), {"i32": 0, "child": {"i32": 3}}),
        (write({"child": {"i32": 3}}) + write({"child": {"u32": 1}}), {"i32": 0, "child": {"i32": 3}}),
        (delimited(25, b"\x10\x05" + delimited(1, b"a")), {"i32": 0, "counts": {"a": 5}}),
        (write({"numbers": [1, 2]}) + varint(20 << 3) + b"\x06", {"i32": 0, "numbers": [1, 2, 3]}),
        (delimited(99, b"\xff") + b"\xa3\x06\x08\x01\xa4\x06" + write({"i32": 7}), {"i32": 7}),
    ]
    encoded, _ = assert_walk_equals_library(wide, [message for message, _ in pairs], features)
    assert_same_batch(encoded.batch, Encoder(features).encode_records([e | {"click": 0} for _, e in pairs]).batch)


def test_claimed_lengths_endless_nesting_and_countless_zeros_are_rejected(wide):
    def nested(levels):
        message = b"\x08\x01"
        for _ in range(levels - 1):
            message = delimited(19, message)
        return message

    features = FeatureSettings(label="click", categorical=("i32",))
    claims = [varint(number << 3 | 2) + varint(2**bits - 1) for number in (14, 19, 20, 99) for bits in (28, 31, 64)]
    encode(wide, claims, features)
    tracemalloc.start()
    assert reasons(encode(wide, claims, features)) == ["not_protobuf"] * len(claims)
    assert tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()
    messages = [nested(16), nested(17), nested(5000), b"\xa3\x06" * 100_000, delimited(24, b"") * 70_000]
    encoded, _ = assert_walk_equals_library(wide, messages, features)
    assert reasons(encoded) == ["too_deep", "not_protobuf", "not_protobuf", "too_large"]


OPENRTB = """syntax = "proto2";
package rtb;
import "rtb/enums.proto";
message Other { optional int32 unused = 1; }
message Request {
  required string id = 1;
  optional DeviceType devicetype = 2 [default = MOBILE];
  optional bool secure = 3;
  optional bool click = 4;
  extensions 100 to 199;
}
extend Request { optional string exchange = 100; }
"""


def test_proto2_file_with_imports_and_extensions_is_read_by_names_or_by_openrtb_numbers(tmp_path):
    (tmp_path / "rtb").mkdir()
    (tmp_path / "rtb" / "enums.proto").write_text('syntax = "proto2"; package rtb; enum DeviceType { MOBILE = 1; }')
    (tmp_path / "rtb" / "request.proto").write_text(OPENRTB.replace("\n", "\r\n"), "utf-8-sig")
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", "-orequest.desc"]
    subprocess.run([*protoc, "rtb/request.proto"], cwd=tmp_path, check=True)
    features = FeatureSettings(label="click", categorical=("devicetype", "secure", "exchange"), defaults={"click": 0})
    messages = [b"\x10\x01\x18\x01\x20\x01" + delimited(100, b"north"), b"\x10\x08", delimited(100, b"\xff")]

    def check(events, **settings):
        encoded, _ = assert_walk_equals_library(opened(**settings), messages, features)
        assert_same_batch(encoded.batch, Encoder(features).encode_records([*events, {"exchange": "ff"}]).batch)

    first = {"click": 1, "exchange": "north"}
    by_names = [first | {"devicetype": "MOBILE", "secure": True}, {}]
    check(by_names, schema_file=tmp_path / "rtb" / "request.proto", schema_message="Request")
    by_numbers = [first | {"devicetype": 1, "secure": 1}, {"devicetype": 8}]
    check(by_numbers, schema_file=tmp_path / "request.desc", schema_message="rtb.Request", protobuf_numbers=True)
    with pytest.raises(ConfigError, match=r'"Requests" is not in it\. It has Other, Request'):
        opened(schema_file=tmp_path / "request.desc", schema_message="Requests")


def test_plain_json_among_bare_messages_is_read_as_json(wide, write):
    features = FeatureSettings(label="click", categorical=("i32",))
    event = {"click": True, "i32": 5}
    encoded = encode(wide, [write(event), json.dumps(event).encode(), json.dumps([event]).encode()], features)
    assert_same_batch(encoded.batch, Encoder(features).encode_records([event] * 3).batch)


@pytest.mark.parametrize(
    ("name", "text", "clue"),
    [
        ("event.proto", 'syntax = "proto3";\nmessage Event { int32 x }', r"event\.proto:2:\d+: Missing field number"),
        ("event.proto", 'syntax = "proto3"; import "site.proto";', r"site\.proto"),
        ("event.proto", 'syntax = "proto3";', "declares no message"),
        ("event.proto", "message Warning { optional Warning.None x = 1; }", r'event\.proto:1:\d+: "Warning.None"'),
        ("event.txt", "click,site\n", "no Avro schema, no .proto file"),
    ],
)
def test_bad_schema_file_is_one_line_at_the_start(tmp_path, name, text, clue):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=rf"^schema_file: .*{clue}.*$"):
        opened(schema_file=tmp_path / name)


def test_own_imports_are_found_under_google_and_at_any_depth(tmp_path):
    texts = {
        "ads/logs/my event.proto": """// import "gone.proto";
            syntax = "proto3"; import "google/ads/site.proto"; import "google/type/date.proto";
            message Event { Site site = 1; }""",
        "google/ads/site.proto": 'syntax = "proto3"; import "kinds.proto"; message Site { Kind kind = 1; }',
        "kinds.proto": 'syntax = "proto3"; enum Kind { NONE = 0; NEWS = 1; }',
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode() + b" // caf\xe9")
    path = tmp_path / "ads/logs/my event.proto"
    assert opened(schema_file=path).parse(delimited(1, b"\x08\x01")) == {"site": {"kind": "NEWS"}}
    (tmp_path / "kinds.proto").unlink()
    with pytest.raises(ConfigError, match=r"kinds\.proto: File not found"):
        opened(schema_file=path)


def test_every_file_of_a_descriptor_set_is_linked(tmp_path):
    texts = {
        "event.proto": "package ads; message Event { optional int32 click = 1; extensions 100 to 199; }",
        "extra.proto": 'import "event.proto"; extend ads.Event { optional string exchange = 100; }',
        "other.proto": "package shop; message Order {} message Twin {}",
        "last.proto": "package logs; message Outer { message Twin {} }",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "-oall.desc", *texts]
    subprocess.run(protoc, cwd=tmp_path, check=True, capture_output=True)
    for name in ("ads.Event", "Event"):
        bare = opened(schema_file=tmp_path / "all.desc", schema_message=name)
        assert bare.parse(b"\x08\x01" + delimited(100, b"north")) == {"click": 1, "exchange": "north"}
    with pytest.raises(ConfigError, match=r"may be any of shop\.Twin, logs\.Outer\.Twin"):
        opened(schema_file=tmp_path / "all.desc", schema_message="Twin")
