import json
import socket

import httpx
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.encoding.settings import LimitSettings
from onnstream.service.http import explaining
from onnstream.service.http.metrics import BATCHED
from tests.support.commands import call
from tests.support.processes import free_port, wait_for
from tests.support.servers import ADS, PROBE, Author, serving, serving_here

EVENT = st.fixed_dictionaries(
    {},
    optional={
        "ad": st.sampled_from(ADS),
        "site_id": st.sampled_from(["a91", "new", None]),
        "price": st.floats(0, 10),
        "quality": st.floats(-1, 1),
        "tags": st.lists(st.sampled_from("xyz"), max_size=3),
    },
)
CANDIDATES = st.lists(EVENT, max_size=3) | st.lists(EVENT, min_size=2, max_size=2).map(lambda events: 9 * events)
REQUEST = st.fixed_dictionaries({}, optional={"features": EVENT, "candidates": CANDIDATES})
TOKEN = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def author(tmp_path_factory):
    author = Author(tmp_path_factory.mktemp("store"))
    for _ in range(10):
        author.publish()
    return author


@pytest.fixture(scope="module")
def server(author):
    with serving_here(author.store.url, LimitSettings(candidates=100, event_bytes=5000), tokens=["secret"]) as server:
        server.headers.update(TOKEN)
        wait_for(lambda: server.get("/readyz").is_success)
        yield server


@settings(max_examples=60)
@given(st.lists(REQUEST, max_size=5))
def test_a_batch_answers_as_its_requests_would_one_by_one(server, requests):
    alone = [server.predict(**request) for request in requests]
    together = server.post("/predict/batch", json={"requests": requests}).json()
    assert together == {"responses": [each | {"ctr": pytest.approx(each["ctr"], abs=1e-6)} for each in alone]}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"requests": [{"candidates": [{}] * 60}] * 2}, 422, "[limits] candidates allows 100"),
        ({"requests": [{}] * 101}, 422, "requests: there are 101"),
        ({"requests": [{}, {"candidates": [{}, {"price": "dear"}]}]}, 422, "requests[1].candidates[1].price"),
        ({"requests": [{"features": {"price": float("nan")}}]}, 422, "requests[0].features.price"),
        ({"requests": [{}, {"candidates": [3]}]}, 422, "requests[1].candidates[0]"),
        ({"requests": [{"features": []}]}, 422, "requests[0].features"),
        ({"requests": [{"feature": {}}]}, 422, "A batch is"),
        ({"requests": {}}, 422, "A batch is"),
        ({"features": {}}, 422, "A batch is"),
        ({"requests": [{"features": {"a": json.loads("[" * 15 + "]" * 15)}}]}, 422, "nested too deep"),
    ],
)
def test_a_bad_batch_is_refused_whole_with_the_place(server, body, status, words):
    response = server.post("/predict/batch", content=json.dumps(body))
    assert (response.status_code, words in response.json()["detail"]) == (status, True), response.text


BAD_REQUESTS = [
    (b'{"features": {"tags": ["x"]}, "candidates": [{}, {"price": "dear"}, {"ad": []}]}', 422, ".candidates[1].price"),
    (b'{"features": {"tags": [{}]}, "candidates": [{}]}', 422, ".features.tags"),
    (b'{"features": {"quality": "high"}}', 422, ".features.quality"),
    (b'{"features": {"price": NaN}}', 422, ".features.price: NaN"),
    (b'{"features": []}', 422, ".features`"),
    (b'{"candidates": [{}, 3]}', 422, ".candidates[1]`"),
    (b'{"candidates": "all"}', 422, ".candidates`"),
    (b'{"name": "wide"}', 422, ": the name 'wide'"),
    (b'{"seed": "a"}', 422, "`"),
    (b'{"features": {}, "features": {}}', 422, " has a key twice"),
    (b"null", 422, "`"),
    (b'"],[\\"}{"', 422, "`"),
    (b'{"features": {"a": %s}}' % (b"[" * 5000 + b"]" * 5000), 422, " is nested too deep"),
    (json.dumps({"candidates": [{}] * 101}).encode(), 422, ".candidates: there are 101"),
    (json.dumps({"candidates": [dict.fromkeys(range(257))]}).encode(), 422, ".candidates[0]: 257 fields"),
    (json.dumps({"features": {"ad": "x" * 5000}}).encode(), 413, ".features: 5009 bytes"),
    (b'{"features": {"ad": "\xff"}}', 400, " holds text that is not UTF-8"),
    (b'{"features": {"ad": "\\ud800"}}', 400, " is not JSON"),
    (b'{"features": {"ad": 1,}}', 400, " is not JSON"),
]


