"""The body of POST /predict: its schema, and how it is read within the limits."""

import re
from typing import Any, NamedTuple, NoReturn

import msgspec
import numpy as np
from fastapi import Request
from msgspec import Raw
from starlette.requests import ClientDisconnect

from model.encoding.json import syntax, tokens
from model.encoding.json.routes import Scanned
from model.encoding.reader import ColumnReader
from model.encoding.request import place_of
from model.encoding.settings import LimitSettings
from service.http.refusal import Refusal

_SHAPE = 'A request is {"features": {...}, "candidates": [{...}, ...]}'
_BARE_WORD = re.compile(rb"-?Infinity|NaN")


class Query(NamedTuple):
    """A body that is valid and within the limits. Its first event is `features`, and the others are the candidates."""

    json: bytes
    events: np.ndarray  # int64 [events, 2]: their bounds in json
    scanned: Scanned
    has_candidates: bool


class _Envelope(msgspec.Struct, forbid_unknown_fields=True):
    features: Raw = Raw(b"{}")
    candidates: Raw = Raw()


class _AnyObject(msgspec.Struct, gc=False):
    pass


class _TypedEnvelope(msgspec.Struct, forbid_unknown_fields=True):
    """Only for the words in which it refuses a wrong type."""

    features: _AnyObject = msgspec.field(default_factory=_AnyObject)
    candidates: list[_AnyObject] = []


_open_envelope = msgspec.json.Decoder(_Envelope).decode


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


def parse_query(body: bytes, reader: ColumnReader, limits: LimitSettings) -> Query:
    if tokens.nesting_depth(body) > limits.nesting:
        raise Refusal(422, f"the body is nested too deep: [limits] nesting allows {limits.nesting} levels")
    try:
        envelope = _open_envelope(body)
        body.decode()
    except ValueError:
        _refuse(body, limits)
    context_end = len(envelope.features)
    json = b"".join([envelope.features, envelope.candidates or b"[]", tokens.PADDING])
    if json[0] != tokens.OPEN_OBJECT or json[context_end] != tokens.OPEN_LIST:
        _refuse(body, limits)

    data = tokens.buffer_of(json)
    events = np.empty((1 + min(limits.candidates, len(envelope.candidates) // 3), 2), np.int64)
    events[0] = 0, context_end
    count, _ = tokens.find_containers(data, context_end, tokens.OPEN_OBJECT, events[1:])
    if count < 0:
        _refuse(body, limits)
    if count > limits.candidates:
        raise Refusal(422, f"candidates: there are {count}, and [limits] candidates allows {limits.candidates}")
    events = events[: 1 + count]
    scanned = reader.routes.scan(data, events[:, 0].copy(), len(json), with_strangers=True)
    if len(json) > min(limits.event_bytes, 5 * limits.fields):  # a key and its value take five bytes or more
        _check_events(json, events, scanned.top_keys, limits)
    return Query(json, events, scanned, has_candidates=bool(len(envelope.candidates)))


def _check_body_size(size: int, limits: LimitSettings) -> None:
    if size > limits.request_bytes:
        raise Refusal(413, f"the body is too large: [limits] request_bytes allows {limits.request_bytes} bytes")


def _check_events(json: bytes, events: np.ndarray, top_keys: np.ndarray, limits: LimitSettings) -> None:
    """Repeated keys, spaces and escapes don't count, so an event that seems to be past a limit is decoded."""
    for index in ((top_keys > limits.fields) | (events[:, 1] - events[:, 0] > limits.event_bytes)).nonzero()[0]:
        event = syntax.decode(json[events[index, 0] : events[index, 1]])
        if len(event) > limits.fields:
            raise Refusal(422, f"{place_of(index)}: {len(event)} fields, and [limits] fields allows {limits.fields}")
        if (size := len(msgspec.json.encode(event))) > limits.event_bytes:
            raise Refusal(413, f"{place_of(index)}: {size} bytes, and [limits] event_bytes allows {limits.event_bytes}")


def _refuse(body: bytes, limits: LimitSettings) -> NoReturn:
    """Says why a body is not a request."""
    if bare_word := find_bare_word(body, limits):
        raise Refusal(422, bare_word)
    try:
        msgspec.json.decode(body, type=_TypedEnvelope)
    except msgspec.ValidationError as error:
        raise Refusal(422, f"{str(error).replace('`$.', '`')}. {_SHAPE}") from None
    except msgspec.DecodeError as error:
        raise Refusal(400, f"the body is not JSON: {error}") from None
    except UnicodeDecodeError:
        pass
    raise Refusal(400, "the body holds text that is not UTF-8")


def find_bare_word(body: bytes, limits: LimitSettings) -> str | None:
    """msgspec refuses NaN and Infinity without naming their key."""
    trail = np.empty((limits.nesting, 3), np.int64)
    at, depth = tokens.find_bare_word(body, trail)
    if at < 0 or not (word := _BARE_WORD.match(body, at - (body[at - 1 : at] == b"-"))):
        return None
    place = "".join(
        f"[{index}]" if index >= 0 else f".{body[start:end].strip()[1:-1].decode(errors='replace')}"
        for index, start, end in trail[:depth].tolist()
    )
    return f"{place.removeprefix('.') or 'the body'}: {word[0].decode()} is not a finite number"
