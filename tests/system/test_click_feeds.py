"""Faulty click topics, through `learn` and a real broker with the default settings."""

import json
import uuid
from random import Random

import numpy as np
import pytest

from onnstream.stream.store.store import Store
from tests.support.commands import call
from tests.support.forks import forked
from tests.support.processes import write_config
from tests.system.test_rare_clicks import in_arrays, status_shows

START, HOUR = 1_700_000_000, 3600
RATES = {"ios": 0.2, "android": 0.1, "web": 0.05}
IMPRESSIONS, MEAN = 40_000, sum(RATES.values()) / len(RATES)


class Site:
    """Four impressions a second, from three platforms."""

    def __init__(self, folder, broker):
        self.folder, self.broker, self.store = folder, broker, Store(str(folder / "snapshots"))
        self.topics, random = (broker.new_topic(2), broker.new_topic(2)), Random(0)
        self.impressions, self.clicks = [], []
        for number in range(IMPRESSIONS):
            platform, name = random.choice(list(RATES)), str(uuid.UUID(int=random.getrandbits(128)))
            shown = {"impression_id": name, "platform": platform, "ts": START + number / 4}
            self.impressions.append(shown)
            if random.random() < RATES[platform]:
                self.clicks.append(shown | {"ts": shown["ts"] + random.uniform(1, 200)})
        self.clicks.sort(key=lambda click: click["ts"])
        self.configure()

    def configure(self, **sections):
        write_config(
            self.folder,
            features={"label": "click", "categorical": ["platform"], "time": "ts"},
            kafka={"bootstrap_servers": self.broker.address, "topic": self.topics[0]},
            join={"clicks_topic": self.topics[1]} | sections.pop("join", {}),
            learn={"metrics_port": 0},
            **sections,
        )

    def send(self, impressions=(), clicks=()):
        self.broker.send(self.topics[0], in_arrays(impressions))
        self.broker.send(self.topics[1], clicks)

    def learn(self):
        return call(self.folder, "learn", "--stop-at-end").stderr

    def learn_all(self):
        self.send(self.impressions, self.clicks)
        return self.learn()

    def scores(self, platforms, *options):
        (self.folder / "probes.jsonl").write_text("".join(json.dumps({"platform": each}) + "\n" for each in platforms))
        return np.array(call(self.folder, "predict", "probes.jsonl", *options).stdout.split()[1:], float)

    def mean_score(self, *options):
        return self.scores(RATES, *options).mean()

    def assert_serves_the_truth(self, platforms=tuple(RATES)):
        assert self.scores(platforms) == pytest.approx([RATES[each] for each in platforms], rel=0.15)

    def assert_is_held(self, kind, words):
        status = self.store.read_status()
        assert words in next(warning.message for warning in status.warnings if warning.kind == kind)
        assert "warning" in status.holds
        assert not self.store.catalog().published()


@pytest.fixture
def site(tmp_path, kafka_broker):
    return Site(tmp_path, kafka_broker)


def of_ios(events):
    return [event for event in events if event["platform"] == "ios"]


def test_one_platform_s_upper_case_uuids_match(site):
    for click in of_ios(site.clicks):
        click["impression_id"] = click["impression_id"].upper()

    site.learn_all()

    site.assert_serves_the_truth()
    assert site.store.read_status().totals.warnings == {}


def test_an_unfilled_macro_for_an_id_is_named_and_not_learned(site):
    for event in of_ios(site.impressions + site.clicks):
        event["impression_id"] = "${AUCTION_ID}"

    site.learn_all()

    site.assert_is_held("id_reused", '"${AUCTION_ID}"')
    totals = site.store.read_status().totals
    assert totals.join.reused_impressions == len(
        of_ios(site.impressions[: totals.join.reused_impressions + round(totals.scored.events)])
    )
    call(site.folder, "accept")
    site.learn()
    site.assert_serves_the_truth(["android", "web"])


