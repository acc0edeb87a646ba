"""How rejected events are counted and listed, however fetches and restarts fall."""

import random
import tracemalloc
from collections import Counter

import pytest

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.state import State
from onnstream.stream.kafka import source as kafka_source
from onnstream.stream.kafka.feed import Feed
from onnstream.stream.kafka.rejected import waiting
from onnstream.stream.kafka.rejected.listing import RejectedList
from onnstream.stream.kafka.settings import JoinSettings
from onnstream.stream.source import Cause
from onnstream.stream.store.upgrade.position import upgrade_position
from tests.stream.kafka.reading import EPOCH, batches_of, event, numbers_of, source_on

BAD_LABEL, NOT_JSON = Cause("bad_label", "click"), Cause("not_json")


@pytest.fixture
def fetch_at_most(monkeypatch):
    """Has each fetch end after so many messages as a function says, and each read after one fetch."""
    wants = Feed._wants

    def limit(size):
        def fewer(feed, batch_size):
            return {
                partition: want._replace(end=min(want.end, feed.queues[partition].next_offset + size()))
                for partition, want in wants(feed, batch_size).items()
            }

        monkeypatch.setattr(Feed, "_wants", fewer)
        monkeypatch.setattr(kafka_source, "_STALL_SECONDS", 0)

    return limit


def bad(number):
    return event(number) | {"click": "maybe"}


def listed_in(position):
    entries, _ = RejectedList(position).as_saved()
    assert all(entry.is_exact for entry in entries)
    return sorted(
        (entry.origin.partition, offset, entry.first[1], entry.cause)
        for entry in entries
        for offset in range(entry.first[0], entry.last[0] + 1)
    )


def mixed_topic(broker):
    """Good events, bad ones alone and in long runs, and arrays of both. Also gives the bad ones' places."""
    topic, draws, places = broker.new_topic(3), random.Random(0), []
    for partition in range(3):
        messages = []
        for n in range(partition, 900, 3):
            kind = draws.random()
            if kind < 0.2:
                count = 150 if kind < 0.01 else 1
                places += [(partition, len(messages) + index, 0, NOT_JSON) for index in range(count)]
                messages += [b"{"] * count
            elif kind < 0.3:
                places += [(partition, len(messages), item, BAD_LABEL) for item in (0, 2)]
                messages.append([bad(n), event(n), bad(n)])
            else:
                messages.append(event(n))
        broker.send(topic, messages, partition)
    return topic, places


def read_with_restarts(broker, topic, is_restart_due):
    """The news that came with each batch or before it, and the last position."""
    position, news = None, [Counter()]
    while True:
        with source_on(broker, topic, position=position) as source:
            while (batch := source.read(25)) is not None:
                news[-1] += source.news().rejected
                news += [Counter()] if len(batch) else []
                if is_restart_due():
                    break
            position = source.position()
            if batch is None:
                news[-1] += source.news().rejected
                return news, position


@pytest.mark.parametrize("seed", range(2))
def test_each_is_listed_once_and_comes_with_the_same_batch_however_fetches_and_restarts_fall(
    kafka_broker, fetch_at_most, seed
):
    topic, places = mixed_topic(kafka_broker)
    calm, _ = read_with_restarts(kafka_broker, topic, lambda: False)

    draws = random.Random(seed)
    fetch_at_most(lambda: draws.randint(1, 40))
    news, position = read_with_restarts(kafka_broker, topic, lambda: draws.random() < 0.08)

    assert news == calm
    assert sum(news, Counter()) == Counter(cause for *_, cause in places)
    assert listed_in(position) == places
    assert position.values["rejected"] == Counter(cause.reason for *_, cause in places)


def test_merging_ahead_changes_no_batch_news_or_position(kafka_broker, monkeypatch):
    topic = kafka_broker.new_topic(3)
    kafka_broker.send(topic, [bad(n) if n % 701 == 3 and n < 3000 else event(n) for n in range(6000)])

    def read_all():
        with source_on(kafka_broker, topic) as source:
            for number, batch in enumerate(filter(len, iter(lambda: source.read(32), None))):
                yield batch.carried.tolist(), source.news().rejected
                if number % 9 == 0:
                    yield source.stats().lag_messages, source.position().values

    merged_ahead = list(read_all())
    monkeypatch.setattr(kafka_source.MergedAhead, "reaches", lambda *arguments: False)
    assert merged_ahead == list(read_all())


def test_those_just_after_a_batch_come_with_it_whether_or_not_a_fetch_ended_there(kafka_broker, fetch_at_most):
    topic = kafka_broker.new_topic()
    kafka_broker.send(topic, [message for n in range(0, 200, 25) for message in [*map(event, range(n, n + 25)), b"{"]])
    calm, _ = read_with_restarts(kafka_broker, topic, lambda: False)
    fetch_at_most(lambda: 1)
    assert read_with_restarts(kafka_broker, topic, lambda: False)[0] == calm


