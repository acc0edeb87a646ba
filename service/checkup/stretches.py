"""Reads the IDs and times of the latest feedback, and of the events that it may name, within a bounded effort."""

import time
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np
from kafka import TopicPartition, errors

from onnstream.model.errors import Failure
from onnstream.stream.formats.interface import encode_messages
from onnstream.stream.ids import id_keys
from onnstream.stream.kafka.chunks import ChunkEncoder
from onnstream.stream.kafka.cluster import Cluster
from onnstream.stream.kafka.consumer import Consumer, Cursor
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.kafka.survey import Survey

FEWEST_EVENTS, MOST_EVENTS, MOST_FEEDBACK = 100_000, 1_000_000, 200_000
JUDGED = 2000  # of the latest clicks or conversions
_SECONDS = 20  # for each topic
_LOOK_BACK_SECONDS = 86_400


class Stretch(NamedTuple):
    ids: np.ndarray
    keys: np.ndarray
    times: np.ndarray
    stamps: np.ndarray  # Kafka's timestamps
    start: float  # from this time on, no partition has an event that was left unread
    end: float
    is_whole: bool  # it is all that the topic has ever held


class Stretches:
    def __init__(self, kafka: KafkaSettings, encoders: Mapping[str, ChunkEncoder]) -> None:
        self._kafka, self._encoders = kafka, encoders

    def read(self, topic: str, window_seconds: float) -> tuple[Stretch, Stretch]:
        """The events, and the feedback on `topic`.

        Where the events that the latest feedback may name are too many, older ones are read, whose feedback has come.
        """
        feedback = self._read(topic, MOST_FEEDBACK, MOST_FEEDBACK)
        if not len(stamps := np.sort(feedback.stamps)):
            return self._read(self._kafka.topic, FEWEST_EVENTS, FEWEST_EVENTS), feedback
        settled = stamps[-1] - min(window_seconds, _LOOK_BACK_SECONDS)
        since = stamps[-JUDGED:][0] - window_seconds, settled if feedback.is_whole else max(settled, stamps[0])
        return self._read(self._kafka.topic, FEWEST_EVENTS, MOST_EVENTS, since), feedback

    def _read(self, topic: str, fewest: int, most: int, since: tuple[float, ...] = ()) -> Stretch:
        """`since` has the Kafka timestamps from which to read if that fits, and from which to read in any case."""
        with closing(Cluster(self._kafka)) as cluster:
            survey = Survey(cluster)
            spans = {n: span for n, span in survey.extents([topic])[topic].spans.items() if span.first < span.end}
            ends = {number: span.end for number, span in spans.items()}
            wanted, needed = [survey.offsets_at(topic, spans, stamp) for stamp in since] or (ends, ends)
        total, ranges = sum(span.end - span.first for span in spans.values()), {}
        for number, (first, end, *_) in spans.items():
            least, room = (-(-count * (end - first) // total) for count in (fewest, most))
            start = max(first, min(end - least, needed[number], max(wanted[number], end - room)))
            ranges[TopicPartition(topic, number)] = range(start, min(end, start + room))
        parts, reached = self._fetch(topic, ranges) if ranges else ({}, {})

        starts, stops = [], []
        for partition, (_, times, _) in parts.items():
            if len(times) and ranges[partition].start > 0:
                starts.append(np.median(times[:5]))
            if len(times) and reached[partition] < ends[partition.partition]:
                stops.append(np.median(times[-5:]))
        nothing = np.empty(0, object), np.empty(0), np.empty(0)
        ids, times, stamps = map(np.concatenate, zip(nothing, *parts.values(), strict=True))
        # Quantiles and medians, since a few times may be strays.
        first, last = np.quantile(times, [0.002, 0.998], method="nearest") if len(times) else (0, 0)
        is_whole = not starts and not stops and len(parts) == len(ranges)
        return Stretch(ids, id_keys(ids), times, stamps, max([first, *starts]), min([last, *stops]), is_whole)

    def _fetch(
        self, topic: str, ranges: Mapping[TopicPartition, range]
    ) -> tuple[dict[TopicPartition, list[np.ndarray]], dict[TopicPartition, int]]:
        """Each partition's IDs, times and timestamps, and the offset that was reached."""
        reading, deadline = self._encoders[topic], time.monotonic() + _SECONDS
        pieces: dict[TopicPartition, list[tuple[np.ndarray, ...]]] = {}
        with closing(Consumer(self._kafka, {p: Cursor(offsets.start) for p, offsets in ranges.items()})) as consumer:
            positions, room = consumer.positions, 2 * MOST_EVENTS  # a message may be an array of events
            while room > 0 and time.monotonic() < deadline:
                if not (unread := [p for p in ranges if positions[p] < ranges[p].stop]):
                    break
                try:
                    polled = consumer.poll(unread)
                except errors.KafkaError as error:
                    raise Failure(f'Cannot read the topic "{topic}" ({error}). Check the Kafka user\'s ACLs') from None
                for partition, fetched in polled.items():
                    _, stamps, values = fetched.split_at(ranges[partition].stop)[0]
                    if values:
                        batch, origins, *_ = encode_messages(values, reading.message_format, reading.encoder, stamps)
                        assert batch.join_ids is not None
                        named = batch.join_ids != ""
                        piece = batch.join_ids[named], batch.times[named], stamps[origins][named]
                        pieces.setdefault(partition, []).append(piece)
                        room -= len(batch)
        parts = {partition: list(map(np.concatenate, zip(*each, strict=True))) for partition, each in pieces.items()}
        return parts, {partition: min(positions[partition], offsets.stop) for partition, offsets in ranges.items()}
