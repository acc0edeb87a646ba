import base64
import json
import pickle
import random
import subprocess
import sys
import time
from itertools import cycle

import pytest
from confluent_kafka.schema_registry import header_schema_id_serializer
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.formats.opening import plain_events
from onnstream.stream.formats.registries.interface import RegistryDown
from onnstream.stream.formats.settings import FormatSettings
from tests.model.encoding.twins import assert_same_batch
from tests.stream.formats.decoding import (
    as_fetched,
    assert_walk_equals_library,
    avro_bytes,
    encode,
    mutations,
    opened,
    reasons,
)
from tests.support import bids
from tests.support.bids import record
from tests.support.registries import StandInRegistry, frame

FEATURES = FeatureSettings(label="click", categorical=("site", "slot"))
FIRST = record("Event", site="string", click="int")
SECOND = record("Event", click="boolean", slot=["null", "long"], site="string")


@pytest.fixture
def registry():
    with StandInRegistry() as stand_in:
        yield stand_in


@pytest.fixture
def framed(registry):
    return opened(schema_registry=registry.url)


def expected(events, features=FEATURES):
    return Encoder(features).encode_records(events).batch


def avro_message(registry, schema, event):
    return registry.register(schema) + avro_bytes(schema, event)


def test_bids_from_confluents_serializers_get_the_same_keys_in_every_format(registry, framed):
    events = bids.draw_bids(60)
    by_kind = [bids.framed_bids(events, kind, registry.url, kind) for kind in ("avro", "protobuf", "json")]
    by_kind.append([json.dumps(event).encode() for event in events])
    mixed = [by_kind[number % 4][number] for number in range(len(events))]
    for messages in (*by_kind, mixed):
        encoded, left = assert_walk_equals_library(framed, messages, bids.FEATURES)
        assert (encoded.rejections, left) == ([], 0)
        assert_same_batch(encoded.batch, expected(events, bids.FEATURES))
    sample = plain_events(mixed, FormatSettings(schema_registry=registry.url), LimitSettings())
    assert_same_batch(expected(sample.records, bids.FEATURES), expected(events, bids.FEATURES))

    encoded, _ = assert_walk_equals_library(framed, mutations(mixed, 1500, keep=5), bids.FEATURES)
    assert {"not_avro", "not_protobuf", "not_json"} <= set(reasons(encoded))
    heads = [message[:12] for message in mixed]
    assert len(encode(framed, mutations(heads, 1500), bids.FEATURES).rejections) > 1300


def test_schema_changes_in_mid_stream_and_each_is_asked_for_once(registry, framed):
    events = [{"site": f"s{n}", "click": n % 3 == 0} | ({"slot": n} if n % 2 and n > 900 else {}) for n in range(2500)]
    frames = {False: registry.register(FIRST), True: registry.register(SECOND)}
    messages = [frames["slot" in e] + avro_bytes(SECOND if "slot" in e else FIRST, e) for e in events]
    for _ in range(2):
        assert_same_batch(encode(framed, messages, FEATURES).batch, expected(events))
    assert registry.asked == ["/schemas/ids/1", "/schemas/ids/2"]


PROTO = """syntax = "proto3";
import "common/site.proto";
import "confluent/meta.proto";
import "google/type/date.proto";
message First { int32 click = 1; Site site = 2 [(confluent.field_meta) = { doc: "where" }]; google.type.Date day = 3; }
message Second {
  map<string, string> ext = 1;
  message Inner { int32 slot = 1; int32 click = 2; }
}
"""


