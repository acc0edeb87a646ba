"""Reads a sample of events against the configuration, exactly as `learn` or `train` would."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.paths import argument_of
from onnstream.model.errors import Failure
from onnstream.service.config import Config
from onnstream.service.drafting.stamps import upstream_wait
from onnstream.service.training.tables import spell_duration
from onnstream.stream.files.conversion_column import ConversionColumn
from onnstream.stream.files.doubts import doubts_about
from onnstream.stream.files.names import nearest
from onnstream.stream.files.opening import name_of
from onnstream.stream.files.reading import Files
from onnstream.stream.files.records import Record, absent_names, flatten
from onnstream.stream.files.selection import Selection
from onnstream.stream.formats.catalog import SCHEMA_REASONS
from onnstream.stream.formats.interface import encode_messages
from onnstream.stream.formats.opening import open_format, plain_events
from onnstream.stream.formats.settings import FormatSettings
from onnstream.stream.kafka import probe
from onnstream.stream.kafka.missing_schemas import CHECK_THE_REGISTRY

_SAMPLE_EVENTS = 1000
_ENOUGH_FOR_BOTH_OUTCOMES = 20


class Doubt(Exception):
    """Worth a look, though a learner would run."""


class _Tried(NamedTuple):
    which: str  # "latest" or "first"
    where: str
    records: Sequence[Record]
    labels: Sequence[float]  # of the good events
    rejected: Sequence[tuple[str, str]]  # a reason and a detail


def try_impressions(config: Config) -> str:
    features, labelled = config.features, config.join is None
    join_id = config.join.id if config.join else None
    conversion_id = config.conversions.id_beside(config.join) if config.conversions else None
    carried = config.monitor.fields
    encoder = Encoder(
        features, config.limits, labelled=labelled, carried=carried, join_id=join_id, conversion_id=conversion_id
    )
    selection = Selection.for_learning(features, (*carried, *filter(None, (join_id, conversion_id))), labelled=labelled)
    return _judge(_read_topic(config, config.kafka.topic, config.kafka, encoder), selection, config)


def try_label_delay(config: Config) -> str:
    """Whether history's delay allows for the time that events take to reach the topic."""
    features, topic = config.features, config.kafka.topic
    encoder = Encoder(features, config.limits, labelled=config.join is None)
    messages, stamps = probe.stamped_messages(config.kafka, topic, _SAMPLE_EVENTS)
    encoded = encode_messages(messages, open_format(config.kafka, config.limits, topic, encoder.reader), encoder)
    times, stamps = encoded.batch.times, stamps[encoded.origins]
    if wait := upstream_wait(times, stamps, features.label_delay_seconds, config.history_delay_seconds):
        raise Doubt(
            f'the latest messages on {topic} came about {spell_duration(wait)} after their "{features.time}", so the '
            f"learner would see history fresher than any server can. Set [features] label_delay_seconds = {wait}, "
            "unless those times are by a wrong clock or zone"
        )
    return f'the latest messages on {topic} show no steady wait after their "{features.time}" that history ignores'


def try_clicks(config: Config) -> str:
    assert config.join
    join, encoder = config.join, Encoder.for_clicks(config.features, config.limits, config.join.id)
    tried = _read_topic(config, join.clicks_topic, join.format_beside(config.kafka), encoder)
    return _judge(tried, Selection([join.id]), config)


def try_conversions(config: Config) -> str:
    assert config.conversions
    conversions, name = config.conversions, config.conversions.id_beside(config.join)
    encoder = Encoder.for_clicks(config.features, config.limits, name, conversions.time)
    tried = _read_topic(config, conversions.topic, conversions.format_beside(config.kafka), encoder)
    return _judge(tried, Selection([name, *filter(None, [conversions.time])]), config)


