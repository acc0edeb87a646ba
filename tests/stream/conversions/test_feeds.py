"""Feeds that are late, wrong or merely lively. `cvr` ends near the truth, and only a fault meets a warning."""

from dataclasses import replace

import numpy as np
import pytest

from onnstream.model.encoding.columns import TextColumn
from onnstream.model.encoding.encoder import Encoder
from onnstream.stream.publishing.publisher import Publisher
from onnstream.stream.status import Suspicions
from onnstream.stream.store.settings import StoreSettings
from tests.support.campaigns import (
    DAY,
    DELIVERIES,
    FEATURES,
    HOUR,
    START,
    WEEK,
    YEAR_2100,
    Campaign,
    Clicks,
    Feed,
    clicks_on,
    conversion_loop,
    daily_campaigns,
    feed_of,
    follow_feed,
    mean_cvr,
    replay,
)
from tests.support.streams import new_loop

pytestmark = pytest.mark.slow

QUICK, SLOW = Campaign("quick", 0.3, 2 * HOUR), Campaign("slow", 0.2, 20 * HOUR)
CHANGE = START + 6 * DAY


@pytest.fixture(scope="module")
def clicks():
    return clicks_on([QUICK, SLOW], 12, 1500)


@pytest.fixture(scope="module")
def events(clicks):
    return clicks.batch()


def assert_near_the_truth(loop, window=WEEK, times=1.0):
    for campaign in (QUICK, SLOW):
        assert mean_cvr(loop, campaign) == pytest.approx(times * campaign.rate_within(window), rel=0.15), campaign.name


def raised(loop):
    return {(warning.kind, warning.output) for warning in loop.trainer.guard.watch.warnings.raised}


def lost(clicks, events, share, by, until=np.inf):
    times = {"click": events.times, "conversion": clicks.converted_at}[by]
    is_lost = (times > CHANGE) & (times < until) & (np.random.default_rng(1).random(len(events)) < share)
    return np.where(is_lost, np.nan, clicks.converted_at)


@pytest.mark.parametrize("window", [HOUR, WEEK])
@pytest.mark.parametrize("is_live", [True, False], ids=["live", "backlog"])
@pytest.mark.parametrize("delivery", DELIVERIES)
def test_the_order_of_delivery_changes_nothing(clicks, events, delivery, is_live, window, caplog):
    loop = follow_feed(conversion_loop(window_seconds=window), events, feed_of(clicks, delivery), is_live=is_live)
    outcomes, status = loop.status().totals.conversions.outcomes, loop.status().conversions
    assert outcomes["matched"] == np.count_nonzero(clicks.converted_at - events.times <= window)
    assert mean_cvr(loop, QUICK) == pytest.approx(QUICK.rate_within(window), rel=0.1)
    assert not status.unfit_because and "WARNING" not in caplog.text
    if delivery in ("late", "daily"):
        assert status.lateness_seconds == pytest.approx({"late": 6 * HOUR, "daily": DAY}[delivery], rel=0.25)


def test_a_partner_who_first_delivers_after_its_windows_have_closed_is_still_learned():
    partner = Campaign("partner", 0.3, 600, first_day=3)
    clicks = clicks_on([QUICK, partner], 4.2, 3000)
    feed = feed_of(clicks)
    is_partners = np.array([clicks.records[int(name)]["campaign"] == "partner" for name in feed.ids])
    feed = feed._replace(delivered=np.where(is_partners, np.ceil(feed.times / DAY) * DAY, feed.times))
    loop = follow_feed(conversion_loop(window_seconds=HOUR), clicks.batch(), feed.pick(np.argsort(feed.delivered)))
    assert 0.15 < mean_cvr(loop, partner) < 0.35


@pytest.mark.parametrize("place", [0, 9000])
@pytest.mark.parametrize("strays", [1, 40])
def test_events_dated_2100_move_nothing(clicks, events, place, strays, caplog):
    times = events.times.copy()
    times[place : place + strays] = YEAR_2100
    loop = conversion_loop()
    loop.trainer.next_batch_size = lambda: 1 if abs(loop.trainer.events - place) < 600 else 500  # a lull
    follow_feed(loop, replace(events, times=times), feed_of(clicks))
    assert_near_the_truth(loop)
    assert loop.status().conversions.learned_until < START + 20 * DAY and not raised(loop)


@pytest.mark.parametrize("by", ["click", "conversion"])
@pytest.mark.parametrize("share", [0.5, 1.0])
def test_conversions_that_go_missing_are_warned_of_and_move_no_price(clicks, events, share, by):
    replay(loop := conversion_loop(), events, lost(clicks, events, share, by))
    assert loop.status().conversions.held_by == ("conversion_shift",)
    assert raised(loop) == {("conversion_shift", "cvr")} and loop.trainer.guard.hold.since is None
    assert min(warning.since for warning in loop.status().warnings) == pytest.approx(CHANGE, abs=DAY)
    assert_near_the_truth(loop)


