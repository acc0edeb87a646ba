"""From bytes to IDs on one core: each of our walkers against its format's library, on the way to the same IDs.

The library decodes a message, the configured values are picked from its objects, and our kernels hash them.
"""

import argparse
import io
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import fastavro
import msgspec
import numpy as np
from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor

from benchmarks.measuring import Work, hardware, print_table, rates_of
from benchmarks.streams import as_event, records_of
from onnstream.model.batch import Batch
from onnstream.model.encoding import paths
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.stream.formats.interface import encode_messages
from onnstream.stream.formats.opening import open_format
from onnstream.stream.formats.protobuf.descriptors import link_local
from onnstream.stream.formats.schema import ProtobufRules
from onnstream.stream.formats.settings import FormatSettings
from tests.support import bids
from tests.support.logs import LOGS
from tests.support.registries import StandInRegistry

BATCH = 2500
LIBRARY_RUN = 250  # the library is quickest while its objects stay in the processor's cache

Reader = Callable[[bytes], list[Any]]  # from a payload to its configured values, by the library


class Case(NamedTuple):
    events: str
    kind: str
    features: FeatureSettings
    messages: list[bytes]
    frame: int  # the bytes before each payload
    read: Reader


def object_reader(decode: Callable[[bytes], Any], features: FeatureSettings) -> Reader:
    names = Encoder(features).reader.names
    if not any(map(paths.is_path, names)):
        return lambda payload: list(map(decode(payload).get, names))
    return reader_of(decode, [object_getter(paths.steps(name)) for name in names])


def avro_reader(schema: dict[str, Any], features: FeatureSettings) -> Reader:
    parsed = fastavro.parse_schema(schema)
    return object_reader(lambda payload: fastavro.schemaless_reader(io.BytesIO(payload), parsed), features)


def protobuf_reader(message_class: Any, features: FeatureSettings) -> Reader:
    """Touches only the configured fields, as code written for this schema would. MessageToDict is far slower."""
    names, descriptor = Encoder(features).reader.names, message_class.DESCRIPTOR
    if not any(map(paths.is_path, names)):
        fields = [descriptor.fields_by_name[name] for name in names]
        return lambda payload: list(map(dict(message_class.FromString(payload).ListFields()).get, fields))
    return reader_of(message_class.FromString, [message_getter(descriptor, paths.steps(name)) for name in names])


def reader_of(decode: Callable[[bytes], Any], getters: list[Callable[[Any], Any]]) -> Reader:
    def read(payload: bytes) -> list[Any]:
        event = decode(payload)
        return [get(event) for get in getters]

    return read


def object_getter(steps: Sequence[Any]) -> Callable[[Any], Any]:
    """A function from a dict to the value at these steps."""
    step, *rest = steps
    if not rest:
        return methodcaller("get", step)
    get = object_getter(rest)
    if isinstance(step, str):
        return lambda record: get(inner) if (inner := record.get(step)) else None
    return item_getter(step, get, rest)


def item_getter(index: int, get: Callable[[Any], Any], rest: Sequence[Any]) -> Callable[[Any], Any]:
    if index != paths.EACH:
        return lambda items: get(items[index]) if index < len(items) else None
    if paths.EACH in rest:
        return lambda items: [value for item in items for value in get(item) or ()]
    return lambda items: list(map(get, items))


def message_getter(descriptor: Descriptor, steps: Sequence[Any]) -> Callable[[Any], Any]:
    name, *rest = steps
    field, get = descriptor.fields_by_name.get(name), attrgetter(name)
    if not field:
        return lambda message: None
    if not field.is_repeated and not field.message_type:
        return (lambda message: get(message) if message.HasField(name) else None) if field.has_presence else get
    if not rest:
        finish = list if field.is_repeated else methodcaller("ToMilliseconds")
    elif not field.is_repeated:
        finish = message_getter(field.message_type, rest)
    elif isinstance(rest[0], str):
        finish = methodcaller("get", rest[0])
    else:
        finish = item_getter(rest[0], message_getter(field.message_type, rest[1:]), rest[1:])
    return lambda message: finish(get(message))


