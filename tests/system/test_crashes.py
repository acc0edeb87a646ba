"""A learner on a real broker, killed with SIGKILL again and again."""

import random
import time

import pytest

from onnstream.stream.simulator import Simulator
from onnstream.stream.store.store import Store
from tests.support.forks import forked, run_forked
from tests.support.processes import write_config

EVENTS, FAULTY_EVENTS = 16_000, 40_000
KILLS, CALM_SECONDS = 10, 100
FEATURES = {"label": "click", "categorical": ["user", "site", "ad"], "numeric": ["price"], "time": "ts"}
HISTORY = FEATURES | {"history": ["ad", ["user", "ad"]]}
START, PER_SECOND = 1_700_000_000, 3  # over an hour in all, after which a conversion counts as unmatched


def labelled_topic(broker):
    records, _ = Simulator().draw(EVENTS)
    topic = broker.new_topic(partitions=3)
    events = [record | {"ts": START + index // PER_SECOND} for index, record in enumerate(records)]  # with ties
    broker.send(topic, [b"not JSON" if index % 1000 == 999 else event for index, event in enumerate(events)])
    return {"kafka": {"bootstrap_servers": broker.address, "topic": topic}}, EVENTS - EVENTS // 1000, 0


def joined_topics(broker, delivered=lambda click: click["ts"]):
    records, _ = Simulator().draw(EVENTS)
    impressions, clicks, delays = [], [], random.Random(0)
    for index, record in enumerate(records):
        impression = record | {"impression_id": index, "ts": START + index // PER_SECOND}
        if impression.pop("click"):
            clicks.append({"impression_id": index, "ts": impression["ts"] + delays.randrange(70)})
        impressions.append(impression)
    topic, clicks_topic = broker.new_topic(partitions=3), broker.new_topic(partitions=3)
    broker.send(topic, impressions)
    broker.send(clicks_topic, sorted(clicks, key=delivered))
    sections = {
        "features": HISTORY,
        "kafka": {"bootstrap_servers": broker.address, "topic": topic},
        "join": {"clicks_topic": clicks_topic, "window_seconds": 60},
    }
    return sections, EVENTS - 1000, 0  # at least: the last windows stay open


def sampled_with_batched_clicks(broker):
    """The join waits longer for clicks that come unsorted every two minutes, and so does history."""
    sections, least_events, _ = joined_topics(broker, lambda click: (click["ts"] // 120, click["impression_id"] % 7))
    return sections | {"sampling": {"keep_negatives": 0.5}}, least_events, 0


def converting_topics(broker):
    """The join, and a third of the clicks convert: some before their click, some twice, and some too late."""
    sections, least_events, _ = joined_topics(broker)
    delays = random.Random(1)
    clicked = [index for index, record in enumerate(Simulator().draw(EVENTS)[0]) if record["click"]]
    ids = [*clicked[::3], *clicked[::30], *range(-50, 0)]
    conversions = [{"impression_id": id, "ts": START + id // PER_SECOND + delays.randrange(-10, 350)} for id in ids]
    broker.send(topic := broker.new_topic(partitions=2), sorted(conversions, key=lambda conversion: conversion["ts"]))
    sections["conversions"] = {"topic": topic, "window_seconds": 300, "table_mb": 1}
    return sections, least_events, len(ids)


def faulty_topic(broker):
    """Three clicks in four are lost for a while, then most events are rejected, and then all clicks are lost."""
    records, _ = Simulator().draw(FAULTY_EVENTS)
    events, luck = [], random.Random(0)
    for index, record in enumerate(records):
        is_lost = (8000 <= index < 12_000 and luck.random() < 0.75) or 26_000 <= index < 29_000
        events.append(record | {"ts": START + index // 10} | ({"click": 0} if is_lost else {}))
        events += [events[-1] | {"price": "free"}] * (3 if 20_000 <= index < 21_000 else 0)
    broker.send(topic := broker.new_topic(partitions=3), events)
    return (
        {"features": HISTORY, "kafka": {"bootstrap_servers": broker.address, "topic": topic}},
        FAULTY_EVENTS - 3500,
        0,
    )


class Site:
    def __init__(self, folder, sections, every_seconds):
        folder.mkdir()
        self.folder = folder
        # The delay includes the time between snapshots. It must be the same for both learners, and labels wait in both.
        features = sections.get("features", FEATURES) | {"label_delay_seconds": 1 + CALM_SECONDS - every_seconds}
        write_config(
            folder,
            table={"memory_mb": 1, "history_mb": 1, "admit_after": 1},  # small enough to evict
            learn={"device": "cpu", "batch_size": 32, "threads": 1, "metrics_port": 0},
            monitor={"recent_events": 2000},
            store={"every_seconds": every_seconds, "checkpoint_seconds": 3 * every_seconds},
            **sections | {"features": features},
        )
        self.store = Store(str(folder / "snapshots"))

    def kill_after(self, events):
        started = time.time()
        with forked(self.folder, "learn", "--stop-at-end") as learner:
            while not ((status := self.store.read_status()) and status.time > started and status.events >= events):
                assert learner.poll() is None, learner.log.read_text()
                time.sleep(0.003)
            learner.kill()

    def finish(self):
        run_forked(self.folder, "learn", "--stop-at-end")
        checkpoint, status = self.store.catalog().checkpoints()[0], self.store.read_status()
        assert status.table.evicted and (not status.history or status.history.evicted)
        rows = self.store.map_part(checkpoint, "rows")
        by_key = rows["keys"].argsort()  # which row an ID has means nothing
        model = (
            checkpoint.files["dense"],
            checkpoint.files["rows"],
            *map(checkpoint.files.get, ("cvr", "history", "history_learner")),
            status.history,
            rows["shared"].tobytes(),
            rows["keys"][by_key].tobytes(),
            rows["weights"][by_key].tobytes(),
        )
        guard = checkpoint.state["trainer"]["watch"]["warnings"], checkpoint.state["trainer"]["hold"], status.warnings
        return checkpoint.events, checkpoint.published, model, guard, status.quality, status.totals, status.conversions


@pytest.mark.parametrize("fill", [labelled_topic, faulty_topic, sampled_with_batched_clicks, converting_topics])
def test_a_learner_killed_at_random_moments_ends_as_an_uninterrupted_one(tmp_path, kafka_broker, fill):
    sections, least_events, conversions = fill(kafka_broker)
    uninterrupted = Site(tmp_path / "calm", sections, CALM_SECONDS).finish()
    assert least_events <= uninterrupted[0] <= (FAULTY_EVENTS if fill is faulty_topic else EVENTS)
    if fill is faulty_topic:
        assert (uninterrupted[-2].warnings, uninterrupted[-2].breaker_trips) == ({"rate_shift": 2, "rejected": 1}, 1)
    if fill is sampled_with_batched_clicks:
        assert Store(str(tmp_path / "calm/snapshots")).read_status().history.delay_seconds > CALM_SECONDS + 60 + 100
    if conversions:
        outcomes, waiting = uninterrupted[-2].conversions.outcomes, uninterrupted[-1].waiting_conversions
        assert sum(outcomes.values()) + waiting == conversions
        assert {outcome for outcome, count in outcomes.items() if not count} == {"sampled_out", "impossible"}

    site = Site(tmp_path / "killed", sections, 1 / 128)
    for events in sorted(random.Random(0).sample(range(least_events * 4 // 5), KILLS)):
        site.kill_after(events)
    assert 0 < site.store.catalog().checkpoints()[0].events < least_events
    assert site.finish() == uninterrupted
