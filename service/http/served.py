"""One version of the model, ready to answer."""

import time
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from model.batch import Candidates
from model.encoding.encoder import Encoder
from model.encoding.request import read_request
from model.encoding.settings import LimitSettings
from model.encoding.values import BadValue
from service.http.field_counts import FieldCounts
from service.http.metrics import CANDIDATES
from service.http.query import Query, find_bare_word, parse_query
from service.http.refusal import Refusal
from stream.store.manifest import Manifest

if TYPE_CHECKING:
    from model.scorer import Scorer


class Examined(NamedTuple):
    ctr: list[float]
    unknown: list[list[str]]  # for each row, the fields with a value that has no embedding of its own


@dataclass(frozen=True)
class Served:
    """It never changes, so each response comes wholly from the version that it names."""

    manifest: Manifest
    chain: tuple[str, ...]
    scorer: "Scorer"
    encoder: Encoder
    field_counts: FieldCounts

    def answer(self, body: bytes) -> bytes:
        query = parse_query(body, self.encoder.reader, self.encoder.limits)
        scored = self.scorer.score(*self._encode(query))
        self.field_counts.record(query.scanned, self.encoder.reader.routes, scored.missing, scored.unknown)
        CANDIDATES.inc(len(scored.ctr))
        return msgspec.json.encode({"ctr": scored.ctr.tolist(), "version": self.manifest.version})

    def examine(self, body: bytes) -> Examined:
        """For a person who tries values out, so it counts nothing in the metrics."""
        candidates = self._encode(parse_query(body, self.encoder.reader, self.encoder.limits))
        rows = self.scorer.unknown_cells(*candidates).tolist()
        return Examined(
            self.scorer.score(*candidates).ctr.tolist(), [[*compress(self.encoder.fields, r)] for r in rows]
        )

    def warm_up(self) -> None:
        """Has the kernels compiled or loaded before a caller has to wait for that."""
        find_bare_word(b"", self.encoder.limits)
        for request in ({}, {"candidates": [{}, {self.encoder.fields[0]: 1}]}):
            query = parse_query(msgspec.json.encode(request), self.encoder.reader, LimitSettings())
            self.scorer.score(*self._encode(query))

    def _encode(self, query: Query) -> Candidates:
        json, events, scanned, has_candidates = query
        try:
            return read_request(self.encoder, json, events, scanned.spans, time.time(), has_candidates=has_candidates)
        except BadValue as bad:
            raise Refusal(422, bad.detail) from None
