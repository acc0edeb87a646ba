"""/docs and /openapi.json."""

import json

import jsonschema
import pytest
from playwright.sync_api import expect

from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from tests.support.commands import call, simulated_site
from tests.support.processes import wait_for
from tests.support.servers import FEATURES, Author, serving, serving_here

pytest_plugins = ["tests.support.browser"]

TOKEN = "the-secret"
MARKUP = "<img src=x onerror=alert(1)>"


def example_of(response):
    body = response.json()["paths"]["/predict"]["post"]["requestBody"]
    (example,) = body["content"]["application/json"]["schema"]["examples"]
    return example


def names_in(example):
    return {*example["features"], *example["candidates"][0]}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    author = Author(tmp_path_factory.mktemp("store"))
    author.add_field(MARKUP)
    author.publish()
    with serving_here(author.store.url, tokens=[TOKEN]) as server:
        yield server


def test_the_example_follows_the_model_in_service_and_is_scored(tmp_path):
    author = Author(tmp_path)
    with serving_here(tmp_path) as server:
        assert names_in(example_of(server.get("/openapi.json"))) == set()
        for added in ((), ("slot",)):
            for name in added:
                author.add_field(name)
            author.publish()
            server.follow()
            example = example_of(server.get("/openapi.json"))
            assert names_in(example) == {*FEATURES.fields, *added}
            assert len(server.predict(**example)["ctr"]) == 2


@pytest.mark.parametrize(
    "fields",
    [
        {"categorical": ["imp[0].banner.w", "hour(ts)", "ts"], "multi_valued": ["user.data[*].id"]},
        {"numeric": ["price"]},
        {"multi_valued": ["tags"]},
        {"categorical": ["weekday(ts)"]},
    ],
    ids=str,
)
def test_the_example_is_valid_for_any_kind_of_field(tmp_path, fields):
    author = Author(tmp_path, FeatureSettings(label="click", **fields))
    author.publish()
    with serving_here(tmp_path) as server:
        example = example_of(server.get("/openapi.json"))
        assert names_in(example) == set(author.learner.features.fields) - {"ts", "hour(ts)", "weekday(ts)"}
        assert len(server.predict(**example)["ctr"]) == 2


def test_only_a_caller_with_a_token_sees_the_fields(guarded):
    def schema(token):
        return guarded.get("/openapi.json", headers={"Authorization": f"Bearer {token}"})

    assert names_in(example_of(schema(TOKEN))) == {*FEATURES.fields, MARKUP}
    for response in (schema("wrong"), guarded.get("/openapi.json")):
        assert response.status_code == 401
        assert "user.device" not in response.text


def test_without_tokens_the_page_shows_the_routes_at_once(tmp_path, page):
    with serving_here(tmp_path) as server:
        page.goto(f"{server.base_url}/docs")
        expect(page.get_by_text("/predict", exact=True)).to_be_visible()


def test_the_page_scores_its_example_with_no_outside_request(guarded, page):
    address = str(guarded.base_url)
    page.route(lambda url: not url.startswith(address), lambda route: route.abort())
    page.goto(f"{address}/docs")
    expect(page.locator(".info")).to_contain_text("choose Authorize")
    page.get_by_role("button", name="Authorize", exact=True).click()
    page.locator(".modal-ux input").fill("guess")
    page.get_by_role("button", name="Apply credentials").click()
    expect(page.locator(".info")).to_contain_text("The token is wrong")
    page.get_by_role("button", name="Remove authorization").click()
    page.locator(".modal-ux input").fill(TOKEN)
    page.get_by_role("button", name="Apply credentials").click()
    page.locator(".close-modal").click()

    page.get_by_text("/predict", exact=True).click()
    operation = page.locator(".opblock-post").first
    expect(operation).to_contain_text("The example has the fields")
    operation.get_by_role("button", name="Try it out").click()
    with page.expect_response(f"{address}/predict") as answer:
        operation.get_by_role("button", name="Execute").click()
    assert names_in(json.loads(answer.value.request.post_data)) == {*FEATURES.fields, MARKUP}
    expect(operation.locator(".live-responses-table")).to_contain_text('"ctr"')
    assert all(url.startswith((address, "data:")) for url in page.requested)
    assert not page.locator("img").count()


