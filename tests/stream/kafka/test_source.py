import json
import time
from datetime import UTC, datetime

import pytest
from kafka import TopicPartition

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import Failure
from onnstream.model.state import State
from onnstream.stream.kafka import fetching
from onnstream.stream.kafka.feed import Feed
from onnstream.stream.kafka.settings import JoinSettings
from tests.stream.kafka.reading import EPOCH, batches_of, event, labels_of, numbers_of, source_on
from tests.support.brokers import Broker
from tests.support.processes import add_users_modules, free_port, wait_for


def filled(broker, count, partitions=1, **options):
    topic = broker.new_topic(partitions)
    broker.send(topic, map(event, range(count)), **options)
    return topic


@pytest.mark.parametrize("workers", [0, 2])
def test_a_backlog_comes_in_order_of_time_and_is_cut_by_count_alone(kafka_broker, workers):
    topic = kafka_broker.new_topic(4)  # the last stays idle
    for partition in range(3):
        padded = [event(n) | {"padding": "x" * 400} for n in range(partition, 12_000, 3)]  # several fetches each
        kafka_broker.send(topic, padded, partition)

    with source_on(kafka_broker, topic, workers=workers) as source:
        batches = batches_of(source, 700)
        stats = source.stats()

    assert [len(batch) for batch in batches] == [700] * 17 + [100]
    assert [int(n) for batch in batches for n in batch.carried[:, 0]] == list(range(12_000))
    assert (stats.lag_messages, stats.fraction_read, stats.broker_up) == (0, 1, True)


@pytest.mark.parametrize(("codec", "most_bytes"), [(None, 4 << 20), ("zstd", 1 << 20)])
def test_fetches_grow_in_a_long_backlog_unless_it_is_compressed(apache_broker, monkeypatch, codec, most_bytes):
    monkeypatch.setattr(fetching, "_EVENTS_IN_SMALL_FETCHES", 100)
    topic = apache_broker.new_topic(2)
    apache_broker.send(topic, (event(n) | {"padding": "x" * 2000} for n in range(6000)), compression_type=codec)

    with source_on(apache_broker, topic) as source:
        assert numbers_of(source) == list(range(6000))
        client = source._source._feed._fetchers._consumer._client
        assert client._fetcher.config["max_partition_fetch_bytes"] == most_bytes


def test_workers_import_nothing_from_the_current_folder(kafka_broker, tmp_path, monkeypatch, capfd):
    add_users_modules(tmp_path)
    monkeypatch.chdir(tmp_path)
    with source_on(kafka_broker, filled(kafka_broker, 10), workers=1) as source:
        assert numbers_of(source) == list(range(10))
    assert "of the user" not in capfd.readouterr().err


def test_a_worker_that_dies_as_it_starts_is_reported(kafka_broker, tmp_path, monkeypatch):
    kill = "import os, sys\nif '--multiprocessing-fork' in sys.argv: os.kill(os.getpid(), 9)"
    (tmp_path / "sitecustomize.py").write_text(kill)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with (
        source_on(kafka_broker, filled(kafka_broker, 10), workers=1) as source,
        pytest.raises(Failure, match="A Kafka worker process died"),
    ):
        numbers_of(source)


def test_a_new_source_goes_on_from_the_middle_of_an_array(kafka_broker):
    topic = kafka_broker.new_topic()
    kafka_broker.send(topic, [[event(0), "bad", event(1), event(2), "bad", event(3)], event(4)])

    with source_on(kafka_broker, topic) as source:
        assert numbers_of(source, 2, at_least=2) == [0, 1]
        position = source.position()
    with source_on(kafka_broker, topic, position=position) as source:
        assert numbers_of(source) == [2, 3, 4]
        assert source.stats().rejected == {"not_object": 2}


def test_stop_at_end_leaves_what_came_after_the_start_for_the_next_run(kafka_broker):
    topic = filled(kafka_broker, 10)
    with source_on(kafka_broker, topic) as source:
        first = numbers_of(source, 4, at_least=4)
        kafka_broker.send(topic, map(event, range(10, 15)))
        time.sleep(1.1)  # past the next look at the topic's end
        assert first + numbers_of(source) == list(range(10))
        position = source.position()
    with source_on(kafka_broker, topic, position=position) as source:
        assert numbers_of(source) == list(range(10, 15))


