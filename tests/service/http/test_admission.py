import asyncio
import gc
import sys
import threading

import pytest

from onnstream.model.serving.envelopes import BadQuery
from onnstream.service.http.admission import Admission, Job
from onnstream.service.http.refusal import Refusal

LARGE = b" " * 200_000


def burst(admission, body, count):
    return asyncio.gather(*(admission.run(Job(bytes.upper), body) for _ in range(count)), return_exceptions=True)


@pytest.mark.parametrize("body", [b"{}", LARGE], ids=["inline", "threaded"])
def test_a_burst_past_the_queue_is_refused_and_the_next_request_is_served(body):
    async def scenario():
        admission = Admission(queue_ms=100)
        return await burst(admission, body, 2000), await burst(admission, body, 1)

    answers, after = asyncio.run(scenario())
    refusals = [answer for answer in answers if isinstance(answer, Refusal)]
    assert 4 <= answers.count(body) == 2000 - len(refusals) < 1000
    assert {(refusal.status_code, refusal.headers["Retry-After"]) for refusal in refusals} == {(429, "1")}
    assert after == [body]


def test_a_few_callers_are_never_refused():
    async def scenario():
        return await burst(Admission(queue_ms=1e-6), LARGE, 4)

    assert asyncio.run(scenario()) == [LARGE] * 4


def test_the_event_loop_runs_while_a_large_request_is_scored():
    started, release = threading.Event(), threading.Event()

    def work(_):
        started.set()
        return b"released" if release.wait(30) else b""

    async def scenario():
        scoring = asyncio.create_task(Admission(queue_ms=100).run(Job(work), LARGE))
        await asyncio.to_thread(started.wait)
        release.set()
        return await scoring

    assert asyncio.run(scenario()) == b"released"


def outcomes_of(job, bodies):
    async def scenario():
        admission = Admission(queue_ms=1e6)
        return await asyncio.gather(*(admission.run(job, body) for body in bodies), return_exceptions=True)

    return asyncio.run(scenario())


def test_a_turn_takes_small_requests_in_their_order_and_only_so_many():
    turns = []

    def together(bodies):
        turns.append(len(bodies))
        return bodies

    many_rows = b"," * 3000
    bodies = [b"1", b"2", LARGE, *(b"%d" % number for number in range(100)), many_rows, many_rows]
    assert outcomes_of(Job(lambda body: together([body])[0], together), bodies) == bodies
    assert turns == [2, 1, 71, 29, 1, 1]


def test_a_lone_request_is_answered_at_the_loops_next_pass():
    async def scenario():
        replies = []
        Admission(queue_ms=100).add(Job(bytes.upper), b"a", replies.append, None)
        await asyncio.sleep(0)
        return list(replies)

    assert asyncio.run(scenario()) == [b"A"]


def test_a_request_that_breaks_its_turn_fails_alone():
    def alone(body):
        return b"%d" % (6 // int(body))

    first, broken, last = outcomes_of(Job(alone, lambda bodies: [*map(alone, bodies)]), [b"1", b"0", b"2"])
    assert (first, type(broken), last) == (b"6", ZeroDivisionError, b"3")


def test_a_refused_body_is_freed_without_a_collection():
    def refuse(_):
        raise BadQuery("invalid", "no")

    async def scenario():
        with pytest.raises(Refusal, match="422"):
            await Admission(queue_ms=100).run(Job(refuse), body)

    body = bytes(100)
    before = sys.getrefcount(body)
    gc.disable()
    try:
        asyncio.run(scenario())
        assert sys.getrefcount(body) == before
    finally:
        gc.enable()
