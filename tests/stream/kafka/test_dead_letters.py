import json
import logging
import uuid
from contextlib import contextmanager

import pytest
from kafka import TopicPartition
from kafka.admin import ACL, ACLOperation, ACLPermissionType, ResourcePattern, ResourceType

from onnstream.model.errors import Failure
from onnstream.stream.kafka import connection, dead_letters
from onnstream.stream.kafka.chunks import Place, Rejected
from onnstream.stream.kafka.connection import BrokerDown
from onnstream.stream.kafka.producer import EventProducer
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.source import Cause
from tests.stream.kafka.reading import event, numbers_of, source_on
from tests.support.msk import PRODUCE, iam_listener
from tests.support.processes import wait_for

BAD = [
    ("not_json", b"click=1"),
    ("not_json", b'{"click": 1, "site": "\xff\xfe"}'),
    ("empty", None),
    ("not_object", b"null"),
    ("not_object", b"42"),
    ("no_label", b'{"site": 1}'),
    ("not_json", b'{"click": 1, "site": NaN}'),
    ("too_deep", b'{"click": 1, "site": ' + b"[" * 500 + b"]" * 500 + b"}"),
    ("too_large", json.dumps({"click": 1, "site": "x" * (2 << 20)}).encode()),
    ("no_label", b"[{}, {}]"),
]


def headers_of(record):
    return {name: value.decode() for name, value in record.headers}


def test_every_good_event_is_read_and_every_bad_one_is_kept_or_named_before_the_position_passes_it(apache_broker):
    topic = apache_broker.new_topic(configs={"max.message.bytes": str(4 << 20)})
    messages = []
    for index, (_, bad) in enumerate(BAD):
        messages += [*map(event, range(99 * index, 99 * index + 99)), bad]
    apache_broker.send(topic, messages)

    with source_on(apache_broker, topic, dead_letter_topic=f"{topic}-rejected") as source:
        assert numbers_of(source) == list(range(99 * len(BAD)))
        source.position()
        letters = {int(headers_of(letter)["offset"]): letter for letter in apache_broker.records(f"{topic}-rejected")}
        assert sum(source.stats().rejected.values()) == len(BAD) + 1  # the array holds two

    assert sorted(letters) == list(range(99, 100 * len(BAD), 100))
    for (reason, message), (_, letter) in zip(BAD, sorted(letters.items()), strict=True):
        headers = headers_of(letter)
        assert (headers["reason"], headers["topic"], headers["partition"]) == (reason, topic, "0")
        if reason == "too_large":
            assert (letter.value, headers["omitted_bytes"]) == (None, str(len(message)))
        else:
            assert letter.value == message


def test_letters_get_into_a_topic_that_takes_only_small_batches(apache_broker):
    topic, rejected = apache_broker.new_topic(), apache_broker.new_topic(configs={"max.message.bytes": "2000"})
    messages = [b"x" * (3000 if n % 10 == 5 else 300) for n in range(30)]
    apache_broker.send(topic, messages)

    with source_on(apache_broker, topic, dead_letter_topic=rejected) as source:
        assert numbers_of(source) == []
        source.position()

    kept = sorted((int(headers_of(letter)["offset"]), letter.value) for letter in apache_broker.records(rejected))
    assert kept == [(n, message if len(message) < 2000 else None) for n, message in enumerate(messages)]


def test_a_clean_restart_writes_no_letter_twice(kafka_broker):
    topic = kafka_broker.new_topic()
    kafka_broker.send(topic, [b"first", event(0), event(1), b"second", event(2), b"third"])
    position, read = None, []
    for _ in range(4):
        with source_on(kafka_broker, topic, dead_letter_topic=f"{topic}-rejected", position=position) as source:
            read += numbers_of(source, 1, at_least=1)
            position = source.position()

    assert read == [0, 1, 2]
    assert position.values["rejected"] == {"not_json": 3}
    assert [letter.value for letter in kafka_broker.records(f"{topic}-rejected")] == [b"first", b"second", b"third"]


def keys_of_new_user(broker, folder):
    name = uuid.uuid4().hex
    (folder / "token").write_text(broker.secured.signing_key.token(name))
    return name, broker.secured.oauth_keys(sasl_oauth_token_file=folder / "token")


@contextmanager
def denied(broker, user, operation, topic):
    """A resource with any ACL is closed to all else, so the others keep their rights by one of their own."""
    resources = [ResourcePattern(ResourceType.TOPIC, topic), ResourcePattern(ResourceType.CLUSTER, "kafka-cluster")]
    resources = resources if operation == ACLOperation.CREATE else resources[:1]
    grants = [ACL("User:*", "*", ACLOperation.ALL, ACLPermissionType.ALLOW, each) for each in resources]
    denials = [ACL(f"User:{user}", "*", operation, ACLPermissionType.DENY, each) for each in resources]
    with broker.admin() as admin:
        for acls in (grants, denials):
            assert not admin.create_acls(acls)["failed"]
        wait_for(lambda: all(admin.describe_acls(denial)[0] for denial in denials))
        yield
        admin.delete_acls(denials)


