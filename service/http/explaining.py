"""POST /explain. It has a thread of its own and a small share of the worker's time, so that /predict never waits."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel, Field

from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.serving.envelopes import Faults, open_request
from onnstream.model.serving.explaining import passes_for
from onnstream.service.explanations import Explanation, explanations, nothing_to_explain
from onnstream.service.http.answering import name_in
from onnstream.service.http.lineup import Lineup
from onnstream.service.http.refusal import Refusal

_MOST_CANDIDATES, _MOST_PASSES = 20, 2000
_MOST_BODY_BYTES = 1 << 18
_SHARE_OF_TIME, _BURST_SECONDS = 0.1, 0.2
_MOST_WAITING = 4


class Explanations(BaseModel):
    explanations: list[Explanation] = Field(description="One for each candidate, in order.")
    version: int = Field(description="The snapshot that gave all of them.")
    name: str | None = Field(None, description="Its model, where the store has several.")


def most_candidates(features: FeatureSettings | None, limits: LimitSettings) -> int:
    affordable = _MOST_PASSES // passes_for(len(features.inputs) if features else 0)
    return max(1, min(_MOST_CANDIDATES, limits.candidates, affordable))


def explain_request(lineup: Lineup, body: bytes) -> bytes:
    if len(body) > _MOST_BODY_BYTES:
        raise Refusal(413, f"the body is too large: /explain takes {_MOST_BODY_BYTES} bytes")
    envelope = open_request(body, lineup.limits)
    served = lineup.find(name_in(envelope))
    scorer = served.model.scorer
    if why := nothing_to_explain(scorer):
        raise Refusal(422, why)
    candidates = served.read([envelope], Faults()).candidates
    most = most_candidates(scorer.features, lineup.limits)
    if (count := len(candidates.batch)) > most:
        raise Refusal(422, f"candidates: there are {count}, and /explain takes {most} for this model")
    answer = Explanations(explanations=explanations(scorer, candidates.batch, candidates.shared), **served.origin)
    return answer.model_dump_json(exclude_unset=True).encode()


class Allowance:
    """A bucket of processor time. Used from the event loop alone."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "explaining")
        self._seconds, self._filled_at, self._waiting = _BURST_SECONDS, time.monotonic(), 0

    async def run(self, work: Callable[[bytes], bytes], body: bytes) -> bytes:
        now = time.monotonic()
        self._seconds = min(_BURST_SECONDS, self._seconds + _SHARE_OF_TIME * (now - self._filled_at))
        self._filled_at = now
        if self._seconds <= 0 or self._waiting >= _MOST_WAITING:
            raise Refusal(429, "/explain has used its share of this server's time; try again in a moment")
        spent = [0.0]

        def timed() -> bytes:
            started = time.thread_time()
            try:
                return work(body)
            finally:
                spent[0] = time.thread_time() - started

        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, timed)
        finally:
            self._waiting -= 1
            self._seconds -= spent[0]
