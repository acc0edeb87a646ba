"""What clients put around a request: offers to upgrade, compression and query strings."""

import gzip
import json
import tracemalloc
import zlib

import pytest

from onnstream.model.encoding.settings import LimitSettings
from onnstream.service.http.metrics import REQUESTS
from tests.service.http.test_connections import Caller
from tests.support.processes import wait_for
from tests.support.servers import PROBE, Author, serving_here

BODY = json.dumps({"features": PROBE}).encode()
LIMIT = 100_000
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\nUpgrade: h2c\r\n"
WEBSOCKET = b"upgrade: websocket\r\nconnection: keep-alive, upgrade\r\n"
SIZED = b"Content-Length: %d\r\n\r\n" % len(BODY), BODY
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n", b"1\r\n{\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(BODY) - 1, BODY[1:])
POST = b"POST /predict HTTP/1.1\r\nHost: test\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    author = Author(tmp_path_factory.mktemp("store"))
    author.publish()
    with serving_here(author.store.url, LimitSettings(request_bytes=LIMIT, event_bytes=1000)) as server:
        wait_for(lambda: server.get("/readyz").is_success)
        server.scored = 200, {"ctr": [pytest.approx(author.expected[1], abs=1e-6)], "version": 1}
        yield server


@pytest.fixture
def caller(server):
    with Caller(server.port) as caller:
        yield caller


def rest_of(caller):
    return b"".join(iter(lambda: caller.recv(4096), b""))


@pytest.mark.parametrize("offer", [H2C, WEBSOCKET], ids=["h2c", "websocket"])
@pytest.mark.parametrize(("framing", "body"), [SIZED, CHUNKED], ids=["sized", "chunked"])
def test_an_offer_to_upgrade_is_passed_over_on_a_connection_that_stays_open(
    server, caller, caplog, offer, framing, body
):
    assert caller.offer(POST + offer + framing + body).answer() == server.scored
    assert caller.offer(b"GET /healthz HTTP/1.1\r\n" + offer + b"\r\n").answer() == (200, {"status": "ok"})
    caller.offer(POST + offer + b"Expect: 100-continue\r\n" + framing)
    assert caller.recv(4096) == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert caller.offer(body).answer() == server.scored

    last = POST + offer + b"Connection: close\r\n" + framing + body
    answers = rest_of(caller.offer((POST + offer + framing + body + POST + framing + body) * 3 + last))
    assert answers.count(b"HTTP/1.1 ") == answers.count(b'{"ctr":') == 7
    assert not caplog.records


def test_the_body_of_an_offer_is_never_taken_for_another_request(caller):
    inner = b"GET /healthz HTTP/1.1\r\n\r\n"
    caller.offer(POST + H2C + b"Content-Length: %d\r\n\r\n%s" % (len(inner), inner))
    answers = rest_of(caller.offer(POST + b"Connection: close\r\n" + b"".join(SIZED)))
    assert [answer[:3] for answer in answers.split(b"HTTP/1.1 ")[1:]] == [b"400", b"200"]


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"POST /predict HTTP/1.0\r\n" + H2C + b"".join(SIZED), 200),
        (b"CONNECT /predict HTTP/1.1\r\n\r\n", 400),
        (POST + H2C + b"Transfer-Encoding: chunked\r\n\r\nnot a size\r\n", 400),
        (POST + H2C + b"a: b\r\n" * 300 + b"Content-Length: 2\r\n\r\n", 431),
    ],
    ids=["HTTP/1.0", "CONNECT", "bad chunk", "many headers"],
)
def test_an_odd_offer_gets_one_answer_before_the_connection_closes(caller, request_, status):
    answers = rest_of(caller.offer(request_))
    assert [int(answer[:3]) for answer in answers.split(b"HTTP/1.1 ")[1:]] == [status]


def bare_deflate(body):
    return zlib.compress(body, wbits=-zlib.MAX_WBITS)


def posted(server, coding, content, path="/predict"):
    response = server.post(path, content=content, headers={"Content-Encoding": coding})
    return response.status_code, response.json()


