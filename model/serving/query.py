"""Reads a request for scores, or a batch of requests, from JSON and within the limits."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from onnstream.model.batch import Candidates
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.json import syntax, tokens
from onnstream.model.encoding.json.outline import find_candidates
from onnstream.model.encoding.json.routes import Scanned
from onnstream.model.encoding.reader import ColumnReader
from onnstream.model.encoding.request import Requests, lay_over_contexts
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.serving.envelopes import BadQuery, Envelope, Faults, open_request, why_not_a_request


class Query(NamedTuple):
    """A body that is valid and within the limits. Each request's `features` is an event, and so is each candidate."""

    json: bytes
    events: np.ndarray  # int64 [events, 2]: their bounds in json
    scanned: Scanned
    replaced: np.ndarray  # see Routes.none_replaced
    requests: Requests
    faults: Faults

    def candidates(self, encoder: Encoder, now: float) -> Candidates:
        """The rows to score, which leave out the requests in `faults`. It adds those with a bad value to them.

        `now` stands in for a time that a request leaves out.
        """
        reader, found = encoder.reader, self.scanned.spans
        cells = reader.read_spans(found, reader.json_values(self.json, self.events, found))
        for event, bad in cells.faults.items():
            self.faults.add(
                self.requests.number_of(event), BadQuery("invalid", f"{self.requests.place_of(event)}.{bad.detail}")
            )
        return lay_over_contexts(encoder, cells, self.replaced, now, self.requests, self.faults.by_request)

    def scans_of_those_with(self, keys: Sequence[bytes], reader: ColumnReader) -> Iterator[Scanned]:
        """What each request that has not failed would have as its `scanned`, were it alone.

        It leaves out those that surely hold none of the keys. With no keys, it leaves out none.
        """
        data, starts, ends = tokens.buffer_of(self.json), self.events[:, 0].copy(), self.events[:, 1]
        signs = [b"\\", *(b'"%s"' % key for key in keys)] if keys else [b""]
        for number, (first, last) in enumerate(pairwise(self.requests.starts)):
            text = self.json[starts.item(first) : ends.item(last - 1)]
            if number not in self.faults.by_request and any(sign in text for sign in signs):
                yield reader.routes.scan(data, starts[first:last], len(text), with_strangers=True)


def parse_query(body: bytes, reader: ColumnReader, limits: LimitSettings) -> Query:
    """Of one request."""
    return read_query([open_request(body, limits)], Faults(), reader, limits)


def read_query(
    envelopes: Sequence[Envelope], faults: Faults, reader: ColumnReader, limits: LimitSettings, other_rows: int = 0
) -> Query:
    """`other_rows` are those of the same batch that are read apart, which count towards its limit."""
    pieces = [piece for envelope in envelopes for piece in (envelope.features, envelope.candidates)]
    json = b"".join([*pieces, tokens.PADDING])
    data = tokens.buffer_of(json)
    events, requests = _find_events(data, envelopes, limits, faults, other_rows)
    replaced = reader.routes.none_replaced(len(events))
    scanned = reader.routes.scan(data, events[:, 0].copy(), len(json), with_strangers=True, replaced=replaced)
    query = Query(json, events, scanned, replaced, requests, faults)
    may_have_many_keys = len(json) > 5 * limits.fields  # a key and its value take five bytes or more
    if len(json) > limits.event_bytes or (may_have_many_keys and scanned.top_keys.max() > limits.fields):
        _check_events(query, limits)
    return query


def _find_events(
    data: np.ndarray, envelopes: Sequence[Envelope], limits: LimitSettings, faults: Faults, rows: int
) -> tuple[np.ndarray, Requests]:
    """`data` holds each envelope's two pieces, one after another."""
    most = limits.candidates * (len(envelopes) if faults.is_gathered else 1)
    events = np.empty((len(envelopes) + min(most, len(data) // 3), 2), np.int64)
    starts, has_candidates, at = [0], [], 0
    for number, envelope in enumerate(envelopes):
        context_end, list_size = at + len(envelope.features), len(envelope.candidates)
        events[starts[-1]] = at, context_end
        count = find_candidates(data, context_end, events[starts[-1] + 1 :]) if list_size else 0
        if not 0 <= count <= limits.candidates:
            faults.add(number, _why_not_candidates(envelope, count, limits, faults.place_of(number)))
            count = 0
        if (rows := rows + max(count, 1)) > most:
            allowed = f"[limits] candidates allows {limits.candidates}"
            raise BadQuery("invalid", f"candidates: there are {rows} or more in the batch, and {allowed}")
        starts.append(starts[-1] + 1 + count)
        has_candidates.append(list_size > 0)
        at = context_end + list_size
    return events[: starts[-1]], Requests(starts, has_candidates, faults.is_batch, faults.numbers, faults.is_gathered)


def _why_not_candidates(envelope: Envelope, count: int, limits: LimitSettings, place: str) -> BadQuery:
    if count < 0:
        return why_not_a_request(b'{"candidates":%s}' % bytes(envelope.candidates), type(envelope), limits, place)
    where = f"{place}.candidates".removeprefix(".")
    return BadQuery("invalid", f"{where}: there are {count}, and [limits] candidates allows {limits.candidates}")


def _check_events(query: Query, limits: LimitSettings) -> None:
    """Repeated keys, spaces and escapes don't count, so an event that seems to be past a limit is decoded."""
    json, events, top_keys, requests = query.json, query.events, query.scanned.top_keys, query.requests
    for index in ((top_keys > limits.fields) | (events[:, 1] - events[:, 0] > limits.event_bytes)).nonzero()[0]:
        event, place = syntax.decode(json[events[index, 0] : events[index, 1]]), requests.place_of(index)
        if len(event) > limits.fields:
            bad = BadQuery("invalid", f"{place}: {len(event)} fields, and [limits] fields allows {limits.fields}")
        elif (size := len(msgspec.json.encode(event))) > limits.event_bytes:
            bad = BadQuery("too_large", f"{place}: {size} bytes, and [limits] event_bytes allows {limits.event_bytes}")
        else:
            continue
        query.faults.add(requests.number_of(index), bad)
