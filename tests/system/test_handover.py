"""Files and the topic teach one model in any order, and each event is learned once."""

import json
import time

import pytest

from onnstream.stream.simulator import Simulator
from onnstream.stream.store.store import Store
from tests.support.commands import call, call_json
from tests.support.processes import write_config

START = int(time.time()) - 7200


class Site:
    """Ten events share each second, so that a file can end in the middle of one."""

    def __init__(self, folder, broker):
        self.folder, self._broker, self._topic = folder, broker, broker.new_topic(3)
        self.events = [event | {"ts": START + n // 10} for n, event in enumerate(Simulator(seed=3).draw(3000)[0])]
        self.configure()

    def configure(self, time="ts", **kafka):
        write_config(
            self.folder,
            features=Simulator.features.model_dump(exclude_defaults=True) | ({"time": time} if time else {}),
            table={"memory_mb": 64},
            learn={"metrics_port": 0},
            kafka={"bootstrap_servers": self._broker.address, "topic": self._topic, **kafka},
        )

    def send(self, first, end):
        self._broker.send(self._topic, self.events[first:end])

    def write(self, first, end):
        (self.folder / "log").write_text("".join(json.dumps(event) + "\n" for event in self.events[first:end]))

    def train(self, first, end):
        self.write(first, end)
        return call_json(self.folder, "train", "log", "--save", "--resume")

    def learn(self, status=0):
        return call(self.folder, "learn", "--stop-at-end", status=status).stderr

    def learned(self):
        """The events and their clicks."""
        scored = Store(str(self.folder / "snapshots")).read_status().totals.scored
        return scored.events, scored.clicks

    def each_once(self, first=0, end=3000):
        return end - first, sum(event["click"] for event in self.events[first:end])


@pytest.fixture
def site(tmp_path, kafka_broker):
    return Site(tmp_path, kafka_broker)


@pytest.mark.parametrize("stray", [None, 500, 1504])
def test_the_topic_goes_on_in_the_middle_of_the_file_s_last_second_whatever_a_stray_time_says(site, stray):
    if stray:
        site.events[stray]["ts"] = 4_000_000_000
    site.send(0, 3000)
    site.train(0, 1505)
    site.learn()
    assert site.learned() == site.each_once()
    assert site.train(0, 1505)["already_learned"] == 1505


def test_a_file_between_two_runs_on_the_topic_may_overlap_both(site):
    site.send(0, 1005)
    site.learn()
    result = site.train(500, 2005)
    assert (result["events"], result["already_learned"]) == (1000, 505)
    site.send(1005, 3000)
    assert "Left out 1,000 events" in site.learn()
    assert site.learned() == site.each_once()


def test_the_topic_s_events_before_a_later_file_and_a_file_s_rows_before_the_topic_are_learned(site):
    site.send(505, 1000)
    site.learn()
    site.train(0, 700)
    site.train(1505, 2005)
    site.send(1000, 3000)
    site.learn()
    assert site.learned() == site.each_once()


def test_rows_that_fill_a_gap_before_the_topic_are_not_said_to_lack_times(site):
    site.send(2000, 3000)
    site.train(0, 1000)
    site.learn()
    site.write(1000, 2000)
    assert "no times" not in call(site.folder, "train", "log", "--save", "--resume").stderr
    assert site.learned() == site.each_once()


@pytest.mark.parametrize(("first", "is_named"), [(500, True), (0, False), (1000, False)])
def test_another_file_s_rows_from_times_that_files_have_taught_are_named(site, first, is_named):
    site.train(0, 1000)
    site.write(first, 2000)
    assert ("learned twice" in call(site.folder, "train", "log", "--save", "--resume").stderr) == is_named


def test_files_with_no_times_need_a_start(site):
    site.configure(time=None)
    site.send(1000, 3000)
    site.train(0, 1000)
    assert "Set [kafka] start" in site.learn(status=2)
    site.configure(time=None, start="earliest")
    site.learn()
    site.configure(time=None)
    site.learn()
    assert site.learned() == site.each_once()


def test_a_stated_start_wins_over_the_files(site):
    site.send(0, 3000)
    site.train(0, 1000)
    site.configure(start="earliest")
    site.learn()
    assert site.learned()[0] == 4000


def test_files_that_end_in_the_future_need_a_start(site):
    site.events = [event | {"ts": event["ts"] + 86_400} for event in site.events]
    site.train(0, 1000)
    assert "in the future" in site.learn(status=2)
