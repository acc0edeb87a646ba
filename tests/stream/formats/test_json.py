import json

import numpy as np
import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.json import syntax
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.stream.formats.interface import encode_messages
from onnstream.stream.formats.json import JsonFormat
from tests.model.encoding import twins
from tests.model.events import encode_json
from tests.stream.formats.decoding import WithoutWalk

LIMITS = LimitSettings(nesting=7)
JSON = JsonFormat(LIMITS)
ENCODERS = [Encoder(twins.nested_features(spelling), LIMITS, carried=("id", "m")[:spelling]) for spelling in (1, 2, 3)]
SIMPLE = Encoder(FeatureSettings(label="click", categorical=["site"], numeric=["price"], multi_valued=["tags"]))
each_encoder = pytest.mark.parametrize("encoder", ENCODERS, ids=["spelling 1", "spelling 2", "spelling 3"])


def assert_equal_to_the_twin(encoder, messages):
    fast, plain = (encode_messages(messages, each, encoder) for each in (JSON, WithoutWalk(JSON)))
    assert [rejection[:3] for rejection in fast.rejections] == [rejection[:3] for rejection in plain.rejections]
    assert (fast.origins.tolist(), fast.items.tolist()) == (plain.origins.tolist(), plain.items.tolist())
    twins.assert_same_batch(fast.batch, plain.batch)
    return fast


@each_encoder
def test_the_scan_equals_its_twin(encoder):
    writer = twins.JsonWriter(0)
    assert len(assert_equal_to_the_twin(encoder, [writer.message().encode() for _ in range(1000)]).batch) > 200


@each_encoder
def test_the_scan_and_its_twin_read_each_value_as_plain_python_does(encoder):
    writer = twins.JsonWriter(1)
    messages = [writer.event().encode() for _ in range(1000)]
    records = list(map(syntax.decode, messages))
    (scanned,) = JsonFormat(LimitSettings(nesting=200)).walk(messages, encoder.reader)
    for cells in (scanned.cells, encoder.reader.read_records(records)):
        twins.assert_cells_are_as_defined(encoder.reader, records, cells)


def test_mutated_messages_are_learned_or_rejected_as_the_twin_has_it():
    event = {"y": 1, "a": 'é"\U0001f600', "n": -1.5e-3, "x": ["\U0001f600", {"z": None}], "b": {"c": True, "m": "p|q"}}
    event |= {"l": [{"c": 10.0, "m": [1, "r"]}, 0.25], "t": "2025-03-01T10:00:00Z", "z": float("nan")}
    sound = [json.dumps(each, ensure_ascii=plain).encode() for each in (event, [event] * 2) for plain in (True, False)]
    pieces = [b"", b"NaN", b"-Infinity", b"\\u", b"\\ud800", *(bytes([byte]) for byte in b'"\\[]{},:0-.e \0\n\xff\xc3')]
    random, mutated = np.random.default_rng(0), []
    for message in sound * 3000:
        message = message.replace(b"NaN", b"7") if random.random() < 0.7 else message
        for at in random.integers(len(message), size=random.integers(1, 3)):
            message = message[:at] + pieces[random.integers(len(pieces))] + message[at + random.integers(3) :]
        mutated.append(message if random.random() < 0.95 else message[:at])
    encoded = assert_equal_to_the_twin(ENCODERS[0], mutated)
    assert min(len(encoded.batch), len(encoded.rejections)) > 1000
    assert {*encoded.origins.tolist(), *(each.origin for each in encoded.rejections)} == set(range(len(mutated)))


def test_ordinary_events_are_read_without_building_their_objects(monkeypatch):
    event = {"y": True, "a": "ü/\n", "n": 1.25, "m": "a|b", "l": [{"c": 7.0, "m": ["x", 2]}], "x": [{}], "t": 1.7e9}
    monkeypatch.setattr(syntax, "decode", pytest.fail)
    messages = [json.dumps(each).encode() for each in (event, [event] * 4500, event | {"z": float("nan")})]
    assert len(encode_json(ENCODERS[1], messages).batch) == 4502


def test_a_value_may_feed_more_lists_than_the_scan_has_room_for():
    encoder = Encoder(FeatureSettings(label="y", categorical=["y2"], multi_valued=["m", "m[*]"]), scoring=True)
    encoded = encode_json(encoder, [b'{"m":[%s2]}' % (b"1," * 99)])
    assert encoded.batch.bag_sizes.tolist() == [[2, 2]]


@pytest.mark.parametrize("word", ["NaN", "Infinity", "-Infinity", "1e999", "9" * 5000], ids=lambda word: word[:9])
def test_a_number_that_python_writes_spoils_only_a_configured_name(word):
    texts = ['"score": X', '"more": {"scores": [1, X]}', '"price": X', '"site": X', '"tags": ["a", X]']
    encoded = encode_json(SIMPLE, [f'{{"click": 1, {text}}}'.replace("X", word).encode() for text in texts])
    assert encoded.origins.tolist() == [0, 1]
    assert [rejection.detail.partition(":")[0] for rejection in encoded.rejections] == ["price", "site", "tags"]


@pytest.mark.parametrize(
    ("message", "hint"),
    [(b'\0\0\0\0\7{"click": 1}', "schema_registry"), (b"\x08\x01\x12\x03a91", "schema_file"), (b"click=1", "")],
)
def test_a_binary_message_names_the_key_that_would_read_it(message, hint):
    (rejection,) = encode_json(SIMPLE, [message]).rejections
    assert (rejection.reason, rejection.detail.partition("[kafka] ")[2]) == ("not_json", hint)
