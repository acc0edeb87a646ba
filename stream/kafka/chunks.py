"""Turns a partition's messages into encoded events that remember where they came from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder, Rejection
from onnstream.stream.formats.frames import Headed
from onnstream.stream.formats.interface import Format, encode_messages
from onnstream.stream.kafka.records import Messages
from onnstream.stream.source import Cause


class Place(NamedTuple):
    offset: int
    item: int = 0  # the index in a message that is an array


class Rejected(NamedTuple):
    place: Place
    cause: Cause
    detail: str
    milliseconds: int  # its Kafka timestamp
    message: bytes | None  # only where the encoder keeps them
    is_first: bool  # of those in its message
    headers: tuple[tuple[str, bytes], ...] = ()  # of a kept message, those that name its schema


@dataclass(frozen=True)
class Chunk:
    events: Batch
    places: np.ndarray  # int64 [events, 2]: offset and item
    rejected: list[Rejected]
    too_early: int  # events left out for their time

    @staticmethod
    def concat(chunks: Sequence["Chunk"]) -> "Chunk":
        if len(chunks) == 1:
            return chunks[0]
        return Chunk(
            Batch.concat([chunk.events for chunk in chunks]),
            np.concatenate([chunk.places for chunk in chunks]),
            [rejected for chunk in chunks for rejected in chunk.rejected],
            sum(chunk.too_early for chunk in chunks),
        )


@dataclass(frozen=True)
class ChunkEncoder:
    encoder: Encoder
    message_format: Format
    id_section: str = "join"  # that names the encoder's `join_id`, which no event may lack
    not_before: float = -math.inf  # earlier events are left out
    keeps_messages: bool = False  # the rejected ones, for dead letters

    def encode(self, messages: Messages) -> Chunk:
        events, origins, items, rejections = encode_messages(
            messages.values, self.message_format, self.encoder, messages.times, messages.offsets
        )
        kept = events.times >= self.not_before
        too_early = len(events) - int(kept.sum())
        if name := self.encoder.join_id:
            nameless = kept & (events.join_ids == "")
            kept &= ~nameless
            detail = f'"{name}" is missing, and [{self.id_section}] id needs it'
            lacking = zip(origins[nameless].tolist(), items[nameless].tolist(), strict=True)
            unnamed = (Rejection(*where, "bad_value", detail, name) for where in lacking)
            rejections = sorted([*rejections, *unnamed])

        kept_messages = {each.origin: messages.values[each.origin] for each in rejections if self.keeps_messages}
        rejected = [
            Rejected(
                Place(messages.offsets.item(origin), item),
                Cause(reason, field),
                detail,
                round(1000 * messages.times.item(origin)),
                bytes(message) if isinstance(message := kept_messages.get(origin), Headed) else message,
                is_first=index == 0 or rejections[index - 1].origin != origin,
                headers=tuple(message.headers.items()) if isinstance(message, Headed) else (),
            )
            for index, (origin, item, reason, detail, field) in enumerate(rejections)
        ]
        places = np.column_stack([messages.offsets[origins], items])
        if not kept.all():
            events, places = events[kept], places[kept]
        return Chunk(events, places, rejected, too_early)
