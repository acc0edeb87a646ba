"""From a body to its answer: gives each request to the model that it asks for."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from onnstream.model.serving.envelopes import (
    BadQuery,
    ChooseEnvelope,
    Envelope,
    Faults,
    PredictEnvelope,
    open_batch,
    open_request,
)
from onnstream.service.http.lineup import Lineup
from onnstream.service.http.metrics import BATCHED
from onnstream.service.http.refusal import Refusal
from onnstream.service.http.served import Answer, Asked, Served


class Question(NamedTuple):
    """What a route asks of a model. Both methods may raise BadQuery."""

    kind: type[Envelope]
    answers: Callable[[Served, Asked], list[Answer]]

    def answer(self, lineup: Lineup, body: bytes) -> bytes:
        envelope = open_request(body, lineup.limits, self.kind)
        served = lineup.find(name_in(envelope))
        return msgspec.json.encode(self.answers(served, served.read([envelope], Faults()))[0])

    def answer_batch(self, lineup: Lineup, body: bytes) -> bytes:
        envelopes, faults = open_batch(body, lineup.limits, self.kind)
        failed, responses = faults.by_request, dict[int, Answer]()
        for served, asked in _read_by_model(lineup, envelopes, faults):
            own = asked.query.faults
            responses.update(zip(own.numbers, self.answers(served, asked), strict=True))
            failed |= {own.numbers[number]: bad for number, bad in own.by_request.items()}
        for number, bad in failed.items():
            refusal = Refusal.of(bad)
            responses[number] = {"error": {"status": refusal.status_code, "detail": refusal.detail}}
            BATCHED[refusal.status_code].inc()
        BATCHED[200].inc(len(envelopes) - len(failed))
        return msgspec.json.encode({"responses": [responses[number] for number in range(len(envelopes))]})


PREDICT = Question(PredictEnvelope, Served.predict)
CHOOSE = Question(ChooseEnvelope, Served.choose)
EXAMINE = Question(Envelope, Served.examine)


def name_in(envelope: Envelope) -> str | None:
    return envelope.name if isinstance(envelope.name, str) else None


def _read_by_model(lineup: Lineup, envelopes: list[Envelope], faults: Faults) -> list[tuple[Served, Asked]]:
    """Reads all before any is scored, so that a batch which is refused counts as no choices."""
    numbers_by_name = defaultdict(list)
    for number, envelope in enumerate(envelopes):
        if number not in faults.by_request:
            numbers_by_name[name_in(envelope)].append(number)
    groups, other_rows = [], 0
    for name, numbers in numbers_by_name.items():
        try:
            groups.append((lineup.find(name), numbers))
        except BadQuery as bad:
            for number in numbers:
                faults.add(number, BadQuery(bad.kind, f"{faults.place_of(number)}: {bad}"))
    read: list[tuple[Served, Asked]] = []
    for served, numbers in groups:
        if read:
            other_rows += sum(size or 1 for size in read[-1][1].query.requests.rows())
        own = Faults(is_batch=True, is_partial=faults.is_partial, numbers=numbers)
        asked = served.read([envelopes[number] for number in numbers], own, other_rows + len(faults.by_request))
        read.append((served, asked))
    return read
