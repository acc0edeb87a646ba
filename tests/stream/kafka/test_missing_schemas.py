"""A stream of messages whose schema is missing is waited on. A stray one is rejected."""

import itertools
import json

import pytest

from onnstream.model.errors import Failure
from onnstream.stream.kafka import feed, missing_schemas
from tests.stream.kafka.reading import event, numbers_of, source_on
from tests.support.processes import wait_for
from tests.support.registries import StandInRegistry, frame

KNOWN, HIDDEN = 1, 2


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr("onnstream.stream.formats.catalog._UNKNOWN_SECONDS", 0.05)
    monkeypatch.setattr("onnstream.stream.formats.catalog._BAD_SECONDS", 0.05)
    monkeypatch.setattr("onnstream.stream.formats.catalog._MISSES_A_SECOND", 1e6)
    monkeypatch.setattr("onnstream.stream.kafka.source._STALL_SECONDS", 0.05)
    monkeypatch.setattr(feed, "_REGISTRY_PAUSE_SECONDS", 0.01)
    with StandInRegistry() as stand_in:
        for title in ("known", "hidden"):
            stand_in.register({"title": title}, "JSON")
        stand_in.hidden = {HIDDEN}  # as Karapace answers a user who lacks the ACL
        yield stand_in


@pytest.fixture
def clock(monkeypatch):
    """Stands still, or moves on by `step` seconds at each look."""

    class Clock:
        now, step = 0.0, 0.0

        def __call__(self):
            self.now += self.step
            return self.now

    monkeypatch.setattr(missing_schemas, "monotonic", made := Clock())
    return made


def framed(ids, first=0):
    return [frame(each) + json.dumps(event(number)).encode() for number, each in enumerate(ids, first)]


def topic_of(broker, ids, **options):
    broker.send(topic := broker.new_topic(), framed(ids), **options)
    return topic


def read_until_waiting(source, registry, asks=10):
    """The events that come until it has asked the registry in vain so many times."""
    numbers, asked = [], len(registry.asked)

    def has_waited():
        numbers.extend(int(number) for number in source.read(100).carried[:, 0])
        return source.stats().registry_up is False and len(registry.asked) > asked + asks

    wait_for(has_waited)
    return numbers


@pytest.mark.parametrize(
    "ids",
    [
        [HIDDEN],
        [HIDDEN] * 1500,
        [KNOWN] * 300 + [HIDDEN] * 2,
        [KNOWN] * 300 + [HIDDEN] * 300 + [KNOWN] * 300,
        [KNOWN] * 300 + ([HIDDEN] + [KNOWN] * 49) * 30,
    ],
    ids=["one", "all", "the last two", "a stretch", "one in fifty"],
)
def test_stream_of_an_unknown_id_is_waited_on_and_nothing_is_lost(kafka_broker, registry, clock, caplog, ids):
    clock.step = 60
    with source_on(kafka_broker, topic_of(kafka_broker, ids), schema_registry=registry.url) as source:
        early = read_until_waiting(source, registry)
        assert len(early) <= ids.index(HIDDEN)
        registry.hidden = set()
        assert early + numbers_of(source) == list(range(len(ids)))
        assert (source.stats().rejected, source.stats().registry_up) == ({}, True)
    assert f"offset {ids.index(HIDDEN)} needs schema 2: the registry has no such schema" in caplog.text
    assert 'set [kafka] on_missing_schema = "reject"' in caplog.text


def test_stream_that_starts_at_the_end_of_a_fetch_is_seen_whole(kafka_broker, registry, clock):
    clock.step = 60
    ids = [KNOWN] * 50 + [HIDDEN, KNOWN] * 40
    large = [message + b" " * 20_000 for message in framed(ids)]  # so a fetch of 1 MiB ends after the 52nd
    kafka_broker.send(topic := kafka_broker.new_topic(), large)
    with source_on(kafka_broker, topic, schema_registry=registry.url) as source:
        early = read_until_waiting(source, registry)
        registry.hidden = set()
        assert early + numbers_of(source) == list(range(len(ids)))


def test_stream_of_a_schema_that_cannot_be_used_is_waited_on_too(kafka_broker, registry, clock):
    clock.step, registry.hidden, sound = 60, set(), registry.schemas[HIDDEN]
    registry.schemas[HIDDEN] = {"schema": "<schema/>", "schemaType": "XSD"}
    with source_on(kafka_broker, topic_of(kafka_broker, [HIDDEN] * 30), schema_registry=registry.url) as source:
        assert read_until_waiting(source, registry) == []
        registry.schemas[HIDDEN] = sound
        assert numbers_of(source) == list(range(30))


