"""/docs and /openapi.json."""

import json

import pytest
from playwright.sync_api import expect

from onnstream.model.encoding.settings import FeatureSettings
from tests.support.servers import FEATURES, Author, serving_here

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