@pytest.mark.parametrize(
    ("coding", "compress"),
    [
        ("gzip", gzip.compress),
        ("X-GZIP, identity", gzip.compress),
        ("gzip", lambda body: gzip.compress(body[:9]) + gzip.compress(b"") + gzip.compress(body[9:])),
        ("deflate", zlib.compress),
        ("deflate", bare_deflate),
        ("identity", bytes),
        ("", bytes),
    ],
)
def test_a_compressed_body_is_read_up_to_the_limit(server, coding, compress):
    assert posted(server, coding, compress(BODY)) == server.scored
    assert posted(server, coding, compress(BODY.ljust(LIMIT))) == server.scored
    assert posted(server, coding, compress(BODY.ljust(LIMIT + 1)))[0] == 413


def test_every_route_takes_a_compressed_body_and_judges_it_inflated(server):
    batch = gzip.compress(b'{"requests": [%s]}' % BODY)
    assert posted(server, "gzip", batch, "/predict/batch") == (200, {"responses": [server.scored[1]]})
    _, explained = posted(server, "gzip", gzip.compress(BODY.ljust(5000), compresslevel=0), "/explain")
    assert [each["ctr"] for each in explained["explanations"]] == server.scored[1]["ctr"]
    status, problem = posted(server, "gzip", gzip.compress(json.dumps({"features": {"ad": "x" * 1000}}).encode()))
    assert status == 413 and "event_bytes" in problem["detail"]


@pytest.mark.parametrize("members", [1, 100])
def test_a_bomb_is_refused_without_being_inflated(server, members):
    bomb = gzip.compress(b" " * (9_000_000 // members)) * members
    tracemalloc.start()
    try:
        status, problem = posted(server, "gzip", bomb)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (status, "the inflated body" in problem["detail"]) == (413, True)
    assert peak < 2_000_000


@pytest.mark.parametrize(
    ("coding", "content", "words"),
    [
        ("gzip", BODY, "not gzip"),
        ("gzip", b"", "cut off"),
        ("gzip", gzip.compress(BODY)[:-1], "cut off"),
        ("gzip", gzip.compress(BODY)[:-8] + bytes(8), "incorrect data check"),
        ("gzip", gzip.compress(BODY) + b"more", "not gzip"),
        ("gzip", gzip.compress(BODY) + gzip.compress(b"") * 200, "one piece"),
        ("deflate", zlib.compress(BODY) * 2, "one piece"),
        ("deflate", gzip.compress(BODY), "not deflate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_compressed_body_is_refused(server, coding, content, words):
    status, problem = posted(server, coding, content)
    assert (status, words in problem["detail"]) == (400, True), problem


@pytest.mark.parametrize("coding", ["br", "zstd", "UTF-8", "gzip, gzip"])
def test_another_coding_is_refused_with_those_that_are_read(server, coding):
    def counted():
        return REQUESTS[415].collect()[0].samples[0].value

    before, response = counted(), server.post("/predict", content=BODY, headers={"Content-Encoding": coding})
    assert (response.status_code, response.headers["accept-encoding"]) == (415, "gzip, deflate")
    assert coding in response.json()["detail"]
    assert counted() == before + 1


@pytest.mark.parametrize("path", ["/predict", "/predict/batch", "/explain", "/status/predict", "/model"])
def test_a_query_parameter_is_refused_by_its_name(server, path):
    def ask(query):
        body = {"requests": []} if path == "/predict/batch" else {}
        return server.request("GET" if path == "/model" else "POST", f"{path}?{query}", json=body)

    assert ask("").status_code == 200
    for query, name in (("name=wide", "name"), ("token=secret", "token"), ("partial", "partial"), ("%ff=1", "")):
        response = ask(query)
        assert (response.status_code, f"remove '{name}" in response.json()["detail"]) == (422, True)
        assert "secret" not in response.text


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/metrics", "/"])
def test_probes_and_pages_take_any_query(server, path):
    assert server.get(f"{path}?verbose=1").status_code == 200
