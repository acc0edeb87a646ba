"""Tries each thing that a learner depends on, and changes none of them."""

import os
from collections.abc import Callable, Generator, Iterator
from typing import Literal, NamedTuple

from model.encoding.encoder import Encoder
from model.errors import Failure
from model.network.layout import Layout
from model.snapshot import carry_over
from model.snapshot.definition import read_definition
from model.step import devices
from service.config import Config
from stream.files.names import nearest
from stream.files.records import absent_names, flatten, records_in
from stream.formats.interface import encode_messages
from stream.formats.json import JsonFormat
from stream.kafka import probe
from stream.store.store import Store

_SAMPLE_MESSAGES = 1000


class Finding(NamedTuple):
    subject: str
    outcome: Literal["ok", "warning", "FAILED", "skipped"]
    text: str


class _Doubt(Exception):
    """Worth a look, though a learner would run."""


def check_up(config: Config) -> Iterator[Finding]:
    yield from _try("configuration", lambda: _describe(config))
    if (yield from _try("broker", lambda: probe.reach_broker(config.kafka))):
        join, carried = config.join, config.monitor.fields
        if join:
            impressions = Encoder(config.features, config.limits, labelled=False, carried=(join.id, *carried))
            yield from _try_topic(config, config.kafka.topic, impressions)
            clicks = Encoder(None, config.limits, carried=(join.id,))
            yield from _try_topic(config, join.clicks_topic, clicks)
        else:
            yield from _try_topic(config, config.kafka.topic, Encoder(config.features, config.limits, carried=carried))
    else:
        yield Finding("topic", "skipped", "it needs the broker; `train`, `predict` and `serve` need neither")
    yield from _try("store", lambda: _open_store(config))
    yield from _try("device", lambda: f"learning would run on {devices.name_of(devices.choose_device(config.learn))}")


def _try(subject: str, attempt: Callable[[], str]) -> Generator[Finding, None, bool]:
    try:
        finding = Finding(subject, "ok", attempt())
    except _Doubt as doubt:
        finding = Finding(subject, "warning", str(doubt))
    except Failure as failure:
        finding = Finding(subject, "FAILED", str(failure))
    yield finding
    return finding.outcome != "FAILED"


def _try_topic(config: Config, topic: str, encoder: Encoder) -> Iterator[Finding]:
    if (yield from _try("topic", lambda: probe.find_topic(config.kafka, topic))):
        yield from _try("events", lambda: _read_events(config, topic, encoder))


def _describe(config: Config) -> str:
    layout, memory_mb = Layout(config.features.fields, config.model), config.table.memory_mb
    if memory_mb << 20 > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") and config.learn.device != "cuda":
        raise _Doubt(f"[table] memory_mb = {memory_mb} is more than this machine has. Lower it, unless a GPU holds it")
    return (
        f"{config.path}: {config.model.architecture} over {len(layout.fields)} fields, "
        f"with room for about {(memory_mb << 20) // layout.bytes_per_id:,} IDs"
    )


def _read_events(config: Config, topic: str, encoder: Encoder) -> str:
    messages = probe.sample_messages(config.kafka, topic, _SAMPLE_MESSAGES)
    if not messages:
        raise _Doubt(f"{topic} is empty. Send some events, as with `onnstream produce FILE`, and check again")
    encoded, records = encode_messages(messages, JsonFormat(encoder.limits), encoder), records_in(messages)
    good, bad = len(encoded.batch), len(encoded.rejections)
    if records and (absent := absent_names(records, encoder.names)):
        present = list(flatten(records))
        names = [f'"{name}"' + (f' (did you mean "{n}"?)' if (n := nearest(name, present)) else "") for name in absent]
        raise Failure(
            f"none of the latest {len(records):,} events on {topic} has {', '.join(names)}. "
            f"Mend the name in {config.path}, or have the producer send it"
        )
    if bad:
        first = encoded.rejections[0]
        raise (Failure if bad >= good else _Doubt)(
            f"{bad:,} of the latest {good + bad:,} events on {topic} would be rejected, the first as {first.reason}: "
            f"{first.detail}. Mend the producer, or the field's kind under [features]"
        )
    return f"the latest {good:,} on {topic} all fit the configuration"


def _open_store(config: Config) -> str:
    store = Store(config.store.url)
    store.check_writable()
    catalog = store.catalog()
    if catalog.unreadable:
        raise _Doubt(f"{next(iter(catalog.unreadable.values()))}. See `onnstream snapshots list`")
    if not (checkpoints := catalog.checkpoints()):
        return f"{store.url} is writable, and a new model would start in it"
    layout = Layout(config.features.fields, config.model)
    carry_over.require_fit(*read_definition(checkpoints[0].definition), config.features, layout)
    return f"{store.url} is writable, and learning would go on from checkpoint {checkpoints[0].version}"
