"""Conversions as they really arrive, through the commands and Apache Kafka."""

import csv
from datetime import UTC, datetime

import numpy as np
import pytest

from onnstream.stream.store.store import Store
from tests.support.campaigns import DAY, HOUR, START, WEEK, YEAR_2100, Campaign, clicks_on, feed_of
from tests.support.commands import call
from tests.support.forks import forked
from tests.support.processes import wait_for, write_config

CAMPAIGNS = Campaign("low", 0.1, 2 * HOUR), Campaign("high", 0.3, 10 * HOUR)
TRUTH = [campaign.rate_within(WEEK) for campaign in CAMPAIGNS]
FEATURES = {"categorical": ["campaign", "site"], "time": "ts"}


@pytest.fixture(scope="module")
def clicks():
    return clicks_on(CAMPAIGNS, 8, 1000)


class Site:
    """A folder whose learner reads a topic of clicks and one of their conversions."""

    def __init__(self, folder, broker, features=FEATURES):
        self.folder, self.broker = folder, broker
        self.events, self.conversions = broker.new_topic(2), broker.new_topic(2)
        folder.mkdir(exist_ok=True)
        kafka = {"bootstrap_servers": broker.address, "topic": self.events}
        sections = {"learn": {"metrics_port": 0}, "store": {"every_seconds": 1}}
        write_config(folder, features=features, kafka=kafka, conversions={"topic": self.conversions}, **sections)

    def send(self, clicks, feed, start=-np.inf, end=np.inf):
        events = [record | {"impression_id": number} for number, record in enumerate(clicks.records)]
        self.broker.send(self.events, [event for event in events if start <= event["ts"] < end])
        self.broker.send(self.conversions, feed.pick((start <= feed.delivered) & (feed.delivered < end)).messages())

    def learn(self):
        return call(self.folder, "learn", "--stop-at-end").stderr

    def status(self):
        return Store(str(self.folder / "snapshots")).read_status()


def served_cvr(folder):
    rows = [f"{START},{campaign.name},{site}" for campaign in CAMPAIGNS for site in range(30)]
    (folder / "rows.csv").write_text("\n".join(["ts,campaign,site", *rows]))
    cells = [row["cvr"] for row in csv.DictReader(call(folder, "predict", "rows.csv").stdout.splitlines())]
    return np.array(cells, float).reshape(2, -1).mean(axis=1).tolist() if any(cells) else None


@pytest.fixture(scope="module")
def cvr_when_sorted(apache_broker, clicks, tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("sorted"), apache_broker)
    site.send(clicks, feed_of(clicks))
    site.learn()
    return served_cvr(site.folder)


@pytest.mark.parametrize(
    ("delivery", "hours_apart"),
    [("sorted", 48), ("late", None), ("late", 30), ("daily", None), ("daily by campaign", None), ("daily", 30)],
)
def test_the_same_conversions_teach_the_same_however_they_are_delivered(
    tmp_path, apache_broker, clicks, cvr_when_sorted, delivery, hours_apart
):
    """As one backlog, or to a learner that has only what was delivered by then."""
    site, feed = Site(tmp_path, apache_broker), feed_of(clicks, delivery)
    ends = [*np.arange(START, START + 8 * DAY, hours_apart * HOUR)[1:], np.inf] if hours_apart else [np.inf]
    for start, end in zip([-np.inf, *ends], ends, strict=False):
        site.send(clicks, feed, start, end)
        assert "WARNING" not in site.learn()

    outcomes = site.status().totals.conversions.outcomes
    assert outcomes["matched"] == sum(outcomes.values()) == len(feed.ids)
    assert served_cvr(tmp_path) == pytest.approx(cvr_when_sorted, rel=0.1)
    assert cvr_when_sorted == pytest.approx(TRUTH, rel=0.15)


