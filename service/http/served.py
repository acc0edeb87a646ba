"""One version of the model, ready to answer."""

import time
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise
from typing import TYPE_CHECKING, Any

import msgspec

from onnstream.model.batch import Candidates
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.request import read_requests
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.service.http.field_counts import FieldCounts
from onnstream.service.http.metrics import CANDIDATES
from onnstream.service.http.query import Query, find_bare_word, parse_query
from onnstream.service.http.refusal import Refusal
from onnstream.stream.store.manifest import Manifest

if TYPE_CHECKING:
    from onnstream.model.scorer import Scored, Scorer


@dataclass(frozen=True)
class Served:
    """It never changes, so each response comes wholly from the version that it names."""

    manifest: Manifest
    chain: tuple[str, ...]
    scorer: "Scorer"
    encoder: Encoder
    field_counts: FieldCounts
    name: str | None = None  # where the store has several models

    def answer(self, body: bytes) -> bytes:
        scores = self._score_and_count(parse_query(body, self.encoder.reader, self.encoder.limits))
        return msgspec.json.encode(scores | self.origin)

    def answer_batch(self, body: bytes) -> bytes:
        query = parse_query(body, self.encoder.reader, self.encoder.limits, is_batch=True)
        scores, origin = self._score_and_count(query) if len(query.events) else {}, self.origin
        responses = [
            {output: values and values[start:end] for output, values in scores.items()} | origin
            for start, end in pairwise(accumulate(query.requests.rows(), initial=0))
        ]
        return msgspec.json.encode({"responses": responses})

    def examine(self, body: bytes) -> bytes:
        """For a person who tries values out, so it counts nothing in the metrics.

        It adds, for each row, the fields with a value that the first output does not know, and the same for a second.
        """
        scorer, candidates = self.scorer, self.read(body)
        answer = self.origin | _lists_of(scorer.score(*candidates))
        for key, output in zip(("unknown", "cvr_unknown"), scorer.outputs, strict=False):
            rows = scorer.unknown_cells(candidates.batch, candidates.shared, output).tolist()
            answer[key] = [[*compress(self.encoder.fields, row)] for row in rows]
        return msgspec.json.encode(answer)

    def read(self, body: bytes) -> Candidates:
        return self._encode(parse_query(body, self.encoder.reader, self.encoder.limits))

    @property
    def origin(self) -> dict[str, Any]:
        return {"version": self.manifest.version} | ({"name": self.name} if self.name else {})

    def warm_up(self) -> None:
        """Has the kernels compiled or loaded before a caller has to wait for that."""
        find_bare_word(b"", self.encoder.limits)
        for request in ({}, {"candidates": [{}, {self.encoder.fields[0]: 1}]}):
            query = parse_query(msgspec.json.encode(request), self.encoder.reader, LimitSettings())
            self.scorer.score(*self._encode(query))
        self.scorer.warm_up()

    def _score_and_count(self, query: Query) -> dict[str, list[float] | None]:
        candidates = self._encode(query)
        scored = self.scorer.score(*candidates)
        self.field_counts.record(query.scanned, self.encoder.reader.routes, scored.missing, scored.unknown)
        CANDIDATES.inc(len(candidates.batch))
        return _lists_of(scored)

    def _encode(self, query: Query) -> Candidates:
        json, events, scanned, requests = query
        try:
            return read_requests(self.encoder, json, events, scanned.spans, time.time(), requests)
        except BadValue as bad:
            raise Refusal(422, bad.detail) from None


def _lists_of(scored: "Scored") -> dict[str, list[float] | None]:
    return {output: None if scores is None else scores.tolist() for output, scores in scored.scores.items()}
