"""The answers that one version of the model gives, as JSON."""

import time
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise
from typing import Any

import msgspec

from onnstream.model.batch import Candidates
from onnstream.model.scorer import Scored
from onnstream.model.serving.query import Query, parse_query
from onnstream.service.http.field_counts import FieldCounts
from onnstream.service.http.metrics import BATCHED, CANDIDATES
from onnstream.service.http.refusal import Refusal
from onnstream.stream.following.follower import LoadedModel


@dataclass(frozen=True)
class Served:
    """Each method that takes a body may raise BadQuery."""

    model: LoadedModel
    field_counts: FieldCounts

    def answer(self, body: bytes) -> bytes:
        return msgspec.json.encode(self._score_and_count(self._parse(body)) | self.origin)

    def answer_batch(self, body: bytes) -> bytes:
        query = self._parse(body, is_batch=True)
        scores, origin = self._score_and_count(query) if len(query.events) else {}, self.origin
        failed = query.faults.by_request
        responses = [
            {output: values and values[start:end] for output, values in scores.items()} | origin
            for start, end in pairwise(accumulate(query.requests.rows(failed), initial=0))
        ]
        for number, bad in failed.items():
            refusal = Refusal.of(bad)
            responses[number] = {"error": {"status": refusal.status_code, "detail": refusal.detail}}
            BATCHED[refusal.status_code].inc()
        BATCHED[200].inc(len(responses) - len(failed))
        return msgspec.json.encode({"responses": responses})

    def examine(self, body: bytes) -> bytes:
        """For a person who tries values out, so it counts nothing in the metrics.

        It adds, for each row, the fields with a value that the first output does not know, and the same for a second.
        """
        scorer, candidates = self.model.scorer, self.read(body)
        answer = self.origin | _lists_of(scorer.score(*candidates))
        for key, output in zip(("unknown", "cvr_unknown"), scorer.outputs, strict=False):
            rows = scorer.unknown_cells(candidates.batch, candidates.shared, output).tolist()
            answer[key] = [[*compress(scorer.features.fields, row)] for row in rows]
        return msgspec.json.encode(answer)

    def read(self, body: bytes) -> Candidates:
        return self._parse(body).candidates(self.model.encoder, time.time())

    @property
    def origin(self) -> dict[str, Any]:
        return {"version": self.model.manifest.version} | ({"name": self.model.name} if self.model.name else {})

    def _parse(self, body: bytes, *, is_batch: bool = False) -> Query:
        return parse_query(body, self.model.encoder.reader, self.model.encoder.limits, is_batch=is_batch)

    def _score_and_count(self, query: Query) -> dict[str, list[float] | None]:
        candidates = query.candidates(self.model.encoder, time.time())
        scored = self.model.scorer.score(*candidates)
        self.field_counts.record(query.scanned, self.model.encoder.reader.routes, scored.missing, scored.unknown)
        CANDIDATES.inc(len(candidates.batch))
        return _lists_of(scored)


def _lists_of(scored: Scored) -> dict[str, list[float] | None]:
    return {output: None if scores is None else scores.tolist() for output, scores in scored.scores.items()}
