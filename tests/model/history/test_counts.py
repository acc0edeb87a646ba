from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.history.counts import Counts, bytes_per_row
from onnstream.model.history.kernels import Timing
from onnstream.model.history.records import LAST, NEVER_SHOWN, SHOWINGS
from tests.model.history import twin
from tests.support.fatigue import FEATURES, PLAIN, START, encoded, tiring_events


def follow(counts, batch, size=64, delay=10.0):
    inputs = []
    for start in range(0, len(batch), size):
        piece = batch[start : start + size]
        timing = Timing(piece.times.max(), 0.0)
        inputs.append(counts.read_in_turn(piece, timing, delay))
        counts.count(piece, timing, 0)
    return np.concatenate(inputs)


def pairs_that_never_recur(count, first=0, seconds_apart=0.01):
    return encoded(
        [{"user": n, "ad": n % 5, "click": 0, "time": START + n * seconds_apart} for n in range(first, first + count)]
    )


def with_history(*entries):
    return FeatureSettings(**PLAIN.model_dump(exclude_defaults=True), history=entries)


def is_never_shown(counts, inputs):
    return inputs[:, :, 0] == counts.entries.bucket_keys[:, NEVER_SHOWN]


def bits(counts):
    return {(part, name): each.tobytes() for part, own in counts.state().items() for name, each in own.items()}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sampled_from([30.0, 3e3, 3e5]), st.sampled_from([1.0, 610.0]), st.integers(1, 70))
def test_inputs_are_those_of_the_plain_twin_however_the_stream_is_cut(seed, seconds, delay, size):
    events, _ = tiring_events(70, seconds, users=3, ads=3, seed=seed)
    for event in events[::9]:
        del event["user"]
    weights = np.random.default_rng(seed).uniform(0.5, 30, len(events)).astype(np.float32)
    batch, counts = replace(encoded(events), weights=weights), Counts(FEATURES, 1)
    showings = twin.showings_of(batch)
    for inputs, (keys, time, *_) in zip(follow(counts, batch, size, delay), showings, strict=True):
        seen = [each for each in showings if each[1] < time - delay]
        np.testing.assert_array_equal(inputs, twin.inputs_of(FEATURES, keys, seen))


def test_a_busy_value_goes_on_counting_where_float32_would_stall():
    counts, batch = Counts(FEATURES, 1), encoded([{"ad": "a", "click": 0, "time": START}] * 1001)
    follow(counts, replace(batch, weights=np.r_[1e9, np.ones(1000)].astype(np.float32)))
    assert counts.state()["history_learner"]["fresh"][1, SHOWINGS] == 1e9 + 1000


def test_the_stalest_rows_are_evicted_and_a_busy_one_stays():
    counts = Counts(FEATURES, 1)
    follow(counts, batch := pairs_that_never_recur(20_000))
    stats, is_new = counts.stats(), is_never_shown(counts, counts.read_fresh(batch))
    assert stats.capacity == 3 * 2**18 // bytes_per_row(2) == 3780
    assert stats.rows <= stats.capacity and stats.rows + stats.evicted == 20_005
    assert not is_new[:, 0].any() and not is_new[-3400:, 1].any() and is_new[:-3780, 1].all()


def test_a_row_that_is_evicted_while_its_showing_waits_passes_nothing_on():
    counts = Counts(FEATURES, 1)
    follow(counts, pairs_that_never_recur(12_000), delay=100.0)
    follow(counts, pairs_that_never_recur(1, first=10**6), delay=100.0)
    stale = counts.state()["history_learner"]["stale"][1:]
    assert np.count_nonzero(stale[:, SHOWINGS + 2] > 1) == 5  # the ads


def test_a_full_line_leaves_events_uncounted_and_shows_none_early(caplog):
    counts = Counts(FEATURES, 1)
    inputs = follow(counts, pairs_that_never_recur(15_000), delay=1000.0)
    stats = counts.stats()
    assert is_never_shown(counts, inputs).all()
    assert (stats.waiting_events, stats.uncounted_events) == (stats.waiting_capacity, 15_000 - stats.waiting_capacity)
    assert caplog.text.count("Raise [table] history_mb") == 1


def test_a_delta_holds_only_what_changed_and_names_what_left():
    counts = Counts(FEATURES, 1)
    follow(counts, pairs_that_never_recur(3000))
    base = counts.export("full")["history"]
    follow(counts, pairs_that_never_recur(2, first=3000))
    assert len(counts.export("delta")["history"]["keys"]) == 4
    follow(counts, pairs_that_never_recur(1000, first=3002))
    removed = counts.export("delta")["history"]["removed"]
    assert len(removed) == counts.stats().evicted > 0 and np.isin(removed, base["keys"]).all()
    assert not len(counts.export("delta")["history"]["keys"])


def test_restored_counts_go_on_in_the_same_bits_through_evictions():
    batch = encoded(tiring_events(16_000, 600, users=4000)[0])
    whole, resumed = Counts(FEATURES, 1), Counts(FEATURES, 1)
    expected, inputs = follow(whole, batch), []
    for start, end in pairwise([0, 640, 9600, 16_000]):
        inputs.append(follow(resumed, batch[start:end]))
        saved, resumed = resumed.export("checkpoint"), Counts(FEATURES, 1)
        resumed.restore(saved, whole.entries.names)
    np.testing.assert_array_equal(np.concatenate(inputs), expected)
    assert whole.stats().evicted and bits(resumed) == bits(whole)


def test_an_entry_keeps_its_counts_when_others_come_and_go():
    batch = encoded(tiring_events(1280, 300, users=30)[0])
    before, alone = Counts(FEATURES, 1), Counts(with_history(("ad", "user")), 1)
    after = Counts(with_history(("site", "ad", "user"), ("ad", "user")), 1)
    follow(before, batch[:640])
    after.restore(before.export("checkpoint"), before.entries.names)
    inputs = follow(after, batch[640:])
    np.testing.assert_array_equal(inputs[:, 1], follow(alone, batch)[640:, 0])
    assert is_never_shown(after, inputs)[:20, 0].all() and not is_never_shown(after, inputs)[:, 0].all()


def test_a_smaller_table_keeps_the_rows_seen_last():
    large, small = Counts(FEATURES, 4), Counts(FEATURES, 1)
    follow(large, batch := pairs_that_never_recur(10_000))
    small.restore(large.export("checkpoint"), large.entries.names)
    is_new = is_never_shown(small, small.read_fresh(batch))[:, 1]
    assert is_new[:6000].all() and not is_new[-3500:].any()


@pytest.mark.parametrize("delay", [10.0, 200.0])
def test_a_forgotten_value_loses_its_rows_and_its_waiting_showings(delay):
    batch, counts = encoded(tiring_events(1000, 300, users=20)[0]), Counts(FEATURES, 1)
    follow(counts, batch, delay=delay)
    user = batch.keys[-1, 0]
    theirs, others = batch[batch.keys[:, 0] == user], batch[batch.keys[:, 0] != user]
    before = counts.read_fresh(others)
    rows = counts.stats().rows
    counts.forget(np.array([user]))
    assert (counts.stats().rows, counts.stats().evicted) == (rows - len(np.unique(theirs.keys[:, 1])), 0)
    assert not any(user.tobytes() in each for each in bits(counts).values())
    np.testing.assert_array_equal(counts.read_fresh(others), before)
    later = replace(theirs, times=np.full(len(theirs), START + 1000))
    assert is_never_shown(counts, follow(counts, later, delay=delay))[:, 1].all()
    assert counts.state()["history_learner"]["stale"][0, LAST] == batch.times[-1]
