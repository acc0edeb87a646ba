"""Chooses the format of a topic's messages from the settings."""

from typing import Any, NamedTuple

from onnstream.model.encoding.encoder import Rejection
from onnstream.model.encoding.reader import ColumnReader
from onnstream.model.encoding.settings import LimitSettings
from onnstream.stream.formats.interface import Format, Messages, events_in
from onnstream.stream.formats.schema import ProtobufRules
from onnstream.stream.formats.settings import FormatSettings
from onnstream.stream.formats.topics import BareFormat, FramedFormat, PlainFormat


class PlainEvents(NamedTuple):
    records: list[dict[str, Any]]  # with JSON's types only, whatever the format
    rejections: list[Rejection]


def open_format(
    settings: FormatSettings, limits: LimitSettings, topic: str | None = None, reader: ColumnReader | None = None
) -> Format:
    """With no `reader`, as a new model would have it. It can be pickled, and asks nothing until it decodes."""
    rules = _protobuf_rules(settings, reader)
    if settings.schema_registry:
        return FramedFormat(settings, limits, rules, topic)
    return BareFormat(settings, limits, rules, topic) if settings.schema_file else PlainFormat(limits)


def plain_events(
    messages: Messages,
    settings: FormatSettings,
    limits: LimitSettings,
    topic: str | None = None,
    reader: ColumnReader | None = None,
) -> PlainEvents:
    """For looking at a sample. Learning goes through `open_format`."""
    rejections: list[Rejection] = []
    events = events_in(messages, range(len(messages)), open_format(settings, limits, topic, reader), rejections)
    return PlainEvents([record for record, _, _ in events], rejections)


def _protobuf_rules(settings: FormatSettings, reader: ColumnReader | None) -> ProtobufRules:
    # A model of an earlier spelling knows OpenRTB's values by the keys that they had then.
    is_new = not reader or all(column.spelling >= 3 for column in reader.columns)
    knows_openrtb = is_new and settings.protobuf_numbers is not False
    return ProtobufRules(bool(settings.protobuf_numbers), knows_openrtb, reader.names if reader else ())
