"""Requests that wait together are scored together, and no caller can tell."""

import gc
import gzip
import http.client
import json
import threading
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.learner import ModelLearner
from onnstream.model.serving.envelopes import BadQuery
from onnstream.model.settings import ConversionModelSettings, ModelSettings, StepSettings, TableSettings
from onnstream.service.http import field_counts, metrics
from onnstream.service.http.answering import CHOOSE, PREDICT
from onnstream.service.http.lineup import Lineup
from onnstream.service.http.refusal import Refusal
from onnstream.service.http.served import Served
from onnstream.service.http.settings import ServeSettings
from onnstream.stream.following.cache import Cache
from onnstream.stream.following.mirror import SnapshotMirror
from onnstream.stream.store.store import Store
from onnstream.stream.store.watch import Watch
from onnstream.stream.store.writer import Draft, Writer
from tests.model.events import MIXED, PLAIN, batch_of, learn_all
from tests.service.http.test_connections import Caller, post
from tests.support.servers import PROBE, Author, named_author, serving_here

LIMITS = LimitSettings(candidates=20, event_bytes=300, fields=8, nesting=6)
MODELS = {
    "default": (MIXED, {}, None),
    "flat, with conversions": (PLAIN, {}, ConversionModelSettings(table_mb=1)),
    "wide": (MIXED, {"hidden": (200,)}, None),
    "pnn": (MIXED, {"architecture": "pnn"}, None),
}
EVENT = st.fixed_dictionaries(
    {},
    optional={
        "a": st.integers(0, 7),
        "b": st.sampled_from([0, "1", None, "A"]),
        "n": st.floats(0, 10),
        "s": st.floats(-1, 1),
        "m": st.lists(st.integers(0, 3), max_size=2),
        "A": st.sampled_from([1, {"B": 1}]),
        "é": st.just(1),
    },
)
CANDIDATES = st.lists(EVENT | st.none(), max_size=5) | st.lists(EVENT, min_size=2, max_size=2).map(lambda two: 9 * two)
GOOD = st.fixed_dictionaries({}, optional={"features": EVENT, "candidates": CANDIDATES})
BAD = st.sampled_from(
    [
        {"features": {"n": "cheap", "A": 1}},
        {"candidates": [{"a": 1}, {"n": [1]}]},
        {"candidates": [{}] * 21},
        {"candidates": [{}, 3]},
        {"candidates": [{"a": "x" * 300}]},
        {"candidates": [dict.fromkeys("abcdefghi", 1)]},
        {"features": {"a": [[[[[1]]]]]}},
        {"features": {"n": float("nan")}},
        {"candidates": [{}], "name": "other"},
        {"candidates": [{}], "values": [1, 2]},
        {"other": 1},
    ]
)


def bodies_with(*extras):
    requests = st.builds(lambda *parts: json.dumps(parts[0] | parts[1]).encode(), GOOD | BAD, st.sampled_from(extras))
    return st.lists(requests | st.sampled_from([b"", b'{"features": {"a": "\xff"}}']), min_size=2, max_size=8)


def counted(*counters):
    samples = [sample for counter in counters for sample in counter.collect()[0].samples]
    return {(each.name, *each.labels.values()): each.value for each in samples if "_created" not in each.name}


def rise_of(counters, action):
    field_counts.write_counts()
    before, result = counted(*counters), action()
    field_counts.write_counts()
    return result, {key: rise for key, value in counted(*counters).items() if (rise := value - before.get(key, 0))}


@pytest.fixture(scope="module", params=MODELS)
def lineup(request, tmp_path_factory):
    features, model, conversions = MODELS[request.param]
    table, step = TableSettings(memory_mb=8), StepSettings(device="cpu")
    learn_all(
        learner := ModelLearner(features, ModelSettings(**model), table, step, conversions), batch_of(features, 300)
    )
    store, cache = Store(str(tmp_path_factory.mktemp("store"))), Cache(tmp_path_factory.mktemp("cache"))
    Writer(store, keep_days=1).write(Draft("full", learner.export("full"), None, learner.events))
    SnapshotMirror(Watch(store), cache).refresh()
    (lineup := Lineup(ServeSettings(), LIMITS, [cache], [False], 0)).refresh()
    yield lineup
    gc.unfreeze()