def test_a_quiet_topic_gives_part_filled_batches_and_a_new_partition_is_read(apache_broker):
    topic = filled(apache_broker, 3)
    with source_on(apache_broker, topic, stop_at_end=False) as source:
        assert numbers_of(source, at_least=3) == [0, 1, 2]
        assert len(source.read(100)) == 0

        with apache_broker.admin() as admin:
            admin.create_partitions({topic: 2})
            wait_for(lambda: len(admin.describe_topics([topic])[0]["partitions"]) == 2)
        apache_broker.send(topic, [event(3), event(4)])
        assert sorted(numbers_of(source, at_least=2)) == [3, 4]


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_compressed_topics_are_read(apache_broker, codec):
    with source_on(apache_broker, filled(apache_broker, 300, compression_type=codec)) as source:
        assert numbers_of(source) == list(range(300))


@pytest.mark.parametrize("stamp", ["CreateTime", "LogAppendTime"])
def test_values_and_timestamps_are_those_that_the_client_itself_decodes(apache_broker, stamp):
    topic = apache_broker.new_topic(configs={"message.timestamp.type": stamp})
    with apache_broker.producer() as producer:
        for n in range(200):
            value, key, headers = json.dumps(event(n) | {"x": "y" * n}), b"k" * n or None, [("h", b"v" * n)] * (n % 3)
            producer.send(topic, value.encode(), key, headers, timestamp_ms=1000 * EPOCH + (-1) ** n * n**3)

    with source_on(apache_broker, topic, features=FeatureSettings(label="click", categorical=["site"])) as source:
        [batch] = batches_of(source, 200)

    assert batch.carried[:, 0].tolist() == [str(n) for n in range(200)]
    assert batch.times.tolist() == [record.timestamp / 1000 for record in apache_broker.records(topic)]


def test_the_hour_of_an_event_with_no_time_is_that_of_its_kafka_timestamp(kafka_broker):
    topic, features = kafka_broker.new_topic(), FeatureSettings(label="click", categorical=["hour(ts)"])
    with kafka_broker.producer() as producer:
        for own_time, stamp in [({"ts": EPOCH}, EPOCH + 7200), ({}, EPOCH), ({}, EPOCH + 7200)]:
            producer.send(topic, json.dumps({"click": 0} | own_time).encode(), timestamp_ms=1000 * stamp)

    with source_on(kafka_broker, topic, features=features) as source:
        [batch] = batches_of(source)

    dated, same_hour, later = batch.keys[:, 0]
    assert dated == same_hour != later


def test_the_join_s_id_and_time_may_be_paths_into_lists(kafka_broker):
    impressions, clicks = kafka_broker.new_topic(), kafka_broker.new_topic()
    kafka_broker.send(impressions, [{"n": n, "imp": [{"id": n, "ts": EPOCH + n}]} for n in range(3)])
    kafka_broker.send(clicks, [{"imp": [{"id": n, "ts": EPOCH + late}]} for n, late in [(1, 5), (2, 100)]])
    features = FeatureSettings(label="click", categorical=["n"], time="imp[0].ts")
    join = JoinSettings(clicks_topic=clicks, id="imp[0].id", window_seconds=60)

    with source_on(kafka_broker, impressions, join=join, features=features) as source:
        assert labels_of(batches_of(source)) == {0: 0, 1: 1, 2: 0}


def test_only_committed_transactions_are_read(apache_broker):
    topic = apache_broker.new_topic()
    with apache_broker.producer(transactional_id=topic) as producer:
        producer.init_transactions()
        for numbers, ending in [([0, 1], "commit"), ([2, 3], "abort"), ([4], "commit"), ([5], "abort"), ([6], None)]:
            producer.begin_transaction()
            for number in numbers:
                producer.send(topic, json.dumps(event(number)).encode())
            producer.flush()
            if ending:
                getattr(producer, f"{ending}_transaction")()

        with source_on(apache_broker, topic) as source:
            assert numbers_of(source) == [0, 1, 4]
            position = source.position()
        producer.commit_transaction()

    with source_on(apache_broker, topic, position=position, stop_at_end=False) as source:
        assert numbers_of(source, at_least=1) == [6]


