"""Reads a request for scores, or a batch of requests, from JSON and within the limits."""

import re
from typing import Literal, NamedTuple, NoReturn

import msgspec
import numpy as np
from msgspec import Raw

from onnstream.model.batch import Candidates
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.json import syntax, tokens
from onnstream.model.encoding.json.routes import Scanned
from onnstream.model.encoding.reader import ColumnReader
from onnstream.model.encoding.request import Requests, read_requests
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.model.errors import Failure

_SHAPE = 'A request is {"features": {...}, "candidates": [{...}, ...]}'
_BATCH_SHAPE = 'A batch is {"requests": [{"features": {...}, "candidates": [...]}, ...]}'
_BATCH_LEVELS = 2  # around each request
_BARE_WORD = re.compile(rb"-?Infinity|NaN")


class BadQuery(Failure):
    """Its message names the place and the cause."""

    def __init__(self, kind: Literal["not_json", "too_large", "invalid"], detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class Query(NamedTuple):
    """A body that is valid and within the limits. Each request's `features` is an event, and so is each candidate."""

    json: bytes
    events: np.ndarray  # int64 [events, 2]: their bounds in json
    scanned: Scanned
    requests: Requests

    def candidates(self, encoder: Encoder, now: float) -> Candidates:
        """The rows to score. `now` stands in for a time that a request leaves out."""
        try:
            return read_requests(encoder, self.json, self.events, self.scanned.spans, now, self.requests)
        except BadValue as bad:
            raise BadQuery("invalid", bad.detail) from None


class _Envelope(msgspec.Struct, forbid_unknown_fields=True):
    features: Raw = Raw(b"{}")
    candidates: Raw = Raw()


class _AnyObject(msgspec.Struct, gc=False):
    pass


class _TypedEnvelope(msgspec.Struct, forbid_unknown_fields=True):
    """Only for the words in which it refuses a wrong type."""

    features: _AnyObject = msgspec.field(default_factory=_AnyObject)
    candidates: list[_AnyObject] = []


class _BatchEnvelope(msgspec.Struct, forbid_unknown_fields=True):
    requests: Raw


class _TypedBatch(msgspec.Struct, forbid_unknown_fields=True):
    requests: list[_TypedEnvelope]


_open_envelope = msgspec.json.Decoder(_Envelope).decode
_open_envelopes = msgspec.json.Decoder(list[_Envelope]).decode
_open_batch_envelope = msgspec.json.Decoder(_BatchEnvelope).decode


def parse_query(body: bytes, reader: ColumnReader, limits: LimitSettings, *, is_batch: bool = False) -> Query:
    if tokens.nesting_depth(body) > limits.nesting + _BATCH_LEVELS * is_batch:
        raise BadQuery("invalid", f"the body is nested too deep: [limits] nesting allows {limits.nesting} levels")
    try:
        envelopes = _open_batch(body, limits) if is_batch else [_open_envelope(body)]
        body.decode()
    except ValueError:
        _refuse(body, limits, is_batch)
    pieces = [piece for envelope in envelopes for piece in (envelope.features, envelope.candidates)]
    json = b"".join([*pieces, tokens.PADDING])
    data = tokens.buffer_of(json)
    events = np.empty((len(envelopes) + min(limits.candidates, len(json) // 3), 2), np.int64)
    starts, has_candidates, at, rows = [0], [bool(len(piece)) for piece in pieces[1::2]], 0, 0
    for context, candidates in zip(pieces[::2], pieces[1::2], strict=True):
        context_end, count = at + len(context), 0
        events[starts[-1]] = at, context_end
        if len(candidates) and json[context_end] == tokens.OPEN_LIST:
            count, _ = tokens.find_containers(data, context_end, tokens.OPEN_OBJECT, events[starts[-1] + 1 :])
        if count < 0 or json[at] != tokens.OPEN_OBJECT or (len(candidates) and json[context_end] != tokens.OPEN_LIST):
            _refuse(body, limits, is_batch)
        if (rows := rows + max(count, 1)) > limits.candidates:
            found = f"{rows} or more in the batch" if is_batch else rows
            raise BadQuery(
                "invalid", f"candidates: there are {found}, and [limits] candidates allows {limits.candidates}"
            )
        starts.append(starts[-1] + 1 + count)
        at = context_end + len(candidates)
    events, requests = events[: starts[-1]], Requests(starts, has_candidates, is_batch)
    scanned = reader.routes.scan(data, events[:, 0].copy(), len(json), with_strangers=True)
    query = Query(json, events, scanned, requests)
    if len(json) > min(limits.event_bytes, 5 * limits.fields):  # a key and its value take five bytes or more
        _check_events(query, limits)
    return query


def _open_batch(body: bytes, limits: LimitSettings) -> list[_Envelope]:
    """The requests are counted before any gets an object of its own."""
    requests = _open_batch_envelope(body).requests
    data, none = tokens.buffer_of(b"".join([requests, tokens.PADDING])), np.empty((0, 2), np.int64)
    count = tokens.find_containers(data, 0, tokens.OPEN_OBJECT, none)[0] if data[0] == tokens.OPEN_LIST else 0
    if count > limits.candidates:
        raise BadQuery("invalid", f"requests: there are {count}, and [limits] candidates allows {limits.candidates}")
    return _open_envelopes(requests)


def _check_events(query: Query, limits: LimitSettings) -> None:
    """Repeated keys, spaces and escapes don't count, so an event that seems to be past a limit is decoded."""
    json, events, top_keys, place_of = query.json, query.events, query.scanned.top_keys, query.requests.place_of
    for index in ((top_keys > limits.fields) | (events[:, 1] - events[:, 0] > limits.event_bytes)).nonzero()[0]:
        event = syntax.decode(json[events[index, 0] : events[index, 1]])
        if len(event) > limits.fields:
            raise BadQuery(
                "invalid", f"{place_of(index)}: {len(event)} fields, and [limits] fields allows {limits.fields}"
            )
        if (size := len(msgspec.json.encode(event))) > limits.event_bytes:
            raise BadQuery(
                "too_large", f"{place_of(index)}: {size} bytes, and [limits] event_bytes allows {limits.event_bytes}"
            )


def _refuse(body: bytes, limits: LimitSettings, is_batch: bool) -> NoReturn:
    """Says why a body is not a request."""
    if bare_word := find_bare_word(body, limits):
        raise BadQuery("invalid", bare_word)
    try:
        msgspec.json.decode(body, type=_TypedBatch if is_batch else _TypedEnvelope)
    except msgspec.ValidationError as error:
        raise BadQuery("invalid", f"{str(error).replace('`$.', '`')}. {_BATCH_SHAPE if is_batch else _SHAPE}") from None
    except msgspec.DecodeError as error:
        raise BadQuery("not_json", f"the body is not JSON: {error}") from None
    except UnicodeDecodeError:
        pass
    raise BadQuery("not_json", "the body holds text that is not UTF-8")


def find_bare_word(body: bytes, limits: LimitSettings) -> str | None:
    """msgspec refuses NaN and Infinity without naming their key."""
    trail = np.empty((limits.nesting + _BATCH_LEVELS, 3), np.int64)
    at, depth = tokens.find_bare_word(body, trail)
    if at < 0 or not (word := _BARE_WORD.match(body, at - (body[at - 1 : at] == b"-"))):
        return None
    place = "".join(
        f"[{index}]" if index >= 0 else f".{body[start:end].strip()[1:-1].decode(errors='replace')}"
        for index, start, end in trail[:depth].tolist()
    )
    return f"{place.removeprefix('.') or 'the body'}: {word[0].decode()} is not a finite number"
