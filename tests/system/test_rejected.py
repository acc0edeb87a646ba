"""With no setting, rejected messages can be listed, read again, mended and sent again."""

import base64
import json
import random

import pytest
from kafka import TopicPartition

from onnstream.stream.kafka.rejected import listing
from onnstream.stream.store.store import Store
from tests.stream.formats.decoding import avro_bytes
from tests.support.commands import call, call_json
from tests.support.processes import wait_for, write_config

pytestmark = pytest.mark.quick

FEATURES = {"label": "click", "categorical": ["site"], "numeric": ["price"]}
EMAIL = "ann@example.org"


def event(number, price=1.5):
    return {"n": number, "click": number % 2, "site": number % 3, "price": price, "user": {"email": EMAIL}}


class Site:
    def __init__(self, folder, broker):
        self.folder, self.broker, self.topic = folder, broker, broker.new_topic()
        self.configure()

    def configure(self, features=FEATURES, kafka=None, **sections):
        kafka = {"bootstrap_servers": self.broker.address, "topic": self.topic} | (kafka or {})
        sections |= {"table": {"memory_mb": 1}, "learn": {"metrics_port": 0}}
        write_config(self.folder, features=features, kafka=kafka, **sections)

    def learn(self, messages, *arguments):
        self.broker.send(self.topic, messages)
        return call(self.folder, "learn", "--stop-at-end", *arguments)

    def listed(self, *arguments):
        return call_json(self.folder, "rejected", "list", *arguments)

    def show(self, *arguments, status=0):
        return call(self.folder, "rejected", "show", *arguments, status=status)

    def lines(self, *arguments):
        return [json.loads(line, parse_constant=pytest.fail) for line in self.show(*arguments).stdout.splitlines()]


@pytest.fixture
def site(tmp_path, apache_broker):
    return Site(tmp_path, apache_broker)


def test_events_with_a_bad_price_are_listed_read_again_mended_and_learned(site):
    messages = [event(n, "dear" if n % 10 else 1.5) for n in range(200)]
    learned = site.learn([*messages, [event(200), event(201, "dear")], b"{"])
    assert EMAIL not in learned.stderr
    assert not any(EMAIL.encode() in path.read_bytes() for path in site.folder.rglob("*") if path.is_file())

    listed = site.listed("--limit", 3)
    assert listed["counts"] == [
        {"topic": site.topic, "reason": "bad_value", "field": "price", "events": 181},
        {"topic": site.topic, "reason": "not_json", "field": None, "events": 1},
    ]
    places = [(place["offset"], place["item"], place["last_offset"]) for place in listed["places"]]
    assert places == [(191, 0, 199), (200, 1, 200), (201, 0, 201)]
    table = call(site.folder, "rejected", "list").stdout
    assert "191-199" in table
    assert f"goes up to checkpoint {listed['checkpoint']}, written at {listed['until']}" in table

    shown = site.show()
    assert shown.stdout.count("bad_value: price: 'dear' is not a finite number") == shown.stdout.count(EMAIL) == 20
    assert "There are more" in shown.stderr
    assert [line["offset"] for line in site.lines("--json", "--offsets", "8-12")] == [8, 9, 11, 12]
    assert [line["text"] for line in site.lines("--json", "--reason", "not_json")] == ["{"]

    events = site.lines("--events", "--field", "price")
    assert events == [event(n, "dear") for n in range(202) if n % 10]
    (site.folder / "mended.jsonl").write_text("".join(json.dumps(each | {"price": 9}) + "\n" for each in events))
    call(site.folder, "produce", "mended.jsonl")
    site.learn([])
    assert Store(str(site.folder / "snapshots")).read_status().totals.scored.events == 202
    assert site.listed()["events"] == 182


def test_a_rewind_lists_nothing_twice_and_each_model_has_its_own_list(site):
    site.learn([event(0), b"{"])
    first = site.listed()["checkpoint"]
    site.learn([event(1), b"{"])
    call(site.folder, "rewind", first)
    site.learn([])
    assert [place["offset"] for place in site.listed()["places"]] == [1, 3]

    site.learn([b"{"], "--name", "other")
    assert (site.listed()["events"], site.listed("--name", "other")["events"]) == (2, 3)