def test_latest_starts_at_the_end_only_for_a_learner_with_no_offsets(kafka_broker):
    topic = filled(kafka_broker, 5)
    with source_on(kafka_broker, topic, start="latest") as source:
        assert numbers_of(source) == []
        position = source.position()
    kafka_broker.send(topic, [event(5)])
    with source_on(kafka_broker, topic, start="latest", position=position) as source:
        assert numbers_of(source) == [5]


def test_a_warm_start_takes_exactly_the_events_from_the_stated_time_on(apache_broker):
    topic = apache_broker.new_topic(2)
    with apache_broker.producer() as producer:
        for n in range(100):
            sent_at = EPOCH + 600 * n + (-900, 0, 2000)[n % 3]  # Kafka's timestamps are not the events' own
            producer.send(topic, json.dumps(event(n, 600 * n)).encode(), partition=n % 2, timestamp_ms=1000 * sent_at)
    start = datetime.fromtimestamp(EPOCH + 600 * 51, UTC)

    with source_on(apache_broker, topic, start=start, position=State({"kind": "files"})) as source:
        assert numbers_of(source) == list(range(51, 100))


def test_checkpointed_offsets_reach_lag_tools(kafka_broker):
    topic = filled(kafka_broker, 10)
    with source_on(kafka_broker, topic, group_id=topic) as source:
        numbers_of(source, 4, at_least=4)
        source.checkpointed(source.position())
        numbers_of(source)

    with kafka_broker.admin() as admin:
        assert admin.list_group_offsets(topic)[topic][TopicPartition(topic, 0)].offset == 4


def position_after(broker, topic, count):
    with source_on(broker, topic) as source:
        numbers_of(source, count, at_least=count)
        return source.position()


def test_offsets_removed_by_retention_stop_the_learner_until_it_is_told_to_continue(apache_broker, caplog):
    topic = filled(apache_broker, 30)
    position = position_after(apache_broker, topic, 10)
    with apache_broker.admin() as admin:
        admin.delete_records({TopicPartition(topic, 0): 25})

    named = pytest.raises(Failure, match=r"Offsets 10 to 24 of partition 0 .* on_lost_offsets")
    with source_on(apache_broker, topic, position=position) as source, named:
        source.read(10)
    with source_on(apache_broker, topic, position=position, on_lost_offsets="continue") as source:
        assert numbers_of(source) == list(range(25, 30))
    assert "Offsets 10 to 24" in caplog.text


def expire(broker, topic, partition, below):
    with broker.admin() as admin:
        admin.delete_records({TopicPartition(topic, partition): below})


@pytest.mark.parametrize("start", ["earliest", datetime.fromtimestamp(EPOCH, UTC)])
def test_messages_that_expire_before_a_new_learner_has_fetched_any_are_no_loss(apache_broker, monkeypatch, start):
    topic, fill = filled(apache_broker, 30), Feed.fill

    def expire_and_fill(*arguments, **options):
        expire(apache_broker, topic, 0, 25)
        fill(*arguments, **options)

    monkeypatch.setattr(Feed, "fill", expire_and_fill)
    with source_on(apache_broker, topic, start=start) as source:
        assert numbers_of(source) == list(range(25, 30))


def test_a_start_that_the_topic_no_longer_reaches_back_to_is_named(apache_broker, caplog):
    topic = filled(apache_broker, 30)
    for first in (0, 25):
        expire(apache_broker, topic, 0, first)
        with source_on(apache_broker, topic, start=datetime.fromtimestamp(EPOCH, UTC)) as source:
            assert numbers_of(source) == list(range(first, 30))
        assert ("does not reach back" in caplog.text) == bool(first)


