from dataclasses import replace

import numpy as np
import pytest

from onnstream.model.batch import Batch
from onnstream.model.validation.bookkeeping import BITS_PER_SCALE, SCALES, SLOTS, Ledger
from onnstream.model.validation.ledger import UNIT, compare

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


@pytest.mark.parametrize(("seconds", "disorder"), [(0, 0), (0.01, 0), (600, 0), (600, 30), (3e7, 1e6)])
def test_each_scale_has_the_sums_of_the_slots_that_were_touched_last(seconds, disorder):
    events, logits, random = traffic(0, seconds)
    events, ctr = events[:2000], 1 / (1 + np.exp(-logits[:2000]))
    times = np.where(np.arange(2000) % 50, events.times - disorder * random.random(2000), np.nan)
    labels = np.where(np.arange(2000) % 7, events.labels, random.random(2000))  # as rows of totals have
    events = replace(events, times=times, labels=labels, weights=random.uniform(0.5, 3, 2000))
    losses = -labels * np.log(ctr) - (1 - labels) * np.log(1 - ctr)
    sums = np.column_stack([np.ones(2000), np.rint([1 + 0 * ctr, labels, ctr, losses] * events.weights / UNIT).T])

    ledger, scales = Ledger(), [{} for _ in range(SCALES)]
    for piece in np.split(np.arange(2000), [700, 1990]):
        ledger.record(events[piece], ctr[piece])
        state, ledger = ledger.state(), Ledger()
        ledger.restore(state)
        for number, scale in enumerate(scales):
            for event in piece[~np.isnan(times[piece])] if seconds else piece:
                slot = int(1000 * times[event] if seconds else event) >> BITS_PER_SCALE * number
                scale[slot] = event, scale.pop(slot, (0, 0))[1] + sums[event]
            scales[number] = dict(list(scale.items())[-SLOTS:])
    expected = [[[slot, scale[slot][0], *scale[slot][1]] for slot in sorted(scale)] for scale in scales]
    assert ledger.page().scales == expected
