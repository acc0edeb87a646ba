"""The commands that the status page gives, copied out of Chromium and run against real learners and stores."""

import re
import shlex
import time
from contextlib import ExitStack

import numpy as np
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from onnstream.stream.status import spell_time
from onnstream.stream.store.roster import Roster
from tests.support.browser import cut_off_on_a_phone
from tests.support.commands import call
from tests.support.forks import forked
from tests.support.processes import wait_for, write_config, write_events
from tests.support.servers import serving

START, GAP = 1_700_000_000, 0.01
FEATURES = {"label": "click", "categorical": ["site", "ad"], "time": "ts"}


def traffic(first, count, rate=0.1, gap=GAP):
    """Events by their number. The ad `a0` clicks more than the others."""
    numbers, draws = range(first, first + count), np.random.default_rng(first).random((count, 3)).tolist()
    return [
        {"ts": START + gap * n, "site": f"s{int(4 * site)}", "ad": f"a{int(5 * ad)}"}
        | {"click": int(luck < rate * (1.8 if ad < 0.2 else 0.8))}
        for n, (site, ad, luck) in zip(numbers, draws, strict=True)
    ]


class Desk:
    """An operator's folder, server and browser."""

    def __init__(self, folder, server, page, broker):
        self.folder, self.server, self.page, self._broker = folder, server, page, broker
        self.roster, self._topic = Roster(str(folder / "snapshots")), broker.new_topic()
        page.goto(str(server.base_url))

    def configure(self, file="onnstream.toml", features=FEATURES, **sections):
        kafka = {"bootstrap_servers": self._broker.address, "topic": self._topic, "workers": 0, "start": "earliest"}
        usual = {"kafka": kafka, "table": {"memory_mb": 8}, "learn": {"metrics_port": 0}}
        write_config(self.folder, features=features, **usual | sections).rename(self.folder / file)

    def send(self, events):
        self._broker.send(self._topic, [events[at : at + 500] for at in range(0, len(events), 500)])

    def learn(self, events, *options):
        self.send(events)
        call(self.folder, "learn", "--stop-at-end", *options)

    def train(self, events, *options, status=0):
        write_events(self.folder / "events.jsonl", events)
        return call(self.folder, "train", "events.jsonl", "--save", "--resume", *options, status=status)

    def notice(self, kind):
        return self.page.locator(f"[data-kind={kind}]")

    def copy(self, kind, words):
        """With one click, as a reader would."""
        self.notice(kind).locator(".command", has_text=words).click()
        return self.page.evaluate("getSelection().toString()").strip()

    def run(self, command, *more, status=0):
        program, *arguments = shlex.split(command)
        assert program == "onnstream"
        return call(self.folder, *arguments, *more, status=status)

    def served(self):
        return self.server.get("/model").json()

    def mean_score(self):
        return np.mean(self.server.predict(candidates=traffic(0, 200))["ctr"])

    def wait_until_served(self, name="main"):
        version = self.roster.store_of(name).catalog().served().version
        wait_for(lambda: (self.served().get("version"), self.served().get("name", "main")) == (version, name))


@pytest.fixture
def desk(tmp_path, page, kafka_broker):
    with serving(tmp_path) as server:
        yield Desk(tmp_path, server, page, kafka_broker)


def test_a_promoted_model_is_pinned_rewound_and_released_with_the_commands_of_its_warning(desk):
    wide = "--name", "wide", "--config", "the wide.toml"
    desk.configure("the wide.toml", guard={"hold_on": []})
    desk.configure(features=FEATURES | {"categorical": ["ad"]})
    desk.learn(traffic(0, 15_000))
    desk.learn([], *wide)
    call(desk.folder, "promote", "wide")
    desk.learn(traffic(15_000, 5000) + traffic(20_000, 15_000, rate=0.03), *wide)
    desk.wait_until_served("wide")
    assert desk.mean_score() < 0.05
    expect(desk.notice("rate_shift").locator(".step b:not(:empty)")).to_have_text(
        ["Check", "If it is a fault", "If the change is real"]
    )
    pin, rewind, learn = (desk.copy("rate_shift", words) for words in ("pin", "rewind", "learn"))
    assert all(each.endswith("--name wide --config 'the wide.toml'") for each in (pin, rewind, learn))
    assert re.search(r"rewind \d+ --skip 2023-11-14T22:1\d:\d\dZ now", rewind)
    assert cut_off_on_a_phone(desk.page) == []

    assert "Servers take it" in desk.run(pin).stdout
    wait_for(lambda: desk.served()["pinned"] and desk.mean_score() > 0.08)
    expect(desk.notice("rate_shift")).to_contain_text("no other pin is needed")
    assert desk.copy("rate_shift", "rewind") == rewind and desk.roster.store_of("main").catalog().pinned is None

    desk.run(rewind)
    desk.send(traffic(35_000, 5000))
    desk.run(learn, "--stop-at-end")
    status = desk.roster.store_of("wide").read_status()
    assert 23_000 < status.events <= 25_000 and not status.warnings
    desk.run(desk.copy("pin", "unpin"))
    desk.wait_until_served("wide")
    assert desk.mean_score() > 0.08


