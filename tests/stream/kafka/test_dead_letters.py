import json

from tests.stream.kafka.reading import event, numbers_of, source_on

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
