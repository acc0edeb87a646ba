"""A secret, planted where no configured name reads it, reaches no detail, log, dead letter's header or status."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.stream.formats.interface import encode_messages
from tests.stream.formats.decoding import avro_bytes, mutations, opened, varint
from tests.support.commands import call
from tests.support.processes import wait_for, write_config
from tests.support.servers import serving

SECRET = "zq7zq7"  # short, so that it would survive a shortened repr
FEATURES = {"label": "click", "categorical": ["site"], "numeric": ["price"], "multi_valued": ["tags"]}
FEATURES |= {"time": "ts", "weight": "weight"}
GOOD = {"click": 1, "site": "a", "price": 2, "tags": ["x"], "ts": 1_700_000_000, "weight": 1, "id": "i"}

objects = st.recursive(
    st.sampled_from([{"email": SECRET}, {SECRET: 1}]),
    lambda inner: st.lists(inner, min_size=1, max_size=2) | st.dictionaries(st.just("k"), inner, min_size=1),
    max_leaves=3,
)
holders = objects | objects.map(json.dumps) | st.just(f"/buy?email={SECRET}")
faults = st.sampled_from([None, "dear", -5, float("nan"), 1e400]) | holders
events = st.builds(lambda name, fault: {"email": SECRET} | GOOD | {name: fault}, st.sampled_from(list(GOOD)), faults)
documents = events | st.lists(events | holders | st.just(SECRET), max_size=3) | st.just(SECRET) | holders


def details_of(messages, message_format):
    features = FeatureSettings(**FEATURES)
    encoders = Encoder(features, carried=("id",)), Encoder.for_clicks(features, LimitSettings(), "id")
    return [bad.detail for each in encoders for bad in encode_messages(messages, message_format, each).rejections]


@settings(max_examples=300)
@given(documents, st.integers(0, 200), st.sampled_from([b"", b"\xff", b"\0", b'"', b"\\", b"}"]))
def test_no_detail_of_broken_json_holds_the_secret(document, cut, noise):
    whole = json.dumps(document).encode()
    details = details_of([whole, whole[:cut] + noise, whole + noise + whole, noise + whole], opened())
    assert details
    assert SECRET not in str(details)


def avro_format_and_message(folder):
    user = {"type": "record", "name": "User", "fields": [{"name": "email", "type": "string"}]}
    fields = {"click": "long", "user": user, "price": "User", "tags": {"type": "array", "items": "User"}}
    schema = {"type": "record", "name": "Event", "fields": [{"name": k, "type": v} for k, v in fields.items()]}
    (folder / "event.avsc").write_text(json.dumps(schema))
    holder = {"email": SECRET}
    message = avro_bytes(schema, {"click": 1, "user": holder, "price": holder, "tags": [holder]})
    return opened(schema_file=folder / "event.avsc"), message


def protobuf_format_and_message(folder):
    (folder / "event.proto").write_text(
        'syntax = "proto3"; message Event { User user = 1; User price = 2; repeated User tags = 3; int32 click = 4; }'
        "message User { string email = 1; }"
    )
    user = b"\x0a" + varint(len(SECRET)) + SECRET.encode()
    message = b"".join(varint(number << 3 | 2) + varint(len(user)) + user for number in (1, 2, 3))
    return opened(schema_file=folder / "event.proto"), message


@pytest.mark.parametrize("make", [avro_format_and_message, protobuf_format_and_message])
def test_no_detail_of_broken_avro_or_protobuf_holds_the_secret(tmp_path, make):
    message_format, message = make(tmp_path)
    details = details_of([message, *mutations([message], 2000)], message_format)
    assert details[0] == "price: an object is not a finite number"
    assert SECRET not in str(details)


def test_learn_and_check_print_and_store_no_secret_from_any_topic(tmp_path, kafka_broker):
    holder = {"email": SECRET}
    broken = [holder | GOOD | {name: fault} for name in ("id", "ts", "price") for fault in (holder, [holder])]
    broken += [json.dumps(holder | GOOD).encode()[:-1], json.dumps(SECRET).encode(), [[holder]]]
    events, clicks, conversions = topics = [kafka_broker.new_topic() for _ in range(3)]
    for topic in topics:
        kafka_broker.send(topic, [*broken * 20, holder | GOOD | {"ts": GOOD["ts"] + 1000 * (topic == clicks)}])
    write_config(
        tmp_path,
        features=FEATURES,
        table={"memory_mb": 1},
        learn={"metrics_port": 0},
        kafka={"bootstrap_servers": kafka_broker.address, "topic": events, "dead_letter_topic": f"{events}-rejected"},
        join={"clicks_topic": clicks, "id": "id"},
        conversions={"topic": conversions},
    )

    checked, learned = call(tmp_path, "check", status=1), call(tmp_path, "learn", "--stop-at-end")

    assert checked.stdout.count("would be rejected") == 3
    assert "id: an object is not a single value" in learned.stderr
    headers = [letter.headers for letter in kafka_broker.records(f"{events}-rejected")]
    assert {dict(each)["topic"].decode() for each in headers} == set(topics)
    stored = [path.read_bytes() for path in (tmp_path / "snapshots").rglob("*") if path.is_file()]
    assert SECRET not in str([checked, learned, headers, stored])


def test_a_server_s_log_metrics_and_refusals_hold_no_secret(tmp_path):
    holder = {"email": SECRET}
    (tmp_path / "events.jsonl").write_text("".join(json.dumps(GOOD | {"click": n % 2}) + "\n" for n in range(10)))
    write_config(tmp_path, features=FEATURES, table={"memory_mb": 1})
    call(tmp_path, "train", "events.jsonl", "--save")
    good, bad = (json.dumps({"features": holder | {"site": site}}) for site in ("a", holder))

    with serving(tmp_path, {"workers": 1}) as server:
        wait_for(lambda: server.answers("/readyz"))
        answers = [server.post("/predict", content=body) for body in (good, bad, good[:-1])]
        answers += [server.post(f"/predict?email={SECRET}", content=good), server.get(f"/healthz?email={SECRET}")]
        metrics = server.get("/metrics").text

    assert [answer.status_code for answer in answers] == [200, 422, 400, 422, 200]
    assert SECRET not in str([[answer.text for answer in answers], metrics, (tmp_path / "serve.log").read_text()])
