import json
import socket

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.encoding.settings import LimitSettings
from onnstream.service.http import explaining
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
    with serving_here(author.store.url, LimitSettings(candidates=100), tokens=["secret"]) as server:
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


@pytest.mark.parametrize("path", ["/predict/batch", "/explain"])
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