def test_protobuf_text_with_references_and_every_form_of_message_indexes(registry, framed):
    registry.register('syntax = "proto3"; message Site { string id = 1; }', "PROTOBUF", "common/site.proto")
    reference = {"name": "common/site.proto", "subject": "common/site.proto", "version": 1}
    head = registry.register(PROTO, "PROTOBUF", references=[reference])
    first, inner = b"\x08\x01\x12\x03\x0a\x01a", b"\x08\x07"
    good = [b"\0" + first, b"\2\0" + first, b"\4\2\2" + inner, b"\4\2\0" + inner, b"\0"]
    bad = [b"", b"\2", b"\2\4", b"\1", b"\xfe\xff\x7f\2\2\2", b"\xff" * 20]
    features = FeatureSettings(label="click", categorical=("site.id", "slot"))
    encoded, _ = assert_walk_equals_library(framed, [head + payload for payload in bad + good], features)
    events = [{"click": 1, "site": {"id": "a"}}] * 2 + [{"click": 0, "slot": 7}] * 2 + [{"click": 0}]
    assert_same_batch(encoded.batch, expected(events, features))
    assert reasons(encoded) == ["not_protobuf"] * len(bad)


def test_descriptor_that_leaves_types_open_and_imports_built_in_files_is_linked(registry):
    # Confluent's registry builds such descriptors from a schema's text.
    fields = [{"name": "kind", "number": 1, "type_name": "Kind"}, {"name": "price", "number": 2}]
    fields[1]["type_name"] = "confluent.type.Decimal"
    file = FileDescriptorProto(
        name="default",
        syntax="proto3",
        dependency=["confluent/type/decimal.proto"],
        enum_type=[{"name": "Kind", "value": [{"name": "NONE", "number": 0}, {"name": "PHONE", "number": 1}]}],
        message_type=[{"name": "Event", "field": fields}],
    )
    head = registry.register(base64.b64encode(file.SerializeToString()).decode(), "PROTOBUF")
    message = head + b"\0\x08\x01\x12\x05\x0a\x01\x19\x18\x01"
    assert opened(schema_registry=registry.url).parse(message) == {"kind": "PHONE", "price": "2.5"}
    assert opened(schema_registry=registry.url, protobuf_numbers=True).parse(message)["kind"] == 1


def test_avro_references_may_meet_in_one_schema_under_a_union_of_events(registry, framed):
    def refer(*names):
        return [{"name": name, "subject": name, "version": 1} for name in names]

    registry.register({"type": "enum", "name": "Site", "symbols": ["a", "b"]}, subject="Site")
    registry.register(record("View", site="Site", click="int"), subject="View", references=refer("Site"))
    registry.register(record("Ad", slot="int", site="Site", click="int"), subject="Ad", references=refer("Site"))
    head = registry.register(["View", "Ad"], references=refer("View", "Ad"))
    encoded, _ = assert_walk_equals_library(framed, [head + b"\0\2\2", head + b"\2\6\0\0"], FEATURES)
    assert_same_batch(encoded.batch, expected([{"site": "b", "click": 1}, {"slot": 3, "site": "a", "click": 0}]))


def test_schema_that_cannot_be_used_rejects_its_messages_and_no_others(registry, framed, tmp_path):
    lost = [{"name": "Site", "subject": "gone", "version": 1}]
    registry.register('syntax = "proto3";', "PROTOBUF", "outside")
    outside = [{"name": f"../../../../../..{tmp_path}/written.proto", "subject": "outside", "version": 1}]
    heads = [
        registry.register(record("Event", site="Site")),
        registry.register("message {", "PROTOBUF"),
        registry.register('syntax = "proto3";', "PROTOBUF", references=outside),
        registry.register("<schema/>", "XSD"),
        registry.register(record("Event", site="Site"), references=lost),
    ]
    messages = [*(head + b"\0" for head in heads), avro_message(registry, FIRST, {"site": "a", "click": 1})]
    encoded = encode(framed, messages, FEATURES)
    assert reasons(encoded) == [*["bad_schema"] * 4, "unknown_schema"]
    assert 'version 1 of "gone"' in encoded.rejections[-1].detail
    assert (len(encoded.batch), list(tmp_path.iterdir())) == (1, [])


def test_compiler_that_is_killed_is_not_taken_for_a_bad_schema(registry, framed, monkeypatch):
    message = registry.register('syntax = "proto3"; message Event { int32 click = 1; }', "PROTOBUF") + b"\0"
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, -9, b"", b""))
    with pytest.raises(Failure, match="protoc ended with status -9"):
        encode(framed, [message], FEATURES)


