"""Flat events are read in Kafka's buffer. A list of the same messages takes the other way, which is the twin."""

import json

import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.json import syntax
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.stream.formats.interface import encode_messages
from onnstream.stream.formats.json import JsonFormat
from tests.model.encoding import twins
from tests.stream.formats.decoding import as_fetched, mutations

LIMITS = LimitSettings(nesting=1, event_bytes=200)
LONG = "a key of more than sixteen bytes"
EVENT = {"y": 1, "a": "x, y", "n": -12.5, LONG: True, "id": 0, "t": 1_700_000_000, "x": None, "s": 0.25, "z": False}


def encoder_of(spelling):
    fields = {"categorical": ["a", LONG, "id", "hour(t)"], "numeric": ["n"], "scaled": ["s"]}
    features = FeatureSettings(label="y", time="t", defaults={"y": 0}, spelling=spelling, **fields)
    return Encoder(features, LIMITS, carried=("id", "n"))


def in_buffer(messages):
    return as_fetched([(message, ()) for message in messages])


def assert_equal_to_the_twin(messages, spelling=3):
    """Returns what both gave, and how many the flat scan took."""
    encoder, buffered, json_format = encoder_of(spelling), in_buffer(messages), JsonFormat(LIMITS)
    fast, plain = (encode_messages(each, json_format, encoder) for each in (buffered, messages))
    assert fast.rejections == plain.rejections
    assert (fast.origins.tolist(), fast.items.tolist()) == (plain.origins.tolist(), plain.items.tolist())
    twins.assert_same_batch(fast.batch, plain.batch)
    assert list(buffered) == messages
    return fast, len(json_format._scan_flat(buffered, encoder.reader)[1])


@pytest.mark.parametrize("spelling", [1, 2, 3])
def test_awkward_values_are_read_as_the_twin_reads_them(spelling):
    writer = twins.JsonWriter(spelling)
    makers = dict.fromkeys(["a", LONG, "id", "hour(t)"], writer.scalar) | dict.fromkeys("yns", writer.amount)
    messages = [writer.object_of(makers | {"t": writer.time, "x": writer.anything}, 4).encode() for _ in range(3000)]
    encoded, taken = assert_equal_to_the_twin([*messages, None, b""], spelling)
    assert min(taken, len(encoded.rejections)) > 300


@pytest.mark.slow
def test_damaged_messages_are_learned_or_rejected_as_the_twin_has_it():
    sound = [json.dumps(EVENT).encode(), json.dumps(EVENT, separators=(",", ":")).encode() + b"\n"]
    pieces = [b"", *(bytes([byte]) for byte in b'"\\[]{},:01-.eflt \0\n\x7f\xff')]
    changed = [
        message[:at] + piece + message[at + lost :]
        for message in sound
        for at in range(len(message) + 1)
        for piece in pieces
        for lost in (0, 1)
    ]
    halves = [half for at in range(len(sound[0])) for half in (sound[0][:at], sound[0][at:])]
    encoded, taken = assert_equal_to_the_twin(changed + halves + mutations(sound, 2000))
    assert min(taken, len(encoded.rejections)) > 2000


def test_a_message_of_just_the_largest_size_is_taken():
    encoded, taken = assert_equal_to_the_twin([b'{"a":"%s"}' % (b"x" * size) for size in (192, 193)])
    assert (taken, [rejection[::2][:2] for rejection in encoded.rejections]) == (1, [(1, "too_large")])


def test_ordinary_events_never_reach_the_library(monkeypatch):
    monkeypatch.setattr(syntax, "check_strictly", pytest.fail)
    messages = in_buffer([json.dumps(EVENT).encode(), json.dumps(EVENT, separators=(",", ":")).encode() + b"\n"] * 2100)
    assert len(encode_messages(messages, JsonFormat(LIMITS), encoder_of(3)).batch) == 4200
