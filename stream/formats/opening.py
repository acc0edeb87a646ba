"""Chooses the format of a topic's messages from the settings."""

from typing import Any, NamedTuple

from onnstream.model.encoding.encoder import Rejection
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import SPELLING
from onnstream.stream.formats.interface import Format, Messages, events_in
from onnstream.stream.formats.settings import FormatSettings
from onnstream.stream.formats.topics import BareFormat, FramedFormat, PlainFormat


class PlainEvents(NamedTuple):
    records: list[dict[str, Any]]  # with JSON's types only, whatever the format
    rejections: list[Rejection]


def open_format(
    settings: FormatSettings, limits: LimitSettings, topic: str | None = None, spelling: int = SPELLING
) -> Format:
    """`spelling` is that of the model. It can be pickled, and asks the registry nothing until it decodes."""
    if settings.schema_registry:
        return FramedFormat(settings, limits, spelling, topic)
    return BareFormat(settings, limits, spelling, topic) if settings.schema_file else PlainFormat(limits)


def plain_events(
    messages: Messages,
    settings: FormatSettings,
    limits: LimitSettings,
    topic: str | None = None,
    spelling: int = SPELLING,
) -> PlainEvents:
    """For looking at a sample. Learning goes through `open_format`."""
    rejections: list[Rejection] = []
    events = events_in(messages, range(len(messages)), open_format(settings, limits, topic, spelling), rejections)
    return PlainEvents([record for record, _, _ in events], rejections)
