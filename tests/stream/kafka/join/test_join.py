import math
import time
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.stream.kafka.join import join
from tests.stream.kafka.join.joiner import WINDOW, Joiner, at

YEARS = 3 * 365 * 86400


def scattered(events, partitions, random):
    """On random partitions, each up to half a window out of order."""
    logs = [[] for _ in range(partitions)]
    for event in sorted(events, key=lambda event: event["ts"] + random.uniform(0, WINDOW / 2)):
        random.choice(logs).append(event)
    return logs


DELAYS = st.lists(st.integers(0, 2 * WINDOW) | st.sampled_from([0, WINDOW, WINDOW + 1]), max_size=3)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(0, 20 * WINDOW), DELAYS), max_size=80),
    st.integers(1, 4),
    st.integers(1, 30),
    st.integers(),
)
def test_labels_are_those_of_a_batch_join_whatever_the_order_duplicates_and_restarts(log, partitions, size, seed):
    impressions = [at(str(n), shown) for n, (shown, _) in enumerate(log)]
    clicks = [at(str(n), shown + delay) for n, (shown, delays) in enumerate(log) for delay in delays]
    clicks += [at("nothing", 7), at("last", 30 * WINDOW)]
    topics = scattered(impressions, partitions, Random(seed)), scattered(clicks, 5 - partitions, Random(seed))
    restarted, unbroken = (Joiner(*topics, seed + n, stop_at_end=True) for n in range(2))

    released = restarted.released(size, restarts=0.5)

    expected = [(str(n), any(delay <= WINDOW for delay in delays)) for n, (_, delays) in enumerate(log)]
    assert sorted(released) == sorted(expected)
    assert released == unbroken.released(size)
    assert restarted.join.stats() == unbroken.join.stats()
    assert restarted.join.stats().matched_clicks == sum(label for _, label in expected)


def test_clicks_and_non_clicks_alike_wait_until_the_click_topic_has_passed_their_window():
    joiner = Joiner([[at("a", 0), at("b", 1), at("c", 100)]], [[at("a", 5)], []])
    assert joiner.released() == []

    joiner.clicks.append(0, [at("c", WINDOW + 2)])
    assert joiner.released() == [("a", 1), ("b", 0)]


def test_each_click_is_counted_by_what_became_of_it():
    clicks = [at("twice", 4), at("twice", 9), at("nobody", 10), at("slow", WINDOW + 50)]
    joiner = Joiner([[at("twice", 0), at("slow", 0), at("slower", 0)]], [clicks])
    assert joiner.released() == [("twice", 1), ("slow", 0), ("slower", 0)]

    joiner.impressions.append(0, [at("next", 3000)] * 4)
    joiner.clicks.append(0, [at("slower", 2000), at("twice", 2001), at("early", 3700)])
    assert joiner.released() == [("next", 0)] * 4

    stats = joiner.join.stats()
    assert (stats.matched_clicks, stats.repeated_clicks, stats.late_clicks, stats.unmatched_clicks) == (1, 2, 2, 1)
    assert stats.waiting_clicks == 1
    assert [stats.delay_counts[bound] for bound in (2, 5, 600, 1200, 3600, math.inf)] == [0, 1, 1, 2, 3, 3]
    assert stats.delay_seconds_sum == 4 + WINDOW + 50 + 2000


@pytest.mark.parametrize(
    "clicks",
    [
        [[at("a", 5), at("stray", YEARS)]],
        [[at("stray", YEARS), at("a", 5)]],
        [[at("a", 5)], [at("stray", YEARS)]],
    ],
    ids=["last", "first", "alone"],
)
def test_a_click_years_ahead_closes_no_window(clicks):
    joiner = Joiner([[at("a", 0), at("b", 10)]], clicks)
    assert joiner.released() == []

    joiner.clicks.append(len(clicks) - 1, [at("b", 20), at("later", WINDOW + 11)])
    assert joiner.released() == [("a", 1), ("b", 1)]


def test_a_live_click_hours_ahead_closes_no_window():
    joiner = Joiner([[at("a", 0)]], [[at("other", 1), at("wrong zone", 8 * 3600)]])

    assert joiner.released() == []


def test_a_click_from_a_clock_half_an_hour_fast_hides_no_click_behind_it():
    joiner = Joiner([[at("a", 0), at("b", 10)]], [[at("fast", 1800), at("a", 5), at("other", 6)]])
    assert joiner.released() == []

    joiner.clicks.append(0, [at("b", 20), at("later", WINDOW + 11)])
    assert joiner.released() == [("a", 1), ("b", 1)]


def test_an_impression_years_ahead_does_not_block_its_partition():
    joiner = Joiner([[at("a", 0), at("stray", YEARS), at("b", 1)]], [[at("stray", 2), at("later", 2 * WINDOW)]])

    assert joiner.released() == [("a", 0), ("stray", 1), ("b", 0)]


def test_a_silent_click_topic_is_reported_and_waited_for():
    topics = [[at("old", 0), at("fresh", 0)]], [[]]
    patient, hasty = Joiner(*topics), Joiner(*topics, silence_seconds=0.01)
    time.sleep(0.02)

    assert patient.released() == hasty.released() == []
    assert not patient.join.stats().clicks_silent
    assert hasty.join.stats().clicks_silent


def test_held_clicks_stay_within_a_few_windows_and_a_count(monkeypatch):
    monkeypatch.setattr(join, "_LEAST_WAITING", 100)
    monkeypatch.setattr(join, "_CLICKS_AT_ONCE", 64)
    impressions = [at(str(n), 10 * n) for n in range(3000)]
    joiner = Joiner([impressions], [[at(str(n), 10 * n + 5) for n in range(3000)]])

    assert len(joiner.released()) > 2900
    assert joiner.most_held <= 3 * WINDOW / 10 + 100 + 64
