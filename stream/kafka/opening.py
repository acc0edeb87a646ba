"""Puts the source together from the configuration and a checkpoint's position."""

import math
import threading
from collections.abc import Mapping
from typing import Any

from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.state import State
from onnstream.stream.history import History
from onnstream.stream.kafka.conversions import ConversionFeed
from onnstream.stream.kafka.encoders import open_encoders
from onnstream.stream.kafka.handover import Handover, taught_by_files
from onnstream.stream.kafka.settings import ConversionSettings, JoinSettings, KafkaSettings
from onnstream.stream.kafka.source import KafkaSource
from onnstream.stream.kafka.topics import Topic
from onnstream.stream.source import Source


def open_source(
    kafka: KafkaSettings,
    join: JoinSettings | None,
    features: FeatureSettings,
    limits: LimitSettings,
    *,
    conversions: ConversionSettings | None = None,
    carried: tuple[str, ...] = (),
    position: State | None,
    read_before: Mapping[str, Any] | None = None,
    stop_at_end: bool,
    stopping: threading.Event,
) -> Source:
    """Connects at the first read.

    `read_before` has the values of a later position, from which `accept` has sent the learner back.
    """
    history = History.of(position, features.fields)
    of_files, position = taught_by_files(history, kafka), history.rest
    files_end = of_files.last if of_files.last > -math.inf and not history.has_offsets else None
    if position.values["kind"] != "kafka":
        position = State({"kind": "kafka", "topics": {}, "rejected": history.rejected})
    encoders = open_encoders(kafka, join, conversions, features, limits, carried)
    saved = position.values["topics"]
    # No fault of the conversions' topic may stop the learning of clicks.
    apart = (
        {conversions.topic: kafka.model_copy(update={"on_lost_offsets": "continue", "workers": 0})}
        if conversions
        else {}
    )
    topics = [Topic(name, each, apart.get(name, kafka), saved.get(name), files_end) for name, each in encoders.items()]
    for topic in topics:
        if later := (read_before or {}).get("topics", {}).get(topic.name):
            topic.read_again_until(later)
    empty = encoders[kafka.topic].encoder.empty()
    feed = ConversionFeed(apart[conversions.topic], topics[-1], position, stop_at_end) if conversions else None
    source = KafkaSource(kafka, join, feed, topics, empty, position, stop_at_end, stopping)
    return Handover(source, history, of_files)