def as_json(events: list[dict[str, Any]]) -> list[bytes]:
    return list(map(msgspec.json.encode, events))


def criteo_cases(registry: StandInRegistry, count: int) -> Iterator[Case]:
    features, events = LOGS["criteo"].features, [as_event(row) for row in records_of("criteo")[:count]]
    is_text = {
        name: name in features.categorical for name in (features.label, *features.numeric, *features.categorical)
    }
    yield Case("Criteo", "JSON", features, as_json(events), 0, object_reader(msgspec.json.decode, features))

    schema = bids.record("Row", **{name: ["null", "string" if text else "long"] for name, text in is_text.items()})
    head, parsed, messages = registry.register(schema), fastavro.parse_schema(schema), []
    for event in events:
        fastavro.schemaless_writer(payload := io.BytesIO(), parsed, event)
        messages.append(head + payload.getvalue())
    yield Case("Criteo", "Avro", features, messages, len(head), avro_reader(schema, features))

    fields = [f"{'string' if text else 'optional int64'} {name}" for name, text in is_text.items()]
    proto = f'syntax = "proto3"; message Row {{ {"".join(f"{field} = {n};" for n, field in enumerate(fields, 1))} }}'
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "row.proto")).write_text(proto)
        row = message_factory.GetMessageClass(link_local(path, ProtobufRules()).root.message_types_by_name["Row"])
    head = registry.register(proto, "PROTOBUF") + b"\0"
    messages = [head + row(**event).SerializeToString() for event in events]
    yield Case("Criteo", "Protobuf", features, messages, len(head), protobuf_reader(row, features))


def bid_cases(registry: StandInRegistry, count: int) -> Iterator[Case]:
    events = bids.draw_bids(count, seconds_apart=0.001)
    framed, features = partial(bids.framed_bids, events, registry_url=registry.url), bids.FEATURES
    case = partial(Case, "bid requests")
    yield case("JSON", features, as_json(events), 0, object_reader(msgspec.json.decode, features))
    yield case("Avro", features, framed("avro", topic="a"), 5, avro_reader(bids.avro_schema(), features))
    yield case("Protobuf", features, framed("protobuf", topic="p"), 7, protobuf_reader(bids.bid_class(), features))


def works_of(case: Case, registry: StandInRegistry) -> dict[str, Work]:
    size = min(BATCH, len(case.messages))
    batches = [case.messages[start : start + size] for start in range(0, len(case.messages) - size + 1, size)]
    settings = FormatSettings(schema_registry=registry.url if case.frame else None)
    message_format, encoder = open_format(settings, LimitSettings()), Encoder(case.features)

    def by_walker(messages: list[bytes]) -> Batch:
        return encode_messages(messages, message_format, encoder).batch

    def by_library(messages: list[bytes]) -> Batch:
        runs = (messages[start : start + LIBRARY_RUN] for start in range(0, len(messages), LIBRARY_RUN))
        rows = ([case.read(message[case.frame :]) for message in run] for run in runs)
        return Batch.concat([encoder.batch_of(encoder.reader.read_values(run), np.nan) for run in rows])

    ours, theirs = by_walker(batches[0]), by_library(batches[0])
    assert len(ours) == size
    for column in ("keys", "bag_keys", "labels"):
        np.testing.assert_array_equal(getattr(ours, column), getattr(theirs, column))
    return {"library": Work(by_library, cycle(batches), size), "walker": Work(by_walker, cycle(batches), size)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10_000, help="different events of each kind")
    parser.add_argument("--seconds", type=float, default=0.4, help="of each of five repeats")
    options = parser.parse_args()
    rows = []
    with StandInRegistry() as registry:
        for case in (*criteo_cases(registry, options.events), *bid_cases(registry, options.events)):
            library, walker = rates_of(works_of(case, registry), options.seconds).values()
            size = sum(map(len, case.messages)) // len(case.messages)
            rows.append([case.events, case.kind, size, library, walker, f"{walker.median / library.median:.1f}"])
    print(hardware(), end="\n\n")
    print_table(["events", "format", "bytes", "by the library, a second", "by our walker, a second", "ratio"], rows)


if __name__ == "__main__":
    main()