@pytest.mark.parametrize("by", ["click", "conversion"])
@pytest.mark.parametrize("share", [0.6, 1.0])
def test_the_hold_ends_when_the_feed_recovers_and_the_fault_is_never_learned(clicks, events, share, by):
    replay(loop := conversion_loop(), events, lost(clicks, events, share, by, until=CHANGE + 3 * DAY))
    assert raised(loop) == {("conversion_shift", "cvr")} and not loop.status().warnings
    assert loop.status().conversions.learned_until > START + 11.9 * DAY
    assert_near_the_truth(loop)


def test_an_accepted_change_is_learned_and_is_the_new_normal(clicks, events, tmp_path):
    converted_at = lost(clicks, events, 0.6, "click")
    for stop_at in (26_000, None):
        loop = conversion_loop()
        publisher = Publisher(StoreSettings(url=str(tmp_path)), loop.trainer, periodic=False)
        if not stop_at:
            assert loop.trainer.guard.accept(loop.trainer.guard.suspicions())
        replay(loop, events, converted_at, publisher, stop_at)
    assert loop.trainer.guard.suspicions() == Suspicions() and not raised(loop)
    assert mean_cvr(loop, QUICK) == pytest.approx(0.4 * QUICK.rate, rel=0.2)


def test_a_model_that_gives_up_its_conversions_gives_up_their_warnings(clicks, events, tmp_path):
    features, store = FEATURES.model_copy(update={"label": "click"}), StoreSettings(url=str(tmp_path))
    loop = conversion_loop(features)
    replay(loop, events, lost(clicks, events, 1, "conversion"), Publisher(store, loop.trainer, periodic=False), 21_000)
    assert "cvr" in {warning.output for warning in loop.trainer.guard.warnings()}
    without = new_loop(features, model=loop.trainer.learner.settings).trainer
    with Publisher(store, without, periodic=False):
        assert "cvr" not in {warning.output for warning in without.guard.warnings()}


def test_with_no_holds_a_change_is_learned_at_once(clicks, events):
    replay(loop := conversion_loop(guard={"hold_on": []}), events, lost(clicks, events, 0.6, "click"))
    assert not loop.status().conversions.held_by
    assert mean_cvr(loop, QUICK) == pytest.approx(0.4 * QUICK.rate, rel=0.2)


@pytest.mark.parametrize("then", ["goes on", "recovers", "stops"])
def test_one_campaign_whose_conversions_vanish_is_named_and_keeps_its_price(then):
    broken = Campaign("broken", 0.2, 4 * HOUR, last_day=8 if then == "stops" else np.inf)
    clicks = clicks_on([broken, *(Campaign(f"c{n}", 0.2, 4 * HOUR) for n in range(5))], 11, 500)
    cells = {name: [str(record[name]) for record in clicks.records] for name in clicks.records[0]}
    events = Encoder(FEATURES).encode_columns({name: text_column(cells[name]) for name in cells}).batch
    is_lost = (np.array(cells["campaign"]) == "broken") & (clicks.converted_at > CHANGE)
    is_lost &= (clicks.converted_at < CHANGE + 2 * DAY) | (then != "recovers")
    replay(loop := conversion_loop(), events, np.where(is_lost, np.nan, clicks.converted_at))
    (warning,) = loop.trainer.guard.watch.warnings.raised
    assert (warning.kind, warning.field, warning.value) == ("conversion_shift", "campaign", "broken")
    assert bool(loop.status().conversions.held_by) == (then == "goes on")
    assert mean_cvr(loop, broken) == pytest.approx(0.2, rel=0.15)


def text_column(cells):
    return TextColumn(
        np.frombuffer("".join(cells).encode(), np.uint8), np.cumsum([0, *map(len, cells)], dtype=np.int32)
    )


def test_a_sudden_rise_is_held_too(clicks, events):
    random = np.random.default_rng(0)
    is_false = (events.times > CHANGE) & (random.random(len(events)) < 0.5)
    replay(loop := conversion_loop(), events, np.where(is_false, events.times + 60, clicks.converted_at))
    assert loop.status().conversions.held_by == ("conversion_shift",)
    assert_near_the_truth(loop)


def with_other_channels(feed, share):
    times = START + 12 * DAY * np.random.default_rng(2).random(round(len(feed.ids) * share / (1 - share)))
    others = Feed(np.array([f"shop {n}" for n in range(len(times))], object), times, times)
    feed = Feed(*map(np.concatenate, zip(feed, others, strict=True)))
    return feed.pick(np.argsort(feed.delivered, kind="stable"))


