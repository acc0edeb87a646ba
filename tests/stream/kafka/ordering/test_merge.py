import heapq
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import LimitSettings
from onnstream.stream.clock import believed
from onnstream.stream.formats.json import JsonFormat
from onnstream.stream.kafka.chunks import ChunkEncoder
from onnstream.stream.kafka.ordering.ahead import MergedAhead
from onnstream.stream.kafka.ordering.clock import WITNESSES, steady_times
from onnstream.stream.kafka.ordering.merge import next_run
from tests.stream.kafka.partitions import Partitions
from tests.stream.kafka.reading import FEATURES, event

ENCODER = ChunkEncoder(Encoder(FEATURES, carried=("n",)), JsonFormat(LimitSettings()))
YEARS = 3 * 365 * 86400


def merged(logs, size, random):
    """The batches, with fetches of random sizes and a restart now and then."""
    partitions, batches = Partitions(ENCODER, logs, random), []
    while True:
        run = next_run(partitions.queues, size)
        if run.starved:
            partitions.fetch()
        elif len(run):
            batches.append([int(number) for number in run.take().carried[:, 0]])
            if random.random() < 0.2:
                partitions.restart()
        else:
            return batches


def numbered(times_by_partition):
    return [[event(1000 * p + i, time) for i, time in enumerate(times)] for p, times in enumerate(times_by_partition)]


def partition_times(time):
    return st.lists(st.lists(time, max_size=90), min_size=1, max_size=4)


@given(partition_times(st.integers(0, 20)), st.integers(1, 40), st.integers(1, 5), st.integers())
def test_order_is_earliest_head_first_with_ties_by_partition(times, size, events_a_message, seed):
    logs = numbered(times)
    arrays = [[log[i : i + events_a_message] for i in range(0, len(log), events_a_message)] for log in logs]
    expected = [item["n"] for item in heapq.merge(*logs, key=lambda item: item["ts"])]

    assert merged(arrays, size, Random(seed)) == [expected[i : i + size] for i in range(0, len(expected), size)]


@given(partition_times(st.sampled_from([0, 1, 2, 5000, 90_000, YEARS])), st.integers(1, 40), st.integers())
def test_wild_times_are_merged_alike_however_they_are_fetched(times, size, seed):
    logs = numbered(times)
    batches = merged(logs, size, Random(seed))

    assert batches == merged(logs, size, Random(seed + 1))
    for partition, log in enumerate(logs):
        assert [n for batch in batches for n in batch if n // 1000 == partition] == [item["n"] for item in log]


@given(partition_times(st.integers(0, 20)), st.integers(1, 40), st.integers())
def test_transactions_that_hide_messages_for_a_while_do_not_change_the_order(times, size, seed):
    logs, random, order = numbered(times), Random(seed), []
    partitions = Partitions(ENCODER, logs, random)
    for queue in partitions.queues:
        queue.end, queue.written = 0, queue.end
    while len(order) < sum(map(len, logs)):
        run = next_run(partitions.queues, size)
        if run.starved:
            partitions.fetch()
        elif len(run):
            order += map(int, run.take().carried[:, 0])
        else:
            queue = random.choice([queue for queue in partitions.queues if queue.blocked])
            queue.end = random.randint(queue.end + 1, queue.written)

    assert order == [item["n"] for item in heapq.merge(*logs, key=lambda item: item["ts"])]


def batches_and_bookmarks(logs, sizes, random, merges_ahead):
    """Also counts the batches that were merged ahead."""
    partitions, ahead = Partitions(ENCODER, logs, random, most_fetched=400), MergedAhead(pass_blocked=False)
    given, from_ahead = [], 0
    while True:
        size = sizes[len(given) // 7 % len(sizes)]
        if merges_ahead and ahead.reaches(partitions.queues, size):
            batch, from_ahead = ahead.take(size), from_ahead + 1
        elif (run := next_run(partitions.queues, size)).starved:
            partitions.fetch()
            continue
        elif len(run):
            batch = run.take()
        else:
            return given, from_ahead
        given.append((batch.carried.tolist(), batch.keys.tolist(), batch.times.tolist()))
        if len(given) % 5 == 0:
            ahead.settle()
            given.append([queue.time for queue in partitions.queues])
            if random.random() < 0.1:
                ahead.clear()
                partitions.restart()
            elif random.random() < 0.3:
                partitions.fetch()


@pytest.mark.parametrize("seed", range(12))
def test_merging_ahead_gives_the_same_batches_and_bookmarks(seed):
    random, times = Random(seed), []
    for length in (1300, 1300, random.choice([0, 700])):
        leap, wild = random.choice([0, 90_000]), [0] * 30 + [-3, 5, 5000, YEARS] * (seed % 2)
        times.append([20 * at // length + leap * (at > 900) + random.choice(wild) for at in range(length)])
    random.shuffle(times)
    logs, sizes = numbered(times), [random.randint(1, 40) for _ in range(3)]

    given, from_ahead = batches_and_bookmarks(logs, sizes, Random(seed), merges_ahead=True)

    assert given == batches_and_bookmarks(logs, sizes, Random(seed + 1), merges_ahead=False)[0]
    assert from_ahead > len(given) / 4


def test_timestamps_years_ahead_do_not_hold_their_partition_back():
    logs = [[event(n) for n in range(partition, 400, 2)] for partition in range(2)]
    for index in (0, 50, 51, 199):
        logs[0][index]["ts"] += YEARS

    order = [number for batch in merged(logs, 16, Random(0)) for number in batch]

    assert max(abs(place - number) for place, number in enumerate(order)) <= 2


def test_a_real_gap_in_time_is_believed():
    logs = [[event(0), event(3, YEARS), event(4, YEARS + 1)], [event(1), event(2)]]

    assert merged(logs, 5, Random(0)) == [[0, 1, 2, 3, 4]]


@given(st.lists(st.integers(0, 500), min_size=WITNESSES, max_size=WITNESSES), st.integers(0, 3000))
def test_a_leap_is_judged_by_the_rule_of_the_clock_of_events(witnesses, time):
    [steady] = steady_times(np.array([time, *witnesses], float), 1, -np.inf, False)

    rising = sorted(witnesses)
    is_believed = believed(np.array([*rising[:-1], max(time, rising[-1])], float)) >= time
    assert (steady == time) == is_believed or time <= rising[-1]


def test_a_stray_that_ends_a_partition_stays_in_no_bookmark():
    partitions = Partitions(ENCODER, [[*map(event, range(100)), event(100, YEARS)], [event(101, YEARS)]], Random(0))
    while (run := next_run(partitions.queues, 10)).starved or len(run):
        partitions.fetch() if run.starved else run.take()

    first, second = (queue.bookmark() for queue in partitions.queues)
    assert (first[:3], second[:3]) == ((101, 0, event(99)["ts"]), (1, 0, None))
