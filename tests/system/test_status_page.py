"""The page in Chromium, on a real server whose store `train` fills."""

import csv
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from stream.simulator import Simulator
from tests.support.commands import call
from tests.support.servers import serving
from tests.support.shipping import program

MARKUP = "<img src=x onerror=alert(1)>"
SITE = {
    "features": {
        "label": "click",
        "categorical": ["<script>", MARKUP, "__proto__"],
        "numeric": ["price"],
        "multi_valued": ["tags"],
    },
    "model": {"preset": "small"},
    "table": {"memory_mb": 8},
}

expect.set_options(timeout=120_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        yield browser.new_page()
        browser.close()


def train(folder, simulator, *options):
    with (folder / "clicks.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["click", "<script>", MARKUP, "__proto__", "price", "tags"])
        for event in simulator.draw(4000)[0]:
            tags = f"{event['interest']}|{event['device']}"
            rows.writerow([*(event[name] for name in ("click", "site", "ad", "position", "price")), tags])
    call(folder, "train", "clicks.csv", "--save", *options)


def curve_length(page):
    return len(page.locator("#loss-chart polyline.model").get_attribute("points").split())


def test_page_follows_a_server_from_no_model_to_a_growing_curve_and_predicts(tmp_path, page):
    requested, errors, simulator = [], [], Simulator()
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", errors.append)
    with serving(tmp_path, {"tokens": ["open-sesame"]}, **SITE) as server:
        page.goto(str(server.base_url))
        expect(page.get_by_role("status").first).to_contain_text("No model yet")
        assert not re.search("NaN|undefined|null", page.inner_text("body"))

        train(tmp_path, simulator)
        expect(page.locator("#events")).to_have_text("4,000")
        young = curve_length(page)
        train(tmp_path, simulator, "--resume")
        expect(page.locator("#events")).to_have_text("8,000")
        assert curve_length(page) > young > 1
        expect(page.locator("#calibration-chart circle").first).to_be_visible()

        assert "<script>" not in page.inner_text("body")  # field names need the token
        page.get_by_label("Bearer token").fill("open-sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#fields label")).to_have_text(["<script>", MARKUP, "__proto__", "price", "tags"])
        assert page.locator("main script, main img").count() == 0

        expect(page.locator("#version")).to_have_text("2")
        for name, text in {"<script>": "0", "__proto__": "3", "price": "0.5", "tags": "1|tv"}.items():
            page.get_by_label(name).fill(text)
        page.get_by_role("button").click()
        server.headers["Authorization"] = "Bearer open-sesame"
        answer = server.predict(features={"<script>": 0, "__proto__": 3, "price": 0.5, "tags": [1, "tv"]})
        expect(page.locator("#answer")).to_contain_text(f"{100 * answer['ctr'][0]:#.3g}% chance")

        page.get_by_label("price").fill("<b>dear</b>")
        page.get_by_role("button").click()
        expect(page.locator("#answer")).to_contain_text(re.compile("price.*<b>dear</b>"))

    expect(page.locator("#verdict")).to_have_text("The server does not answer")
    assert errors == []
    assert all(url.startswith(str(server.base_url)) for url in requested)