def try_file(config: Config, path: Path) -> str:
    converted_at = config.conversion_column()
    encoder = Encoder(config.features, config.limits, carried=config.monitor.fields, converted_at=converted_at)
    selection = Selection.for_learning(config.features, config.monitor.fields, converted_at=converted_at)
    column = ConversionColumn(converted_at, config.features, config.limits) if converted_at else None
    records: list[Record] = []
    labels: list[float] = []
    rejected: list[tuple[str, str]] = []
    with closing(Files([path], config.files, config.limits, selection, quiet=True).blocks()) as blocks:
        for block in blocks:
            if column:
                column.watch(block)
            encoded = block.encode(encoder)
            records += block.records(_SAMPLE_EVENTS)
            labels += encoded.batch.labels.tolist()
            rejected += [
                (fault.reason, f"{block.place_of(fault)}: {fault.detail}") for fault in block.faults_with(encoded)
            ]
            if len(labels) + len(rejected) >= _SAMPLE_EVENTS:
                break
    if not labels and not rejected:
        raise Failure(f"{name_of(path)} has no rows")
    return _judge(_Tried("first", f"in {name_of(path)}", records, labels, rejected), selection, config)


def _read_topic(config: Config, topic: str, messages_in: FormatSettings, encoder: Encoder) -> _Tried:
    message_format = open_format(messages_in, config.limits, topic, encoder.reader)
    messages = probe.sample_messages(config.kafka, topic, _SAMPLE_EVENTS)
    if not messages:
        raise Doubt(f"{topic} is empty. Send some events, as with `onnstream produce FILE`, and check again")
    records = plain_events(messages, messages_in, config.limits, topic, encoder.reader).records
    encoded = encode_messages(messages, message_format, encoder)
    rejected = [(rejection.reason, rejection.detail) for rejection in encoded.rejections]
    return _Tried("latest", f"on {topic}", records, encoded.batch.labels.tolist(), rejected)


def _judge(tried: _Tried, selection: Selection, config: Config) -> str:
    which, where, records, labels, rejected = tried
    # A sample may well hold no conversion. A table that lacks their column has been refused by now.
    names = [name for name in selection.names if name != selection.converted_at]
    absent = absent_names(records, names) if records else []
    present = list(flatten(records)) if absent else []
    guesses = {
        name: nearest(argument_of(name) or name, [p for p in present if p not in selection.sources]) for name in absent
    }

    def lack(names: Sequence[str]) -> str:
        shown = (f'"{name}"' + (f' (did you mean "{guesses[name]}"?)' if guesses[name] else "") for name in names)
        return f"none of the {which} {len(records):,} events {where} has {', '.join(shown)}"

    # A default stands in for a name, and Kafka's timestamp for the time inside hour().
    if needed := [name for name in absent if not selection.may_lack(name) and not argument_of(name)]:
        raise Failure(f"{lack(needed)}. Mend the name in {config.path}, or have the producer send it")
    if doubt := next(doubts_about(records, selection), None):
        raise Failure(f"{where}, {doubt}")
    only_clicks = (
        selection.label and not selection.impressions and len(labels) >= _ENOUGH_FOR_BOTH_OUTCOMES and all(labels)
    )
    if rejected:
        reason, detail = rejected[0]
        advice = ". Mend the events, or the field's kind under [features]" if reason == "bad_value" else ""
        if reason == "unknown_schema":
            advice = f". {CHECK_THE_REGISTRY}"
        waits = reason in SCHEMA_REASONS and config.kafka.on_missing_schema == "wait"
        fate = "cannot be read, and the learner waits at a stream of such" if waits else "would be rejected"
        raise (Failure if len(rejected) >= len(labels) or only_clicks else Doubt)(
            f"{len(rejected):,} of the {which} {len(labels) + len(rejected):,} events {where} {fate}, "
            f"the first as {reason}: {detail}{advice}"
        )
    if only_clicks:
        raise Doubt(f"the {which} {len(labels):,} events {where} are all clicks. A model needs the others too")
    if misspelt := [name for name in absent if guesses[name]]:
        raise Doubt(f"{lack(misspelt)}. Mend the name in {config.path}, unless that is meant")
    stand_ins = f"; a default or the message's timestamp stands in for {', '.join(absent)}" if absent else ""
    return f"the {which} {len(labels):,} {where} all fit the configuration{stand_ins}"