@pytest.mark.parametrize(("others", "respelt"), [(0, 0.35), (0, 1), (0.7, 0.7)])
def test_ids_that_stop_matching_are_warned_of_and_move_no_price(clicks, events, others, respelt):
    feed = feed_of(clicks)
    is_respelt = (feed.times > CHANGE) & (np.random.default_rng(1).random(len(feed.ids)) < respelt)
    feed = with_other_channels(feed._replace(ids=np.where(is_respelt, "order-" + feed.ids, feed.ids)), others)
    loop = follow_feed(conversion_loop(), events, feed)
    (warning,) = (warning for warning in loop.status().warnings if warning.kind == "feedback_unmatched")
    assert "name no known click" in warning.message and "feedback_unmatched" in loop.status().conversions.held_by
    assert_near_the_truth(loop)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda feed: feed._replace(ids="order-" + feed.ids), "name no known click"),
        (lambda feed: feed._replace(times=feed.times + 30 * HOUR), "are dated after its window"),
        (lambda feed: feed._replace(times=feed.times / 1000), "are dated too long before their click"),
    ],
)
def test_a_feed_that_never_fits_gives_no_cvr_and_is_named(clicks, events, spoil, cause):
    loop = follow_feed(conversion_loop(window_seconds=DAY), events, spoil(feed_of(clicks)))
    assert "has fitted a click yet" in loop.trainer.conversions.objection()
    assert [cause in each.message for each in loop.status().warnings if each.kind == "feedback_unmatched"] == [True]


@pytest.mark.parametrize(("hours", "side"), [(3, "hours after their clicks"), (-3, "hours before their clicks")])
def test_one_platforms_wrong_clock_is_named(hours, side):
    clicks = clicks_on([Campaign("a", 0.2, 600)], 2, 3000)
    times = clicks.converted_at + hours * HOUR * (np.arange(len(clicks.records)) % 3 == 0)
    loop = follow_feed(conversion_loop(window_seconds=HOUR), clicks.batch(), feed_of(Clicks(clicks.records, times)))
    assert [side in warning.message for warning in loop.status().warnings] == [True]
    assert loop.status().conversions.held_by == ("feedback_unmatched",)


@pytest.mark.parametrize("hours", [6, 15])
def test_delays_that_are_far_longer_than_the_window_are_no_wrong_clock(hours):
    clicks = clicks_on([Campaign("a", 0.3, hours * HOUR)], 3, 3000)
    assert not raised(follow_feed(conversion_loop(window_seconds=HOUR), clicks.batch(), feed_of(clicks)))


@pytest.mark.parametrize(("name", "held_by"), [("${AUCTION_ID}", ("id_reused",)), ("organic", ())])
def test_a_macro_on_conversions_alone_is_named(clicks, events, name, held_by):
    feed = feed_of(clicks)
    feed.ids[::3] = name
    assert follow_feed(conversion_loop(), events[:6000], feed).status().conversions.held_by == held_by


def test_a_pixel_that_fires_on_every_click_of_one_campaign_is_held():
    campaigns = [Campaign(f"c{n}", 0.1, 4 * HOUR) for n in range(8)]
    events = (clicks := clicks_on(campaigns, 9, 400)).batch()
    is_false = np.array([record["campaign"] == "c0" for record in clicks.records]) & (events.times > CHANGE)
    replay(loop := conversion_loop(), events, np.where(is_false, events.times + 5, clicks.converted_at))
    assert loop.status().conversions.held_by == ("conversion_shift",)
    assert mean_cvr(loop, campaigns[0]) < 0.15


