from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.stream.publishing.publisher import Publisher
from onnstream.stream.store.settings import StoreSettings
from tests.support.campaigns import (
    DAY,
    HOUR,
    START,
    YEAR_2100,
    Campaign,
    Clicks,
    Feed,
    clicks_on,
    conversion_loop,
    feed_of,
    follow_feed,
)
from tests.support.streams import weights_of

UUID = "3f2a9c1e-5b7d-4e80-9a61-0c4d8e2f7b35"


def outcomes_of(clicks, conversions, delivered_at=60):
    """Both are pairs of an ID and an hour. Other clicks fill three days."""
    clicks = sorted([*clicks, *((f"other {n}", n / 10) for n in range(720))], key=lambda click: click[1])
    events = Clicks([{"ts": START + hour * HOUR, "campaign": "a"} for _, hour in clicks], None).batch()
    events = replace(events, conversion_ids=np.array([name for name, _ in clicks], object))
    ids, hours = zip(*conversions, strict=True)
    feed = Feed(
        np.array(ids, object), START + HOUR * np.array(hours, float), np.full(len(ids), START + delivered_at * HOUR)
    )
    outcomes = follow_feed(conversion_loop(window_seconds=DAY), events, feed).status().totals.conversions.outcomes
    return {name: count for name, count in outcomes.items() if count}


@pytest.mark.parametrize(
    ("hours", "outcomes"),
    [
        ([31], {"matched": 1}),
        ([29.5], {"early": 1}),
        ([24], {"early": 1}),  # the date alone
        ([32, 31, 31], {"matched": 1, "repeated": 2}),
        ([55], {"late": 1}),
        ([5], {"impossible": 1}),
        ([27.1], {"impossible": 1}),
        ([5, 31], {"impossible": 1, "matched": 1}),
        ([(YEAR_2100 - START) / HOUR, 31], {"matched": 1, "repeated": 1}),
    ],
)
def test_a_conversion_is_judged_by_its_own_time(hours, outcomes):
    assert outcomes_of([("a", 30)], [("a", hour) for hour in hours]) == outcomes


def test_an_early_one_is_found_by_a_click_that_comes_hours_after_it():
    assert outcomes_of([("a", 47)], [("a", 24), ("b", 24)], delivered_at=0) == {"early": 1, "unmatched": 1}


@pytest.mark.parametrize("written", [UUID.upper(), UUID.replace("-", ""), f"{{{UUID.upper()}}}"])
def test_a_uuid_matches_however_it_is_written_and_no_other_id_does(written):
    assert outcomes_of([(UUID, 1), ("aB", 1)], [(written, 2), ("ab", 2)]) == {"matched": 1, "unmatched": 1}


def messy(clicks, random, lateness):
    """Delayed, repeated and shuffled, with conversions of no click, and with stray times in both streams."""
    feed, events = feed_of(clicks), clicks.batch()
    feed = feed.pick(np.r_[np.arange(len(feed.ids)), random.integers(len(feed.ids), size=len(feed.ids) // 5)])
    strays = random.choice([0, START - 40 * DAY, START + 90 * DAY, YEAR_2100], 30)
    names = random.choice([*map(str, range(len(events))), *["nobody"] * 500], 30).astype(object)
    times = np.r_[feed.times, strays]
    delivered = np.r_[feed.times, random.choice(feed.times, 30)] + lateness * random.random(len(times))
    places = random.integers(len(events), size=3).repeat(random.integers(1, 20, 3))
    far = replace(events[places], times=random.choice([0, START + 9 * DAY, YEAR_2100], len(places)))
    ids = np.r_[np.arange(len(events)).astype(str), [f"far {n}" for n in range(len(places))]].astype(object)
    events = replace(events.concat([events, far]), conversion_ids=ids)
    order = np.argsort(np.r_[np.arange(len(events) - len(places)), places], kind="stable")
    return events[order], Feed(np.r_[feed.ids, names], times, delivered).pick(np.argsort(delivered))


@settings(max_examples=25)
@given(st.integers(0, 1 << 30), st.sampled_from([0, HOUR, 6 * HOUR, DAY]), st.sampled_from([HOUR, DAY]), st.booleans())
@pytest.mark.slow
def test_no_conversion_within_its_window_is_lost_and_none_is_invented(seed, lateness, window, is_live):
    clicks = clicks_on([Campaign("a", 0.3, window / 2)], 4, 600, seed)
    events, feed = messy(clicks, np.random.default_rng(seed), lateness)
    loop, learned = conversion_loop(window_seconds=window), []
    loop.trainer.conversions.on_matured.append(
        lambda batch, _: learned.extend(zip(batch.times, batch.labels, strict=True))
    )

    outcomes = follow_feed(loop, events, feed, is_live=is_live).status().totals.conversions.outcomes

    times = clicks.batch().times
    truth = dict(zip(times, clicks.converted_at - times <= window, strict=True))
    assert outcomes["matched"] + outcomes["early"] == sum(truth.values())
    learned = [(time, label) for time, label in learned if time in truth]
    assert len(learned) > len(truth) / 4
    assert not [time for time, label in learned if label and not truth[time]]
    # Live, one that is later than all before it is learned after its click was measured, as on the first day many are.
    missed = [time for time, label in learned if truth[time] and not label and (time > START + DAY or not is_live)]
    assert len(missed) <= 0.01 * is_live * sum(truth.values())


@pytest.mark.slow
def test_stops_change_no_bit_of_what_a_messy_feed_teaches(tmp_path):
    clicks = clicks_on([Campaign("a", 0.2, 3 * HOUR), Campaign("b", 0.1, HOUR)], 8, 1000)
    clicks.converted_at[10_000::2] = np.nan
    events, feed = messy(clicks, np.random.default_rng(0), 6 * HOUR)
    whole = follow_feed(conversion_loop(window_seconds=DAY), events, feed, is_live=False)
    for stop_at in (300, 5000, 11_000, 15_000, None):
        resumed = conversion_loop(window_seconds=DAY)
        publisher = Publisher(StoreSettings(url=str(tmp_path)), resumed.trainer, periodic=False)
        follow_feed(resumed, events, feed, is_live=False, publisher=publisher, stop_at=stop_at)
    assert weights_of(resumed) == weights_of(whole)
    assert resumed.status().conversions == whole.status().conversions
    assert resumed.status().warnings == whole.status().warnings != ()
