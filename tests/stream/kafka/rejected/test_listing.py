import json

import numpy as np

from onnstream.model.state import State
from onnstream.stream.kafka.rejected.listing import MOST_RANGES, Origin, RejectedList
from onnstream.stream.kafka.rejected.ranges import RANGE
from onnstream.stream.source import Cause

CAUSES = [Cause("bad_value", "price"), Cause("not_json")]


def add(listed, partition, offsets, causes):
    ranges = np.zeros(len(offsets), RANGE)
    ranges["origin"] = listed.index_of_origin(Origin("events", "id", partition))
    ranges["cause"] = np.array([listed.index_of_cause(cause) for cause in CAUSES])[causes]
    ranges["offset"] = ranges["last_offset"] = ranges["milliseconds"] = offsets
    ranges["count"] = ranges["is_exact"] = 1
    listed.add(ranges)


def reopened(listed):
    state = listed.state([])
    assert sum(array.nbytes for array in state.arrays.values()) < 2 << 20
    return RejectedList(State(json.loads(json.dumps(state.values)), state.arrays))


def test_messages_that_follow_each_other_with_one_cause_are_one_entry():
    listed = RejectedList(State())
    add(listed, 0, [3, 4, 5, 6, 9], [0, 0, 0, 1, 1])
    add(listed := reopened(listed), 0, [10], [1])

    entries, _ = reopened(listed).as_saved()
    assert [(entry.first[0], entry.last[0], entry.events, entry.cause) for entry in entries] == [
        (3, 5, 3, CAUSES[0]),
        (6, 6, 1, CAUSES[1]),
        (9, 10, 2, CAUSES[1]),
    ]
    assert all(entry.is_exact for entry in entries)


def test_after_a_flood_of_millions_each_event_lies_in_a_range_that_counts_it():
    random, listed = np.random.default_rng(0), RejectedList(State())
    offsets = np.append([5, 70_000], 200_000 + np.flatnonzero(random.random(2_000_000) < 0.9))
    causes = (random.random(len(offsets)) < 0.1).astype(int)
    for piece in np.array_split(np.arange(len(offsets)), 200):
        add(listed, 0, offsets[piece], causes[piece])

    entries, dropped = reopened(listed).as_saved()
    assert (sum(entry.events for entry in entries), dropped) == (len(offsets), 0)
    assert len(entries) <= MOST_RANGES
    for index, cause in enumerate(CAUSES):
        first, last, events = np.array([(e.first[0], e.last[0], e.events) for e in entries if e.cause == cause]).T
        alike = offsets[causes == index]
        assert (np.searchsorted(alike, last, "right") - np.searchsorted(alike, first) == events).all()
    assert all(entry.is_exact for entry in [*entries[:2], *entries[-MOST_RANGES // 4 :]])


def test_what_cannot_be_coarsened_is_dropped_oldest_first_and_counted():
    listed = RejectedList(State())
    for partition in range(MOST_RANGES // 2 + 1):
        add(listed, partition, [2 * partition, 2 * partition + 1], [0, 1])

    entries, dropped = reopened(listed).as_saved()
    assert dropped > 0
    assert [entry.first[0] for entry in entries] == list(range(dropped, MOST_RANGES + 2))