@pytest.mark.parametrize("has_letters", [False, True])
def test_a_flood_behind_a_few_good_events_comes_with_empty_batches_and_is_not_held(
    kafka_broker, fetch_at_most, has_letters
):
    topic, flood = kafka_broker.new_topic(), 12_000
    kafka_broker.send(topic, [*map(event, range(10)), *(bad(n) | {"padding": "x" * 1000} for n in range(flood))])
    fetch_at_most(lambda: 500)
    with source_on(kafka_broker, topic, dead_letter_topic=f"{topic}-rejected" if has_letters else None) as source:
        assert len(source.read(100)) == 0  # whatever is loaded or compiled is so by now
        tracemalloc.start()
        try:
            for _ in range(20):
                assert len(source.read(100)) == 0
            position, (held, _) = source.position(), tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        counted = source.news().rejected[BAD_LABEL]

    assert counted > flood // 2
    assert held < 6 << 20
    assert listed_in(position) == [(0, 10 + n, 0, BAD_LABEL) for n in range(counted)]
    with source_on(kafka_broker, topic, position=position) as source:
        assert numbers_of(source) == list(range(10))
        assert source.news().rejected == {BAD_LABEL: flood - counted}
        assert len(listed_in(source.position())) == flood


def test_a_flood_of_mixed_causes_is_coarsened_while_it_waits_and_never_across_a_good_event(kafka_broker, monkeypatch):
    monkeypatch.setattr(waiting, "_MOST_RANGES", 8)
    topic = kafka_broker.new_topic()
    kafka_broker.send(topic, [message for n in range(3) for message in [event(n), *[bad(n), b"{"] * 50]])
    with source_on(kafka_broker, topic) as source:
        assert numbers_of(source, 1, at_least=1) == [0]
        position = source.position()
    assert len(RejectedList(position).as_saved()[0]) <= 8

    with source_on(kafka_broker, topic, position=position) as source:
        assert numbers_of(source) == [1, 2]
        entries, _ = RejectedList(source.position()).as_saved()
    assert sum(entry.events for entry in entries) == 300
    assert all(entry.first[0] // 101 == entry.last[0] // 101 for entry in entries)


def test_events_that_a_mended_configuration_learns_after_all_leave_the_list(kafka_broker):
    topic = kafka_broker.new_topic()
    kafka_broker.send(topic, [event(0) | {"site": "a"}, event(1), event(2), event(3) | {"site": "a"}])
    mistaken = FeatureSettings(label="click", numeric=["site"], time="ts")
    with source_on(kafka_broker, topic, features=mistaken) as source:
        assert numbers_of(source, 1, at_least=1) == [1]
        position = source.position()
    assert [offset for _, offset, *_ in listed_in(position)] == [0, 3]

    with source_on(kafka_broker, topic, position=position) as source:
        assert numbers_of(source) == [2, 3]
        assert listed_in(source.position()) == [(0, 0, 0, Cause("bad_value", "site"))]


def test_rejected_clicks_are_listed_and_are_no_news(kafka_broker):
    impressions, clicks = kafka_broker.new_topic(), kafka_broker.new_topic()
    kafka_broker.send(impressions, [{"ts": EPOCH}, {"n": 1, "ts": EPOCH}])
    kafka_broker.send(clicks, [b"{", {"n": 1, "ts": "noon"}, {"n": 2, "ts": EPOCH + 100}])
    with source_on(
        kafka_broker, impressions, join=JoinSettings(clicks_topic=clicks, id="n", window_seconds=60)
    ) as source:
        assert len(batches_of(source)) == 1
        assert source.news().rejected == {Cause("bad_value", "n"): 1}
        entries, _ = RejectedList(source.position()).as_saved()

    assert {(entry.origin.topic, *entry.cause) for entry in entries} == {
        (impressions, "bad_value", "n"),
        (clicks, "not_json", ""),
        (clicks, "bad_time", "ts"),
    }


def test_what_a_position_of_format_2_had_only_counted_stays_unlisted(kafka_broker):
    topic = kafka_broker.new_topic()
    kafka_broker.send(topic, [b"{", event(0)])
    topics = {topic: {"id": None, "not_before": None, "partitions": [[0, 0, None]], "untouched": [], "read_before": []}}
    earlier = State({"kind": "kafka", "topics": topics, "rejected": {"empty": 7}, "join": None})
    with source_on(kafka_broker, topic, position=upgrade_position(earlier, State(), ())) as source:
        assert numbers_of(source) == [0]
        position = source.position()

    assert position.values["rejected"] == {"empty": 7, "not_json": 1}
    assert (RejectedList(position).unlisted, listed_in(position)) == (7, [(0, 0, 0, NOT_JSON)])
