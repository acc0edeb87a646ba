"""`check` and `init` try the join and the conversions on real topics."""

import re
import time
from random import Random
from uuid import UUID

import numpy as np
import pytest

from onnstream.service.checkup import stretches
from onnstream.service.config import load_config
from tests.support.commands import call
from tests.support.processes import write_config

START, HOUR, DAY = 1_700_000_000, 3600, 86_400


def impressions(count=3000, apart=1.0):
    random = Random(0)
    return [
        {"impression_id": str(UUID(bytes=random.randbytes(16))), "ts": int(START + apart * n), "site": f"s{n % 7}"}
        for n in range(count)
    ]


def feedback(events, every=10, delay=20, shift=0, spelt=str):
    random = np.random.default_rng(1)
    named = [
        {"impression_id": spelt(event["impression_id"]), "ts": event["ts"] + shift + int(random.exponential(delay))}
        for event in events
        if random.random() * every < 1
    ]
    return sorted(named, key=lambda message: message["ts"])


@pytest.fixture
def topic_of(kafka_broker):
    def fill(messages, *, is_live=False):
        """Kafka's timestamps are those of the messages if `is_live`, and otherwise the time of loading."""
        topic = kafka_broker.new_topic(2)
        kafka_broker.send(topic, messages, timestamp_ms=lambda message: 1000 * message["ts"] if is_live else None)
        return topic

    return fill


@pytest.fixture
def check(tmp_path, kafka_broker, topic_of):
    def findings(events, clicks=None, conversions=None, status=0, window=7 * DAY, **options):
        sections = {"kafka": {"bootstrap_servers": kafka_broker.address, "topic": topic_of(events, **options)}}
        if clicks is not None:
            sections["join"] = {"clicks_topic": topic_of(clicks, **options)}
        if conversions is not None:
            sections["conversions"] = {"topic": topic_of(conversions, **options), "window_seconds": window}
        features = {"time": "ts", "categorical": ["site"]} | ({} if clicks is None else {"label": "click"})
        write_config(tmp_path, features=features, table={"memory_mb": 64}, **sections)
        return by_subject(call(tmp_path, "check", status=status).stdout)

    return findings


def by_subject(text):
    return {subject: f"{outcome} {rest}" for outcome, subject, rest in re.findall(r"(?m)^(\w+) +(\w+)  +(.*)", text)}


def test_a_sound_feed_passes_whatever_the_case_of_its_uuids(check):
    events = impressions()
    found = check(events + events[:30] * 25, feedback(events, spelt=str.upper), feedback(events, 50, delay=HOUR))
    assert re.match(r"ok 100% of \d+ clicks name .* 100% of those fall .* about 1[\d.]+ seconds after", found["join"])
    assert found["conversions"].startswith("ok 100% of ") and found["IDs"].startswith("ok ")


@pytest.mark.parametrize(("hours", "words"), [(3, "3 hours after"), (-5, "5 hours before")])
@pytest.mark.parametrize("is_live", [False, True])
def test_a_wrong_clock_fails_with_its_offset(check, hours, words, is_live):
    events = impressions()
    found = check(events, feedback(events, shift=hours * HOUR), status=1, is_live=is_live)["join"]
    assert found.startswith("FAILED feedback_unmatched: 100% of ") and f"clicks are dated about {words} their" in found


@pytest.mark.parametrize(("share", "outcome"), [(0.02, "ok"), (0.2, "warning"), (0.45, "FAILED"), (1, "FAILED")])
def test_a_third_of_clicks_that_name_no_impression_fail(check, share, outcome):
    events = impressions(6000)
    clicks = feedback(events)
    for number in np.flatnonzero(np.diff(np.floor(share * np.arange(len(clicks) + 1)))):
        clicks[number]["impression_id"] = f"other{number}"
    found = check(events, clicks, status=int(outcome == "FAILED"))["join"]
    assert found.startswith(outcome)
    assert int(re.search(r"(\d+)% of", found)[1]) == pytest.approx(100 * (1 - share), abs=1)


@pytest.mark.parametrize(("spelt", "words"), [(str.upper, "letter case"), ("ssp:{}".format, "a prefix")])
def test_ids_that_nearly_match_are_told(check, spelt, words):
    events = [event | {"impression_id": "x" + event["impression_id"][-12:]} for event in impressions()]
    found = check(events, feedback(events, spelt=spelt), feedback(events, 50, spelt=spelt), status=1)
    for subject in ("join", "conversions"):
        assert found[subject].startswith("FAILED") and f"match apart from {words}" in found[subject]


