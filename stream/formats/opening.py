"""Chooses the format of a topic's messages from the settings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from onnstream.model.encoding.encoder import Rejection
from onnstream.model.encoding.settings import LimitSettings
from onnstream.stream.formats.json import JsonFormat
from onnstream.stream.formats.settings import FormatSettings
from onnstream.stream.formats.topics import BareFormat, FramedFormat, events_in


class PlainEvents(NamedTuple):
    records: list[dict[str, Any]]  # with JSON's types only, whatever the format
    rejections: list[Rejection]


def open_format(settings: FormatSettings, limits: LimitSettings) -> JsonFormat | FramedFormat | BareFormat:
    """It can be pickled, and asks the registry nothing until it decodes."""
    if settings.schema_registry:
        return FramedFormat(settings, limits)
    return BareFormat(settings, limits) if settings.schema_file else JsonFormat(limits)


def plain_events(messages: Sequence[bytes | None], settings: FormatSettings, limits: LimitSettings) -> PlainEvents:
    """For looking at a sample. Learning goes through `open_format`."""
    found, parse = PlainEvents([], []), open_format(settings, limits).parse
    for origin, message in enumerate(messages):
        for _, event in events_in(message, origin, parse):
            if isinstance(event, Rejection):
                found.rejections.append(event)
            else:
                found.records.append(event)
    return found
