"""What the tests of the formats share."""

import io
import random

import fastavro
from kafka.record.default_records import DefaultRecordBatchBuilder

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import LimitSettings
from onnstream.stream.formats.frames import Headed
from onnstream.stream.formats.interface import encode_messages
from onnstream.stream.formats.opening import open_format
from onnstream.stream.formats.settings import FormatSettings
from onnstream.stream.kafka.records import unpack
from tests.model.encoding.twins import assert_same_batch
from tests.stream.kafka.test_records import batches_in


def opened(limits=None, topic=None, features=None, **settings):
    return open_format(
        FormatSettings(**settings), limits or LimitSettings(), topic, features and Encoder(features).reader
    )


def as_fetched(sent):
    """Values with their headers, as the learner gets them out of the batch that a producer writes."""
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 1 << 30)
    for offset, (value, headers) in enumerate(sent):
        builder.append(offset, 0, None, value, list(headers))
    return unpack(batches_in(builder.build())).values


def avro_bytes(schema, value):
    fastavro.schemaless_writer(buffer := io.BytesIO(), schema, value)
    return buffer.getvalue()


def varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def encode(message_format, messages, features):
    return encode_messages(messages, message_format, Encoder(features))


def reasons(encoded):
    return [rejection.reason for rejection in encoded.rejections]


class WithoutWalk:
    """A format that leaves every message to its library."""

    def __init__(self, message_format):
        self.parse = message_format.parse

    def walk(self, messages, reader):
        return ()


def assert_walk_equals_library(message_format, messages, features):
    """Returns what both gave, and how many of the messages the walk left to the library."""
    encoder = Encoder(features)
    fast, plain = (encode_messages(messages, each, encoder) for each in (message_format, WithoutWalk(message_format)))
    walked = {origin for run in message_format.walk(messages, encoder.reader) for origin in run.origins.tolist()}
    assert [rejection[:3] for rejection in fast.rejections] == [rejection[:3] for rejection in plain.rejections]
    assert fast.origins.tolist() == plain.origins.tolist()
    assert_same_batch(fast.batch, plain.batch)
    if not any(isinstance(message, Headed) for message in messages):
        buffered = encode_messages(as_fetched((message, ()) for message in messages), message_format, encoder)
        assert [rejection[:3] for rejection in buffered.rejections] == [rejection[:3] for rejection in fast.rejections]
        assert_same_batch(buffered.batch, fast.batch)
    assert {*fast.origins.tolist(), *(rejection.origin for rejection in fast.rejections)} == set(range(len(messages)))
    return fast, len(messages) - len(walked)


def mutations(messages, count, seed=0, keep=0):
    """Bytes changed, cut, repeated, borrowed from another message, or made a huge claim. The first `keep` stay."""
    rng, mutated = random.Random(seed), []
    for _ in range(count):
        message = rng.choice(messages)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at, other = rng.randint(keep, len(message)), rng.choice(messages)
            middle, after = rng.choice(
                [
                    (rng.randbytes(1), at + 1),
                    (bytes([rng.randrange(20)]), at + 1),
                    (bytes(byte ^ 1 << rng.randrange(8) for byte in message[at : at + 1]), at + 1),
                    (b"", rng.choice([at + 1, len(message)])),
                    (varint(rng.getrandbits(rng.randint(8, 70))), at + 1),
                    (other[rng.randrange(len(other) + 1) :][:20], at),
                    (message[at:] + other[keep:], len(message)),
                ]
            )
            message = message[:at] + middle + message[after:]
        mutated.append(message)
    return mutated