def test_a_partition_that_has_given_nothing_loses_only_what_came_after_the_start(apache_broker):
    topic = apache_broker.new_topic(2)
    apache_broker.send(topic, map(event, range(10)), 0)
    apache_broker.send(topic, map(event, range(10, 20)), 1)
    position = position_after(apache_broker, topic, 5)
    expire(apache_broker, topic, 1, 8)
    with source_on(apache_broker, topic, position=position) as source:
        assert numbers_of(source) == [5, 6, 7, 8, 9, 18, 19]

    apache_broker.send(topic, map(event, range(20, 30)), 1)
    expire(apache_broker, topic, 1, 15)
    with source_on(apache_broker, topic, position=position) as source, pytest.raises(Failure, match="are lost"):
        source.read(10)


def test_messages_that_expire_after_a_start_at_the_latest_are_lost(apache_broker):
    topic = filled(apache_broker, 5)
    with source_on(apache_broker, topic, start="latest") as source:
        assert numbers_of(source) == []
        position = source.position()
    apache_broker.send(topic, map(event, range(5, 10)))
    expire(apache_broker, topic, 0, 8)
    with source_on(apache_broker, topic, position=position) as source, pytest.raises(Failure, match="5 to 7"):
        source.read(10)


def test_a_recreated_topic_is_noticed_even_when_it_has_grown_past_the_saved_offsets(apache_broker):
    topic = filled(apache_broker, 10)
    position = position_after(apache_broker, topic, 10)
    with apache_broker.admin() as admin:
        admin.delete_topics([topic])
        wait_for(lambda: topic not in admin.list_topics())
    apache_broker.send(apache_broker.new_topic(name=topic), map(event, range(100, 120)))

    with source_on(apache_broker, topic, position=position) as source, pytest.raises(Failure, match="created again"):
        source.read(10)
    with source_on(apache_broker, topic, position=position, on_lost_offsets="continue") as source:
        assert numbers_of(source) == list(range(100, 120))


def test_a_missing_topic_is_named_and_waited_for_unless_the_learner_is_to_stop(kafka_broker, caplog):
    topic = filled(kafka_broker, 1)
    with source_on(kafka_broker, topic + "s") as source, pytest.raises(Failure, match=f'Did you mean "{topic}"'):
        source.read(10)

    with source_on(kafka_broker, topic + "s", stop_at_end=False) as source:
        assert len(source.read(10)) == 0
        assert "does not exist" in caplog.text
        kafka_broker.send(kafka_broker.new_topic(name=topic + "s"), [event(7)])
        assert numbers_of(source, at_least=1) == [7]


def test_a_broker_that_is_down_at_the_start_is_reported_and_is_not_the_end(caplog):
    with source_on(Broker(f"127.0.0.1:{free_port()}"), "events") as source:
        assert len(source.read(10)) == 0
        assert source.stats().broker_up is False
    assert "Cannot reach the Kafka broker" in caplog.text
    assert "retrying" in caplog.text


def test_a_backlog_of_clicks_is_read_before_any_impression_is_labelled_and_open_windows_stay_unread(kafka_broker):
    impressions, clicks = kafka_broker.new_topic(2), kafka_broker.new_topic(3)
    kafka_broker.send(impressions, [{"n": n, "ts": EPOCH + 100 * n} for n in range(10)] + [{"ts": EPOCH}])
    kafka_broker.send(clicks, [{"n": "other", "ts": EPOCH, "padding": "x" * 500}] * 6000, partition=0)
    kafka_broker.send(clicks, [{"n": 1, "ts": EPOCH + 110}], partition=0)
    kafka_broker.send(clicks, [{"n": 5, "ts": EPOCH + 530}], partition=1)
    join = JoinSettings(clicks_topic=clicks, id="n", window_seconds=60)

    with source_on(kafka_broker, impressions, join=join) as source:
        assert labels_of(batches_of(source, 3)) == {0: 0, 1: 1, 2: 0, 3: 0, 4: 0}
        position = source.position()
    kafka_broker.send(clicks, [{"n": "last", "ts": EPOCH + 5000}], partition=2)
    with source_on(kafka_broker, impressions, join=join, position=position) as source:
        assert labels_of(batches_of(source, 3)) == {5: 1, 6: 0, 7: 0, 8: 0, 9: 0}
        assert source.stats().rejected == {"bad_value": 1}
