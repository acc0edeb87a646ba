"""Rejected events as they are printed. Each form escapes whatever a terminal could take for a command."""

import base64
import json
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from onnstream.model.encoding.paths import ABSENT
from onnstream.model.encoding.values import BadValue
from onnstream.service.config import Config
from onnstream.service.rejected.listing import Listed
from onnstream.service.stored import as_stored
from onnstream.stream.formats.interface import Format
from onnstream.stream.kafka.encoders import open_encoders
from onnstream.stream.kafka.rejected.rereading import Reread, Rereader
from onnstream.stream.status import spell_time

_SHOWN_CHARACTERS = 2000


class Shown(NamedTuple):
    reread: Reread
    event: Any  # as JSON would hold it, whatever the format; ABSENT where the message can't be decoded


def read_again(configured: Config, name: str | None, listed: Listed, offsets: range) -> Generator[Shown, None, None]:
    config = as_stored(configured, name)
    encoders = open_encoders(
        config.kafka, config.join, config.conversions, config.features, config.limits, config.monitor.fields
    )
    for name, saved in listed.position.values["topics"].items():
        if name in encoders and saved["not_before"] is not None:  # an earlier event was not rejected for lacking its ID
            encoders[name] = replace(encoders[name], not_before=saved["not_before"])
    with closing(Rereader(config.kafka, encoders, offsets).read(listed.entries)) as found:
        message, parsed = None, ABSENT
        for reread in found:
            if reread.message is not message:  # the events of an array share theirs
                encoder = encoders.get(reread.origin.topic) or encoders[config.kafka.topic]
                message, parsed = reread.message, _parse(reread.message, encoder.message_format)
            yield Shown(reread, _event_in(parsed, reread))


def as_text(shown: Shown) -> str:
    (origin, place, cause, detail, seconds, message), event = shown
    where = f"{origin.topic}, partition {origin.partition}, offset {place.offset}"
    where += f", item {place.item}" * bool(place.item)
    detail = detail or f"{cause.field}: " * bool(cause.field) + "this configuration finds no such fault in it"
    if event is ABSENT:
        body = (message or b"").decode(errors="backslashreplace")
    else:
        body = json.dumps(event, ensure_ascii=False)
    if len(body) > _SHOWN_CHARACTERS:
        body = f"{body[:_SHOWN_CHARACTERS]}... ({len(body):,} characters; --json gives them all)"
    return f"{where}, {spell_time(seconds)}: {cause.reason}: {_printable(detail)}\n  {_printable(body)}"


def as_json(shown: Shown) -> str:
    (origin, place, cause, detail, seconds, message), event = shown
    line = {"topic": origin.topic, "partition": origin.partition, "offset": place.offset, "item": place.item}
    line |= {"timestamp": seconds, "reason": cause.reason, "field": cause.field or None, "detail": detail}
    if event is not ABSENT:
        with suppress(ValueError):
            return json.dumps(line | {"event": event}, allow_nan=False)
        return json.dumps(line | {"text": json.dumps(event)})  # a bare NaN would spoil the line
    try:
        return json.dumps(line | {"text": message.decode() if message is not None else None})
    except UnicodeDecodeError:
        return json.dumps(line | {"base64": base64.b64encode(message or b"").decode()})


def as_event(shown: Shown) -> str | None:
    """None where there is no event to mend."""
    is_array = isinstance(shown.event, list) and _is_of_whole_message(shown.reread)
    return json.dumps(shown.event) if isinstance(shown.event, dict) or is_array else None


def _parse(message: bytes | None, message_format: Format) -> Any:
    try:
        return message_format.parse(message)
    except BadValue:
        return ABSENT


def _event_in(parsed: Any, reread: Reread) -> Any:
    """An array's good events were learned, and must not be sent again with the bad one."""
    if not isinstance(parsed, list) or _is_of_whole_message(reread):
        return parsed
    return parsed[reread.place.item] if reread.place.item < len(parsed) else ABSENT


def _is_of_whole_message(reread: Reread) -> bool:
    return not reread.cause.field and reread.cause.reason != "not_object"


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