def test_one_event_dated_2100_in_a_lull_moves_nothing(tmp_path, apache_broker, clicks):
    """The conversions run half an hour ahead of the events, as they do of those that a join holds."""
    site, feed = Site(tmp_path, apache_broker), feed_of(clicks)
    feed = feed._replace(delivered=feed.delivered - HOUR / 2)
    site.send(clicks, feed, end=START + DAY)
    site.learn()
    apache_broker.send(site.events, [{"ts": YEAR_2100, "campaign": "low", "impression_id": "stray"}], partition=0)
    site.learn()
    for start, end in ((1, 4), (4, np.inf)):
        site.send(clicks, feed, START + start * DAY, START + end * DAY)
        site.learn()
    assert site.status().totals.conversions.outcomes["matched"] == len(feed.ids)
    assert served_cvr(tmp_path) == pytest.approx(TRUTH, rel=0.15)


def test_clicks_are_learned_while_the_conversions_topic_is_gone_and_it_is_read_when_it_is_back(
    tmp_path, apache_broker, clicks
):
    site, feed = Site(tmp_path, apache_broker, FEATURES | {"label": "click", "defaults.click": 1}), feed_of(clicks)
    middle = START + 4 * DAY
    shown = [{"ts": record["ts"], "campaign": record["campaign"], "click": 0} for record in clicks.records]
    events = [each for n, record in enumerate(clicks.records) for each in (record | {"impression_id": n}, shown[n])]
    first = [event for event in events if event["ts"] < middle]
    apache_broker.send(site.events, first)
    apache_broker.send(site.conversions, feed.pick(feed.times < middle).messages())
    with forked(tmp_path, "learn") as learner:
        wait_for(lambda: (status := site.status()) and status.events == len(first))
        with apache_broker.admin() as admin:
            admin.delete_topics([site.conversions])
        wait_for(lambda: "does not exist" in learner.log.read_text())
        # Sent in turn, one partition would get only the clicks, and could be read before the other had its share.
        apache_broker.send(site.events, events[len(first) :], partition=0)
        wait_for(lambda: Store(str(tmp_path / "snapshots")).catalog().served().events == len(events))
        wait_for(lambda: site.status().conversions.held_by == ("conversion_shift",))
        assert "does not exist" in site.status().source.conversions_fault
        assert served_cvr(tmp_path) == pytest.approx(TRUTH, rel=0.15)

        apache_broker.send(apache_broker.new_topic(2, site.conversions), feed.pick(feed.times >= middle).messages())
        wait_for(lambda: site.status().totals.conversions.outcomes["matched"] == len(feed.ids))
        assert not site.status().source.conversions_fault and learner.poll() is None


def write_log(folder, clicks, converted_at, none=""):
    def spelt(time):
        return none if np.isnan(time) else f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}"

    with (folder / "log.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["ts", "campaign", "site", "converted_at"])
        rows.writerows(
            [spelt(click["ts"]), click["campaign"], int(click["site"]), spelt(time)]
            for click, time in zip(clicks.records, converted_at, strict=True)
        )
    write_config(folder, features=FEATURES, conversions={"column": "converted_at"})


@pytest.mark.parametrize("none", ["1970-01-01 00:00:00", "0", "-1"])
def test_a_placeholder_is_no_conversion(tmp_path, clicks, none):
    write_log(tmp_path, clicks, clicks.converted_at, none)
    call(tmp_path, "train", "log.csv", "--save")
    assert served_cvr(tmp_path) == pytest.approx(TRUTH, rel=0.15)


def test_a_column_that_goes_empty_halfway_holds_cvr_and_is_named(tmp_path, clicks):
    write_log(tmp_path, clicks, np.where(np.arange(len(clicks.records)) < 8000, clicks.converted_at, np.nan))
    done = call(tmp_path, "train", "log.csv", "--save", status=1)
    assert "conversion_shift" in done.stdout and "accept" in done.stderr
    assert served_cvr(tmp_path) == pytest.approx(TRUTH, rel=0.15)


def test_with_no_conversion_ever_there_is_no_cvr(tmp_path, apache_broker, clicks):
    site = Site(tmp_path, apache_broker)
    site.send(clicks, feed_of(clicks).pick(slice(0)))
    site.learn()
    assert served_cvr(tmp_path) is None
    assert site.status().conversions.unfit_because == "no conversion has come yet"
