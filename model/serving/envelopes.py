"""What stands around the events of a body: the keys of a request or a batch, and why a body is neither."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np
from msgspec import UNSET, Raw, UnsetType

from onnstream.model.encoding.json import tokens
from onnstream.model.encoding.json.outline import outline
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.errors import Failure

_BATCH_SHAPE = 'A batch is {"requests": [{"features": {...}, "candidates": [...]}, ...]}'
_REPEATED = "has a key twice, so one of the values would be lost: give each key once"
_BATCH_LEVELS = 2  # around each request
_BARE_WORD = re.compile(rb"-?Infinity|NaN")
_NO_MEMBERS = np.empty((0, 4), np.int64)
_NULL, _EMPTY_OBJECT, _ABSENT = Raw(b"null"), Raw(b"{}"), Raw()


class BadQuery(Failure):
    """Its message names the place and the cause."""

    def __init__(self, kind: Literal["not_json", "too_large", "invalid", "unavailable"], detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class Envelope(msgspec.Struct, forbid_unknown_fields=True):
    """One request. Once it is opened, `features` is an object, and `candidates` is a list or has no bytes."""

    shape: ClassVar[str] = 'A request is {"features": {...}, "candidates": [{...}, ...]}'

    features: Raw = _ABSENT
    candidates: Raw = _ABSENT
    name: str | UnsetType | None = UNSET  # UNSET means what null does, and tells how many keys were given


class PredictEnvelope(Envelope):
    spread: bool | UnsetType | None = UNSET


class ChooseEnvelope(Envelope):
    shape = 'A request is {"features": {...}, "candidates": [{...}, ...], "values": [1.5, ...], "seed": "text"}'

    values: list[Annotated[float, msgspec.Meta(ge=0)]] | UnsetType | None = UNSET
    seed: str | int | UnsetType | None = UNSET


@dataclass(slots=True)
class Faults:
    """Where a bad request is reported. Others go on beside it only if `is_partial`."""

    is_batch: bool = False
    is_partial: bool = False
    numbers: Sequence[int] = ()  # where these are only some of a batch's requests: the place of each
    by_request: dict[int, BadQuery] = field(default_factory=dict)

    @property
    def is_gathered(self) -> bool:
        """Whether each request came by itself, and so has the limits, scores and errors that it would have alone."""
        return self.is_partial and not self.is_batch

    def add(self, number: int, bad: BadQuery) -> None:
        if not self.is_partial:
            advice = '. With "partial": true, a batch\'s other requests are scored' * self.is_batch
            raise BadQuery(bad.kind, f"{bad}{advice}") from None
        if number not in self.by_request:
            self.by_request[number] = BadQuery(bad.kind, str(bad))  # with no traceback, which would keep the body alive

    def place_of(self, number: int) -> str:
        return f"requests[{self.numbers[number] if self.numbers else number}]" * self.is_batch


class _AnyObject(msgspec.Struct, gc=False):
    pass


class _Batch(msgspec.Struct, forbid_unknown_fields=True):
    requests: list[_AnyObject] | None
    partial: bool | UnsetType | None = UNSET


_KINDS = Envelope, PredictEnvelope, ChooseEnvelope
_DECODERS = {kind: msgspec.json.Decoder(kind).decode for kind in _KINDS}
# Only for the words in which they refuse a wrong type.
_EVENT_TYPES = [("features", _AnyObject | None, None), ("candidates", list[_AnyObject | None] | None, None)]
_TYPED = {kind: msgspec.defstruct("Typed", _EVENT_TYPES, bases=(kind,)) for kind in _KINDS}
_decode_batch = msgspec.json.Decoder(_Batch).decode


def open_request(body: bytes, limits: LimitSettings, kind: type[Envelope] = Envelope) -> Envelope:
    levels, keys, _ = outline(body, _NO_MEMBERS)
    return _open(body, kind, levels, keys, limits, "")


def open_batch(body: bytes, limits: LimitSettings, kind: type[Envelope] = Envelope) -> tuple[list[Envelope], Faults]:
    """Each request is judged apart, so that it can fail alone even where it is not JSON."""
    members = np.empty((min(limits.candidates, len(body)), 4), np.int64)
    levels, keys, count = outline(body, members)
    if count > limits.candidates:
        raise BadQuery("invalid", f"requests: there are {count}, and [limits] candidates allows {limits.candidates}")
    found = members[:count].tolist()
    first, last = (found[0][0], found[-1][1]) if found else (0, 0)
    try:
        batch = _decode_batch(body[:first] + body[last:])
    except (ValueError, RecursionError):
        too_deep = levels > limits.nesting + _BATCH_LEVELS
        raise (_too_deep(limits, "") if too_deep else _why_not(body, _Batch, _BATCH_SHAPE, limits, "")) from None
    if keys > 1 + (batch.partial is not UNSET):
        raise BadQuery("invalid", f"the body {_REPEATED}")
    if count == 1 and not body[first:last].strip(b" \t\r\n"):
        found = []
    envelopes, faults = [], Faults(is_batch=True, is_partial=batch.partial is True)
    for number, (start, end, levels, keys) in enumerate(found):
        try:
            envelopes.append(_open(body[start:end], kind, levels, keys, limits, f"requests[{number}]"))
        except BadQuery as bad:
            faults.add(number, bad)
            envelopes.append(kind(_EMPTY_OBJECT, Raw(b"[]")))  # keeps its place, and has no rows
    return envelopes, faults


def _open(text: bytes, kind: type[Envelope], levels: int, keys: int, limits: LimitSettings, place: str) -> Envelope:
    if levels > limits.nesting:
        raise _too_deep(limits, place)
    try:
        envelope = _DECODERS[kind](text)
        text.decode()
    except ValueError:
        raise why_not_a_request(text, kind, limits, place) from None
    features, candidates = envelope.features, envelope.candidates
    if other_keys := keys - (features is not _ABSENT) - (candidates is not _ABSENT):
        others = msgspec.structs.astuple(envelope)[2:]
        if other_keys > len(others) - others.count(UNSET):
            raise BadQuery("invalid", f"{place or 'the body'} {_REPEATED}")
    if features is _ABSENT or features == _NULL:
        envelope.features = _EMPTY_OBJECT
    elif memoryview(features)[0] != tokens.OPEN_OBJECT:
        raise why_not_a_request(text, kind, limits, place)
    if candidates == _NULL:
        envelope.candidates = _ABSENT
    elif candidates is not _ABSENT and memoryview(candidates)[0] != tokens.OPEN_LIST:
        raise why_not_a_request(text, kind, limits, place)
    return envelope


def _too_deep(limits: LimitSettings, place: str) -> BadQuery:
    allowed = f"[limits] nesting allows {limits.nesting} levels"
    return BadQuery("invalid", f"{place or 'the body'} is nested too deep: {allowed}")


def why_not_a_request(text: bytes, kind: type[Envelope], limits: LimitSettings, place: str) -> BadQuery:
    """`place` is the request's own in a batch, and otherwise empty."""
    return _why_not(text, _TYPED[kind], _BATCH_SHAPE if place else kind.shape, limits, place)


