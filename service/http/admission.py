"""A worker's queue. Requests that wait together are scored together, and one that would wait too long is refused."""

import asyncio
import logging
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from onnstream.model.serving.envelopes import BadQuery
from onnstream.service.http.metrics import GATHERED, count_answers
from onnstream.service.http.refusal import Refusal

logger = logging.getLogger(__name__)

_OVERHEAD_BYTES = 2048  # a request's fixed cost, as the size of body that takes as long
_ALWAYS_ADMITTED = 4  # a few callers are no overload, however large their requests
_SMALL_BYTES = 16 << 10  # a larger body gains little from company, and loses little by the hop to a thread
_TURN_BYTES = 144 << 10  # bounds how long the first of a turn waits for the last
_COMMA_BYTES = 32  # a short body can hold many rows, but none without a comma

Outcome = bytes | Exception


class Job(NamedTuple):
    """What a route does with a body. `together` gives for each of several what `alone` would, or its Refusal."""

    alone: Callable[[bytes], bytes]
    together: Callable[[list[bytes]], Sequence[Outcome]] | None = None


class _Waiting(NamedTuple):
    job: Job
    body: bytes
    reply: Callable[[Outcome], None]
    since: float | None


class Admission:
    """Used from the event loop alone. A request's work is estimated from its size, at the pace of recent turns."""

    def __init__(self, queue_ms: float) -> None:
        self._max_wait = queue_ms / 1000
        self._thread = ThreadPoolExecutor(1, "scoring")
        self._waiting: deque[_Waiting] = deque()
        self._admitted = self._admitted_bytes = 0  # of those that wait, and those whose turn it is
        self._seconds_per_byte = deque([1e-7], maxlen=15)
        self._max_bytes: float | None = None

    def add(self, job: Job, body: bytes, reply: Callable[[Outcome], None], since: float | None) -> None:
        """`reply` is called once, from the loop. An answer counts in the metrics if it has a `since` for them."""
        if self._admitted >= _ALWAYS_ADMITTED and self._is_full():
            reply(Refusal(429, "the server is overloaded; try another replica, or again in a moment"))
            return
        if not self._admitted:  # the loop first reads all that has arrived, and waits for nothing more
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._waiting.append(_Waiting(job, body, reply, since))
        self._admitted += 1
        self._admitted_bytes += len(body) + _OVERHEAD_BYTES

    async def run(self, job: Job, body: bytes, since: float | None = None) -> bytes:
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self.add(job, body, partial(_settle, answer), since)
        try:
            return await answer
        finally:
            del answer  # or a refusal's traceback would make a cycle, which keeps the body alive

    def _is_full(self) -> bool:
        if self._max_bytes is None:  # the median, so that one stall of the machine doesn't turn the next requests away
            self._max_bytes = self._max_wait / statistics.median(self._seconds_per_byte)
        return self._admitted_bytes > self._max_bytes

    def _take_turn(self) -> None:
        started, turn = time.perf_counter(), self._next_turn()
        if len(turn[0].body) <= _SMALL_BYTES:
            self._end_turn(turn, started, _outcomes_of(turn))
        else:
            scoring = asyncio.get_running_loop().run_in_executor(self._thread, _outcomes_of, turn)
            scoring.add_done_callback(lambda _: self._end_turn(turn, started, scoring.result()))

    def _next_turn(self) -> list[_Waiting]:
        waiting, room = self._waiting, _TURN_BYTES
        if len(waiting) == 1:
            return [waiting.pop()]
        turn: list[_Waiting] = []
        while waiting:
            job, body, _, _ = waiting[0]
            if job.together and len(body) <= _SMALL_BYTES:
                room -= max(len(body) + _OVERHEAD_BYTES, body.count(b",") * _COMMA_BYTES)
            else:
                room = -1
            if turn and room < 0:
                break
            turn.append(waiting.popleft())
        return turn

    def _end_turn(self, turn: list[_Waiting], started: float, outcomes: Sequence[Outcome]) -> None:
        size = sum([len(each.body) for each in turn]) + len(turn) * _OVERHEAD_BYTES
        self._admitted -= len(turn)
        self._admitted_bytes -= size
        if self._admitted:
            asyncio.get_running_loop().call_soon(self._take_turn)
        answered = [each.since for each, outcome in zip(turn, outcomes, strict=True) if isinstance(outcome, bytes)]
        if counted := [since for since in answered if since is not None]:
            count_answers(counted)
        for each, outcome in zip(turn, outcomes, strict=True):
            each.reply(outcome)
        if answered:  # refusals say nothing of how long scores take
            self._seconds_per_byte.append((time.perf_counter() - started) / size)
            self._max_bytes = None


def _outcomes_of(turn: list[_Waiting]) -> list[Outcome]:
    bodies = defaultdict(list)
    for job, body, _, _ in turn:
        bodies[job].append(body)
    outcomes = {job: iter(_do(job, own)) for job, own in bodies.items()}
    return [next(outcomes[each.job]) for each in turn]


def _do(job: Job, bodies: list[bytes]) -> Sequence[Outcome]:
    if job.together and len(bodies) > 1:
        try:
            outcomes = job.together(bodies)
        except Exception:  # whichever has caused it must not spoil the others
            logger.exception("Scoring %d requests together failed, so each is scored alone", len(bodies))
        else:
            GATHERED.inc(len(bodies))
            return outcomes
    return [_do_alone(job, body) for body in bodies]


def _do_alone(job: Job, body: bytes) -> Outcome:
    try:
        return job.alone(body)
    except BadQuery as bad:
        return Refusal.of(bad)  # with no traceback, which would keep the body alive
    except Exception as error:
        return error


def _settle(answer: asyncio.Future[bytes], outcome: Outcome) -> None:
    if answer.cancelled():
        return
    if isinstance(outcome, bytes):
        answer.set_result(outcome)
    else:
        answer.set_exception(outcome)
