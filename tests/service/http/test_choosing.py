"""/choose, its batches, and the spreads of /predict."""

import json
from collections import Counter

import numpy as np
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from onnstream.model import choosing
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.scorer import ModelScorer
from tests.service.http.test_batch import EVENT, batch_of
from tests.support.servers import FEATURES, PROBE, Author, serving_here

AUCTION = {
    "features": PROBE,
    "candidates": [{"ad": 1}, {"ad": "new"}, {"ad": "newer"}, {"ad": 2}],
    "values": [1, 1, 1.2, 2],
}
TOSS_UP = {"candidates": [{"ad": "new"}, {"ad": "newer"}]}
VALUE = st.sampled_from([0, -0.0, 5e-324, 1, 1.7e308, 10**30]) | st.floats(0, 10)
SEED = st.text(max_size=5) | st.integers()


@st.composite
def auctions(draw):
    candidates = draw(st.lists(EVENT | st.none(), min_size=1, max_size=3)) * draw(st.sampled_from([1, 9]))
    values = st.lists(VALUE, min_size=len(candidates), max_size=len(candidates)) | st.none()
    given = {"candidates": st.just(candidates), "seed": SEED}
    return draw(st.fixed_dictionaries(given, optional={"features": EVENT, "values": values}))


@pytest.fixture(scope="module")
def author(tmp_path_factory):
    author = Author(tmp_path_factory.mktemp("store"))
    for kind in ("full", "delta", "delta"):
        author.publish(kind)
    return author


@pytest.fixture(scope="module")
def server(author):
    with serving_here(author.store.url) as server:
        yield server


def choose_all(server, requests):
    response = server.post("/choose/batch", json={"requests": requests})
    assert response.status_code == 200, response.text
    return response.json()["responses"]


def nearly(answer):
    return {key: pytest.approx(value, abs=1e-4) if isinstance(value, list) else value for key, value in answer.items()}


def test_the_answer_is_the_models_own_choice(server, author):
    batch = Encoder(FEATURES, scoring=True).encode_records([PROBE | each for each in AUCTION["candidates"]]).batch
    scorer = ModelScorer(author.learner.export("full"))
    scored = scorer.score(batch, spread=True)
    values = np.array(AUCTION["values"], float)
    offers = choosing.Offers(
        scored.ctr, scored.variances["ctr"], scorer.new_variances("ctr"), batch.keys, np.array([4]), values
    )
    for seed in map(str, range(10)):
        chosen = choosing.choose(offers, [seed], 1.0)
        lists = {"propensities": chosen.propensities, "ctr": scored.ctr, "spread": scored.spreads["ctr"]}
        expected = {"choice": chosen.choices[0], **{key: each.tolist() for key, each in lists.items()}, "version": 3}
        answer = server.choose(**AUCTION, seed=seed)
        assert answer == nearly(expected) and list(answer) == list(expected)


@pytest.mark.slow
def test_choices_follow_the_answered_propensities_over_100_000_seeds(server):
    auction = AUCTION | {"values": np.divide([1, 0.8, 1.1, 1], server.choose(**AUCTION)["ctr"]).tolist()}
    propensities, counts = server.choose(**auction)["propensities"], Counter()
    assert min(propensities) > 0.001
    for first in range(0, 100_000, 2500):
        answers = choose_all(server, [auction | {"seed": f"auction-{n}"} for n in range(first, first + 2500)])
        assert np.abs(np.array([each["propensities"] for each in answers]) - propensities).max() < 1e-5
        counts.update(each["choice"] for each in answers)
    assert stats.chisquare([counts[n] for n in range(4)], 100_000 * np.array(propensities)).pvalue > 0.001


@settings(max_examples=40)
@given(auctions())
def test_any_auction_gets_the_scores_of_predict_and_chances_that_add_up(server, auction):
    answer = server.choose(**auction)
    predicted = server.predict(features=auction.get("features"), candidates=auction["candidates"], spread=True)
    assert predicted == {key: answer[key] for key in ("ctr", "spread", "version")}
    chances, values = answer["propensities"], auction.get("values") or [1] * len(answer["ctr"])
    assert sum(chances) == pytest.approx(1, abs=1e-12) and min(chances) >= 0 < chances[answer["choice"]]
    assert not any(values) or not any(chance for chance, value in zip(chances, values, strict=True) if not value)


@settings(max_examples=25)
@given(st.lists(auctions(), max_size=4))
def test_a_batch_chooses_as_its_requests_would_one_by_one(server, requests):
    assert choose_all(server, requests) == [nearly(server.choose(**each)) for each in requests]


def test_a_whole_number_is_the_seed_that_its_digits_are(server):
    numbers = [*range(50), -(2**63), 2**64 - 1, 10**30]
    as_numbers, as_text = (
        [each["choice"] for each in choose_all(server, [TOSS_UP | {"seed": spell(n)} for n in numbers])]
        for spell in (int, str)
    )
    assert as_numbers == as_text and len(set(as_text)) > 1


@pytest.mark.parametrize(
    ("seed", "is_fresh"), [({}, True), ({"seed": None}, True), ({"seed": ""}, False), ({"seed": 0}, False)]
)
def test_only_a_request_with_no_seed_gets_a_fresh_draw(server, seed, is_fresh):
    answers = choose_all(server, [TOSS_UP | seed] * 100)
    assert len({each["choice"] for each in answers}) == 1 + is_fresh