def _why_not(text: bytes, wanted: type, shape: str, limits: LimitSettings, place: str) -> BadQuery:
    if bare_word := find_bare_word(text, limits, place):
        return BadQuery("invalid", bare_word)
    try:
        msgspec.json.decode(text, type=wanted)
    except msgspec.ValidationError as error:
        cause, is_within, path = str(error).rpartition(" - at `$")
        cause, where = (cause, f"{place}{path[:-1]}".removeprefix(".")) if is_within else (path, place)
        return BadQuery("invalid", f"{cause} - at `{where}`. {shape}" if where else f"{cause}. {shape}")
    except msgspec.DecodeError as error:
        return BadQuery("not_json", f"{place or 'the body'} is not JSON: {error}")
    except UnicodeDecodeError:
        pass
    return BadQuery("not_json", f"{place or 'the body'} holds text that is not UTF-8")


def find_bare_word(text: bytes, limits: LimitSettings, place: str = "") -> str | None:
    """msgspec refuses NaN and Infinity without naming their key."""
    trail = np.empty((limits.nesting + _BATCH_LEVELS, 3), np.int64)
    at, depth = tokens.find_bare_word(text, trail)
    if at < 0 or not (word := _BARE_WORD.match(text, at - (text[at - 1 : at] == b"-"))):
        return None
    place += "".join(
        f"[{index}]" if index >= 0 else f".{text[start:end].strip()[1:-1].decode(errors='replace')}"
        for index, start, end in trail[:depth].tolist()
    )
    return f"{place.removeprefix('.') or 'the body'}: {word[0].decode()} is not a finite number"
