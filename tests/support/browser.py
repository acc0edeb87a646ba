"""Headless Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.shipping import program

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: while Playwright runs, no other test can start an event loop."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """`page.requested` lists the addresses that it has asked for. A script's uncaught error fails the test."""
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.requested = []
        page.set_default_timeout(120_000)
        page.on("request", lambda request: page.requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


def cut_off_on_a_phone(page):
    """What a window of 390 px has to scroll sideways, or hides a part of."""
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => [...document.querySelectorAll('.chart svg')].every((each) => each.clientWidth < 390)")
    return page.evaluate(
        """() => [...document.querySelectorAll("html, .table, td, li, .command, dd")]
            .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.textContent)"""
    )
