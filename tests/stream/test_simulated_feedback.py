from collections import Counter
from uuid import UUID

import numpy as np
import pytest

from onnstream.stream.simulator import Simulator
from onnstream.stream.simulator.feedback import MACRO, ODD_PLATFORM, WAYS, SimulatedFeed, SimulatedFeedback, true_cvr
from tests.support.campaigns import DAY, HOUR, START
from tests.support.commands import call

pytestmark = pytest.mark.slow

EVENTS, DAYS = 12_000, 4
SPELL = range(4000, 8000)
SPELL_START, SPELL_END = (START + DAYS * DAY * (at - 1) / EVENTS for at in (SPELL.start, SPELL.stop))
either_feed = pytest.mark.parametrize("kind", ["clicks", "conversions"])


def play(*ways, during=range(EVENTS), at_once=1000, time_name="ts", seed=0):
    """Each topic's messages."""
    feeds = SimulatedFeed("clicks", "id", time_name, 600), SimulatedFeed("conversions", "order", time_name, DAY)
    simulator, world = Simulator(seed), SimulatedFeedback(time_name, *feeds, seed, seed)
    topics = {"events": [], "clicks": [], "conversions": []}
    for first in range(0, EVENTS, at_once):
        times, odd = START + DAYS * DAY * np.arange(first, first + at_once) / EVENTS, ways * (first in during)
        topics["events"] += world.show(simulator.draw_with_truth(at_once), times, odd)
        for feed in feeds:
            topics[feed.kind] += feed.due(times[-1], odd)
    for feed in feeds:
        topics[feed.kind] += feed.rest()
    return topics


def told(messages):
    return [tuple(message.record.values()) for message in messages]


def lateness(messages):
    return np.array([message.stamp - message.record["ts"] for message in messages])


@pytest.fixture(scope="module")
def tidy():
    return play()


def test_tidy_feedback_is_in_order_within_its_window_and_at_the_true_rates(tidy):
    events = {message.record["id"]: message.record for message in tidy["events"]}
    assert len(events) == EVENTS
    assert all(str(UUID(name)) == name == event["order"] and "click" not in event for name, event in events.items())
    for kind, window in (("clicks", 600), ("conversions", DAY)):
        assert told(tidy[kind]) == sorted(told(tidy[kind]), key=lambda pair: pair[1])
        assert all(0 <= time - events[name]["ts"] < window for name, time in told(tidy[kind]))
    clicked = dict(told(tidy["clicks"]))
    assert all(time >= clicked[name] for name, time in told(tidy["conversions"]))
    assert len(clicked) == pytest.approx(sum(event["true_ctr"] for event in events.values()), rel=0.06)
    assert len(tidy["conversions"]) == pytest.approx(true_cvr([events[name] for name in clicked]).sum(), rel=0.15)


def test_a_seed_gives_the_same_messages_however_they_are_cut():
    ways = "clicks-late", "clicks-repeated", "conversions-daily", "conversions-paused"
    assert play(*ways, during=SPELL) == play(*ways, during=SPELL, at_once=125) != play(*ways, during=SPELL, seed=1)


@pytest.mark.parametrize("way", WAYS)
def test_each_way_changes_its_own_topic_alone(tidy, way):
    topics = play(way, during=SPELL)
    own = {"macro": set(tidy), "impression": {"events"}}.get(feed := way.partition("-")[0], {feed})
    assert {topic for topic in tidy if topics[topic] != tidy[topic]} == own


@either_feed
@pytest.mark.parametrize(("how", "longest"), [("late", 6 * HOUR), ("daily", DAY), ("by-campaign", DAY)])
def test_late_feedback_is_all_there_with_its_own_times(tidy, kind, how, longest):
    messages = play(f"{kind}-{how}")[kind]
    assert told(messages) != told(tidy[kind]) and sorted(told(messages)) == sorted(told(tidy[kind]))
    assert lateness(messages).min() > -0.001 and 0.9 * longest < lateness(messages).max() < longest + 0.001
    stamps = [message.stamp for message in messages]
    assert stamps == sorted(stamps) and (len(set(stamps)) == DAYS) == (how != "late")


def test_a_days_upload_can_be_sorted_by_campaign(tidy):
    campaigns = {message.record["id"]: message.record["advertiser"] for message in tidy["events"]}
    order = [(stamp, campaigns[record["order"]]) for record, stamp in play("conversions-by-campaign")["conversions"]]
    assert order == sorted(order)


@either_feed
@pytest.mark.parametrize(("during", "end"), [(SPELL, SPELL_END), (range(4000, EVENTS), START + DAYS * DAY)])
def test_a_paused_feed_delivers_everything_in_order_afterwards(tidy, kind, during, end):
    messages = play(f"{kind}-paused", during=during)[kind]
    assert told(messages) == told(tidy[kind])
    assert not any(SPELL_START < message.stamp < end - 60 for message in messages)


@either_feed
def test_feedback_can_be_repeated_or_lost(tidy, kind):
    whole = told(tidy[kind])
    assert Counter(told(play(f"{kind}-repeated")[kind])) == Counter(2 * whole)
    assert play(f"{kind}-lost")[kind] == []
    outside = [(name, time) for name, time in whole if not SPELL_START < time <= SPELL_END]
    assert told(play(f"{kind}-lost", during=SPELL)[kind]) == outside
    half = told(play(f"{kind}-half-lost")[kind])
    assert set(half) < set(whole) and len(half) / len(whole) == pytest.approx(0.5, abs=0.07)


@either_feed
def test_ids_can_be_odd(tidy, kind):
    platforms = {message.record["id"]: message.record["device"] for message in tidy["events"]}
    for way, spelt in ((f"{kind}-upper-case", str.upper), ("macro-id", lambda _: MACRO)):
        expected = [(spelt(name) if platforms[name] == ODD_PLATFORM else name, time) for name, time in told(tidy[kind])]
        assert told(play(way)[kind]) == expected
    unknown = dict(told(play(f"{kind}-unknown-ids")[kind]))
    assert len(unknown) == len(tidy[kind]) and platforms.keys().isdisjoint(unknown)


@either_feed
def test_clocks_can_be_wrong(tidy, kind):
    assert lateness(play(f"{kind}-ahead")[kind]) == pytest.approx(-3 * HOUR, abs=0.001)
    assert told(play(f"{kind}-1970")[kind]) == [(name, 0) for name, _ in told(tidy[kind])]


def test_one_impression_is_dated_2100():
    dates = [message.record["ts"] for message in play("impression-2100", during=SPELL)["events"]]
    ((at, date),) = ((at, date) for at, date in enumerate(dates) if date > 2 * START)
    assert at in SPELL and date == 4_102_444_800


def test_placeholders_name_only_clicks_that_never_convert(tidy):
    messages = told(play("conversions-placeholders")["conversions"])
    assert [(name, time) for name, time in messages if time] == told(tidy["conversions"])
    assert len(dict(messages)) == len(messages) == pytest.approx(len(tidy["clicks"]), rel=0.03)


def test_with_no_name_for_the_time_the_timestamp_is_the_messages_own_time():
    named, stamped = (play("conversions-late", time_name=name)["conversions"] for name in ("ts", None))
    assert [({"order": name}, time) for name, time in told(named)] == [(each, round(at, 3)) for each, at in stamped]


def test_the_help_explains_every_way(tmp_path):
    explained = {line.split()[0] for line in call(tmp_path, "simulate", "--help").stdout.splitlines() if line.strip()}
    assert [way for way in WAYS if explained.isdisjoint({way, way.partition("-")[2]})] == []