def test_a_flood_past_the_limit_is_found_again_by_decoding(site, monkeypatch):
    monkeypatch.setattr(listing, "MOST_RANGES", 32)
    draws = random.Random(0)
    messages = [draws.choices([event(n), event(n, "dear"), b"{"], [1, 8, 1])[0] for n in range(3000)]
    site.learn(messages)

    places = site.listed("--limit", 0)["places"]
    assert len(places) <= 32
    assert not all(place["exact"] for place in places)
    expected = [offset for offset, message in enumerate(messages) if message != event(offset)]
    assert [line["offset"] for line in site.lines("--json")] == expected

    site.configure(FEATURES | {"categorical": ["site", "price"], "numeric": []})
    assert "It needs the configuration and the schemas by which they were rejected" in site.show("--json").stderr


def test_scattered_messages_are_fetched_from_a_long_partition(site):
    padding = {"padding": "x" * 2000}
    site.learn([event(n, "dear" if n % 1400 == 7 else 1.5) | padding for n in range(3000)])
    assert [line["n"] for line in site.lines("--events")] == [7, 1407, 2807]


def test_no_form_lets_a_message_command_the_terminal(site):
    binary = b"\xff\x1b]0;title\x07\r\n"
    nan = b'{"click": 1, "price": NaN}'
    site.learn([event(0), binary, event(1, "\x1b[2J\x9b\u202e\x7f"), None, nan])

    for form in ([], ["--json"], ["--events"]):
        assert site.show(*form).stdout.replace("\n", "").isprintable()
    lines = site.lines("--json")
    assert base64.b64decode(lines[0]["base64"]) == binary
    assert [line["text"] for line in lines[2:]] == [None, nan.decode()]
    assert "Left out 2 message(s)" in site.show("--events").stderr


def test_avro_is_shown_as_json_and_a_click_is_not_taken_for_an_event(site):
    fields = {"id": ["null", "long"], "site": "long", "price": "string", "ts": "long"}
    schema = {"type": "record", "name": "Event", "fields": [{"name": k, "type": v} for k, v in fields.items()]}
    (site.folder / "event.avsc").write_text(json.dumps(schema))
    clicks, good = site.broker.new_topic(), {"id": 1, "site": 1, "price": "2", "ts": 1_700_000_000}
    site.configure(FEATURES | {"time": "ts"}, {"schema_file": "event.avsc"}, join={"clicks_topic": clicks, "id": "id"})
    site.broker.send(clicks, [avro_bytes(schema, good | change) for change in ({"id": None}, {"ts": 1_700_001_000})])
    site.learn([avro_bytes(schema, good | change) for change in ({}, {"price": "dear"})])

    assert site.lines("--events") == [good | {"price": "dear"}]
    assert site.lines("--events", "--topic", clicks) == [good | {"id": None}]


def test_show_says_what_retention_has_removed_and_when_the_topic_is_another(site):
    site.learn([event(0), b"{1", b"{2", b"{3"])
    with site.broker.admin() as admin:
        admin.delete_records({TopicPartition(site.topic, 0): 3})
        shown = site.show("--json")
        assert [json.loads(line)["text"] for line in shown.stdout.splitlines()] == ["{3"]
        assert f'2 rejected event(s) of partition 0 of "{site.topic}" are gone: retention' in shown.stderr

        admin.delete_topics([site.topic])
        wait_for(lambda: site.topic not in admin.list_topics())
    assert "the topic was deleted" in site.show(status=1).stderr

    site.broker.send(site.broker.new_topic(name=site.topic), map(event, range(5)))
    shown = site.show(status=1)
    assert shown.stdout == ""
    assert "3 rejected event(s)" in shown.stderr
    assert "deleted and created again" in shown.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("list", 1, "has no whole checkpoint"),
        ("list --reason bad", 2, "Give one of empty"),
        ("show --offsets 9-3", 2, "120-180"),
        ("show --json --events", 2, "not both"),
    ],
)
def test_a_wrong_call_ends_in_one_line(tmp_path, arguments, status, words):
    assert words in call(tmp_path, "rejected", *arguments.split(), status=status).stderr