def test_unknown_id_is_rejected_until_the_registry_knows_it(registry, framed, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    messages = [frame(1) + avro_bytes(FIRST, {"site": "a", "click": 1})] * 3
    for _ in range(5):
        encoded = encode(framed, messages, FEATURES)
        assert [rejection[2:4] for rejection in encoded.rejections] == [
            ("unknown_schema", "schema 1: the registry has no such schema")
        ] * 3
    assert len(registry.asked) == 1
    registry.register(FIRST)
    now[0] += 3
    assert len(encode(framed, messages, FEATURES).batch) == 3


def test_flood_of_unknown_ids_spares_the_registry_and_memory_and_a_new_schema_is_still_found(
    registry, framed, monkeypatch
):
    now, rng = [1000.0], random.Random(0)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr("onnstream.stream.formats.catalog._MOST_KEPT", 50)
    flood = [frame(number) for number in range(5000, 8000)] + [frame(rng.getrandbits(32)) for _ in range(3000)]
    assert reasons(encode(framed, flood, FEATURES)) == ["unknown_schema"] * len(flood)
    assert len(registry.asked) < 200
    assert len(framed._catalog._failed) == 50

    payload = avro_bytes(FIRST, {"site": "a", "click": 1})
    assert len(encode(framed, [*flood[:500], registry.register(FIRST) + payload], FEATURES).batch) == 1
    registry.schemas[8001] = registry.schemas[1]  # of the flood's own size
    now[0] += 1
    assert len(encode(framed, [*flood[:500], *[frame(8001) + payload] * 2], FEATURES).batch) == 2


def test_outage_rejects_nothing_and_stops_only_what_needs_a_new_schema(registry, framed):
    known, new = (avro_message(registry, schema, {"site": "a", "click": True}) for schema in (FIRST, SECOND))
    encode(framed, [known], FEATURES)
    registry.stop()
    assert len(encode(framed, [known], FEATURES).batch) == 1
    for _ in range(40):
        with pytest.raises(RegistryDown, match=registry.url):
            encode(framed, [known, new], FEATURES)
    registry.start()
    assert len(encode(framed, [known, new], FEATURES).batch) == 2


def test_limits_and_messages_too_short_for_a_frame(registry):
    framed = opened(LimitSettings(event_bytes=40), schema_registry=registry.url)
    long = avro_message(registry, FIRST, {"site": "a" * 34, "click": 1})
    long_json = registry.register("{}", "JSON") + json.dumps({"site": "a" * 15, "click": 1}).encode()
    encoded, _ = assert_walk_equals_library(framed, [None, b"", b"\0\0\0\0", long, long_json, long[:5]], FEATURES)
    assert reasons(encoded) == ["empty", "empty", "not_json", "too_large", "too_large", "not_avro"]
    assert len(encode(framed, [], FEATURES).batch) == 0


def test_format_that_has_read_messages_can_be_sent_to_a_worker(registry, framed):
    messages = bids.framed_bids(bids.draw_bids(2), "protobuf", registry.url, "bids")
    here = encode(framed, messages, bids.FEATURES).batch
    assert_same_batch(encode(pickle.loads(pickle.dumps(framed)), messages, bids.FEATURES).batch, here)


@pytest.mark.parametrize(
    ("extra", "library", "suffix"), [("avro", "fastavro", "avsc"), ("protobuf", "google.protobuf", "proto")]
)
def test_missing_extra_is_named_in_one_line(registry, framed, monkeypatch, tmp_path, extra, library, suffix):
    for name in [name for name in sys.modules if name.startswith(f"onnstream.stream.formats.{extra}.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delattr("google.protobuf", raising=False)
    line = rf'^[^\n]*pip install "\.\[{extra}\]"$'
    with pytest.raises(ConfigError, match=line):
        encode(framed, [registry.register("anything", extra.upper()) + b"\0"], FEATURES)
    (tmp_path / f"event.{suffix}").write_text("anything")
    with pytest.raises(ConfigError, match=line):
        opened(schema_file=tmp_path / f"event.{suffix}")
    assert len(encode(framed, [registry.register("{}", "JSON") + b'{"click": 1}'], FEATURES).batch) == 1


@pytest.mark.parametrize("kind", ["avro", "protobuf", "json"])
def test_ids_in_headers_and_guids_from_confluents_serializers_are_read(registry, framed, kind):
    events = bids.draw_bids(30)

    def id_in_header(payload, context, schema_id):
        context.headers.append(("__value_schema_id", schema_id.id_to_bytes()))
        return payload

    def guid_in_front(payload, _, schema_id):
        return schema_id.guid_to_bytes() + payload

    ways = header_schema_id_serializer, id_in_header, guid_in_front, None
    by_way = [bids.serialized_bids(events, kind, registry.url, kind, way) for way in ways]
    others = [("traceparent", b"00-1"), ("__key_schema_id", frame(77)), ("__value_schema_ix", frame(77)), ("", b"")]
    mixed = [by_way[number % 4][number] for number in range(len(events))]
    for sent in (*by_way, mixed):
        messages = as_fetched([(value, [*others, *headers, *others]) for value, headers in sent])
        assert list(messages) == [value for value, _ in sent]
        encoded, left = assert_walk_equals_library(framed, pickle.loads(pickle.dumps(messages)), bids.FEATURES)
        assert (encoded.rejections, left) == ([], 0)
        assert_same_batch(encoded.batch, expected(events, bids.FEATURES))
    damaged = zip(mutations([value for value, _ in by_way[0]], 100), cycle([by_way[0][0][1]]))
    assert assert_walk_equals_library(framed, as_fetched(damaged), bids.FEATURES)[0].rejections


def test_header_says_what_a_payload_is_whatever_that_looks_like(registry, framed):
    zeros = record("Event", **dict.fromkeys(("click", "a", "b", "c", "slot"), "int"))
    avro = registry.register(zeros)
    protobuf = registry.register('syntax = "proto3"; message Event { int32 click = 1; }', "PROTOBUF") + b"\0"
    sent = [(b"\0\0\0\0\2", frame(9), avro), (b"", protobuf), (None, avro), (b'{"click": 1}', b"junk")]
    messages = as_fetched([(value, [("__value_schema_id", each) for each in ids]) for value, *ids in sent])
    encoded, _ = assert_walk_equals_library(framed, messages, FEATURES)
    assert_same_batch(encoded.batch, expected([{"click": 0, "slot": 1}, {"click": 0}, {"click": 1}]))
    assert reasons(encoded) == ["empty"]


def test_guid_is_unknown_to_a_registry_that_has_no_guids(registry, framed, monkeypatch):
    answer, no_route = registry.answer, (404, {"error_code": 404})
    monkeypatch.setattr(registry, "answer", lambda path, *rest: no_route if "guids" in path else answer(path, *rest))
    assert reasons(encode(framed, [b"\1" * 20], FEATURES)) == ["unknown_schema"]
    registry.status = 404  # as from an ingress with no backend
    with pytest.raises(RegistryDown):
        encode(framed, [b"\1" + b"\2" * 19], FEATURES)


def test_id_is_looked_up_in_the_context_of_the_topics_subject(registry):
    site = {"type": "enum", "name": "Site", "symbols": ["a", "b"]}
    schema, refers = record("Event", site="Site", click="int"), [{"name": "Site", "subject": "site", "version": 1}]
    with StandInRegistry() as context:
        registry.contexts[".ads"] = context
        registry.register(site | {"symbols": ["x", "y"]}, subject="site")
        context.register(site, subject="site")
        head = context.register(schema, subject="bids-value", references=refers)
        assert registry.register(FIRST, subject="orders-value") == head
        assert opened(topic="bids", schema_registry=registry.url).parse(head + b"\2\2") == {"site": "b", "click": 1}
        assert opened(topic="other", schema_registry=registry.url).parse(head + b"\2a\0") == {"site": "a", "click": 0}


EVENT_PROTO = bids.PROTO.with_name("event.proto").read_text()
EVENT_PAYLOAD = b"\2\4" + b"\x0a\x06\x0a\x01k\x12\x01v" + b"\x1a\x01a"
EVENT = {"ext": {"k": "v"}, "site": "a", "click": 0}


def in_base64(**file):
    return base64.b64encode(FileDescriptorProto(**file).SerializeToString()).decode()


def test_karapaces_text_is_read_and_not_its_broken_descriptor(registry, framed):
    head = registry.register(EVENT_PROTO, "PROTOBUF")
    fields = [{"name": "ext", "number": 1, "type_name": "map<string, string>"}]
    fields += [{"name": "position", "number": 2, "type": "TYPE_INT32", "proto3_optional": True}]
    registry.serialized[1] = in_base64(syntax="proto3", message_type=[{"name": "Event", "field": fields}])
    assert framed.parse(head + EVENT_PAYLOAD) == EVENT


@pytest.mark.parametrize(("syntax", "label"), [("proto3", ""), ("proto3", "optional"), ("proto2", "optional")])
def test_map_whose_entry_is_declared_in_the_text_is_a_map(registry, framed, syntax, label):
    text = f"""syntax = "{syntax}"; package ads;
    message Event {{
      repeated .ads.Event.ExtEntry ext = 1;
      {label} int32 click = 2;
      message ExtEntry {{
        option map_entry = true;
        {label} string key = 1;
        {label} string value = 2;
      }}
    }}"""
    message = registry.register(text, "PROTOBUF") + b"\0\x0a\x06\x0a\x01k\x12\x01v\x10\x01"
    features = FeatureSettings(label="click", categorical=("ext.k",))
    encoded, left = assert_walk_equals_library(framed, [message], features)
    assert_same_batch(encoded.batch, expected([{"ext": {"k": "v"}, "click": 1}], features))
    assert left == 0


@pytest.mark.parametrize(
    ("ext", "index"),
    [
        ("map<int32, int32> ext = 1;", b"\2"),
        ("message ExtEntry { option map_entry = true; int32 key = 1; int32 value = 2; }", b"\4"),
    ],
)
def test_indexes_count_the_types_that_the_text_declares(registry, framed, ext, index):
    text = f'syntax = "proto3"; message Outer {{ {ext} message A {{ int32 a = 1; }} message B {{ int32 b = 1; }} }}'
    assert framed.parse(registry.register(text, "PROTOBUF") + b"\4\0" + index) == {"b": 0}


def test_text_that_protoc_refuses_is_read_from_the_registrys_descriptor(registry, framed):
    head = registry.register('syntax = "proto2"; message Event { int32 click = 1; }', "PROTOBUF")
    field = {"name": "click", "number": 1, "type": "TYPE_INT32"}
    registry.serialized[1] = in_base64(message_type=[{"name": "Event", "field": [field]}])
    assert framed.parse(head + b"\0\x08\x01") == {"click": 1}


@pytest.mark.parametrize(
    ("given", "message", "advised"),
    [
        ({}, (b"\1" + b"\xff" * 20, []), "set [kafka] schema_registry"),
        ({}, (b"\2a\2", [("__value_schema_id", frame(1))]), "set [kafka] schema_registry"),
        ({}, (b"\2a\2", [("apicurio.value.globalId", bytes(8))]), "set [kafka] schema_registry"),
        ({}, (b"\3\5" + b"\xff" * 20, []), 'set [kafka] schema_registry = "glue://REGION"'),
        ({"schema_file": bids.PROTO}, (b"\1" * 20, []), "leave out schema_file and set [kafka] schema_registry"),
        ({"schema_registry": "http://127.0.0.1:1"}, (b"\2\xff\2", []), "in its first bytes or in a header"),
        ({"schema_registry": "http://127.0.0.1:1"}, (b"\3\0" + bytes(20), []), 'schema_registry = "glue://REGION"'),
    ],
)
def test_advice_for_a_message_that_is_not_read_fits_the_configuration(given, message, advised):
    (rejection,) = encode(opened(**given), as_fetched([message]), FEATURES).rejections
    assert rejection.detail.endswith(advised)
    assert "set [kafka] schema_file" not in rejection.detail