def test_a_weekend_whose_purchases_are_booked_on_monday_moves_no_price():
    clicks = clicks_on([QUICK], 25, 1000)
    days = (clicks.converted_at - START) / DAY
    booked = np.where(days % 7 >= 5, days // 7 * 7 + 7 + days % 1 / 3, days)
    replay(loop := conversion_loop(), clicks.batch(), START + DAY * booked)
    assert len(loop.trainer.guard.watch.warnings.raised) <= 2 and not loop.status().warnings  # until it is a habit
    assert mean_cvr(loop, QUICK) == pytest.approx(QUICK.rate, rel=0.15)


def test_a_sorted_daily_feed_is_not_silent_on_the_day_after_its_backlog(clicks, events):
    feed = feed_of(clicks, "daily sorted")
    loop = follow_feed(conversion_loop(), events[:8900], feed.pick(feed.times < START + 2 * DAY), is_live=False)
    assert not raised(loop)


def test_clicks_that_share_an_id_are_named_and_never_learned(clicks, events, tmp_path):
    ids = np.arange(len(events)).astype(str).astype(object)
    is_unfilled = (events.times > CHANGE) & (np.arange(len(events)) % 3 == 0)
    ids[is_unfilled], feed = "${AUCTION_ID}", feed_of(clicks)
    feed = feed._replace(ids=ids[feed.ids.astype(int)])
    for stop_at in (24_000, None):
        loop = conversion_loop()
        publisher = Publisher(StoreSettings(url=str(tmp_path)), loop.trainer, periodic=False)
        if not stop_at:
            (warning,) = loop.trainer.guard.warnings()
            assert (warning.kind, warning.value) == ("id_reused", "${AUCTION_ID}")
            assert loop.trainer.conversions.status().held_by == ("id_reused",)
            loop.trainer.guard.accept(loop.trainer.guard.suspicions())
        follow_feed(loop, replace(events, conversion_ids=ids), feed, publisher=publisher, stop_at=stop_at)
    assert not raised(loop) and loop.status().conversions.learned_until > START + 11.9 * DAY
    assert_near_the_truth(loop)


def test_clicks_that_are_delivered_twice_convert_once_and_are_learned_once(clicks, events):
    events = replace(events, conversion_ids=np.arange(len(events)).astype(str).astype(object))
    loop = follow_feed(conversion_loop(), events[np.arange(len(events)).repeat(2)], feed_of(clicks))
    assert not raised(loop)
    assert_near_the_truth(loop)


def test_cvr_is_unfit_until_enough_conversions_have_come_and_their_delays_have_levelled_off():
    def objection(campaign, days, clicks_a_day):
        clicks = clicks_on([campaign], days, clicks_a_day)
        replay(loop := conversion_loop(), clicks.batch(), clicks.converted_at)
        return loop.trainer.conversions.objection()

    assert objection(QUICK._replace(rate=0), 3, 1000) == "no conversion has come yet"
    assert "needs 100" in objection(QUICK, 2, 100)
    assert "still converting" in objection(SLOW, 0.5, 30_000)
    assert objection(QUICK, 1, 2000) is None
    quick, tail = Campaign("a", 0.07, HOUR / 2), Campaign("a", 0.13, 3 * DAY)
    mixed = clicks_on([quick, tail], 2, 3000)
    replay(loop := conversion_loop(), mixed.batch(), mixed.converted_at)
    assert "still converting" in loop.trainer.conversions.objection()


def by_daylight(times):
    """Squeezes nine tenths of each day into its middle half."""
    return times // DAY * DAY + np.interp(
        times % DAY, DAY * np.array([0, 0.05, 0.95, 1]), DAY * np.array([0, 0.25, 0.75, 1])
    )


def healthy_streams(seed):
    def of(*campaigns, clicks_a_day=3000):
        return clicks_on(campaigns, 10, clicks_a_day, seed)

    plain = of(QUICK, SLOW)
    times = plain.batch().times
    yield "new campaigns every day", of(*daily_campaigns(10, seed), clicks_a_day=300)
    random = np.random.default_rng(seed)
    rotating = [
        Campaign(f"k{n}", 0.03 * 10 ** random.random(), 400 * 200 ** random.random(), n // 3 - 2, n // 3 + 1)
        for n in range(36)
    ]
    yield "small campaigns in rotation", of(*rotating, clicks_a_day=150)
    yield "a better campaign takes over", of(Campaign("a", 0.05, HOUR, last_day=5), Campaign("b", 0.4, 600, 5))
    yield "a worse campaign takes over", of(QUICK._replace(last_day=5), Campaign("b", 0.03, 30 * HOUR, 5))
    yield "rare conversions", of(Campaign("a", 0.01, 8 * HOUR))
    yield "people buy by daylight", plain._replace(converted_at=np.maximum(by_daylight(plain.converted_at), times))
    is_lost = (times // DAY % 7 > 4) & (np.random.default_rng(seed).random(len(times)) < 0.25)
    yield "weekends are a quarter worse", plain._replace(converted_at=np.where(is_lost, np.nan, plain.converted_at))
    records = [record | {"ts": float(by_daylight(np.array(record["ts"])))} for record in plain.records]
    yield "people click by daylight", Clicks(records, plain.converted_at + by_daylight(times) - times)


@pytest.mark.parametrize("seed", range(2))
def test_healthy_traffic_meets_no_warning(seed):
    for name, clicks in healthy_streams(seed):
        loop = follow_feed(conversion_loop(), clicks.batch(), with_other_channels(feed_of(clicks, "late"), 0.5 * seed))
        assert not raised(loop), name
        assert loop.status().conversions.learned_until > START + 9 * DAY, name
