from dataclasses import replace

import numpy as np
import pytest

from onnstream.model.batch import Batch
from onnstream.model.validation.ledger import Ledger, compare

EVENTS = 20_000


def traffic(seed, seconds=600.0):
    """The events, and their true logits, which drift."""
    random = np.random.default_rng(seed)
    logits = -2 + random.normal(size=EVENTS) + np.sin(np.arange(EVENTS) / 1500)
    labels = (random.random(EVENTS) < 1 / (1 + np.exp(-logits))).astype(np.float32)
    blank = Batch(*[np.ones(EVENTS, np.float32)] * 9)
    times = 1.7e9 + np.sort(random.uniform(0, seconds, EVENTS)) if seconds else np.full(EVENTS, np.nan)
    return replace(blank, bag_keys=blank.keys[:0], labels=labels, times=times), logits, random


def page_of(events, logits, size=5000):
    ledger = Ledger()
    for start in range(0, len(events), size):
        ledger.record(events[start : start + size], 1 / (1 + np.exp(-logits[start : start + size])))
    return ledger.page()


@pytest.mark.slow
def test_the_interval_covers_zero_for_equally_good_models():
    covered = 0
    for seed in range(100):
        events, logits, random = traffic(seed)
        low, high = compare(*(page_of(events, logits + random.normal(0, 0.3, EVENTS)) for _ in range(2))).interval
        covered += low < 0 < high
    assert 90 <= covered < 100


@pytest.mark.parametrize("seconds", [0, 0.5, 600, 3e7])
def test_a_better_model_is_found_at_any_pace_though_it_lags(seconds):
    events, logits, random = traffic(0, seconds)
    result = compare(
        page_of(events[:15_000], logits[:15_000], 700), page_of(events, logits + random.normal(0, 0.6, EVENTS))
    )
    assert result.interval[0] < result.logloss_difference < result.interval[1] < 0
    assert 1000 <= result.events <= 15_000
    assert result.calibration == pytest.approx(1, abs=0.1)


def test_a_model_that_reads_a_weighted_sample_is_compared_on_the_same_scale():
    events, logits, random = traffic(0)
    kept = (events.labels > 0) | (random.random(EVENTS) < 0.5)
    sample = replace(events[kept], weights=2 - events.labels[kept])
    low, high = compare(page_of(sample, logits[kept]), page_of(events, logits)).interval
    assert -0.02 < low < 0 < high < 0.02


def test_models_that_share_too_little_are_not_compared():
    events, logits, _ = traffic(0)
    assert compare(page_of(events[:10_300], logits[:10_300]), page_of(events[10_000:], logits[10_000:])) is None
    assert compare(Ledger().page(), page_of(events, logits)) is None
