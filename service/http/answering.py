"""From a body to its answer: gives each request to the model that it asks for."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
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
from onnstream.service.http.admission import Job, Outcome
from onnstream.service.http.lineup import Lineup
from onnstream.service.http.metrics import BATCHED
from onnstream.service.http.refusal import Refusal
from onnstream.service.http.served import Answer, Asked, Served


class Question(NamedTuple):
    """What a route asks of a model. `answer` and `answer_batch` may raise BadQuery."""

    kind: type[Envelope]
    answers: Callable[[Served, Asked], list[Answer]]

    def answer(self, lineup: Lineup, body: bytes) -> bytes:
        envelope = open_request(body, lineup.limits, self.kind)
        served = lineup.find(name_in(envelope))
        return msgspec.json.encode(self.answers(served, served.read([envelope], Faults()))[0])

    def answer_each(self, lineup: Lineup, bodies: list[bytes]) -> list[Outcome]:
        """What `answer` would give each, to the bit, or its refusal. It takes little more than one batch would."""
        outcomes: dict[int, Outcome] = {}
        alike: dict[tuple[str | None, bool], dict[int, Envelope]] = defaultdict(dict)
        for number, body in enumerate(bodies):
            try:
                envelope = open_request(body, lineup.limits, self.kind)
            except BadQuery as bad:
                outcomes[number] = Refusal.of(bad)
            else:  # only those that ask for spreads pay for them
                alike[name_in(envelope), getattr(envelope, "spread", None) is True][number] = envelope
        for (name, _), envelopes in alike.items():
            try:
                served = lineup.find(name)
            except BadQuery as bad:
                outcomes |= {number: Refusal.of(bad) for number in envelopes}
                continue
            numbers, faults = [*envelopes], Faults(is_partial=True)
            answers = self.answers(served, served.read([*envelopes.values()], faults))
            outcomes.update(zip(numbers, map(msgspec.json.encode, answers), strict=True))
            outcomes |= {numbers[place]: Refusal.of(bad) for place, bad in faults.by_request.items()}
        return [outcomes[number] for number in range(len(bodies))]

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


def bidders_jobs(lineup: Lineup) -> dict[str, Job]:
    """By the paths of their routes."""
    jobs = {}
    for path, question in (("/predict", PREDICT), ("/choose", CHOOSE)):
        jobs[path] = Job(partial(question.answer, lineup), partial(question.answer_each, lineup))
        jobs[f"{path}/batch"] = Job(partial(question.answer_batch, lineup))
    return jobs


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
