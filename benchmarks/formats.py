"""From framed Avro and Protobuf to IDs on one core, against each format's library merely decoding the same events."""

import argparse
import io
import json
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import fastavro
from google.protobuf import message_factory

from benchmarks.measuring import Work, hardware, print_table, rates_of
from benchmarks.streams import as_event, records_of
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.stream.formats.interface import encode_messages
from onnstream.stream.formats.opening import open_format
from onnstream.stream.formats.protobuf.descriptors import local_file
from onnstream.stream.formats.settings import FormatSettings
from tests.support import bids
from tests.support.logs import LOGS
from tests.support.registries import StandInRegistry

BATCH = 2500


class Case(NamedTuple):
    events: str
    kind: str
    features: FeatureSettings
    messages: list[bytes]  # framed
    frame: int  # bytes
    decode: Callable[[bytes], Any]


def avro_decoder(schema: dict[str, Any]) -> Callable[[bytes], Any]:
    parsed = fastavro.parse_schema(schema)
    return lambda payload: fastavro.schemaless_reader(io.BytesIO(payload), parsed)


def criteo_cases(registry: StandInRegistry, count: int) -> Iterator[Case]:
    features, events = LOGS["criteo"].features, [as_event(row) for row in records_of("criteo")[:count]]
    is_text = {
        name: name in features.categorical for name in (features.label, *features.numeric, *features.categorical)
    }

    schema = bids.record("Row", **{name: ["null", "string" if text else "long"] for name, text in is_text.items()})
    head, parsed, messages = registry.register(schema), fastavro.parse_schema(schema), []
    for event in events:
        fastavro.schemaless_writer(payload := io.BytesIO(), parsed, event)
        messages.append(head + payload.getvalue())
    yield Case("Criteo", "Avro", features, messages, len(head), avro_decoder(schema))

    fields = [f"{'string' if text else 'optional int64'} {name}" for name, text in is_text.items()]
    proto = f'syntax = "proto3"; message Row {{ {"".join(f"{field} = {n};" for n, field in enumerate(fields, 1))} }}'
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "row.proto")).write_text(proto)
        row = message_factory.GetMessageClass(local_file(path, numbers=False).message_types_by_name["Row"])
    head = registry.register(proto, "PROTOBUF") + b"\0"
    messages = [head + row(**event).SerializeToString() for event in events]
    yield Case("Criteo", "Protobuf", features, messages, len(head), row.FromString)


def bid_cases(registry: StandInRegistry, count: int) -> Iterator[Case]:
    events = bids.draw_bids(count, seconds_apart=0.001)
    name = (
        f"bid request, {sum(len(json.dumps(event, separators=(',', ':'))) for event in events) / count / 1000:.1f} kB"
    )
    framed = partial(bids.framed_bids, events, registry_url=registry.url)
    yield Case(name, "Avro", bids.FEATURES, framed("avro", topic="a"), 5, avro_decoder(bids.avro_schema()))
    yield Case(name, "Protobuf", bids.FEATURES, framed("protobuf", topic="p"), 7, bids.bid_class().FromString)


def works_of(case: Case, registry: StandInRegistry) -> dict[str, Work]:
    """The library is given its payloads without their frames, and keeps nothing that it decodes."""
    size = min(BATCH, len(case.messages))
    batches = [case.messages[start : start + size] for start in range(0, len(case.messages) - size + 1, size)]
    payloads = [[message[case.frame :] for message in batch] for batch in batches]
    message_format = open_format(FormatSettings(schema_registry=registry.url), LimitSettings())
    to_ids = partial(encode_messages, message_format=message_format, encoder=Encoder(case.features))
    assert len(to_ids(batches[0]).batch) == size
    return {
        "library": Work(lambda batch: deque(map(case.decode, batch), 0), cycle(payloads), size),
        "ours": Work(to_ids, cycle(batches), size),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10_000, help="different events of each kind")
    parser.add_argument("--seconds", type=float, default=0.4, help="of each of five repeats")
    options = parser.parse_args()
    rows = []
    with StandInRegistry() as registry:
        for case in (*criteo_cases(registry, options.events), *bid_cases(registry, options.events)):
            library, ours = rates_of(works_of(case, registry), options.seconds).values()
            size = sum(map(len, case.messages)) // len(case.messages)
            rows.append([case.events, case.kind, size, library, ours, f"{ours.median / library.median:.2f}"])
    print(hardware(), end="\n\n")
    print_table(["events", "format", "bytes", "the library decodes, a second", "bytes to IDs, a second", "ratio"], rows)


if __name__ == "__main__":
    main()