POSTS = "/predict", "/predict/batch", "/choose", "/choose/batch", "/explain"


def body_of(server, path):
    return server.get("/openapi.json").json()["paths"][path]["post"]["requestBody"]


def test_execute_succeeds_on_every_route_with_values_that_the_model_knows(tmp_path, page):
    call(tmp_path, "train", simulated_site(tmp_path), "--save")
    with serving(tmp_path) as server:
        server.wait_for_version(1)
        wait_for(lambda: server.get("/status/summary").json()["model"]["suggested"])
        page.goto(f"{server.base_url}/docs")
        answers = {}
        for path in (*POSTS, "/model", "/healthz", "/readyz", "/metrics"):
            operation = page.locator(".opblock", has=page.locator(f'[data-path="{path}"]'))
            operation.locator(".opblock-summary-control").click()
            operation.get_by_role("button", name="Try it out").click()
            with page.expect_response(f"{server.base_url}{path}") as answer:
                operation.get_by_role("button", name="Execute").click()
            assert answer.value.status == 200, path
            answers[path] = answer.value
        expect(page.locator(".opblock").first).to_contain_text("absent, null or empty is missing")
        assert answers["/metrics"].text().count("\nonnstream_predict_unknown_fields_total{") == 1  # "(other)"
    scores = answers["/predict"].json()["ctr"]
    assert scores[0] != scores[1]
    assert [each["ctr"] for each in answers["/predict/batch"].json()["responses"]] == [scores, scores[::-1]]
    for explained in answers["/explain"].json()["explanations"]:
        assert not explained["missing"] and set(explained["unknown"]) <= {"user", "ad"}


@pytest.mark.parametrize(("fields", "candidates", "most"), [(39, 10_000, 12), (3, 10_000, 20), (3, 3, 3), (3, 1, 1)])
def test_the_limit_of_explain_is_this_models_and_the_examples_keep_to_the_limits(tmp_path, fields, candidates, most):
    Author(tmp_path, FeatureSettings(label="click", categorical=[f"f{n}" for n in range(fields)])).publish()
    with serving_here(tmp_path, LimitSettings(candidates=candidates)) as server:
        body = body_of(server, "/explain")
        assert body["content"]["application/json"]["schema"]["properties"]["candidates"]["maxItems"] == most
        assert f"takes {most} candidate" in body["description"]
        for path in POSTS[:-1]:
            example = body_of(server, path)["content"]["application/json"]["example"]
            assert server.post(path, json=example).status_code == 200
        assert server.post("/explain", json={"candidates": [{}] * (most + 1)}).status_code == 422
        assert server.post("/explain", json={"candidates": [{}] * most}).status_code == 200


def test_the_schema_gives_each_fields_types_and_default_as_the_server_takes_them(tmp_path):
    Author(tmp_path, FEATURES.model_copy(update={"defaults": {"ad": "house"}})).publish()
    with serving_here(tmp_path) as server:
        schema = body_of(server, "/predict")["content"]["application/json"]["schema"]
        fields = schema["properties"]["features"]["properties"]
        assert list(fields) == list(FEATURES.fields) and fields["ad"]["default"] == "house"
        for name in (*fields, "other"):
            for value in (None, "", "cheap", "-1.5e3", 7, 1e39, True, ["a", 1], [["a"]], {"a": 1}):
                request = {"candidates": [{name: value}]}
                is_taken = server.post("/predict", json=request).status_code == 200
                assert jsonschema.Draft202012Validator(schema).is_valid(request) == is_taken, request
