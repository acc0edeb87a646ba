import numpy as np
import pytest

from onnstream.service.training.curve import Course
from onnstream.service.training.report.steps import find_step

PLACES = np.linspace(0, 1, 100, endpoint=False)


def steps_in(rates, events, weight=1.0):
    """For each of 50 seeds."""
    shown, none = np.full(100, events // 100), np.zeros(100)
    draws = (np.random.default_rng(seed).binomial(shown, rates) for seed in range(50))
    return [find_step(Course(shown.cumsum(), weight * shown, weight * clicks, none, none), weight) for clicks in draws]


@pytest.mark.parametrize(("rate", "events"), [(0.002, 20_000), (0.002, 500_000), (0.1, 2000), (0.1, 10**7)])
@pytest.mark.parametrize(
    "shape",
    [1 + 0 * PLACES, 1.5 - PLACES, 1 + 0.7 * np.sin(8 * np.pi * PLACES), np.where(PLACES * 4 % 1 < 0.5, 0.3, 1.7)],
    ids=["steady", "drifting", "swinging", "day and night"],
)
def test_chance_drift_and_daily_swings_are_seldom_taken_for_a_step(rate, events, shape):
    assert sum(map(bool, steps_in(rate * shape, events, weight=50))) <= 2


@pytest.mark.parametrize(("start", "end", "ratio"), [(0.5, 1, 0.5), (0.3, 0.45, 0), (0.9, 1, 0), (0.6, 0.8, 2.5)])
def test_a_step_in_rare_clicks_is_found_with_its_place(start, end, ratio):
    is_within = (start - 1e-9 <= PLACES) & (end - 1e-9 > PLACES)
    found = [step for step in steps_in(0.002 * np.where(is_within, ratio, 1), 400_000) if step]
    assert len(found) >= 42
    assert np.median([step.span for step in found], axis=0) / 400_000 == pytest.approx([start, end], abs=0.015)
    assert np.median([step.within / step.before for step in found]) == pytest.approx(ratio, abs=0.1)
