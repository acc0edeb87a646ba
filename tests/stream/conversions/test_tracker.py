from dataclasses import replace

import numpy as np
import pytest

from onnstream.stream.conversions.waiting import BYTES_BESIDE_KEYS
from onnstream.stream.publishing.publisher import Publisher
from onnstream.stream.store.settings import StoreSettings
from onnstream.stream.store.store import Store
from tests.support.campaigns import (
    DAY,
    FEATURES,
    HOUR,
    START,
    WEEK,
    Campaign,
    clicks_on,
    conversion_loop,
    mean_cvr,
    replay,
)
from tests.support.streams import new_loop, run_loop, weights_of

pytestmark = pytest.mark.slow

QUICK, SLOW = Campaign("quick", 0.1, 2 * HOUR), Campaign("slow", 0.2, 36 * HOUR)


@pytest.fixture(scope="module")
def twelve_days():
    clicks = clicks_on([QUICK, SLOW], 12, 1500)
    return clicks.batch(), clicks.converted_at


@pytest.mark.parametrize("seed", range(3))
def test_quick_slow_and_day_old_campaigns_are_predicted_near_their_true_rates(seed):
    new, loop = Campaign("new", 0.3, 17 * HOUR, first_day=19), conversion_loop()
    clicks = clicks_on([QUICK, SLOW, new], 20, 4000, seed)
    replay(loop, clicks.batch(), clicks.converted_at)
    for campaign, bound in ((QUICK, 0.15), (SLOW, 0.15), (new, 0.25)):
        assert mean_cvr(loop, campaign) == pytest.approx(campaign.rate_within(WEEK), rel=bound), campaign.name

    status, delays = loop.status().conversions, clicks.converted_at - clicks.batch().times
    assert not status.is_silent
    assert (status.recent.calibration, status.calibration_so_far) == pytest.approx((1, 1), abs=0.1)
    assert status.waiting_clicks == pytest.approx((2 * 7 + 1) * 4000, rel=0.02)
    for delay, share in status.shares_by_delay:
        assert share == pytest.approx((delays <= delay).sum() / (delays <= WEEK).sum(), abs=0.08)
    assert len(status.shares_by_delay) == 10


# By the ninth day the guard would keep the other future from moving any score.
@pytest.mark.parametrize(("day", "guard"), [(0.5, {}), (3, {}), (9, {"hold_on": []})])
def test_no_score_depends_on_a_conversion_from_its_future(twelve_days, day, guard):
    events, converted_at = twelve_days
    now, random = START + day * DAY, np.random.default_rng(0)
    others = np.where(
        random.random(len(events)) < 0.5, np.maximum(now, events.times) + random.exponential(HOUR, len(events)), np.nan
    )
    scores, other_scores = (
        replay(conversion_loop(guard=guard), events, np.where(converted_at <= now, converted_at, future))
        for future in (converted_at, others)
    )
    is_past = events.times <= now
    np.testing.assert_array_equal(scores[is_past], other_scores[is_past])
    assert np.abs(scores - other_scores).max() > 0.05


def test_stops_change_no_bit_and_servers_get_no_waiting_click(twelve_days, tmp_path):
    replay(whole := conversion_loop(), *twelve_days)
    for stop_at in (700, 9000, 30_000, None):
        resumed = conversion_loop()
        replay(
            resumed, *twelve_days, Publisher(StoreSettings(url=str(tmp_path)), resumed.trainer, periodic=False), stop_at
        )
    assert weights_of(resumed) == weights_of(whole)
    assert resumed.status().conversions == whole.status().conversions
    assert resumed.status().totals.conversions == whole.status().totals.conversions
    manifest = Store(str(tmp_path)).catalog().served()
    assert manifest.files["stream"].bytes > whole.status().conversions.waiting_bytes > 10 * manifest.files["rows"].bytes


def test_a_feed_that_stops_is_named_and_teaches_nothing(twelve_days, caplog):
    (events, converted_at), loop = twelve_days, conversion_loop(window_seconds=2 * DAY)
    replay(loop, events, np.where(converted_at < START + 6 * DAY, converted_at, np.nan))
    assert loop.status().conversions.is_silent and "conversion_shift: Clicks go on" in caplog.text
    assert mean_cvr(loop, QUICK) == pytest.approx(0.1, rel=0.25)


def test_conversions_lost_in_an_outage_are_not_learned_as_none(twelve_days, caplog):
    (events, converted_at), loop = twelve_days, conversion_loop(window_seconds=2 * DAY)
    is_lost = (converted_at > START + 4 * DAY) & (converted_at < START + 11.8 * DAY)
    replay(loop, events, np.where(is_lost, np.nan, converted_at))
    assert not loop.status().conversions.is_silent and "Nothing is learned from that spell" in caplog.text
    assert mean_cvr(loop, QUICK) == pytest.approx(0.1, rel=0.25)


@pytest.mark.parametrize("rounded", [np.ceil, np.floor])
def test_a_feed_that_is_dated_by_whole_days_is_no_outage(twelve_days, rounded, caplog):
    (events, converted_at), loop = twelve_days, conversion_loop(window_seconds=4 * DAY)
    replay(loop, events, rounded(converted_at / DAY) * DAY)
    assert "WARNING" not in caplog.text
    assert loop.status().totals.conversions.matured.events > 10_000
    assert mean_cvr(loop, QUICK) == pytest.approx(0.1, rel=0.25)


def test_past_the_bound_clicks_are_sampled_without_bias(caplog):
    clicks, loop = clicks_on([QUICK, SLOW], 12, 6000), conversion_loop(memory_mb=1)
    replay(loop, clicks.batch(), clicks.converted_at)
    status, totals = loop.status().conversions, loop.status().totals.conversions
    assert status.sampled_share < 0.3 and "memory_mb" in caplog.text
    assert status.waiting_clicks * (BYTES_BESIDE_KEYS + 8 * 3) <= status.waiting_bytes <= 1 << 20
    assert totals.matured.weight == pytest.approx(5 * 12_000, rel=0.05)
    assert totals.outcomes["sampled_out"] > 1000 and not totals.outcomes["unmatched"]
    for campaign in (QUICK, SLOW):
        assert mean_cvr(loop, campaign) == pytest.approx(campaign.rate_within(WEEK), rel=0.2)


def test_they_are_added_to_a_live_model_and_change_no_click_score(twelve_days, tmp_path):
    events, converted_at = twelve_days
    events = replace(events, labels=((events.keys[:, 1] % 3 == 0) | ~np.isnan(converted_at)).astype(np.float32))
    features, model = FEATURES.model_copy(update={"label": "click"}), conversion_loop().trainer.learner.settings
    without = run_loop(new_loop(features, model=model), events)
    run_loop(new_loop(features, model=model), events, tmp_path, stop_at=12_000)
    added = conversion_loop(features)
    cvr = replay(
        added, events, converted_at, Publisher(StoreSettings(url=str(tmp_path)), added.trainer, periodic=False)
    )
    before, after = weights_of(without), weights_of(added)
    assert before.items() < after.items()
    assert cvr[-1000:].std() > 0.05