def test_a_hold_needs_no_pin_and_a_fault_that_has_ended_gets_both_its_times(desk):
    desk.configure()
    desk.learn(traffic(0, 15_000))
    desk.learn(traffic(15_000, 5000) + traffic(20_000, 10_000, rate=0.03))
    desk.wait_until_served()
    expect(desk.notice("rate_shift")).to_contain_text(f"Servers stay on version {desk.served()['version']}")
    expect(desk.notice("warning_hold")).to_contain_text("ends by itself")
    expect(desk.notice("rate_shift").locator(".command")).to_contain_text(["rewind", "learn", "accept"])
    assert desk.copy("rate_shift", "accept") == "onnstream accept"

    desk.learn(traffic(30_000, 15_000))
    expect(desk.notice("rate_shift")).to_contain_text("The data has recovered")
    *_, since, until = (rewind := desk.copy("rate_shift", "rewind")).split()
    assert spell_time(START + GAP * 18_000) < since <= spell_time(START + GAP * 20_100)
    assert spell_time(START + GAP * 30_000) <= until < spell_time(START + GAP * 36_000)
    desk.run(rewind)
    desk.run(desk.copy("rate_shift", "learn"), "--stop-at-end")
    expect(desk.notice("rate_shift")).to_have_count(0)
    assert 27_000 < desk.roster.store_of("main").read_status().events <= 35_100


def test_the_breaker_says_to_mend_the_feed_and_wait_at_rare_clicks_and_accept_is_only_for_a_real_change(desk):
    desk.configure(store={"every_seconds": 0.3})
    with forked(desk.folder, "learn"):
        desk.send(traffic(0, 150_000, rate=0.002) + traffic(150_000, 150_000, rate=0))
        fault, real = (
            desk.notice("breaker").locator(".step", has_text="If it is a fault"),
            desk.notice("breaker").locator(".step").last,
        )
        expect(fault).to_contain_text("Mend the feed of clicks, and wait")
        expect(real).to_contain_text("If the change is real")
        expect(desk.page.locator("[data-kind=breaker], [data-kind=rate_shift]").locator(".command")).to_have_count(1)
        expect(desk.page.locator("#fields input")).to_have_count(4)
        desk.run(desk.copy("breaker", "accept"))
        wait_for(lambda: desk.roster.store_of("main").read_status().events == 300_000)
        expect(desk.notice("breaker")).to_have_count(0)


def test_files_without_times_are_rewound_by_number_and_accepted_with_their_own_configuration(desk):
    untimed, wide = {"label": "click", "categorical": ["site", "ad"]}, ("--name", "wide", "--config", "wide.toml")
    desk.configure("wide.toml", untimed)
    desk.configure(features=untimed | {"categorical": ["ad"]})
    desk.train(traffic(0, 15_000), *wide)
    expect(desk.page.locator("#verdict")).to_have_text("No model is in service: promote one")
    assert "onnstream promote wide" in desk.server.post("/predict", json={}).json()["detail"]
    ready = desk.server.get("/readyz")
    assert ready.status_code == 503 and "onnstream promote NAME" in ready.text
    assert "go back" not in desk.run(desk.copy("unpromoted", "promote")).stdout
    desk.wait_until_served("wide")

    faulty = traffic(15_000, 5000) + traffic(20_000, 10_000, rate=0.03)
    desk.train(faulty, *wide, status=1)
    rewind = desk.copy("rate_shift", "rewind")
    assert rewind == "onnstream rewind 1 --name wide --config wide.toml"
    assert "--config wide.toml" in call(desk.folder, "accept", status=2).stderr
    assert "Published checkpoint" in desk.run(desk.copy("rate_shift", "accept")).stdout
    desk.run(rewind)
    desk.train(traffic(15_000, 15_000), *wide)
    desk.wait_until_served("wide")
    assert desk.served()["events"] == 30_000 and desk.mean_score() > 0.08


def test_figures_are_as_old_as_their_last_event_and_stopped_learners_show_in_the_table(desk):
    page, store = desk.page, desk.roster.store_of("main")
    desk.configure(store={"every_seconds": 0.3})
    desk.send(traffic(0, 6000))

    def has_reported_twice():
        seen = time.time()
        wait_for(lambda: (status := store.read_status()) and status.time > seen + 0.6 and status.events == 6000)
        return store.read_status()

    with ExitStack() as stack:
        main = stack.enter_context(forked(desk.folder, "learn"))
        shadow = stack.enter_context(forked(desk.folder, "learn", "--name", "a-long-name-for-a-shadow-model"))
        wait_for(lambda: (status := store.read_status()) and status.events == 6000)
        assert has_reported_twice().scored_time == has_reported_twice().scored_time
        states = page.locator("#models td[data-heading=learner]")
        expect(states).to_have_text(["running", "running"])
        expect(page.locator("#models td[data-heading='events in common']")).to_have_text(
            ["\N{EN DASH}", re.compile(r"^[23],\d{3}$")]
        )
        expect(page.locator("#freshness")).to_contain_text("days old: it is dated 2023-11-14T22:14:19Z")
        assert cut_off_on_a_phone(page) == []
        shadow.kill()
        main.terminate()
        expect(states).to_have_text(["not running", "not running"])

    stopped = store.read_status()
    store.write_status(replace(stopped, scored_time=stopped.scored_time - 600))
    with forked(desk.folder, "learn"):
        assert has_reported_twice().suggested == stopped.suggested != {}
        expect(states.first).to_have_text("running")
        expect(page.locator("#freshness")).to_contain_text(re.compile("was scored 1[0-4] minutes ago"))
        expect(page.locator("#auc-note")).to_have_text(re.compile(r"of events [\d,]+ days old"))
        expect(page.locator("#loss-card")).to_have_class(re.compile("old"))
        desk.send(traffic(6000, 10))
        expect(page.locator("#freshness")).to_contain_text(re.compile(r"was scored \d+ s ago"))
        page.route("**/status/summary", lambda route: route.abort())
        expect(states).to_have_text(["unknown", "unknown"])
