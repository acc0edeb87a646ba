"""The page in Chromium, on one real server. Real commands fill its store, and statuses are written for the rest."""

import json
import os
import re
import shutil
import time
from contextlib import ExitStack

import numpy as np
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from onnstream.model.conversions.weights import span_ends
from onnstream.stream.kafka.embedded import embedded_broker
from onnstream.stream.simulator import TRUE_CTR, Simulator
from onnstream.stream.source import JoinStats, SourceStats
from onnstream.stream.status import DataWarning
from onnstream.stream.store.store import Store
from tests.support.brokers import Broker
from tests.support.browser import cut_off_on_a_phone
from tests.support.commands import call
from tests.support.forks import forked
from tests.support.processes import running, wait_for, write_config
from tests.support.servers import serving
from tests.support.shipping import ROOT
from tests.support.statuses import conversion_status

TOKEN = "open-sesame"
MARKUP = "<img src=x onerror=alert(1)>"
FEATURES = {
    "label": "click",
    "categorical": ["<script>", MARKUP, "__proto__", "device"],
    "numeric": ["price"],
    "multi_valued": ["tags"],
}
FIELDS = ["<script>", MARKUP, "__proto__", "device", "price", "tags"]


class Site:
    """A folder with a configuration, a store and a running server."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.store_folder, self._simulator = folder / "snapshots", Simulator()
        self.server = stack.enter_context(serving(folder, {"tokens": [TOKEN]}))
        self.server.headers["Authorization"] = f"Bearer {TOKEN}"
        self.url = str(self.server.base_url)

    @property
    def store(self):
        return Store(str(self.store_folder))

    def configure(self, features=FEATURES, recent_events=1000, **sections):
        """By default the recent clicks are too few to judge, so that a young model's quality raises no notice."""
        serve = {"port": self.server.port, "tokens": [TOKEN]}
        sections |= {"table": {"memory_mb": 8}, "monitor": {"recent_events": recent_events}}
        write_config(self.folder, features=features, serve=serve, **sections)

    def events(self, count):
        return [
            each
            | {"<script>": each["site"], MARKUP: each["ad"], "__proto__": each["position"]}
            | {"tags": [each["interest"], each["device"]]}
            for each in self._simulator.draw_with_truth(count)
        ]

    def train(self, events, *options):
        (self.folder / "clicks.jsonl").write_text("\n".join(map(json.dumps, events)))
        call(self.folder, "train", "clicks.jsonl", "--save", *options)
        created = self.store.catalog().served().created
        wait_for(lambda: self.server.get("/model").json().get("created") == created)
        wait_for(lambda: self.summary()["learner"] and self.summary()["learner"]["state"] == "trained")

    def start_over(self, events=None, **settings):
        """Puts a new model in service, as version 1 of a new store."""
        shutil.rmtree(self.store_folder, ignore_errors=True)
        self.configure(**settings)
        self._simulator = Simulator()
        self.train(events or self.events(4000))
        self._trained = self.store.read_status()

    def report(self, age_seconds=0, **changes):
        """Writes the status of a running learner."""
        alive = {"phase": "learning", "every_seconds": 600, "events_per_second": 3244}
        changes = alive | {"source": SourceStats(broker_up=True)} | changes
        self.store.write_status(replace(self._trained, time=time.time() - age_seconds, **changes))

    def summary(self):
        return self.server.get("/status/summary").json()

    def stop_server(self):
        self.server.process.terminate()
        self.server.process.wait(60)

    def start_server(self):
        environment = os.environ | {"TMPDIR": str(self.folder / "tmp")}
        self.server.process = self._stack.enter_context(running(self.folder, "serve", env=environment))
        wait_for(lambda: self.server.answers("/healthz"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ExitStack() as stack:
        yield Site(tmp_path_factory.mktemp("site"), stack)


def enter_token(page, text=TOKEN):
    page.get_by_label("Bearer token").fill(text)
    page.keyboard.press("Enter")


def open_page(page, site):
    page.goto(site.url)
    enter_token(page)


def open_form(page, site):
    open_page(page, site)
    page.click("#clear")


def expect_state(page, verdict, tone, *notices):
    expect(page.locator("#warnings li")).to_have_text([re.compile(each) for each in notices])
    expect(page.locator("#verdict")).to_have_text(verdict)
    expect(page.locator("#verdict")).to_have_class(tone)
    assert not re.search(r"NaN|undefined|null|Infinity|\[object", page.inner_text("body"))


def is_dimmed(page, selector):
    return float(page.locator(selector).evaluate("figure => getComputedStyle(figure).opacity")) < 0.5


def drawn(page, series):
    """A line's values, read off the chart by its axis."""
    chart = page.locator("#loss-chart")
    levels = [float(line.get_attribute("y1")) for line in chart.locator("line").all()]
    labels = [float(text) for text in chart.locator("text[text-anchor=end]").all_text_contents()]
    points = chart.locator(f"polyline.{series}").get_attribute("points").split()
    return np.polyval(np.polyfit(levels, labels, 1), [float(point.split(",")[1]) for point in points])


def percent(ctr):
    return f"{100 * ctr:#.3g}%"


TRAINED = "Serving a model trained from files, with no learner"


def test_a_model_from_files_has_no_learner_and_its_curve_grows_with_more_files(site, page):
    site.start_over(features=FEATURES | {"logged_ctr": TRUE_CTR})
    open_page(page, site)
    expect(page.locator("#events")).to_have_text("4,000")
    expect_state(page, TRAINED, "waiting")
    young = len(drawn(page, "model"))

    site.train(site.events(4000), "--resume")
    expect(page.locator("#events")).to_have_text("8,000")
    expect(page.locator("#version")).to_have_text("2")
    assert len(drawn(page, "model")) > young > 1
    expect(page.locator("#calibration-chart circle").first).to_be_visible()
    titles = ["events seen", "logloss", "predicted click rate", "observed click rate"]
    expect(page.locator(".chart .title")).to_have_text(titles)
    expect(page.locator(".legend .logged")).to_contain_text("the floor")

    site.report(age_seconds=86400, phase="trained")
    expect(page.locator("#auc-note")).to_have_text("measured 24 hours ago")
    expect_state(page, TRAINED, "waiting")
    assert "a second" not in page.inner_text("#figures")
    assert all(url.startswith(site.url) for url in page.requested)


def test_pins_and_a_stopped_learner_show_as_the_server_has_them(site, page):
    site.start_over()
    open_page(page, site)
    call(site.folder, "snapshots", "pin", 1)
    expect_state(page, TRAINED, "caution", r"Version 1 is pinned\..*onnstream snapshots unpin")
    expect(page.locator("#version-note")).to_contain_text("pinned")
    call(site.folder, "snapshots", "unpin")
    expect_state(page, TRAINED, "waiting")

    with embedded_broker() as address:
        broker = Broker(address)
        kafka = {"bootstrap_servers": address, "topic": broker.new_topic(), "workers": 0}
        site.configure(kafka=kafka | {"start": "earliest"}, store={"every_seconds": 0.5}, learn={"metrics_port": 0})

        def says_while_fed(verdict):
            assert learner.poll() is None, learner.log.read_text()
            broker.send(kafka["topic"], site.events(20))
            time.sleep(0.3)
            return page.inner_text("#verdict") == verdict

        with forked(site.folder, "learn") as learner:
            wait_for(lambda: says_while_fed("Learning and serving"))
            call(site.folder, "snapshots", "pin", 1)
            wait_for(lambda: says_while_fed("Learning, while a pin holds the served model"))
            wait_for(lambda: "pin" in site.store.read_status().holds)
        assert learner.returncode == 0

    stopped = "Serving, but the learner has stopped"
    expect_state(page, stopped, "caution", "Version 1 is pinned", "The learner has stopped")
    assert "a second" not in page.inner_text("#figures")
    assert is_dimmed(page, "#logloss")
    call(site.folder, "snapshots", "unpin")
    expect_state(page, stopped, "caution", "The learner has stopped")


def test_a_lost_store_is_named_until_it_is_back(site, page):
    site.start_over()
    site.report()
    open_page(page, site)
    expect_state(page, "Learning and serving", "good")
    assert not is_dimmed(page, "#logloss")
    moved = site.store_folder.rename(site.folder / "moved")
    expect_state(page, "Needs attention", "bad", "cannot read its store")
    assert is_dimmed(page, "#logloss")
    assert "a second" not in page.inner_text("#figures")
    moved.rename(site.store_folder)
    expect_state(page, "Learning and serving", "good")


def test_figures_dim_and_age_without_the_server_and_go_when_it_returns_empty(site, page):
    site.start_over()
    site.report()
    open_form(page, site)
    expect(page.locator("#events-note")).to_have_text("3,244 a second")
    page.route("**/status/predict", lambda route: route.abort())
    page.click("#predict")
    expect(page.locator("#answer")).to_have_text("The server did not answer. Try again.")

    site.stop_server()
    try:
        expect_state(page, "The server does not answer", "bad", "cannot reach the server")
        assert all(is_dimmed(page, figure) for figure in ("#logloss", "#version", "#loss-chart"))
        assert "a second" not in page.inner_text("#figures")
        expect(page.locator("#predict")).to_be_disabled()
        for age in (page.locator("#auc-note"), page.locator("#version-note")):
            expect(age).not_to_have_text(age.inner_text())
        shutil.rmtree(site.store_folder)
    finally:
        site.start_server()
    expect_state(page, "No model yet: waiting for a learner to write to this store", "waiting")
    assert not re.search(r"\d", page.inner_text("main"))
    assert page.locator("svg").count() == 0

    site.start_over()
    expect(page.locator("#predict")).to_be_enabled()
    expect(page.locator("#answer")).to_be_empty()


def test_the_chart_agrees_with_the_card_when_clicks_are_rare(site, page):
    random = np.random.default_rng(0)
    events = [{"click": int(random.random() < 0.0005), "ad": row % 50} for row in range(60_000)]
    site.start_over(events, features={"label": "click", "categorical": ["ad"]}, recent_events=20_000)
    open_page(page, site)
    expect(page.locator("#events")).to_have_text("60,000")
    card = float(page.inner_text("#logloss")), float(page.inner_text("#logloss-note").split()[-1])
    assert drawn(page, "model")[-1] / drawn(page, "constant")[-1] == pytest.approx(card[0] / card[1], abs=0.01)


def warning(kind, field=None, value=None):
    return DataWarning(kind, field, value, 4000, None, f"{kind} of {field} = {value}")


WARNINGS = (
    warning("rate_shift"),
    warning("segment_shift", "secret_field", MARKUP),
    warning("segment_shift", "secret_field", "secret_value"),
    warning("field_missing", "secret_field"),
    warning("field_unknown", "secret_field"),
    warning("time_reversed"),
)


def test_each_trouble_of_a_learner_has_its_notice_for_as_long_as_it_lasts(site, page):
    site.start_over()
    open_page(page, site)
    for changes, notice in [
        ({"holds": ("breaker",)}, "The breaker is open.*onnstream accept"),
        ({"holds": ("gate",)}, "The gate is holding"),
        ({"source": SourceStats(broker_up=False)}, "cannot reach the broker"),
        ({"source": SourceStats(broker_up=True, registry_up=False)}, "cannot reach the schema registry"),
        ({"source": SourceStats(broker_up=True, blocked_partitions=1)}, "open transaction blocks a partition"),
        ({"source": SourceStats(broker_up=True, join=JoinStats(clicks_silent=True))}, "click topic is silent"),
    ]:
        site.report(**changes)
        expect_state(page, "Needs attention", "bad", notice)
    site.report(holds=("catch_up",))
    expect_state(page, "Learning and serving", "caution", "catching up")
    site.report(events_per_second=0)
    expect_state(page, "Serving, but not learning just now", "waiting")

    site.report(age_seconds=31, every_seconds=10)  # what a killed learner leaves
    expect_state(page, "Serving, but the learner is not reporting", "caution", "may have been killed")
    assert "a second" not in page.inner_text("#figures")
    assert is_dimmed(page, "#logloss")
    site.report(age_seconds=301, every_seconds=10)
    expect_state(page, "Needs attention", "bad", "may have been killed")


def test_the_page_is_empty_without_a_token_and_shows_warnings_with_their_names_to_one(site, page):
    site.start_over()
    site.report(warnings=WARNINGS, holds=("warning", "gate"), gate_objection="secret_field is empty")
    page.goto(site.url)
    expect_state(page, "Enter one of the server's tokens to see this page", "waiting")
    expect(page.locator("main")).to_be_hidden()
    assert not re.search(r"4,000|\d\.\d|secret|onerror", page.locator("body").text_content())

    enter_token(page)
    holds = ["A warning holds the served model", "The gate is holding"]
    expect_state(page, "Needs attention", "bad", *(each.kind for each in WARNINGS), *holds)
    details = [each.message for each in WARNINGS]
    expect(page.locator("#warnings .detail")).to_contain_text([*details, "", "secret_field is empty"])
    assert page.locator("main script, main img").count() == 0

    assert cut_off_on_a_phone(page) == []


def test_a_selected_command_stays_selected_while_notices_come_and_go(site, page):
    site.start_over()
    site.report(holds=("gate",), gate_objection="it predicted first")
    open_form(page, site)
    page.locator("[data-kind=gate] .command").click()
    site.report(holds=("breaker", "gate"), gate_objection="second", source=SourceStats(broker_up=False))
    expect(page.locator("#warnings li")).to_contain_text(["broker", "breaker", "second"])
    site.report(holds=("gate",), gate_objection="it predicted third")
    expect(page.locator("#warnings li")).to_have_text([re.compile("third")])
    assert page.evaluate("getSelection().toString()").strip() == "onnstream snapshots list"


def test_a_wrong_token_is_called_wrong_and_a_pasted_header_is_accepted(site, page):
    site.start_over()
    page.goto(site.url)
    for wrong, right in [("guess", f"Bearer {TOKEN}"), ("sésame €", f" Authorization: bearer {TOKEN} ")]:
        enter_token(page, wrong)
        expect(page.locator("#token-answer")).to_have_text("The token is wrong.")
        assert "<script>" not in page.inner_text("body")
        enter_token(page, right)
        expect(page.locator("#token-answer")).to_have_text("Accepted.")
        expect(page.locator(".candidate").first.locator("label")).to_have_text(FIELDS, use_inner_text=True)
    assert page.locator("main script, main img").count() == 0


def test_the_forms_route_has_the_tokens_and_the_limits_of_predict(site):
    site.start_over()
    assert site.server.post("/status/predict", json={}, headers={"Authorization": "Bearer guess"}).status_code == 401
    assert site.server.post("/status/predict", json={"candidates": [{}] * 10_001}).status_code == 422
    assert site.server.post("/status/predict", content=b" " * (5 << 20)).status_code == 413


def test_the_form_scores_candidates_as_predict_does_and_marks_unknown_values(site, page):
    site.start_over()
    open_form(page, site)
    for name, text in {"<script>": "0", "__proto__": "3", "device": "phone", "price": "0.5", "tags": "1|tv"}.items():
        page.get_by_label(name).fill(text)
    page.click("#predict")
    features = {"<script>": 0, "__proto__": 3, "device": "phone", "price": 0.5, "tags": [1, "tv"]}
    expect(page.locator("#answer")).to_contain_text(f"{percent(site.server.predict(features=features)['ctr'][0])} ch")
    expect(page.locator("#unknown-note")).to_be_hidden()

    page.get_by_label("price").fill("<b>dear</b>")
    assert page.inner_text("#answer") == ""
    page.click("#predict")
    expect(page.locator("#answer")).to_have_text(re.compile("^price.*<b>dear</b>"))
    page.get_by_label("price").fill("0.5")

    devices = ["phone", "phnoe", "Phone", ""]
    for device in devices[1:]:
        page.click("#add")
        page.get_by_label("device").last.fill(device)
    page.click("#predict")
    ctr = site.server.predict(features=features, candidates=[{"device": each} for each in devices])["ctr"]
    expect(page.locator(".score")).to_have_text([percent(each) for each in ctr])
    assert [each.input_value() for each in page.locator("input[aria-invalid]").all()] == ["phnoe", "Phone"]
    expect(page.locator("#unknown-note")).to_be_visible()

    page.get_by_role("button", name="Remove").nth(1).click()
    assert [each.input_value() for each in page.get_by_label("device").all()] == ["phone", "Phone", ""]
    assert page.locator(".score").all_inner_texts() == [""] * 3
    page.get_by_label("price").last.fill("dear")
    page.click("#predict")
    expect(page.locator("#answer")).to_contain_text("Candidate 3, price")


def test_a_newcomers_first_click_scores_two_examples_that_the_model_knows(site, page):
    site.start_over([each | {MARKUP: MARKUP} for each in site.events(300)])
    open_page(page, site)
    expect(page.locator(".candidate")).to_have_count(2)
    page.click("#predict")
    expect(page.locator("#answer")).to_contain_text("Each candidate's chance")
    assert len(set(page.locator(".score").all_inner_texts())) == 2
    expect(page.locator("#unknown-note")).to_be_hidden()
    assert all(page.get_by_label(name).last.input_value() for name in (MARKUP, "device", "price", "tags"))
    assert page.locator("main script, main img").count() == 0

    device, menu = page.get_by_label("device").first, page.locator(".field", has_text="device").first.locator("select")
    commonest = device.input_value()
    other = page.get_by_label("device").last.input_value()
    menu.select_option(index=1)
    expect(device).to_have_value(other)
    expect(page.locator("#answer")).to_be_empty()
    page.click("#clear")
    with page.expect_response("**/status/summary"):
        expect(page.locator("#fields input")).to_have_count(len(FIELDS))
    expect(device).to_have_value("")
    page.click("#suggest")
    expect(device).to_have_value(commonest)

    call(site.folder, "forget", "device", commonest)
    expect(menu.locator("option").first).to_have_text(other)
    assert commonest not in site.store.read_status().suggested["device"]


def test_a_store_of_an_older_release_has_no_values_and_a_form_that_works(site, page):
    shutil.rmtree(site.store_folder, ignore_errors=True)
    shutil.copytree(ROOT / "tests/fixtures/store_format_2", site.store_folder)
    created = site.store.catalog().served().created
    open_page(page, site)
    wait_for(lambda: site.server.get("/model").json().get("created") == created)
    expect(page.locator("#form-note")).to_contain_text("No value is known to be common")
    page.click("#predict")
    expect(page.locator("#answer")).to_contain_text("chance of a click")
    expect(page.locator("#suggest")).to_be_hidden()


def test_delays_have_distinct_and_exact_headings_for_any_window(site, page):
    site.start_over()
    open_page(page, site)
    for window, first, last in [
        (1, "0.00195 s", "1 s"),
        (60, "0.117 s", "1 minute"),
        (9000, "17.6 s", "2.5 hours"),
        (30 * 86400, "1.41 hours", "30 days"),
    ]:
        rates = [(delay, 0.1) for delay in span_ends(window).tolist()]
        site.report(conversions=conversion_status(window_seconds=window, rates_by_delay=rates))
        expect(page.locator("#conversions-note")).to_contain_text(f"window of {last}.")
        headings = page.locator("#delays td:first-child").all_inner_texts()
        assert (headings[0], headings[-1], len(set(headings))) == (first, last, len(rates))


def test_a_late_answer_is_not_shown_beside_edited_inputs(site, page):
    site.start_over()
    open_form(page, site)
    held = []
    page.route("**/status/predict", lambda route: held.append(route))
    page.click("#predict")
    wait_for(lambda: page.get_by_label("device").fill("tv") or held)
    with page.expect_response("**/status/predict"):
        held[0].continue_()
    with page.expect_response("**/status/summary"):
        pass
    assert page.inner_text("#answer") == ""


def test_another_model_with_the_same_version_brings_its_own_fields(site, page):
    site.start_over()
    open_form(page, site)
    page.click("#predict")
    expect(page.locator("#answer")).to_contain_text("from version 1")
    site.start_over()
    expect(page.locator("#answer")).to_be_empty()

    fields = ["imp[0].banner.w", "hour(ts)", "position"]
    request = {"imp": [{"banner": {"w": 300}}], "ts": 1_700_000_000}  # in the hour from 22:00
    events = [request | {"click": row % 3 == 0, "position": 1} for row in range(500)]
    site.start_over(events, features={"label": "click", "categorical": fields, "defaults.position": 1})
    expect(page.locator("#fields label")).to_have_text(fields)
    expect(page.get_by_label("position")).to_have_attribute("placeholder", "1 (default)")
    page.get_by_label(fields[0]).fill("300")
    page.get_by_label(fields[1]).fill("22")
    page.click("#predict")
    [ctr] = site.server.predict(features=request)["ctr"]
    expect(page.locator("#answer")).to_have_text(f"{percent(ctr)} chance of a click, from version 1")
    expect(page.locator("#unknown-note")).to_be_hidden()


def test_explain_puts_each_fields_share_under_it_until_an_input_changes(page, site):
    site.start_over()
    open_form(page, site)
    page.get_by_label("<script>").fill("0")
    page.get_by_label("device").fill("toaster")
    page.click("#explain")
    expect(page.locator("#answer")).to_contain_text("what it adds to the log odds")
    expect(page.locator(".mark")).to_have_text(["", "missing", "missing", "unknown", "missing", "missing"])
    (explained,) = site.server.post("/explain", json={"features": {"<script>": 0, "device": "toaster"}}).json()[
        "explanations"
    ]
    shown = [float(text) for text in page.locator(".share").all_inner_texts()]
    assert shown == pytest.approx([explained["shares"][field] for field in FIELDS], abs=0.0051)
    page.get_by_label("device").fill("phone")
    expect(page.locator(".share")).to_have_text([""] * len(FIELDS))


def test_history_is_named_and_explained_but_has_no_box(page, site):
    events = [{MARKUP: n % 7, "device": n % 3, "click": int(n % 5 == 0), "ts": 1.7e9 + n} for n in range(1000)]
    site.start_over(events, features=FEATURES | {"time": "ts", "history": [MARKUP, [MARKUP, "device"]]})
    open_form(page, site)
    names = [f"history({MARKUP})", f"history({MARKUP}, device)"]
    expect(page.locator("#form-note")).to_contain_text(" and ".join(names))
    expect(page.locator("#fields label")).to_have_text(FIELDS)
    page.get_by_label(MARKUP).fill("0")
    page.click("#explain")
    expect(page.locator(".of-history span")).to_have_count(2)
    shown = dict(text.rsplit(" ", 1) for text in page.locator(".of-history span").all_inner_texts())
    shares = site.server.post("/explain", json={"features": {MARKUP: 0}}).json()["explanations"][0]["shares"]
    assert [float(shown[name]) for name in names] == pytest.approx([shares[name] for name in names], abs=0.0051)
    page.get_by_label("device").fill("phone")
    expect(page.locator(".of-history")).to_be_empty()