def test_no_values_are_all_one(server):
    auction = AUCTION | {"seed": "a"}
    absent = {key: value for key, value in auction.items() if key != "values"}
    answers = [server.choose(**each) for each in (absent, absent | {"values": None}, absent | {"values": [1] * 4})]
    assert answers[0] == answers[1] == answers[2] != server.choose(**auction)


def test_with_no_exploration_the_highest_worth_always_wins(author):
    with serving_here(author.store.url, exploration=0) as greedy:
        answer = greedy.choose(**AUCTION)
    best = np.argmax(np.multiply(answer["ctr"], AUCTION["values"]))
    assert (answer["choice"], answer["propensities"]) == (best, np.eye(4)[best].tolist())


def test_no_request_waits_for_a_kernel_of_its_own(server):
    compiled = list(choosing._choose.signatures)
    server.choose(candidates=[None]), server.choose(candidates=[{"tags": ["x"]}] * 2000)
    server.post("/choose/batch", content=batch_of([json.dumps(AUCTION).encode(), b"{}"])).raise_for_status()
    assert choosing._choose.signatures == compiled != []


def test_predict_gives_spreads_only_to_those_who_ask(server):
    request = {"features": PROBE, "candidates": [{"ad": 1}, {"ad": "new"}]}
    plain = server.post("/predict", json=request)
    assert plain.text == json.dumps({"ctr": plain.json()["ctr"], "version": 3}, separators=(",", ":"))
    for flag in (False, None):
        assert server.post("/predict", json=request | {"spread": flag}).content == plain.content
    asked = server.predict(**request, spread=True)
    assert asked == plain.json() | {"spread": asked["spread"]} and 0 < asked["spread"][0] < asked["spread"][1]
    requests = [request, request | {"spread": True}, {"candidates": [], "spread": True}]
    responses = server.post("/predict/batch", json={"requests": requests}).json()["responses"]
    assert responses == [nearly(plain.json()), nearly(asked), {"ctr": [], "spread": [], "version": 3}]
    assert server.predict(candidates=[], spread=True) == responses[2]


BAD_REQUESTS = [
    (b"{}", 422, "candidates: there are none"),
    (b'{"candidates": null}', 422, "candidates: there are none"),
    (b'{"candidates": [], "values": []}', 422, "candidates: there are none"),
    (b'{"candidates": [{}, 3]}', 422, "candidates[1]"),
    (b'{"candidates": [{}, {"price": "dear"}], "values": [1, 2]}', 422, "candidates[1].price"),
    (b'{"candidates": [{}, {}], "values": [1]}', 422, "values: there are 1, and 2 candidates"),
    (b'{"candidates": [{}], "values": [1, 2]}', 422, "values: there are 2, and 1 candidate"),
    (b'{"candidates": [{}], "values": []}', 422, "values: there are 0"),
    *(
        (b'{"candidates": [{}, {}], "values": [1, %s]}' % value, 422, "values[1]")
        for value in (b"-0.1", b"NaN", b"Infinity", b"1e999", b"null", b'"2"', b"true", b"[1]")
    ),
    (b'{"candidates": [{}], "values": 1}', 422, "values`"),
    *((b'{"candidates": [{}], "seed": %s}' % seed, 422, "seed`") for seed in (b"1.5", b"true", b"[]", b"9" * 5000)),
    (b'{"candidates": [{}], "seed": "\\ud800"}', 400, "not JSON"),
    (b'{"candidates": [{}], "seed": "\xff"}', 400, "UTF-8"),
    (b'{"candidates": [{}], "seed": "a", "seed": "b"}', 422, "a key twice"),
    (b'{"candidates": [{}], "values": null, "values": [1]}', 422, "a key twice"),
    (b'{"candidates": [{}], "spread": true}', 422, "`spread`"),
    (b'{"candidates": [{}], "value": [1]}', 422, "`value`"),
]


@pytest.mark.parametrize(("bad", "status", "words"), BAD_REQUESTS, ids=lambda value: str(value)[:60])
def test_a_bad_request_is_refused_with_its_place_and_fails_alone_in_a_partial_batch(server, bad, status, words):
    alone = server.post("/choose", content=bad)
    assert (alone.status_code, words in alone.json()["detail"]) == (status, True), alone.text
    good = AUCTION | {"seed": "a"}
    requests = [bad, json.dumps(good).encode()]
    failed, answer = server.post("/choose/batch", content=batch_of(requests)).json()["responses"]
    assert failed["error"]["status"] == status and all(
        each in failed["error"]["detail"] for each in ("requests[0]", words)
    )
    assert answer == nearly(server.choose(**good))
    assert server.post("/choose/batch", content=batch_of(requests[:1])).json()["responses"] == [failed]
    assert server.post("/choose/batch", content=batch_of(requests, b"false")).status_code == status


@pytest.mark.parametrize("key", ["seed", "values", "spread"])
def test_explain_refuses_the_keys_of_other_routes(server, key):
    assert f"unknown field `{key}`" in server.post("/explain", json={key: None}).json()["detail"]


def test_the_schema_describes_the_answers_and_its_examples_are_answered(server):
    schema = server.get("/openapi.json").json()
    operations = schemathesis.openapi.from_dict(schema)
    for path in ("/choose", "/choose/batch"):
        [example] = schema["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["examples"]
        operations[path]["POST"].validate_response(server.post(path, json=example).raise_for_status())
    partial = server.post("/choose/batch", json={"requests": [AUCTION, {}], "partial": True}).raise_for_status()
    operations["/choose/batch"]["POST"].validate_response(partial)