@settings(max_examples=40)
@given(
    st.tuples(st.just(PREDICT), bodies_with({}, {"spread": True}))
    | st.tuples(st.just(CHOOSE), bodies_with({"seed": 1}))
)
def test_each_gets_the_very_bytes_and_counts_that_it_would_alone(lineup, case):
    question, bodies = case

    def alone(body):
        try:
            return question.answer(lineup, body)
        except BadQuery as bad:
            return str(Refusal.of(bad))

    def together():
        return [each if isinstance(each, bytes) else str(each) for each in question.answer_each(lineup, bodies)]

    by_field = field_counts._UNKNOWN_FIELDS, field_counts._MISSING_VALUES, field_counts._UNKNOWN_VALUES
    counters = metrics.CANDIDATES, *by_field
    assert rise_of(counters, together) == rise_of(counters, lambda: [*map(alone, bodies)])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    Author(url := str(tmp_path_factory.mktemp("store"))).publish()
    other = named_author(url, "other")
    other.publish(), other.publish()
    with serving_here(url, models=["other"], tokens=["secret"]) as server:
        server.headers["Authorization"] = "Bearer secret"
        yield server


def request_to(path, body, headers=b"Authorization: Bearer secret\r\n"):
    return post(body).replace(b"/predict HTTP/1.1\r\n", b"%s HTTP/1.1\r\n%s" % (path.encode(), headers))


def test_callers_that_wait_together_each_get_their_own_answer(server, monkeypatch):
    auction = {"features": PROBE, "candidates": [{"ad": 1}, {"ad": 2}]}
    requests = [
        *(("/predict", auction | {"features": PROBE | {"price": price}}) for price in (1, "cheap", 100)),
        *(("/choose", auction | {"seed": seed}) for seed in (1, 2)),
        ("/predict", auction | {"name": "other"}),
        ("/predict", auction | {"name": "unlisted"}),
    ]
    alone = [(each.status_code, each.json()) for each in (server.post(path, json=body) for path, body in requests)]
    entered, release, read = threading.Event(), threading.Event(), Served.read

    def held_read(*arguments):
        entered.set()
        assert release.wait(60)
        return read(*arguments)

    def together():
        with ExitStack() as stack:
            large, gone, *callers = (stack.enter_context(Caller(server.port)) for _ in range(2 + len(requests)))
            large.offer(request_to("/predict", b"{}".ljust(20_000)))
            assert entered.wait(60)
            gone.offer(request_to("/predict", b"{}")).close()
            for caller, (path, body) in zip(callers, requests, strict=True):
                caller.offer(request_to(path, json.dumps(body).encode()))
            assert server.get("/healthz").is_success  # so the server has read them all
            release.set()
            return [caller.answer() for caller in callers]

    monkeypatch.setattr(Served, "read", held_read)
    answers, rises = rise_of([metrics.GATHERED, metrics._REQUESTS, metrics.SECONDS], together)
    assert answers == alone
    assert rises["onnstream_predict_gathered_requests_total",] == 8
    assert rises["onnstream_predict_requests_total", "422"] == 2
    assert rises["onnstream_predict_requests_total", "200"] == rises["onnstream_predict_seconds_count",] == 7


def test_times_that_are_observed_in_bulk_fall_in_the_same_buckets():
    bulk, plain = (metrics._BulkHistogram("seconds", "", buckets=(1, 2), registry=None) for _ in range(2))
    bulk.observe_all(amounts := [3, 2, 1.5, 1, 0.5, 2.5])
    for amount in amounts:
        plain.observe(amount)
    assert counted(bulk) == counted(plain)


@pytest.mark.parametrize("closing", [b"", b"Connection: close\r\n"])
@pytest.mark.parametrize(
    ("body", "token", "status"),
    [
        (b"{}", b"secret", 200),
        (b"{", b"secret", 400),
        (b"{}", b"wrong\r\nAuthorization: Bearer secret", 401),
        ('{"é": 1}'.encode(), b"secret", 422),
        (b'{"features": {"ad": "fails"}}', b"secret", 500),
    ],
)
def test_a_direct_answer_is_that_of_the_route(server, monkeypatch, body, token, status, closing):
    """A compressed request takes the route."""
    read = Served.read
    monkeypatch.setattr(Served, "read", lambda *arguments: 1 / 0 if status == 500 else read(*arguments))

    def answer(content, coding):
        with Caller(server.port) as caller:
            caller.offer(request_to("/predict", content, b"Authorization: Bearer %s\r\n%s" % (token, closing + coding)))
            (response := http.client.HTTPResponse(caller)).begin()
            headers = {name: value for name, value in response.getheaders() if name != "date"}
            if status == 500:  # uvicorn closes that connection too, but without saying so
                headers.pop("connection", None)
            return response.status, headers, response.read(), "date" in response.headers

    direct = rise_of([metrics._REQUESTS], lambda: answer(body, b""))
    assert direct == rise_of([metrics._REQUESTS], lambda: answer(gzip.compress(body), b"Content-Encoding: gzip\r\n"))
    assert direct[0][0] == status
