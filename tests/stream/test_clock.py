import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnstream.stream.clock import WITNESSES, EventClock

START, YEAR_2100 = 1_700_000_000.0, 4_102_444_800.0


def clock_after(*pieces):
    clock = EventClock()
    for piece in pieces:
        clock.add(np.array(piece, float))
    return clock


@given(st.integers(1, 100), st.integers(300, 1000), st.sampled_from([0, START + 5000, START + 86400, YEAR_2100]))
def test_no_small_group_moves_it(strays, others, stray_time):
    clock = clock_after(START + np.arange(others), [stray_time] * strays)
    assert clock.highest == clock.now == START + others - 1


def test_it_follows_a_real_leap_and_only_now_follows_a_replay():
    times = START + np.arange(WITNESSES)
    clock = clock_after(times, times + 86400)
    assert clock.now == times[-1] + 86400
    clock.add(times)
    assert (clock.now, clock.highest) == (times[-1], times[-1] + 86400)


@pytest.mark.parametrize("strays", [1, 10 * WITNESSES])
def test_it_comes_back_from_2100(strays):
    assert clock_after([YEAR_2100] * strays, START + np.arange(WITNESSES)).highest == START + WITNESSES - 1


@given(st.lists(st.lists(st.floats(0, 1e6) | st.just(np.nan), max_size=200), max_size=8))
def test_neither_the_cuts_nor_a_restart_change_it(pieces):
    restarted = EventClock()
    for piece in pieces:
        restarted.add(np.array(piece))
        state, restarted = restarted.state(), EventClock()
        restarted.restore(state)
    whole = clock_after([time for piece in pieces for time in piece])
    assert (restarted.now, restarted.highest) == (whole.now, whole.highest)
