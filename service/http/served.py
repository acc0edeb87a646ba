"""One version of the model, ready to answer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from model.batch import Batch
from model.encoding.encoder import Encoder
from model.encoding.request import encode_request
from model.encoding.values import BadValue
from service.http.field_counts import FieldCounts
from service.http.metrics import CANDIDATES
from service.http.query import Query, parse_query
from service.http.refusal import Refusal
from stream.store.manifest import Manifest

if TYPE_CHECKING:
    from model.scorer import Scorer


@dataclass(frozen=True)
class Served:
    """It never changes, so each response comes wholly from the version that it names."""

    manifest: Manifest
    chain: tuple[str, ...]
    scorer: "Scorer"
    encoder: Encoder
    field_counts: FieldCounts

    def answer(self, body: bytes) -> bytes:
        query = parse_query(body, self.encoder.limits)
        scored = self.scorer.score(self._encode(query))
        self.field_counts.record(query.events, scored.missing, scored.unknown)
        CANDIDATES.inc(len(scored.ctr))
        return msgspec.json.encode({"ctr": scored.ctr.tolist(), "version": self.manifest.version})

    def warm_up(self) -> None:
        """Has the kernels compiled or loaded before a caller has to wait for that."""
        alone = parse_query(b"{}", self.encoder.limits)
        for query in (alone, Query(candidates=[{}, {self.encoder.fields[0]: 1}])):
            self.scorer.score(self._encode(query))

    def _encode(self, query: Query) -> Batch:
        candidates = None if query.candidates is msgspec.UNSET else query.candidates
        try:
            return encode_request(self.encoder, query.features, candidates)
        except BadValue as bad:
            raise Refusal(422, bad.detail) from None
