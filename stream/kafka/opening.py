"""Puts the source together from the configuration and a checkpoint's position."""

import math
import threading
from collections.abc import Collection

from model.encoding.encoder import Encoder
from model.encoding.settings import FeatureSettings, LimitSettings
from model.errors import ConfigError
from model.state import State
from stream.formats.opening import open_format
from stream.history import History
from stream.kafka.chunks import ChunkEncoder
from stream.kafka.conversions import ConversionFeed
from stream.kafka.handover import Handover, taught_by_files
from stream.kafka.settings import ConversionSettings, JoinSettings, KafkaSettings
from stream.kafka.source import KafkaSource
from stream.kafka.topics import Topic
from stream.source import Source


def open_source(
    kafka: KafkaSettings,
    join: JoinSettings | None,
    features: FeatureSettings,
    limits: LimitSettings,
    *,
    conversions: ConversionSettings | None = None,
    carried: tuple[str, ...] = (),
    position: State | None,
    event_time: float | None = None,
    stop_at_end: bool,
    stopping: threading.Event,
) -> Source:
    """Connects at the first read. `event_time` is the guard's, for a position that has no history."""
    history = History.of(position, features.fields, event_time)
    of_files, position = taught_by_files(history, kafka), history.rest
    files_end = of_files.last if of_files.last > -math.inf and not history.has_offsets else None
    if position.values["kind"] != "kafka":
        position = State({"kind": "kafka", "topics": {}, "rejected": history.rejected, "join": None})
    ids = (*([conversions.id_beside(join)] if conversions else ()), *([join.id] if join else ()))
    events = Encoder(features, limits, labelled=not join, carried=(*carried, *ids))
    encoders = {kafka.topic: ChunkEncoder(events, open_format(kafka, limits), join.id if join else None)}
    if join:
        _require_own_topic("[join] clicks_topic", join.clicks_topic, kafka, encoders)
        clicks = Encoder.for_clicks(features, limits, join.id)
        encoders[join.clicks_topic] = ChunkEncoder(clicks, open_format(join.format_beside(kafka), limits), join.id)
    if conversions:
        _require_own_topic("[conversions] topic", conversions.topic, kafka, encoders)
        named = Encoder.for_clicks(features, limits, ids[0], conversions.time)
        message_format = open_format(conversions.format_beside(kafka), limits)
        encoders[conversions.topic] = ChunkEncoder(named, message_format, ids[0], "conversions")
    saved = position.values["topics"]
    topics = [Topic(name, encoder, kafka, saved.get(name), files_end) for name, encoder in encoders.items()]
    empty = Encoder(features, limits, carried=carried).empty()
    feed = ConversionFeed(position.arrays) if conversions else None
    source = KafkaSource(kafka, join, feed, topics, empty, position, stop_at_end, stopping)
    return Handover(source, history, of_files, has_conversions=conversions is not None)


def _require_own_topic(key: str, topic: str, kafka: KafkaSettings, taken: Collection[str]) -> None:
    if topic in (*taken, kafka.dead_letter_topic):
        others = " and from [join] clicks_topic" * (len(taken) > 1)
        raise ConfigError(f"{key} must differ from [kafka] topic and dead_letter_topic{others}")