def colliding_name(broker):
    """Kafka takes dots and underscores for the same."""
    return broker.new_topic(name=f"rejected.{uuid.uuid4().hex}").replace(".", "_")


@pytest.fixture
def refusing(request, apache_broker, tmp_path, monkeypatch):
    """The keys of a learner whose dead-letter topic has a fault."""
    user, keys = keys_of_new_user(apache_broker, tmp_path)
    match request.param:
        case "name":
            yield {"dead_letter_topic": colliding_name(apache_broker)}
        case "size":
            yield {"dead_letter_topic": apache_broker.new_topic(configs={"max.message.bytes": "100"})}
        case "silence":
            monkeypatch.setattr(dead_letters, "_CONFIRM_SECONDS", 0.5)
            monkeypatch.setattr(dead_letters, "_LAST_TRY_SECONDS", 0)
            with iam_listener(apache_broker, monkeypatch, tmp_path) as listener:
                listener.ignored.add(PRODUCE)
                yield listener.keys | {"dead_letter_topic": apache_broker.new_topic()}
        case operation:
            topic = f"rejected-{user}" if operation == ACLOperation.CREATE else apache_broker.new_topic()
            with denied(apache_broker, user, operation, topic):
                yield keys | {"dead_letter_topic": topic}


@pytest.mark.parametrize(
    ("refusing", "named"),
    [
        ("name", "collides with existing topic"),
        (ACLOperation.CREATE, "may not see or create"),
        (ACLOperation.WRITE, "Check its ACLs"),
        ("size", "MessageSizeTooLargeError"),
        ("silence", "KafkaTimeoutError"),
    ],
    indirect=["refusing"],
)
def test_a_faulty_topic_neither_stops_learning_nor_is_an_outage(apache_broker, refusing, named, caplog):
    apache_broker.send(topic := apache_broker.new_topic(), [b"first", event(0), b"second", event(1)])
    with source_on(apache_broker, topic, **refusing) as source:
        assert numbers_of(source) == [0, 1]
        assert source.position().values["rejected"] == {"not_json": 2}
        assert (source.stats().broker_up, source.stats().dead_letters_up) == (True, False)

    logged = caplog.record_tuples
    warnings = [text for name, level, text in logged if name.startswith("onnstream.stream.k") and level > logging.INFO]
    assert len(warnings) == 2
    assert "learning goes on" in warnings[0]
    assert named in warnings[0]
    assert "lacks 2 letters" in warnings[1]


def test_the_newest_letters_are_written_once_the_topic_takes_them(apache_broker, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "onnstream")
    monkeypatch.setattr(dead_letters, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(dead_letters, "_MOST_HELD", 3)
    topic, (user, keys) = apache_broker.new_topic(), keys_of_new_user(apache_broker, tmp_path)
    apache_broker.send(topic, [*(b"bad %d" % n for n in range(5)), event(0)])
    with source_on(apache_broker, topic, stop_at_end=False, dead_letter_topic=f"{topic}-rejected", **keys) as source:
        with denied(apache_broker, user, ACLOperation.CREATE, f"{topic}-rejected"):
            assert numbers_of(source, at_least=1) == [0]
        wait_for(lambda: not len(source.read(100)) and "takes letters again. It lacks 2" in caplog.text)
        apache_broker.send(topic, [b"later", event(1)])
        assert numbers_of(source, at_least=1) == [1]
        source.position()
        letters = [letter.value for letter in apache_broker.records(f"{topic}-rejected")]
    assert letters == [b"bad 2", b"bad 3", b"bad 4", b"later"]


def test_no_position_passes_a_letter_while_no_broker_answers(apache_broker, tmp_path, monkeypatch):
    monkeypatch.setattr(dead_letters, "_CONFIRM_SECONDS", 0.5)
    with iam_listener(apache_broker, monkeypatch, tmp_path) as listener:
        letters = dead_letters.DeadLetters(KafkaSettings(**listener.keys), apache_broker.new_topic())
        letters.flush()
        letters.add(TopicPartition("events", 0), Rejected(Place(0), Cause("not_json", ""), "", 0, b"bad", True))
        listener.ignored.update(range(100))
        monkeypatch.setattr(connection, "_CONNECT_SECONDS", 0.5)
        with pytest.raises(BrokerDown):
            letters.flush()
        assert (len(letters), letters.fault) == (1, None)
        letters.close()


def test_a_message_past_the_brokers_own_limit_leaves_a_letter_with_no_value(apache_broker, monkeypatch):
    monkeypatch.setattr(dead_letters, "_LARGEST_BYTES", 1000)
    apache_broker.send(topic := apache_broker.new_topic(), [b"x" * 2000, b"small"])
    with source_on(apache_broker, topic, dead_letter_topic=f"{topic}-rejected") as source:
        assert numbers_of(source) == []
        source.position()
    assert [letter.value for letter in apache_broker.records(f"{topic}-rejected")] == [b"small", None]


def test_produce_says_why_its_topic_is_refused(apache_broker):
    with pytest.raises(Failure, match=r"refuses to create the topic .*collides") as caught:
        EventProducer(KafkaSettings(bootstrap_servers=apache_broker.address, topic=colliding_name(apache_broker)))
    assert type(caught.value) is Failure
