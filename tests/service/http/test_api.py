"""The routes, on one real server whose model stands still."""

import http.client
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.processes import add_users_modules
from tests.support.servers import ADS, FEATURES, LONG_ID, PROBE, Author, serving

TOKENS = ["old-secret", "new-secret"]


@pytest.fixture(scope="module")
def author(tmp_path_factory):
    author = Author(tmp_path_factory.mktemp("api") / "snapshots")
    for kind in ("full", "delta", "delta"):
        author.publish(kind)
    return author


@pytest.fixture(scope="module")
def server(author):
    folder = Path(author.store.url).parent
    add_users_modules(folder)
    with serving(folder, {"tokens": TOKENS}) as server:
        server.headers["Authorization"] = f"Bearer {TOKENS[0]}"
        server.wait_for_version(3)
        yield server


def test_server_scores_as_its_snapshot_does(server, author):
    assert server.predict(features=PROBE) == {"ctr": [pytest.approx(author.expected[3], abs=1e-5)], "version": 3}


def test_ctr_is_always_a_list(server):
    assert len(server.predict(features=PROBE)["ctr"]) == len(server.predict()["ctr"]) == 1
    assert server.predict(features=PROBE, candidates=[])["ctr"] == []
    assert len(server.predict(candidates=[{}] * 10_000)["ctr"]) == 10_000


events = st.fixed_dictionaries(
    {},
    optional={
        "site_id": st.sampled_from(["a91", "", None, "never seen"]),
        "user": st.just({"device": 7}) | st.just({"device": 8}),
        "ad": st.sampled_from(ADS),
        "price": st.sampled_from([1e308, -5, 0, 0.001, 3.5, "3.5"]),
        "quality": st.floats(-10, 10),
        "tags": st.lists(st.sampled_from("xyz")),
    },
)


@settings(max_examples=25)
@given(context=events, candidates=st.lists(events, min_size=1, max_size=4))
def test_candidates_score_as_the_same_rows_sent_alone(server, context, candidates):
    alone = [server.predict(features=context | candidate)["ctr"][0] for candidate in candidates]
    together = server.predict(features=context, candidates=candidates * 100)["ctr"]
    assert together == pytest.approx(alone * 100, abs=1e-5)
    assert all(0 < ctr < 1 for ctr in together)


def test_an_id_scores_the_same_however_it_is_spelled_and_long_ones_stay_exact(server):
    def score(ad):
        return server.predict(features=PROBE | {"ad": ad})["ctr"][0]

    assert score(123) == score("123") == score(123.0) == score("123.0") != score("0123")
    assert score(LONG_ID) == score(str(LONG_ID)) != score(LONG_ID + 1)


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"", 400, "not JSON"),
        (b'{"features": {"ad": 1}', 400, "truncated"),
        (b'{"features": {"ad": 1,}}', 400, "byte 22"),
        (b'{"features": {"ad": "\xff"}}', 400, "UTF-8"),
        (b'{"features": {"ad": "\\ud800"}}', 400, "not JSON"),
        (b"[]", 422, "object"),
        (b'{"feature": {}}', 422, "`feature`"),
        (b'{"features": []}', 422, "`features`"),
        (b"null", 422, "object"),
        (b'{"candidates": {}}', 422, "`candidates`"),
        (b'{"name": "wide"}', 422, "`name`"),
        (b'{"seed": "a"}', 422, "`seed`"),
        (b'{"values": null}', 422, "`values`"),
        (b'{"spread": 1}', 422, "`spread`"),
        (b'{"spread": true, "spread": null}', 422, "a key twice"),
        (b'{"features": {"ad": 1}, "features": {}}', 422, "a key twice"),
        (b'{"candidates": [{}], "c\\u0061ndidates": null}', 422, "a key twice"),
        (b'{"candidates": [{}, 7]}', 422, "candidates[1]"),
        (b'{"features": {"price": NaN}}', 422, "features.price: NaN"),
        (b'{"features": {"\\ud800": NaN}}', 422, "NaN"),
        (b'{"candidates": [{}, {"tags": [-Infinity]}]}', 422, "candidates[1].tags[0]: -Infinity"),
        (b'{"features": {"price": 1e999}}', 422, "features.price"),
        (b'{"features": {"ad": %s}}' % (b"9" * 5000), 422, "features.ad"),
        (b'{"features": {"price": "cheap"}}', 422, "features.price"),
        (b'{"candidates": [{}, {"ad": [1]}]}', 422, "candidates[1].ad"),
        (b'{"%s": 1}' % (b"k" * 100_000), 422, "unknown field"),
        (b"[" * 1_000_000, 422, "nesting"),
        (b'{"features": {"x": %s}}' % (b"[" * 15 + b"]" * 15), 422, "nesting"),
        (json.dumps({"candidates": [{}] * 10_001}).encode(), 422, "candidates"),
        (json.dumps({"candidates": [dict.fromkeys(range(257))]}).encode(), 422, "candidates[0]: 257 fields"),
        (json.dumps({"features": {"ad": "x" * 2**20}}).encode(), 413, "event_bytes"),
        (b" " * (4 * 2**20 + 1), 413, "request_bytes"),
    ],
    ids=lambda value: str(value[:40]) if isinstance(value, bytes) else None,
)
def test_bad_request_is_refused_with_its_place_and_cause(server, body, status, named):
    response = server.post("/predict", content=body)
    assert response.status_code == status
    assert named in json.loads(response.text, parse_constant=pytest.fail)["detail"]
    assert len(response.content) < 1000