@pytest.mark.parametrize("every", [1, 6], ids=["over half of the clicks", "a tenth"])
def test_an_unfilled_macro_on_clicks_alone_is_unmatched_named_and_held(site, every):
    for click in (lost := of_ios(site.clicks)[::every]):
        click["impression_id"] = "${AUCTION_ID}"

    site.learn_all()

    site.assert_is_held("id_reused", '"${AUCTION_ID}" in "impression_id" stands on many clicks')
    join = site.store.read_status().totals.join
    assert join.repeated_clicks == 0
    assert join.unmatched_clicks > 0.8 * len(lost)
    call(site.folder, "accept")
    site.learn()
    site.assert_serves_the_truth(["android", "web"])


@pytest.mark.parametrize(
    ("hours", "platforms", "words"),
    [(3, RATES, "about 3 hours after"), (-3, RATES, "about 3 hours before"), (3, ["android"], "about 3 hours after")],
)
def test_clicks_with_a_wrong_clock_publish_nothing_and_give_the_offset(site, hours, platforms, words):
    for click in site.clicks:
        click["ts"] += hours * HOUR * (click["platform"] in platforms)

    site.learn_all()

    site.assert_is_held("feedback_unmatched", f"{words} their impressions")


def test_a_log_of_under_two_windows_is_judged_at_its_end(site):
    for click in of_ios(site.clicks):
        click["impression_id"] += "?"
    site.impressions = site.impressions[:4000]
    site.clicks = [click for click in site.clicks if click["ts"] < START + 1000]
    site.clicks.append({"impression_id": "closes every window", "ts": START + 24 * HOUR})

    site.learn_all()

    status = site.store.read_status()
    assert ([warning.kind for warning in status.warnings], status.holds) == (["feedback_unmatched"], ("warning",))


def test_with_no_holds_unmatched_clicks_only_warn(site):
    site.configure(guard={"hold_on": []})
    for click in of_ios(site.clicks):
        click["impression_id"] += "?"

    assert "feedback_unmatched: 5" in site.learn_all()

    site.assert_serves_the_truth(["android"])


def test_a_click_topic_that_pauses_is_reported_and_loses_no_click(site):
    site.configure(join={"silence_seconds": 0.5}, store={"every_seconds": 0.2})
    half = len(site.clicks) // 2
    site.send(site.impressions, site.clicks[:half])
    with forked(site.folder, "learn") as learner:
        paused = status_shows(site.folder, learner, lambda now: now.source.join and now.source.join.clicks_silent)
        paused = status_shows(site.folder, learner, lambda now: now.time > paused.time + 2)
        assert paused.totals.scored.events < IMPRESSIONS / 2
        site.send(clicks=site.clicks[half:])
        status_shows(site.folder, learner, lambda now: now.events > 0.85 * IMPRESSIONS)
    site.send(clicks=[{"impression_id": "closes every window", "ts": START + 24 * HOUR}])
    site.learn()

    scored = site.store.read_status().totals.scored
    assert (scored.events, scored.clicks) == (IMPRESSIONS, len(site.clicks))
    assert "Impressions wait until clicks come" in learner.log.read_text()
    assert site.mean_score() == pytest.approx(MEAN, rel=0.15)


@pytest.mark.parametrize("lost", [(0, 4000), (4000, 7000)], ids=["at the start", "later"])
def test_a_spell_whose_clicks_are_lost_for_good_is_not_served_as_non_clicks(site, lost):
    site.clicks = [click for click in site.clicks if not lost[0] <= click["ts"] - START < lost[1]]

    site.learn_all()

    published = [each.version for each in site.store.catalog().published()]
    assert site.store.read_status().events == pytest.approx(4 * (9600 - lost[1] + lost[0]), rel=0.03)
    assert [site.mean_score("--version", each) for each in published] == pytest.approx([MEAN] * len(published), rel=0.2)
