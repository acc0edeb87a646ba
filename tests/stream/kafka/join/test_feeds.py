"""Click feeds as other companies deliver them, and what the guard makes of each."""

import uuid
from bisect import bisect_left
from itertools import pairwise
from operator import itemgetter
from random import Random

import numpy as np
import pytest

from onnstream.model.state import State
from onnstream.stream.ids import keys_as_written
from onnstream.stream.kafka.join import join
from onnstream.stream.kafka.join.traces import Traces
from onnstream.stream.kafka.ordering.queues import Bookmark
from onnstream.stream.store.upgrade.position import upgrade_join
from tests.stream.kafka.join.joiner import WINDOW, Joiner, at
from tests.stream.kafka.reading import EPOCH

pytestmark = pytest.mark.slow

HOUR, DAY, DECADES = 3600, 86400, 76 * 365 * 86400
STRAYS = [20 * 60, 3 * HOUR, 4 * DAY, DECADES, -EPOCH]


class Traffic:
    """Impressions at an even pace, and the truth about their clicks. Each click notes when it is delivered."""

    def __init__(self, count=6000, gap=2.0, rate=0.2, seed=0):
        self.random, self.seconds = Random(seed), count * gap
        self.impressions = [at(str(n), n * gap) | {"due": n * gap} for n in range(count)]
        self.clicks = []
        for shown in self.impressions:
            if self.random.random() < rate:
                seconds = shown["due"] + self.random.uniform(0, WINDOW)
                self.clicks.append(at(shown["id"], seconds) | {"due": seconds})
        self.clicked = {click["id"] for click in self.clicks}

    def some_clicks(self, share, since=0, until=np.inf):
        return [each for each in self.clicks if since <= each["due"] < until and self.random.random() < share]

    def shift(self, seconds, share=1.0, **spell):
        for click in self.some_clicks(share, **spell):
            click["ts"] += seconds

    def rename(self, share, **spell):
        for click in self.some_clicks(share, **spell):
            click["id"] = f"junk {click['id']}"

    def fill_in(self, name, share, **spell):
        for click in (chosen := self.some_clicks(share, **spell)):
            click["id"] = name
        return chosen

    def play(self, joiner=None, step=np.inf, since=-np.inf, until=np.inf, size=100, restarts=0.0):
        """Delivers what is due, step by step, and gives the labels."""
        joiner, labels = joiner or Joiner([[], []], [[], [], []]), []
        self.joiner, topics = joiner, (self.impressions, self.clicks)
        end = min(until, max(each["due"] for topic in topics for each in topic) + 1)
        cuts = [since, *(np.arange(max(since, 0) + step, end, step) if step < np.inf else ()), end]
        for impressions, clicks in zip(
            due_between(cuts, self.impressions), due_between(cuts, self.clicks), strict=True
        ):
            joiner.send(impressions, clicks)
            labels += joiner.released(size, restarts)
        return labels

    def wrong(self, labels):
        return [name for name, label in labels if label != (name in self.clicked)]

    @property
    def message(self):
        (standing,) = self.joiner.warnings
        return standing.warning.message


def due_between(cuts, messages):
    """The messages from each cut to the next, in the order of their delivery."""
    due = itemgetter("due")
    messages = sorted(messages, key=due)
    places = [bisect_left(messages, cut, key=due) for cut in cuts]
    return [messages[start:end] for start, end in pairwise(places)]