@pytest.mark.parametrize(
    ("header", "start"),
    [(("Content-Length", 2**40), b""), (("Transfer-Encoding", "chunked"), b"500000\r\n" + b" " * 0x500000)],
    ids=["declared", "chunked"],
)
def test_oversized_body_is_refused_before_it_ends(server, header, start):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", "/predict", headers=dict([header], Authorization=server.headers["Authorization"]))
    connection.send(start)
    assert connection.getresponse().status == 413
    connection.close()


@pytest.mark.parametrize(
    ("method", "path"),
    [
        *(("POST", path) for path in ("/predict", "/explain", "/status/predict")),
        *(("GET", path) for path in ("/model", "/metrics", "/status/summary", "/openapi.json")),
    ],
)
def test_any_token_opens_the_guarded_routes_and_nothing_else_does(server, method, path):
    def ask(authorization):
        return server.request(method, path, json={}, headers={"Authorization": authorization})

    assert [ask(f"bearer {token}").status_code for token in TOKENS] == [200, 200]
    for wrong in ("", "Bearer", "Bearer old", "Bearer old-secret2", "Basic old-secret", b"Bearer \xe9"):
        assert (ask(wrong).status_code, ask(wrong).headers["WWW-Authenticate"]) == (401, "Bearer")


@pytest.mark.parametrize("path", ["/", "/status/page.js", "/healthz", "/readyz", "/docs", "/docs/start.js"])
def test_the_probes_and_the_shells_need_no_token_and_show_nothing(server, path):
    response = server.get(path, headers={"Authorization": ""})
    assert response.status_code == 200
    assert "site_id" not in response.text
    assert set(response.headers) <= {
        *("date", "content-type", "content-length", "content-security-policy", "cache-control"),
        *("accept-ranges", "last-modified", "etag"),  # of the installed file
    }
    assert not any(token in response.text + server.process.log.read_text() for token in TOKENS)


def test_a_path_that_is_not_listed_as_open_needs_a_token(server):
    for path in ("/new-route", "/metrics/", "/status/other", "/docs/other"):
        assert server.get(path, headers={"Authorization": ""}).status_code == 401


def test_model_describes_the_snapshot(server, author):
    info = server.get("/model").json()
    assert (info["version"], info["events"], info["pinned"]) == (3, author.learner.events, False)
    assert info["ids"] == author.learner.table_stats().ids == server.metric("model_ids")
    assert info["features"] == FEATURES.model_dump(mode="json")
    assert info["model"] == author.learner.settings.model_dump(mode="json")
    assert 0 < info["age_seconds"] < server.metric("model_age_seconds")


def test_missing_and_unknown_values_and_renamed_fields_are_counted(server):
    def counts():
        series = [("missing_values", "site_id"), ("unknown_values", "ad"), ("unknown_values", "price")]
        series += [("unknown_fields", name) for name in ("siteId", "user.phone", "user", "click")]
        return [server.metric(f"predict_{name}_total", field=field) or 0 for name, field in series]

    before = counts()
    context = {"siteId": "a91", "user": {"phone": 7}, "price": 3.5, "click": 1}
    server.predict(features=context, candidates=[{"ad": 1}, {"ad": "new"}, {"ad": "newer"}])
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [3, 2, 0, 1, 1, 0, 0]


def test_names_that_callers_choose_make_a_bounded_number_of_series(server):
    server.predict(candidates=[{f'"}}\\ {number}' + "x" * 100: 1, f"\n{number}": 1} for number in range(500)])
    assert server.get("/metrics").text.count("\nonnstream_predict_unknown_fields_total{") == 51
    assert server.metric("predict_unknown_fields_total", field="(other)") >= 1


@pytest.mark.slow
def test_schemathesis_finds_the_schema_true(server, tmp_path):
    # JSON Schema cannot say that there are as many values as candidates. test_choosing.py sends those that fit.
    # A list of over 10,000 whole candidates is refused for its bytes, before they are counted.
    (tmp_path / "schemathesis.toml").write_text(
        'checks.negative_data_rejection.expected-statuses = ["400", "401", "413", "415", "422", "429"]\n'
        '[[operations]]\ninclude-path-regex = "^/choose"\n'
        'checks.positive_data_acceptance.expected-statuses = ["200", "422"]\n'
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run", str(server.base_url.join("/openapi.json"))]
    options = ["--checks=all", "--max-examples=15", "--seed=0", f"--header=Authorization: Bearer {TOKENS[0]}"]
    done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
