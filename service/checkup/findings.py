"""Tries each thing that a learner depends on, and changes none of them."""

import os
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from onnstream.model.errors import Failure
from onnstream.model.history.counts import Counts
from onnstream.model.network.layout import Layout
from onnstream.model.step import devices
from onnstream.service.checkup import events, feedback
from onnstream.service.checkup.events import Doubt
from onnstream.service.config import Config
from onnstream.service.stored import as_stored, with_stored_settings
from onnstream.service.training.tables import spell_duration
from onnstream.stream.formats.registries.opening import open_registry
from onnstream.stream.kafka import probe
from onnstream.stream.store.errors import DamagedOrder
from onnstream.stream.store.roster import Roster


class Finding(NamedTuple):
    subject: str
    outcome: Literal["ok", "warning", "FAILED", "skipped"]
    text: str

    def __str__(self) -> str:
        return f"{self.outcome:8} {self.subject:14} {self.text}"


def check_up(configured: Config, paths: Sequence[Path], name: str) -> Iterator[Finding]:
    config = as_stored(configured, name)
    yield from _try("configuration", lambda: _describe(config))
    if config.features.history:
        yield from _try("history", partial(_describe_history, config, is_for_files=bool(paths)))
    for path in paths:
        yield from _try("events", partial(events.try_file, config, path))
    if not paths:
        yield from _try_kafka(config)
    yield from _try("store", lambda: _open_store(configured, name))
    yield from _try("device", lambda: f"learning would run on {devices.name_of(devices.choose_device(config.learn))}")


def try_feedback(config: Config, topics: Collection[str | None]) -> Iterator[Finding]:
    """Whether the clicks and conversions on these topics find their events."""
    trials = [trial for trial in feedback.trials_of(config) if trial.topic in topics]
    for number, trial in enumerate(trials):
        yield from _try(trial.subject, trial.try_matching)
        if not number or trial.id != trials[0].id:
            yield from _try("IDs", trial.try_ids)


def _try(subject: str, attempt: Callable[[], str]) -> Generator[Finding, None, bool]:
    try:
        finding = Finding(subject, "ok", attempt())
    except Doubt as doubt:
        finding = Finding(subject, "warning", str(doubt))
    except Failure as failure:
        finding = Finding(subject, "FAILED", str(failure))
    yield finding
    return finding.outcome != "FAILED"


def _try_kafka(config: Config) -> Iterator[Finding]:
    kafka = config.kafka
    has_schemas = not kafka.schema_registry or (yield from _try("registry", lambda: open_registry(kafka).reach()))
    if not (yield from _try("broker", lambda: probe.reach_broker(kafka))):
        yield Finding("topic", "skipped", "it needs the broker; `train`, `predict` and `serve` need neither")
        return
    topics = [
        (kafka.topic, events.try_impressions),
        *([(config.join.clicks_topic, events.try_clicks)] if config.join else ()),
        *([(config.conversions.topic, events.try_conversions)] if config.conversions else ()),
    ]
    readable = []
    for topic, try_events in topics:
        if not (yield from _try("topic", partial(probe.find_topic, kafka, topic))):
            continue
        if not has_schemas:
            yield Finding("events", "skipped", "they need the registry")
        elif (yield from _try("events", partial(try_events, config))):
            readable.append(topic)
    if kafka.topic in readable:
        if config.features.history and config.features.time:
            yield from _try("label delay", partial(events.try_label_delay, config))
        yield from try_feedback(config, readable)


def _describe(config: Config) -> str:
    layout, memory_mb = Layout(config.features.inputs, config.model), config.table.memory_mb
    if memory_mb > _machine_mb() and config.learn.device != "cuda":
        raise Doubt(f"[table] memory_mb = {memory_mb} is more than this machine has. Lower it, unless a GPU holds it")
    return (
        f"{config.path}: {config.model.architecture} over {len(layout.fields)} fields, "
        f"with room for about {(memory_mb << 20) // layout.bytes_per_id:,} IDs"
    )


def _describe_history(config: Config, *, is_for_files: bool) -> str:
    if is_for_files:
        config.require_times_for_history()
    if (memory_mb := config.table.history_mb) > _machine_mb():
        raise Doubt(f"[table] history_mb = {memory_mb} is more than this machine has. Lower it")
    room = Counts(config.features, memory_mb).stats()
    return (
        f"{', '.join(config.features.history_entries)}: seen {spell_duration(config.history_delay_seconds)} late, with "
        f"room in {memory_mb:,} MB for about {room.capacity:,} values, and for {room.waiting_capacity:,} events that "
        "wait out that delay"
    )


def _machine_mb() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


def _open_store(config: Config, name: str) -> str:
    store = Roster(config.store.url).store_of(name)
    store.check_writable()
    _require_whole_orders(config.store.url)
    catalog = store.catalog()
    if catalog.unreadable:
        raise Doubt(f"{next(iter(catalog.unreadable.values()))}. See `onnstream snapshots list --name {name}`")
    if not (checkpoints := catalog.checkpoints()):
        return f"{store.url} is writable, and a new model would start in it"
    with_stored_settings(config, checkpoints[0].definition)
    return f"{store.url} is writable, and learning would go on from checkpoint {checkpoints[0].version}"


def _require_whole_orders(url: str) -> None:
    """Those of each model, and the record of which is in service."""
    roster = Roster(url)
    found = [damage] if (damage := roster.damage()) else []
    for name in roster.names():
        store = roster.store_of(name)
        found += [f'model "{name}": {damage}' for damage in store.order_damage(store.catalog())]
    if found:
        raise DamagedOrder(". ".join(found))