def batch_of(requests, partial=b"true"):
    return b'{"partial": %s, "requests": [%s]}' % (partial, b" ,\n".join(requests))


@pytest.mark.parametrize(("bad", "status", "words"), BAD_REQUESTS, ids=lambda value: str(value)[:40])
def test_a_bad_request_fails_alone_only_in_a_partial_batch(server, bad, status, words):
    def counts():
        return {code: counter.collect()[0].samples[0].value for code, counter in BATCHED.items()}

    good = [{"features": PROBE}, {"features": PROBE, "candidates": [{"ad": 2}, {"tags": "z"}]}]
    texts, before = [json.dumps(request).encode() for request in good], counts()
    response = server.post("/predict/batch", content=batch_of([texts[0], bad, texts[1]]))
    first, failed, last = response.json()["responses"]
    assert [first, last] == [{"ctr": pytest.approx(server.predict(**each)["ctr"]), "version": 10} for each in good]
    assert failed.keys() == {"error"} and f"requests[1]{words}" in failed["error"]["detail"]
    assert failed["error"]["status"] == status == server.post("/predict", content=bad).status_code
    assert {code: count - before[code] for code, count in counts().items() if count > before[code]} == {
        200: 2,
        status: 1,
    }

    [alone] = server.post("/predict/batch", content=batch_of([bad])).json()["responses"]
    assert alone["error"]["status"] == status
    for partial in (b"false", b"null"):
        refused = server.post("/predict/batch", content=batch_of([texts[0], bad], partial))
        assert refused.status_code == status
        assert refused.json()["detail"].startswith(failed["error"]["detail"] + '. With "partial": true')


@settings(max_examples=40)
@given(st.lists(REQUEST | st.sampled_from(BAD_REQUESTS), max_size=5))
def test_bad_requests_change_no_score_beside_them(server, requests):
    texts = [json.dumps(each).encode() if isinstance(each, dict) else each[0] for each in requests]
    responses = server.post("/predict/batch", content=batch_of(texts)).json()["responses"]
    assert [each["ctr"] if "ctr" in each else each["error"]["status"] for each in responses] == [
        pytest.approx(server.predict(**each)["ctr"], abs=1e-6) if isinstance(each, dict) else each[1]
        for each in requests
    ]