def test_clicks_of_impressions_from_before_or_after_the_topics_are_not_judged(check):
    events = impressions(9000)
    assert check(events[4000:6000], feedback(events))["join"].startswith("ok 100% of ")


def test_a_small_sample_says_so(check):
    events = impressions(60)
    found = check(events, feedback(events, spelt="other{}".format), [])
    assert found["join"].startswith("ok too few to tell") and found["conversions"].startswith("ok too few to tell")


@pytest.mark.parametrize(
    ("apart", "spelt", "outcome"),
    [
        (0.1, str, r"ok 100% of \d+ clicks"),
        (0.02, str, r"ok (9\d|100)% of about"),
        (0.02, "other{}".format, "FAILED feedback_unmatched: 0% of about"),
    ],
)
def test_a_busy_topic_is_judged_by_a_part_of_it(check, monkeypatch, apart, spelt, outcome):
    """One click in 500. In the last two, the part is shorter than the window."""
    monkeypatch.setattr(stretches, "FEWEST_EVENTS", 1000)
    monkeypatch.setattr(stretches, "MOST_EVENTS", 25_000)
    events = impressions(50_000, apart)
    clicks = feedback(events[::500], every=1, spelt=spelt)
    clicks = [click for click in clicks if click["ts"] <= events[-1]["ts"]]
    assert re.match(outcome, check(events, clicks, status=int(spelt is not str), is_live=True)["join"])


def test_conversions_pass_though_most_are_other_channels_and_come_days_later(check):
    events = impressions(apart=100)
    conversions = feedback(events, 50, shift=2 * DAY, delay=HOUR) + feedback(events, 4, spelt="shop{}".format)[::-1]
    assert re.match(r"ok \d% of .* about 2 days after", check(events, conversions=conversions)["conversions"])


def test_conversions_of_clicks_from_before_the_sample_fail_nothing(check):
    events = impressions(6000, apart=50)
    conversions = [each for each in feedback(events, shift=2 * DAY) if each["ts"] < events[-1]["ts"]]
    assert check(events[-1000:], conversions=conversions)["conversions"].startswith("ok too few to tell")


@pytest.mark.parametrize(
    ("fault", "words"),
    [({"spelt": lambda text: text[::-1]}, ": 0% of"), ({"shift": -3 * DAY}, "3 days before")],
    ids=["IDs", "clock"],
)
def test_conversions_fail_where_none_would_be_learned(check, fault, words):
    events = impressions(apart=10)
    found = check(events, conversions=feedback(events, **fault), status=1)["conversions"]
    assert found.startswith("FAILED feedback_unmatched") and words in found


@pytest.mark.parametrize("every", [3, 1])
def test_init_and_check_name_a_macro_that_stands_for_ids(tmp_path, kafka_broker, topic_of, every):
    events = impressions()
    for event in events[::every]:
        event["impression_id"] = "${AUCTION_ID}"
    clicks = feedback(events, spelt=str.upper, shift=3 * HOUR)
    topics = "--topic", topic_of(events), "--clicks-topic", topic_of(clicks)
    drafted = by_subject(call(tmp_path, "init", "--broker", kafka_broker.address, *topics).stdout)
    assert load_config(tmp_path / "onnstream.toml").join.id == "impression_id"
    assert f'id_reused: the "impression_id" "${{AUCTION_ID}}" stands on {3000 // every:,} of 3,000' in drafted["IDs"]
    assert every == 1 or "3 hours after" in drafted["join"]
    assert drafted.items() <= by_subject(call(tmp_path, "check", status=1).stdout).items()


def test_init_finds_uuids_in_either_case_under_any_name(tmp_path, kafka_broker, topic_of):
    def renamed(messages):
        return topic_of([{"token": each.pop("impression_id")} | each for each in messages])

    events = impressions()
    clicks, conversions = (renamed(feedback(events, every, spelt=str.upper)) for every in (10, 50))
    topics = "--topic", renamed(events), "--clicks-topic", clicks, "--conversions-topic", conversions
    found = by_subject(call(tmp_path, "init", "--broker", kafka_broker.address, *topics).stdout)
    config = load_config(tmp_path / "onnstream.toml")
    assert config.join.id == config.conversions.id == "token"
    assert found["join"].startswith("ok 100% of ") and found["conversions"].startswith("ok 100% of ")


