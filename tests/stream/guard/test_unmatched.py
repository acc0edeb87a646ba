from collections import Counter

import numpy as np
import pytest

from onnstream.stream.guard.unmatched import ClickMatchWatch
from onnstream.stream.source import JoinNews, Verdicts
from onnstream.stream.warnings import Moment, Warnings


class Clicks:
    """One impression in 500 is clicked, and a hundred come each second."""

    def __init__(self, seed=0):
        self.warnings, self.random, self.now = Warnings(), np.random.default_rng(seed), Moment(0, 1.0)
        self.watch = ClickMatchWatch(self.warnings)

    def go(self, clicks, unmatched=0.0, off=0.0, at_once=4):
        """Says after how many clicks a warning stood."""
        for number in range(at_once, clicks + 1, at_once):
            faulty = self.random.binomial(at_once, [off, unmatched]).tolist()
            verdicts = (Verdicts(at_once - count, count) for count in faulty)
            before, self.now = self.now, Moment(self.now.events + 500 * at_once, self.now.time + 5 * at_once)
            self.watch.add(
                JoinNews("id", *verdicts, 1200, Verdicts(), 10_800, Counter(), Counter(), 0), before, self.now
            )
            if self.warnings.standing:
                return number
        return None


@pytest.mark.parametrize(("unmatched", "off"), [(0, 0), (0.1, 0.05), (0.2, 0), (0.25, 0)])
def test_a_steady_share_under_a_third_raises_no_warning(unmatched, off):
    assert [Clicks(seed).go(20_000, unmatched, off) for seed in range(4)] == [None] * 4


@pytest.mark.parametrize(("unmatched", "off", "within"), [(0.35, 0, 2000), (0.5, 0, 200), (1, 0, 64), (0, 0.25, 500)])
def test_a_large_share_is_found_from_the_start(unmatched, off, within):
    assert all(Clicks(seed).go(within, unmatched, off) for seed in range(10))


def test_a_sudden_rise_is_found_and_a_group_of_strays_is_none():
    clicks = Clicks()
    assert clicks.go(3000, 0.03) is clicks.go(30, 1, 1, at_once=30) is clicks.go(1000, 0.03) is None
    assert clicks.go(500, 0.25)


def test_a_slow_rise_is_found_when_it_reaches_a_third():
    clicks = Clicks()
    assert 0.3 <= next(share for share in np.arange(0, 0.5, 0.01) if clicks.go(1000, share)) <= 0.37


def test_the_first_clicks_with_a_wrong_clock_keep_a_young_model_from_being_served():
    clicks = Clicks()
    assert clicks.go(2, off=1, at_once=2) is None
    assert "dated far from their impressions" in clicks.watch.objection()
    clicks.go(20)
    assert clicks.watch.objection() is None