def test_the_schema_describes_a_partial_answer(server):
    operation = schemathesis.openapi.from_dict(server.get("/openapi.json").json())["/predict/batch"]["POST"]
    response = server.post("/predict/batch", content=batch_of([b"{}", *(bad for bad, _, _ in BAD_REQUESTS)]))
    assert response.status_code == 200
    operation.validate_response(response)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (batch_of([json.dumps({"candidates": [{}] * 60}).encode()] * 2), 422, "120 or more in the batch"),
        (batch_of([b"1"] * 101), 422, "requests: there are 101"),
        (batch_of([b"{}", b'{"features": {"ad": "open}}', b"{}"]), 400, "the body is not JSON"),
        (batch_of([b"{}", b"{}"])[:-2], 400, "truncated"),
        (batch_of([b"{}"], b"1"), 422, "`partial`"),
        (batch_of([b"{}"], b"[{}]"), 422, "`partial`"),
        (b'{"partial": true, "requests": [{}], "name": "wide"}', 422, "`name`"),
        (b'{"requests": [{}], "requests": []}', 422, "a key twice"),
        (b'{"requests": [{}], "requests": [{"a": %s' % (b"[" * 100_000), 422, "nested too deep"),
        (b'{"partial": true}', 422, "`requests`"),
        (b"", 400, "not JSON"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_fault_of_the_batch_itself_refuses_even_a_partial_one(server, body, status, words):
    response = server.post("/predict/batch", content=body)
    assert (response.status_code, words in response.json()["detail"]) == (status, True), response.text


@pytest.mark.parametrize("body", [b'{"requests": null}', b'{"requests": [ \n]}', batch_of([])])
def test_an_empty_batch_gets_no_responses(server, body):
    assert server.post("/predict/batch", content=body).json() == {"responses": []}


def test_explain_lays_a_candidate_over_its_context_as_predict_does(server, author):
    request = {"features": PROBE, "candidates": [{"user": {"age": 30}}, None]}
    replaced, kept = server.post("/explain", json=request).json()["explanations"]
    assert (replaced["missing"], kept["missing"]) == (["user.device"], [])
    expected = pytest.approx(author.score([PROBE | {"user": {}}, PROBE]), abs=1e-6)
    assert [replaced["ctr"], kept["ctr"]] == server.predict(**request)["ctr"] == expected


@pytest.mark.parametrize("path", ["/predict/batch", "/explain", "/choose", "/choose/batch"])
def test_it_needs_a_token_too(server, path):
    assert server.post(path, json={}, headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_explain_adds_up_marks_values_and_is_bounded(server, monkeypatch):
    request = {"features": PROBE | {"price": None, "tags": ["x", "new"]}, "candidates": [{"ad": 2}, {"ad": "new"}]}
    known, new = server.post("/explain", json=request).json()["explanations"]
    assert [known["ctr"], new["ctr"]] == pytest.approx(server.predict(**request)["ctr"])
    assert (known["missing"], known["unknown"], new["unknown"]) == (["price"], ["tags"], ["ad", "tags"])
    assert known["baseline"] + sum(known["shares"].values()) == pytest.approx(known["logit"])
    assert server.post("/explain", json={"candidates": [{}] * 21}).status_code == 422

    monkeypatch.setattr(explaining, "_SHARE_OF_TIME", 0)  # or on a busy machine it would gain time as fast as it spent
    answers = (server.post("/explain", json={"candidates": [{}] * 20}) for _ in range(20_000))
    refused = next(answer for answer in answers if answer.is_error)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert server.predict(**request)
    monkeypatch.undo()
    wait_for(lambda: server.post("/explain", json=request).is_success)


@pytest.mark.slow
def test_the_socket_serves_like_the_port_and_is_never_taken_from_a_living_server(author, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path is short
    with socket.socket(socket.AF_UNIX) as abandoned:
        abandoned.bind("s")
    monkeypatch.setenv("ONNSTREAM_SERVE__SOCKET", "s")
    serve = {"tokens": ["secret"], "precision": "int8"}
    with (
        serving(tmp_path, serve, store={"url": author.store.url}) as server,
        httpx.Client(transport=httpx.HTTPTransport(uds="s"), base_url="http://local", timeout=60) as local,
    ):
        wait_for(lambda: server.answers("/readyz"))
        batch = {"requests": [{"features": PROBE}, {"candidates": [{}, {}]}]}
        assert local.post("/predict/batch", json=batch).status_code == 401
        first, _ = local.post("/predict/batch", json=batch, headers=TOKEN).json()["responses"]
        assert first == {"ctr": [pytest.approx(author.expected[10], abs=2e-3)], "version": 10}
        server.headers.update(TOKEN)
        assert [server.metric("predict_requests_total", code=code) for code in ("200", "401")] == [1, 1]
        assert server.metric("predict_candidates_total") == 3
        monkeypatch.setenv("ONNSTREAM_SERVE__PORT", str(free_port()))
        assert "[serve] socket" in call(tmp_path, "serve", status=1).stderr
        assert local.get("/healthz").is_success
    assert not (tmp_path / "s").exists()