@pytest.mark.parametrize(
    ("subject", "text", "every", "outcome"),
    [
        ("join", "${AUCTION_ID}", 2, "FAILED"),
        ("join", "0", 30, "FAILED"),
        ("join", "${AUCTION_ID}", 70, "warning"),
        ("conversions", "${AUCTION_ID}", 3, "FAILED"),
        ("conversions", "__CLICK_ID__", 30, "FAILED"),
        ("conversions", "organic", 2, "ok"),
        ("conversions", f"{{{UUID(int=7)}}}", 2, "ok"),
    ],
)
def test_one_id_on_much_of_the_feedback_is_named(check, subject, text, every, outcome):
    events = impressions(6000)
    messages = feedback(events, 3)[:1800]
    for message in messages[::every]:
        message["impression_id"] = text
    sent = (messages, None) if subject == "join" else (None, messages)
    found = check(events, *sent, status=int(outcome == "FAILED"))[subject]
    named = f'id_reused: the "impression_id" "{text}" stands on {len(messages[::every])} of the latest 1,800 '
    assert found.startswith("ok 100% of " if outcome == "ok" else f"{outcome} {named}")
    assert outcome == "ok" or f" {1 - 1 / every:.0%} of " in found


def test_one_impression_that_is_clicked_again_and_again_fails_nothing(check):
    events = impressions()
    again = [events[5] | {"ts": events[5]["ts"] + n} for n in range(100)]
    assert check(events, again + feedback(events))["join"].startswith("ok 100% of ")


def timed_by(name, messages):
    """Beside times that are not the message's own."""
    others = {"click_ts": START, "signup_date": "2020-01-01"}
    return [
        others | {"impression_id": each["impression_id"]} | ({name: each["ts"]} if name else {}) for each in messages
    ]


@pytest.mark.parametrize("name", ["converted_at", "order_time", "timestamp", "ts", None])
def test_init_drafts_the_conversions_own_time(tmp_path, kafka_broker, topic_of, name):
    events = impressions()
    topics = "--topic", topic_of(events), "--conversions-topic", topic_of(timed_by(name, feedback(events)))
    found = by_subject(call(tmp_path, "init", "--broker", kafka_broker.address, *topics).stdout)["conversions"]
    assert load_config(tmp_path / "onnstream.toml").conversions.time == (None if name == "ts" else name)
    assert ("seconds after" if name else "Kafka's timestamp stands in") in found


def test_conversions_fail_if_their_own_time_is_not_read(check):
    events = impressions()
    found = check(events, conversions=timed_by("converted_at", feedback(events)), status=1)["conversions"]
    assert found.startswith("FAILED") and '[conversions] time = "converted_at"' in found


def test_it_is_said_where_kafkas_timestamp_stands_in(check):
    events = [event | {"ts": int(time.time()) - 60} for event in impressions()]
    found = check(events, timed_by("timestamp", feedback(events)), timed_by(None, feedback(events)))
    for subject in ("join", "conversions"):
        assert found[subject].startswith("ok ") and 'Kafka\'s timestamp stands in for "ts"' in found[subject]


@pytest.mark.parametrize(
    ("hours", "every", "words"), [(3, 3, "3 hours after"), (-5, 4, "5 hours before"), (3, 12, None), (-0.5, 3, None)]
)
def test_a_wrong_clock_on_a_part_of_the_conversions_fails_with_its_offset(check, hours, every, words):
    events = impressions(apart=10)
    conversions = feedback(events)
    for conversion in conversions[::every]:
        conversion["ts"] += int(hours * HOUR)
    found = check(events, conversions=conversions, status=int(bool(words)), window=HOUR)["conversions"]
    assert found.startswith("FAILED feedback_unmatched") and words in found if words else found.startswith("ok ")


def test_a_tail_past_the_window_and_bare_dates_are_no_wrong_clock(check):
    events = impressions(apart=100)
    assert check(events, conversions=feedback(events, delay=HOUR), window=HOUR)["conversions"].startswith("ok ")
    dates = [each | {"ts": each["ts"] // DAY * DAY} for each in feedback(events)]
    assert check(events, conversions=dates)["conversions"].startswith("ok ")


def test_a_clock_that_pushes_the_slower_conversions_past_the_window_fails(check):
    events = impressions(apart=10)
    found = check(events, conversions=feedback(events, shift=3000, delay=600), status=1, window=HOUR)["conversions"]
    assert found.startswith("FAILED feedback_unmatched") and "the others are dated about 1.1 hours after" in found
