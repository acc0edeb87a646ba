"""The body of POST /predict: its schema, and how it is read within the limits."""

import json
import math
import sys
from collections.abc import Iterator
from typing import Any

import msgspec
from fastapi import Request
from msgspec import UNSET, UnsetType
from starlette.requests import ClientDisconnect

from model.encoding.settings import LimitSettings
from model.encoding.text import nesting_depth
from service.http.refusal import Refusal

Event = dict[str, Any]

_SHAPE = 'A request is {"features": {...}, "candidates": [{...}, ...]}'


class Query(msgspec.Struct, forbid_unknown_fields=True):
    features: Event = {}
    candidates: list[Event] | UnsetType = UNSET

    @property
    def events(self) -> list[Event]:
        return [self.features, *(self.candidates or ())]


_decode = msgspec.json.Decoder(Query).decode


def query_schema(limits: LimitSettings) -> dict[str, Any]:
    event = {"type": "object", "maxProperties": limits.fields}
    return {
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "features": event | {"description": "Values by field name, shared by all the candidates."},
            "candidates": {
                "type": "array",
                "items": event,
                "maxItems": limits.candidates,
                "description": "Each is laid over `features`, field by field. Leave it out to score `features` alone.",
            },
        },
        "examples": [{"features": {"site_id": "a91"}, "candidates": [{"ad": 1}, {"ad": 2}]}],
    }


async def read_body(request: Request, limits: LimitSettings) -> bytes:
    """Stops at the limit, and reads nothing of a body that declares a size past it."""
    _check_body_size(int(request.headers.get("content-length", 0)), limits)
    pieces, size = [], 0
    try:
        async for piece in request.stream():
            size += len(piece)
            _check_body_size(size, limits)
            pieces.append(piece)
    except ClientDisconnect:
        raise Refusal(400, "the connection closed before the body ended") from None
    return b"".join(pieces)


def parse_query(body: bytes, limits: LimitSettings) -> Query:
    if nesting_depth(body) > limits.nesting:
        raise Refusal(422, f"the body is nested too deep: [limits] nesting allows {limits.nesting} levels")
    try:
        query = _decode(body)
    except msgspec.ValidationError as error:
        raise Refusal(422, _find_bad_number(body) or f"{str(error).replace('`$.', '`')}. {_SHAPE}") from None
    except UnicodeDecodeError:
        raise Refusal(400, "the body holds text that is not UTF-8") from None
    except msgspec.DecodeError as error:
        if bad_number := _find_bad_number(body):
            raise Refusal(422, bad_number) from None
        raise Refusal(400, f"the body is not JSON: {error}") from None
    _check_events(query.events, len(body), limits)
    return query


def _check_body_size(size: int, limits: LimitSettings) -> None:
    if size > limits.request_bytes:
        raise Refusal(413, f"the body is too large: [limits] request_bytes allows {limits.request_bytes} bytes")


def _check_events(events: list[Event], body_bytes: int, limits: LimitSettings) -> None:
    if (count := len(events) - 1) > limits.candidates:
        raise Refusal(422, f"candidates: there are {count}, and [limits] candidates allows {limits.candidates}")
    if max(map(len, events)) <= limits.fields and body_bytes <= limits.event_bytes:
        return
    for index, event in enumerate(events):
        place = f"candidates[{index - 1}]" if index else "features"
        if len(event) > limits.fields:
            raise Refusal(422, f"{place}: {len(event)} fields, and [limits] fields allows {limits.fields}")
        if (size := len(msgspec.json.encode(event))) > limits.event_bytes:
            raise Refusal(413, f"{place}: {size} bytes, and [limits] event_bytes allows {limits.event_bytes}")


def _find_bad_number(body: bytes) -> str | None:
    """msgspec refuses NaN and outsize numbers without naming their key, so the lenient parser looks for it."""
    try:
        document = json.loads(body, parse_int=lambda digits: 0 if _fits(digits) else digits.encode())
    except (ValueError, RecursionError):
        return None
    return next(_bad_numbers(document, ""), None)


def _fits(digits: str) -> bool:
    return len(digits) <= sys.int_info.default_max_str_digits


def _bad_numbers(value: object, place: str) -> Iterator[str]:
    match value:
        case dict():
            for key, member in value.items():
                yield from _bad_numbers(member, f"{place}.{key}" if place else key)
        case list():
            for index, member in enumerate(value):
                yield from _bad_numbers(member, f"{place}[{index}]")
        case float() if not math.isfinite(value):
            yield f"{place or 'the body'}: {json.dumps(value)} is not a finite number"
        case bytes():
            yield f"{place or 'the body'}: an integer of {len(value)} digits must be sent as text"