def in_batches(traffic, seconds, order):
    for click in traffic.clicks:
        click["due"] = (click["due"] // seconds + 1) * seconds + order(click)


@pytest.mark.parametrize("seed", range(12))
def test_no_click_within_its_window_is_lost_and_none_is_invented(seed):
    """Feedback is shuffled, repeated and delayed, both topics get stray times, and the learner restarts."""
    traffic = Traffic(3000, gap=4.0, seed=seed)
    random, is_live = traffic.random, seed % 2
    lateness = random.choice([0, 100, 500] if is_live else [0, 900, 6 * HOUR])
    traffic.clicks += [dict(click) for click in traffic.some_clicks(0.3)]
    unclicked = [each for each in traffic.impressions if each["id"] not in traffic.clicked]
    for shown in random.sample(unclicked, 40):
        seconds = shown["due"] + WINDOW + random.uniform(100, 900)
        traffic.clicks.append(at(shown["id"], seconds) | {"due": seconds})
    for click in traffic.clicks:
        click["due"] += random.uniform(0, lateness)
    for number, topic in enumerate([traffic.impressions, traffic.clicks] * 3):
        due, ahead = 2000 * number + random.choice([0, random.uniform(0, 1000)]), random.choice(STRAYS)
        topic += [at(f"stray {number} {n}", due + ahead + n) | {"due": due} for n in range(random.choice([1, 5, 30]))]
    shapes = [[[] for _ in range(random.randint(1, 4))] for _ in range(2)]

    labels = traffic.play(Joiner(*shapes, seed), 100 if is_live else np.inf, restarts=0.2)
    traffic.joiner.send(clicks=[at(f"later {n}", DAY + n) for n in range(300)])
    labels += traffic.joiner.released()

    assert traffic.wrong(labels) == []
    assert sorted(int(name) for name, _ in labels if name.isdigit()) == list(range(3000))
    assert traffic.joiner.raised == {}


def test_a_backlog_gives_the_same_batches_and_warnings_whatever_the_fetches_and_restarts(monkeypatch):
    monkeypatch.setattr(join, "_LEAST_WAITING", 300)
    monkeypatch.setattr(join, "_CLICKS_AT_ONCE", 128)
    traffic = Traffic(14_000)
    traffic.shift(3 * HOUR, 0.5, since=9000, until=13_000)
    traffic.rename(0.1)
    in_batches(traffic, HOUR, lambda _: traffic.random.random())
    traffic.fill_in("null", 0.15, since=7000)
    for shown in traffic.impressions[3000::50]:
        shown["id"] = "0"

    outcomes = []
    for seed, restarts in enumerate([0, 0.05]):
        joiner = Joiner([[], []], [[], [], []], seed)
        labels = traffic.play(joiner, restarts=restarts)
        outcomes.append((labels, joiner.join.stats(), joiner.raised, joiner.watch.warnings.standing, joiner.latenesses))

    assert outcomes[0] == outcomes[1]
    assert len(set(outcomes[0][4])) > 1
    assert outcomes[0][2].keys() == {"feedback_unmatched", "id_reused"}
    assert {each.warning.value for each in outcomes[0][3]} >= {"0", "null"}


@pytest.mark.parametrize("ahead", STRAYS)
@pytest.mark.parametrize("count", [1, 5, 30])
@pytest.mark.parametrize("paused_at", [0, 2000])
def test_strays_that_are_the_newest_clicks_close_no_window(ahead, count, paused_at):
    traffic = Traffic(2500)
    for click in traffic.clicks:
        click["due"] += 5000 * (click["due"] >= paused_at)
    traffic.clicks += [at(f"stray {n}", paused_at + ahead + n) | {"due": paused_at} for n in range(count)]

    labels = traffic.play(until=5000)
    assert len(labels) <= max(0, paused_at - WINDOW) / 2
    assert traffic.joiner.join.stats().clicks_silent
    labels += traffic.play(traffic.joiner, since=5000)

    assert traffic.wrong(labels) == []
    assert len(labels) > 2000
    assert not traffic.joiner.join.stats().clicks_silent


@pytest.mark.parametrize(
    ("last", "closes"),
    [
        ([at("end", 5000 + HOUR)], True),
        ([at("end", 9 * DAY)], True),
        ([at("end", DECADES)], False),
        ([at("end", 3500)], False),
        ([at("2499", DAY)], False),
        ([at(f"end {n}", DAY + n) for n in range(5)], False),
    ],
)
def test_only_a_lone_click_past_all_windows_that_names_no_impression_ends_a_finite_log(last, closes):
    traffic = Traffic(2500)
    traffic.clicks = [*traffic.some_clicks(1, until=2000), *(each | {"due": 2000} for each in last)]

    labels = traffic.play(Joiner([[], []], [[], []], stop_at_end=True))

    assert len(labels) == 2500 if closes else 600 < len(labels) <= 700


@pytest.mark.parametrize("ahead", STRAYS)
@pytest.mark.parametrize("count", [1, 30, 200])
@pytest.mark.parametrize("due", [0, 1000])
def test_stray_impressions_hold_up_no_partition_and_stay_in_no_bookmark(ahead, count, due):
    traffic = Traffic(2500)
    count = min(count, 30) if ahead < 2 * HOUR or not due else count
    traffic.impressions += [at(f"stray {n}", due + ahead) | {"due": due - 0.5} for n in range(count)]
    joiner = Joiner([[], [at("alone", DECADES)]], [[]])
    joiner.send = lambda impressions, clicks: (
        joiner.impressions.append(0, impressions),
        joiner.clicks.append(0, clicks),
    )

    labels = traffic.play(joiner, until=due) + traffic.play(joiner, 500, since=due)

    assert traffic.wrong(labels) == []
    assert len(labels) > 2300
    assert [(queue.bookmark().time or 0) < EPOCH + 5000 for queue in joiner.impressions.queues] == [True, True]


def test_a_quiet_topic_is_learned_as_its_few_clicks_come():
    traffic = Traffic(4000, gap=30, rate=0.01)

    labels = traffic.play(step=HOUR)

    assert traffic.wrong(labels) == []
    assert len(labels) > 3500
    assert traffic.joiner.raised == {}


@pytest.mark.parametrize("fault", ["pauses", "lags"])
def test_one_partition_of_the_clicks_is_waited_for(fault):
    traffic, joiner, labels = Traffic(), Joiner([[]], [[], [], []]), []
    for click in traffic.clicks:
        click["partition"] = traffic.random.randrange(3)
        if click["partition"] == 1 and click["due"] > 3000:
            click["due"] = max(click["due"], 9000) if fault == "pauses" else click["due"] + (click["due"] - 3000) / 3
    for minute in range(0, 16_000, 500):
        impressions, clicks = (
            sorted((each for each in topic if minute <= each["due"] < minute + 500), key=lambda each: each["ts"])
            for topic in (traffic.impressions, traffic.clicks)
        )
        joiner.send(impressions)
        for click in clicks:
            joiner.clicks.append(click["partition"], [click])
        labels += joiner.released(100)
        if minute == 8000 and fault == "pauses":
            assert joiner.join.stats().clicks_silent

    assert traffic.wrong(labels if fault == "pauses" else labels[2500:]) == []  # a lag that creeps up shows late
    assert len(labels) > 5500


def test_a_partition_whose_share_the_others_have_taken_on_is_not_waited_for():
    traffic = Traffic()
    clicks = sorted(traffic.clicks, key=lambda click: click["ts"])
    logs = [clicks[0:600:3], clicks[1:600:3] + clicks[600::2], clicks[2:600:3] + clicks[601::2]]

    labels = Joiner([traffic.impressions], logs).released(100)

    assert traffic.wrong(labels) == []
    assert len(labels) > 5500


@pytest.mark.parametrize("order", ["unsorted", "by platform"])
@pytest.mark.parametrize("step", [np.inf, 100])
def test_hourly_batches_of_clicks_are_measured_and_waited_for(order, step):
    """Live, each batch takes minutes to arrive. Nothing foretells the first one's second platform."""
    traffic = Traffic(10_000)
    if order == "unsorted":
        in_batches(traffic, HOUR, lambda _: traffic.random.uniform(0, 300))
    else:
        in_batches(traffic, HOUR, lambda click: 150 * (int(click["id"]) % 3) + click["ts"] % HOUR / 1e4)

    labels = traffic.play(step=step)

    assert traffic.wrong(labels if step == np.inf else labels[HOUR // 2 :]) == []
    assert len(labels) > 7000
    assert 0.8 * HOUR < traffic.joiner.join.stats().lateness_seconds < 1.5 * HOUR
    assert traffic.joiner.warnings == []


def test_a_small_platform_that_delivers_late_is_waited_for_and_junk_with_old_times_is_not():
    late, junk = Traffic(12_000), Traffic(12_000)
    for click in late.some_clicks(0.1):
        click["due"] += 1500
    junk.clicks += [at(f"junk {n}", 50 * n - junk.random.uniform(0, DAY)) | {"due": 50 * n} for n in range(400)]

    assert late.wrong(late.play(step=300)[4000:]) == junk.wrong(junk.play(step=300)) == []
    assert junk.joiner.join.stats().lateness_seconds < WINDOW


def test_impressions_that_come_hours_out_of_order_find_their_clicks():
    traffic = Traffic()
    for shown in traffic.impressions[::5]:
        shown["due"] += 2 * HOUR

    assert len(traffic.wrong(traffic.play())) <= 2  # two clicks may share the slot of a trace
    assert traffic.joiner.raised == {}


@pytest.mark.parametrize(
    ("hours", "share", "step", "words"),
    [
        (3, 1, np.inf, "about 3 hours after their impressions"),
        (3, 1, 200, "about 3 hours after their impressions"),
        (-3, 1, np.inf, "about 3 hours before their impressions"),
        (-3, 1, 200, "about 3 hours before their impressions"),
        (5.5, 0.3, np.inf, "about 5.5 hours after their impressions"),
        (3, 0.6, 200, "about 3 hours after their impressions"),
        (-8, 0.4, 200, "about 8 hours before their impressions"),
    ],
)
def test_clicks_with_a_wrong_clock_are_named_with_their_offset(hours, share, step, words):
    traffic = Traffic(3000)
    traffic.shift(hours * HOUR, share)

    traffic.play(step=step)

    assert words in traffic.message
    assert traffic.joiner.warnings[0].began == 0


@pytest.mark.parametrize("fault", ["clock", "IDs"])
@pytest.mark.parametrize("step", [np.inf, 200])
def test_a_sudden_fault_is_dated_before_its_start_and_clears_after_its_end(fault, step):
    traffic = Traffic(16_000)
    if fault == "clock":
        traffic.shift(2 * HOUR, 0.3, since=10_000, until=16_000)
    else:
        traffic.rename(0.25, since=10_000, until=16_000)

    traffic.play(step=step)

    (warning,) = [each for each in traffic.joiner.watch.warnings.raised if each.kind == "feedback_unmatched"]
    assert EPOCH + 7000 < warning.since < EPOCH + 10_000
    assert traffic.joiner.warnings == []


def test_a_wrong_clock_that_is_read_ahead_holds_nothing_before_its_turn():
    traffic = Traffic(5000)
    traffic.shift(2 * HOUR, since=6000)

    traffic.play()

    assert 2000 < traffic.joiner.warnings[0].began < 3000


def test_an_accepted_share_of_unmatched_clicks_is_the_new_normal():
    traffic = Traffic(16_000)
    traffic.rename(0.4)
    traffic.rename(0.8, since=26_000)
    traffic.play(until=8000)
    assert 'name no known impression by "id"' in traffic.message

    traffic.joiner.accept()
    traffic.play(traffic.joiner, since=8000, until=26_000)
    assert traffic.joiner.raised == {"feedback_unmatched": 1}
    traffic.play(traffic.joiner, since=26_000)
    assert traffic.joiner.raised == {"feedback_unmatched": 2}


@pytest.mark.parametrize("case", ["junk", "repeats", "late", "earlier clicks", "one partition reaches further back"])
def test_healthy_feeds_raise_nothing(case):
    traffic, logs = Traffic(10_000, seed=3), [[], []]
    if case == "junk":
        traffic.rename(0.2)
    elif case == "repeats":
        traffic.clicks += [click | {"due": click["due"] + 3000} for click in traffic.clicks * 2]
    elif case == "late":
        for click in traffic.some_clicks(0.2):
            delay = WINDOW + traffic.random.expovariate(1 / HOUR)
            click["ts"], click["due"] = click["ts"] + delay, click["due"] + delay
    elif case == "earlier clicks":
        del traffic.impressions[:4000]
    else:
        logs = [traffic.impressions[3::3], traffic.impressions[4000::3], traffic.impressions[4001::3]]
        traffic.impressions = []

    assert len(traffic.play(Joiner(logs, [[], []]), 500)) > 5000
    assert traffic.joiner.raised == {}


def test_an_impression_is_remembered_for_hours_at_high_volume():
    traces, random = Traces(), np.random.default_rng(0)
    first = random.integers(1, 1 << 64, 100_000, np.uint64)
    traces.put(first, np.ones(len(first)))
    for _ in range(20):
        traces.put(random.integers(1, 1 << 64, 1_000_000, np.uint64), np.zeros(1_000_000))

    found = first[traces.find(first) == 1]

    assert len(found) > 10
    assert traces.weights(found).sum() > len(first) / 2


@pytest.mark.parametrize(("name", "every"), [("${AUCTION_ID}", 3), ("0", 100), ("\x1b[2J" + "x" * 90, 1)])
def test_impressions_with_a_reused_id_are_left_out_from_the_first_and_the_id_is_named(name, every):
    traffic = Traffic()
    reused = {each["id"] for each in traffic.impressions[::every]}
    for event in (*traffic.impressions, *traffic.clicks):
        event["id"] = name if event["id"] in reused else event["id"]

    labels = traffic.play(restarts=0.1)

    assert name not in dict(labels)
    assert traffic.wrong(labels) == []
    assert traffic.joiner.join.stats().reused_impressions >= 0.95 * len(reused)
    assert traffic.joiner.raised == {"id_reused": 1}
    assert traffic.message.isprintable()
    assert f'The ID "{name}" in "id"' in traffic.message or len(name) > 48
    assert "x" * 48 not in traffic.message
    assert traffic.joiner.warnings[0].began == 0


def test_the_warning_of_a_reused_id_ends_with_its_use_or_with_accept():
    ending, lasting = Traffic(9000), Traffic(9000)
    for shown in (*ending.impressions[:3000:10], *lasting.impressions[::10]):
        shown["id"] = "null"
    ending.play()
    lasting.play(until=3000)
    lasting.joiner.accept()

    assert "null" not in dict(lasting.play(lasting.joiner, since=3000))
    assert ending.joiner.warnings == lasting.joiner.warnings == []
    assert ending.joiner.raised == lasting.joiner.raised == {"id_reused": 1}


@pytest.mark.parametrize(("share", "since"), [(1, 0), (0.5, 0), (0.1, 0), (0.1, 6000)])
@pytest.mark.parametrize("step", [np.inf, 200])
def test_a_placeholder_on_clicks_alone_is_unmatched_and_named(share, since, step):
    traffic = Traffic(8000)
    lost = traffic.fill_in("${AUCTION_ID}", share, since=since)

    traffic.play(step=step, restarts=0.1)

    stats = traffic.joiner.join.stats()
    assert stats.repeated_clicks == 0
    assert 0.8 * len(lost) < stats.unmatched_clicks <= len(lost)
    assert traffic.joiner.raised == {"id_reused": 1}
    assert 'The ID "${AUCTION_ID}" in "id" stands on many clicks' in traffic.message
    assert since / 2 - 1500 < traffic.joiner.warnings[0].began <= since / 2


@pytest.mark.parametrize("case", ["rare clicks", "whole seconds", "many placeholders", "mended impressions"])
def test_placeholders_are_noticed_in_other_feeds(case):
    gap, rate = {"rare clicks": (60, 0.05), "whole seconds": (0.1, 0.9)}.get(case, (2, 0.2))
    traffic = Traffic(20_000, gap, rate)
    for click in traffic.fill_in("-1", 0.1):
        click["id"] = f"campaign {traffic.random.randrange(8)}" if case == "many placeholders" else "-1"
    for click in traffic.clicks:
        click["ts"] //= 1
    if case == "mended impressions":
        for shown in traffic.impressions[:3000:5]:
            shown["id"] = "-1"

    traffic.play(step=traffic.seconds / 40)

    assert "stands on many clicks" in traffic.message


def test_the_warning_of_a_placeholder_ends_with_its_use_or_with_accept():
    ending, lasting = Traffic(12_000), Traffic(12_000)
    ending.fill_in("null", 0.2, until=8000)
    lasting.fill_in("null", 0.2)
    lasting.fill_in("null", 0.6, since=18_000)
    ending.play()
    lasting.play(until=6000)
    lasting.joiner.accept()
    lasting.play(lasting.joiner, since=6000, until=18_000)

    assert ending.joiner.warnings == lasting.joiner.warnings == []
    assert ending.joiner.raised == lasting.joiner.raised == {"id_reused": 1}
    lasting.play(lasting.joiner, since=18_000)
    assert lasting.joiner.raised == {"id_reused": 2}


@pytest.mark.parametrize("case", ["robot", "burst", "double clicks", "one replayed", "all replayed"])
@pytest.mark.parametrize("step", [np.inf, 200])
def test_repeated_clicks_beside_a_rare_placeholder_raise_nothing(case, step):
    traffic = Traffic(10_000)
    junk = traffic.fill_in("null", 0.019)
    traffic.clicks += {
        "robot": [at("2000", 4000 + 5 * n) | {"due": 4000 + 5 * n} for n in range(900)],
        "burst": [at("nobody", 4000 + n / 10) | {"due": 4000 + n / 10} for n in range(500)],
        "double clicks": [click | {"ts": click["ts"] + 0.3} for click in traffic.clicks],
        "one replayed": [junk[30] | {"due": junk[30]["due"] + 10 * n} for n in range(500)],
        "all replayed": [click | {"due": 16_000} for click in traffic.some_clicks(1, until=16_000) * 2],
    }[case]

    traffic.play(step=step, until=1500)
    assert traffic.joiner.watch.placeholders.objection() is None
    traffic.play(traffic.joiner, step, since=1500)

    assert traffic.joiner.raised == {}
    assert case != "robot" or traffic.joiner.join.stats().repeated_clicks >= 899


def test_copies_of_a_message_and_the_slots_of_a_request_are_no_reuse():
    traffic = Traffic(1000)
    traffic.impressions = [each | {"ts": each["ts"] + slot} for each in traffic.impressions for slot in range(5)] * 3

    assert len(traffic.play()) > 10_000
    assert traffic.joiner.join.stats().reused_impressions == 0


@pytest.mark.parametrize("spelling", [str.upper, str.lower])
def test_a_checkpoint_of_format_2_goes_on_with_its_clock_in_2100_and_upper_case_uuids(spelling):
    traffic = Traffic(2000)
    names = {each["id"]: str(uuid.UUID(int=traffic.random.getrandbits(128))) for each in traffic.impressions}
    traffic.clicked = {spelling(names[name]) for name in traffic.clicked}
    for topic, spell in ((traffic.impressions, spelling), (traffic.clicks, str.upper)):
        for event in topic:
            event["id"] = spell(names[event["id"]])
    held = [*sorted(traffic.some_clicks(1, until=1000), key=lambda click: click["due"]), at("stray", DECADES)]
    traffic.clicks, times = traffic.some_clicks(1, since=1000), np.array([click["ts"] for click in held])
    arrays = {
        "keys": keys_as_written(np.array([click["id"] for click in held], object)),
        "times": times,
        "clock": times,
        "counted": np.zeros(len(held), bool),
        "closed_keys": np.zeros(1 << 16, np.uint64),
        "closed_times": np.zeros(1 << 16),
    }
    outcomes = dict.fromkeys(("matched", "repeated", "late", "unmatched"), 0)
    values = {"outcomes": outcomes, "delays": [0] * 16, "delay_sum": 0.0, "click_time": EPOCH + DECADES}
    joiner = Joiner(
        [[at("another stray", DECADES), *traffic.impressions]], [[]], saved=upgrade_join(State(values, arrays))
    )
    for topic in (joiner.impressions, joiner.clicks):
        topic.queues = [topic._queue(Bookmark(0, 0, EPOCH + DECADES), topic.logs[0])]
    traffic.impressions = []

    labels = joiner.released(restarts=0.3)
    assert 150 < len(labels) <= 201
    labels += traffic.play(joiner, restarts=0.3)

    assert traffic.wrong(labels) == []
    assert len(labels) > 1900
