"""Whether to wait for a schema that the registry does not give, or to reject the message that names it.

A registry says "not found" of a damaged ID, but also while it lags, and to a user who lacks a right. The messages tell
these apart: a real ID comes again and again.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import NamedTuple

from kafka import TopicPartition

from onnstream.stream.formats.catalog import SCHEMA_REASONS
from onnstream.stream.formats.frames import SchemaId, frame_of
from onnstream.stream.formats.registries.interface import RegistryDown
from onnstream.stream.kafka.chunks import Chunk
from onnstream.stream.kafka.records import Messages

NEARBY = 1000  # messages before and after one, in its partition
_STREAM = 10  # so many of those with its ID
_PATIENCE_SECONDS = 10
_HURRY_SECONDS = 100  # after waiting in vain, so that steady garbage takes at most a tenth of the learner's time

CHECK_THE_REGISTRY = (
    "Check that [kafka] schema_registry is the producers' registry, and that its user may read the schema"
)


class Unreadable(NamedTuple):
    offset: int
    schema_id: SchemaId
    reason: str
    detail: str


class Wait(NamedTuple):
    offset: int
    cause: RegistryDown


class _Patience(NamedTuple):
    offset: int
    sightings: int  # of its ID nearby. Each new one starts the wait again
    until: float


def unreadable_in(messages: Messages, chunk: Chunk) -> list[Unreadable]:
    """Those for which the registry gave no schema that can be used. `chunk` is what the messages were encoded to."""
    found = []
    for place, cause, detail, *_ in chunk.rejected:
        if cause.reason in SCHEMA_REASONS and (frame := frame_of(messages.value_at(place.offset))):
            found.append(Unreadable(place.offset, frame.schema_id, cause.reason, detail))
    return found


def last_readable(messages: Messages, chunk: Chunk) -> int:
    """Its offset, or -1."""
    rejected = {each.place.offset for each in chunk.rejected}
    return next((int(offset) for offset in messages.offsets[::-1] if offset not in rejected), -1)


class MissingSchemas:
    def __init__(self) -> None:
        self._readable_topics: set[str] = set()
        self._rejected: dict[TopicPartition, dict[int, SchemaId]] = {}  # lately, by offset
        self._patience: dict[TopicPartition, _Patience] = {}
        self._hurry_until = -math.inf

    def note_readable(self, topic: str) -> None:
        self._readable_topics.add(topic)

    def first_wait(
        self, partition: TopicPartition, due: Sequence[Unreadable], ahead: Sequence[Unreadable], readable_at: int
    ) -> Wait | None:
        """At the first of `due` that is not to be rejected now. `readable_at` is the last sound message in sight."""
        known = self._rejected.get(partition, {}).items()
        rejected = self._rejected[partition] = {at: each for at, each in known if at >= due[0].offset - NEARBY}
        offsets = _by_id(rejected | {each.offset: each.schema_id for each in (*due, *ahead)})
        last = [each for each in (*due, *ahead) if each.offset > readable_at]
        # Nothing vouches for these, unless they are as few and as unlike as strays are.
        are_last_strays = (
            partition.topic in self._readable_topics
            and len(last) < _STREAM
            and all(_sightings(offsets, each) == 1 for each in last)
        )
        for message in due:
            sightings, is_last = _sightings(offsets, message), message.offset > readable_at
            if sightings >= _STREAM or (is_last and not are_last_strays):
                return _wait(partition, message, _advice_for_a_stream(message))
            if self._is_patient(partition, message.offset, sightings, is_last):
                return _wait(partition, message, f"If it is a stray, it is rejected after {_PATIENCE_SECONDS} seconds")
            rejected[message.offset] = message.schema_id
        return None

    def _is_patient(self, partition: TopicPartition, offset: int, sightings: int, is_last: bool) -> bool:
        now, patience = monotonic(), self._patience.get(partition)
        if now < self._hurry_until and not is_last:
            return False
        if not patience or patience[:2] != (offset, sightings):
            patience = self._patience[partition] = _Patience(offset, sightings, now + _PATIENCE_SECONDS)
        if now >= patience.until:
            self._hurry_until = now + _HURRY_SECONDS
        return now < patience.until


def _by_id(ids: Mapping[int, SchemaId]) -> dict[SchemaId, list[int]]:
    offsets = defaultdict(list)
    for offset in sorted(ids):
        offsets[ids[offset]].append(offset)
    return offsets


def _sightings(offsets: Mapping[SchemaId, list[int]], message: Unreadable) -> int:
    same = offsets[message.schema_id]
    return bisect_right(same, message.offset + NEARBY) - bisect_left(same, message.offset - NEARBY)


def _advice_for_a_stream(message: Unreadable) -> str:
    mend = CHECK_THE_REGISTRY if message.reason == "unknown_schema" else "Mend the schema in the registry"
    return f'{mend}. To go on without such messages, set [kafka] on_missing_schema = "reject"'


def _wait(partition: TopicPartition, message: Unreadable, advice: str) -> Wait:
    where = f"{partition.topic}, partition {partition.partition}, offset {message.offset}"
    return Wait(message.offset, RegistryDown(f"{where} needs {message.detail.rstrip('.')}. {advice}"))
