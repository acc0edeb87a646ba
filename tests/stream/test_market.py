import numpy as np
import pytest

from onnstream.stream.simulator.market import CONTEXTS, LIVE_ADS, Market
from onnstream.stream.simulator.scoreboard import Scoreboard

ALL_CONTEXTS = np.arange(len(CONTEXTS))[:, None]


def auctions_up_to(market, end, most):
    while market.shown < end:
        yield market.auctions(min(most, end - market.shown))


@pytest.mark.parametrize(("given", "rate"), [({}, 0.0013), ({"random_ctr": 0.03}, 0.03)])
def test_a_random_choice_gets_the_rate_also_among_ads_that_come_much_later(given, rate):
    market = Market(3, **given)
    for first in (0, 40_000):
        assert market.true_ctr(ALL_CONTEXTS, first + np.arange(1000)).mean() == pytest.approx(rate, rel=0.1)


def test_one_ad_in_seven_clicks_three_times_as_well():
    market, ads = Market(), np.arange(5000)
    ctr, is_good = market.true_ctr(ALL_CONTEXTS[::9], ads).mean(axis=0), market.is_good(ads)
    assert is_good.mean() == pytest.approx(1 / 7, rel=0.1)
    assert ctr[is_good].mean() / ctr[~is_good].mean() == pytest.approx(3, rel=0.1)


def test_each_new_ad_retires_the_oldest_unless_there_are_none():
    parts = list(auctions_up_to(Market(), 60_000, 40_000))
    assert [(part.first, part.ads[0], part.ads[-1]) for part in parts] == [(0, 0, 19), (25_000, 1, 20), (50_000, 2, 21)]
    assert Market(ad_every=None).live_ads(10**9).tolist() == list(range(LIVE_ADS))


def test_probabilities_stand_still_unless_there_is_a_drift():
    def swing(market):
        early, late = (market.true_log_odds(ALL_CONTEXTS, np.arange(20), shown) for shown in (0, 1_500_000))
        return abs(early - late).max()

    assert swing(Market()) == 0
    assert 0.5 < swing(Market(drift=0.25)) <= 1


def test_auctions_depend_on_the_seed_alone():
    def last_of(market, most):
        *_, last = auctions_up_to(market, 3000, most)
        return last.contexts[-5:].tolist(), last.luck[-5:].tolist(), last.ctr[-5:].tolist()

    skipping = Market(ad_every=1000)
    skipping.skip(2500)
    expected = last_of(Market(ad_every=1000), 1000)
    assert last_of(Market(ad_every=1000), 70) == last_of(skipping, 1000) == expected
    assert last_of(Market(1, ad_every=1000), 1000) != expected


def test_scoreboard_tells_an_oracle_from_a_bidder_who_keeps_to_the_oldest_ad():
    market = Market(1, random_ctr=0.03, ad_every=200)
    market.skip(1000)  # in which ads up to 23 were live
    oracle, stale, newest = (Scoreboard(market) for _ in range(3))
    for auctions in auctions_up_to(market, 5000, 150):
        count = len(auctions.contexts)
        oracle.add(auctions, auctions.ctr.argmax(axis=1))
        stale.add(auctions, np.zeros(count, int))
        newest.add(auctions, (LIVE_ADS - 1) * (np.arange(count) < 10))  # 20 showings each, where 33 are a trial
    good = np.flatnonzero(market.is_good(np.arange(24, 44))) + 24
    assert len(good) > 1 and good[0] > 24  # so none has become the oldest
    assert oracle.share_of_oracle == pytest.approx(1) and stale.share_of_oracle < 0.7
    assert oracle.clicks == pytest.approx(oracle.expected_clicks, rel=0.2)
    assert stale.good_new_ads() == (len(good), len(good), len(good))
    assert newest.good_new_ads() == (len(good), len(good), 0)
