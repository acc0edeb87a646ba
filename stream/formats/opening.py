"""Chooses the format of a topic's messages from the settings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from model.encoding.encoder import Rejection, not_an_object
from model.encoding.settings import LimitSettings
from model.encoding.values import BadValue
from stream.formats.interface import Format
from stream.formats.json import JsonFormat
from stream.formats.settings import FormatSettings


class PlainEvents(NamedTuple):
    records: list[dict[str, Any]]  # with JSON's types only, whatever the format
    rejections: list[Rejection]


def open_format(settings: FormatSettings, limits: LimitSettings) -> Format:
    """It can be pickled, and asks the registry nothing until it decodes."""
    return JsonFormat(limits)


def plain_events(messages: Sequence[bytes | None], settings: FormatSettings, limits: LimitSettings) -> PlainEvents:
    """For looking at a sample. Learning goes through `open_format`."""
    found = PlainEvents([], [])
    for origin, message in enumerate(messages):
        try:
            decoded = JsonFormat(limits)._parse(message)
        except BadValue as bad:
            found.rejections.append(Rejection(origin, 0, bad.reason, bad.detail))
            continue
        for item, record in enumerate(decoded if isinstance(decoded, list) else [decoded]):
            if isinstance(record, dict):
                found.records.append(record)
            else:
                found.rejections.append(not_an_object(origin, item, record))
    return found
