import math
import time
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model.encoding.encoder import Encoder
from model.encoding.settings import LimitSettings
from stream.formats.json import JsonFormat
from stream.kafka.chunks import ChunkEncoder
from stream.kafka.join.join import Join
from stream.kafka.ordering.merge import next_run
from stream.kafka.settings import JoinSettings
from tests.stream.kafka.partitions import Partitions
from tests.stream.kafka.reading import EPOCH, FEATURES

WINDOW = 600
YEARS = 3 * 365 * 86400
IMPRESSIONS = ChunkEncoder(
    Encoder(FEATURES, labelled=False, carried=("id",), join_id="id"), JsonFormat(LimitSettings())
)
CLICKS = ChunkEncoder(Encoder.for_clicks(FEATURES, LimitSettings(), "id"), JsonFormat(LimitSettings()))


def at(name, seconds):
    return {"id": name, "ts": EPOCH + seconds}


class Joiner:
    def __init__(self, impressions, clicks, seed=0, silence_seconds=600):
        self.random = Random(seed)
        self.impressions = Partitions(IMPRESSIONS, impressions, self.random)
        self.clicks = Partitions(CLICKS, clicks, self.random)
        self.join = Join(JoinSettings(window_seconds=WINDOW, silence_seconds=silence_seconds))

    def released(self, size=10, now=math.inf, restarts=0.0):
        """(ID, label) for each impression that can be released, in order."""
        found = []
        while True:
            run = self.join.closed(next_run(self.impressions.queues, size, now), self.clicks.queues, now)
            if run.starved:
                self.impressions.fetch()
                self.clicks.fetch()
                continue
            if not len(run):
                return found
            batch = self.join.label(run)
            found += zip(batch.carried[:, 0], batch.labels.tolist(), strict=True)
            if self.random.random() < restarts:
                self.impressions.restart()
                self.clicks.restart()
                self.join = Join(self.join.settings, self.join.state())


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
    restarted, unbroken = Joiner(*topics, seed), Joiner(*topics, seed + 1)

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

    joiner.impressions.append(0, [at("next", 3000)])
    joiner.clicks.append(0, [at("slower", 2000), at("twice", 2001), at("early", 3700)])
    assert joiner.released() == [("next", 0)]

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


def test_a_live_click_hours_ahead_of_the_wall_clock_closes_no_window():
    joiner = Joiner([[at("a", 0)]], [[at("other", 1), at("wrong zone", 8 * 3600)]])

    assert joiner.released(now=EPOCH + 2) == []


def test_a_click_from_a_clock_half_an_hour_fast_hides_no_click_behind_it():
    joiner = Joiner([[at("a", 0), at("b", 10)]], [[at("fast", 1800), at("a", 5), at("other", 6)]])
    assert joiner.released() == []

    joiner.clicks.append(0, [at("b", 20), at("later", WINDOW + 11)])
    assert joiner.released() == [("a", 1), ("b", 1)]


def test_an_impression_years_ahead_does_not_block_its_partition():
    joiner = Joiner([[at("a", 0), at("stray", YEARS), at("b", 1)]], [[at("stray", 2), at("later", 2 * WINDOW)]])

    assert joiner.released() == [("a", 0), ("stray", 1), ("b", 0)]


def test_a_silent_click_topic_is_waited_for_and_then_reported():
    topics = [[at("old", 0), at("fresh", 1000)]], [[]]
    patient, hasty = Joiner(*topics), Joiner(*topics, silence_seconds=0.01)
    time.sleep(0.02)

    assert patient.released(now=EPOCH + 1001) == []
    assert not patient.join.stats().clicks_silent
    assert hasty.released(now=EPOCH + 1001) == [("old", 0)]
    assert hasty.join.stats().clicks_silent


def test_held_clicks_stay_within_a_few_windows():
    impressions = [at(str(n), 10 * n) for n in range(3000)]
    joiner = Joiner([impressions], [[at(str(n), 10 * n + 5) for n in range(3000)]])

    assert len(joiner.released()) > 2900
    assert len(joiner.join.state().arrays["keys"]) <= 3 * WINDOW / 10
