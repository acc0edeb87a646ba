import asyncio
import threading

import pytest

from onnstream.service.http.admission import Admission
from onnstream.service.http.refusal import Refusal

LARGE = b" " * 200_000


def burst(admission, body, count):
    return asyncio.gather(*(admission.run(bytes.upper, body) for _ in range(count)), return_exceptions=True)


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
        return release.wait(30)

    async def scenario():
        scoring = asyncio.create_task(Admission(queue_ms=100).run(work, LARGE))
        await asyncio.to_thread(started.wait)
        release.set()
        return await scoring

    assert asyncio.run(scenario()) is True