def test_one_message_is_not_lost_to_a_registry_that_lags(kafka_broker, registry, clock):
    ids = [KNOWN] * 50 + [HIDDEN] + [KNOWN] * 50
    with source_on(kafka_broker, topic_of(kafka_broker, ids), schema_registry=registry.url) as source:
        early = read_until_waiting(source, registry)
        registry.hidden = set()
        assert early + numbers_of(source) == list(range(len(ids)))


@pytest.mark.parametrize(
    "ids",
    [
        [HIDDEN] + [KNOWN] * 50,
        [KNOWN] * 50 + [HIDDEN],
        [KNOWN] * 50 + [HIDDEN] * 3 + [KNOWN],
        [KNOWN] * 50 + list(range(1 << 31, (1 << 31) + 50)) + [KNOWN],
    ],
    ids=["first", "last", "sent three times", "a burst of garbage"],
)
def test_strays_are_rejected_and_learning_goes_on(kafka_broker, registry, clock, ids):
    clock.step = 3
    with source_on(kafka_broker, topic_of(kafka_broker, ids), schema_registry=registry.url) as source:
        assert numbers_of(source) == [number for number, each in enumerate(ids) if each == KNOWN]
        assert source.stats().rejected == {"unknown_schema": len(ids) - ids.count(KNOWN)}


def test_wait_for_a_stray_does_not_start_again_at_each_interruption(kafka_broker, registry, clock):
    with source_on(kafka_broker, topic_of(kafka_broker, [HIDDEN, KNOWN]), schema_registry=registry.url) as source:
        read_until_waiting(source, registry, asks=0)
        source._source._feed.interrupted(Failure("as the conversions' feed does after five seconds"))
        clock.now += 10
        assert numbers_of(source) == [1]


def test_steady_garbage_is_waited_for_once_and_not_at_each_message(kafka_broker, registry, monkeypatch):
    times = itertools.chain([0], itertools.repeat(11))  # a second wait would never end
    monkeypatch.setattr(missing_schemas, "monotonic", times.__next__)
    ids = [KNOWN if number % 20 else (1 << 31) + number for number in range(3000)]
    with source_on(kafka_broker, topic_of(kafka_broker, ids), schema_registry=registry.url) as source:
        assert len(numbers_of(source)) == ids.count(KNOWN)


def test_stray_at_the_end_of_a_quiet_partition_does_not_hold_up_the_others(kafka_broker, registry, clock):
    clock.step, topic = 3, kafka_broker.new_topic(2)
    kafka_broker.send(topic, framed([HIDDEN]), partition=0)
    kafka_broker.send(topic, framed([KNOWN] * 200, 1), partition=1)
    with source_on(kafka_broker, topic, schema_registry=registry.url) as source:
        assert numbers_of(source) == list(range(1, 201))


def test_stream_is_rejected_where_the_configuration_says_so(kafka_broker, registry):
    topic = topic_of(kafka_broker, [HIDDEN] * 50 + [KNOWN])
    with source_on(kafka_broker, topic, schema_registry=registry.url, on_missing_schema="reject") as source:
        assert (numbers_of(source), source.stats().rejected) == ([50], {"unknown_schema": 50})


def test_rejected_message_whose_id_is_in_a_header_becomes_a_dead_letter(kafka_broker, registry):
    topic, letters = kafka_broker.new_topic(), kafka_broker.new_topic()
    with kafka_broker.producer() as producer:
        for value in (b'{"click": "maybe"}', json.dumps(event(1)).encode()):
            producer.send(topic, value, headers=[("__value_schema_id", frame(KNOWN))]).get()
    with source_on(kafka_broker, topic, schema_registry=registry.url, dead_letter_topic=letters) as source:
        assert numbers_of(source) == [1]
        source.position()
    (letter,) = kafka_broker.records(letters)
    assert (letter.value, dict(letter.headers)["__value_schema_id"]) == (b'{"click": "maybe"}', frame(KNOWN))
    assert registry.asked == [f"/schemas/ids/1?subject={topic}-value"]


def test_worker_process_waits_too(kafka_broker, registry):
    ids = [KNOWN] * 20 + [HIDDEN] * 20
    with source_on(kafka_broker, topic_of(kafka_broker, ids), schema_registry=registry.url, workers=1) as source:
        early = read_until_waiting(source, registry, asks=0)
        registry.hidden = set()
        assert early + numbers_of(source) == list(range(len(ids)))
