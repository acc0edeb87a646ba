"""How a bidder has done in a market, by the true probabilities, so that the luck of the clicks does not count."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from onnstream.stream.simulator.market import LIVE_ADS, Auctions, Market


class GoodNewAds(NamedTuple):
    arrived: int
    untried: int  # shown too seldom for an average ad to expect one click
    never_shown: int


class Scoreboard:
    """Give it the auctions that follow the warm-up. An ad is new if it was not live during that."""

    def __init__(self, market: Market) -> None:
        self.impressions = self.clicks = 0
        self.expected_clicks = self.oracle_clicks = self.random_clicks = 0.0
        self.trial_showings = round(1 / market.random_ctr)
        self._market = market
        self._newest_old_ad: int | None = None
        self._showings: Counter[int] = Counter()  # of each good new ad

    @property
    def share_of_oracle(self) -> float:
        return self.expected_clicks / self.oracle_clicks

    def good_new_ads(self) -> GoodNewAds:
        """Those that are still live count too."""
        showings = self._showings.values()
        untried = sum(count < self.trial_showings for count in showings)
        return GoodNewAds(len(showings), untried, sum(count == 0 for count in showings))

    def add(self, auctions: Auctions, choices: np.ndarray) -> None:
        self.impressions += len(choices)
        self.clicks += int(auctions.clicks_of(choices).sum())
        self.expected_clicks += auctions.ctr_of(choices).sum()
        self.oracle_clicks += auctions.ctr.max(axis=1).sum()
        self.random_clicks += auctions.ctr.sum() / LIVE_ADS
        if self._newest_old_ad is None:
            self._newest_old_ad = int(self._market.live_ads(max(auctions.first - 1, 0))[-1])
        counts = (auctions.ads > self._newest_old_ad) & self._market.is_good(auctions.ads)
        showings = np.bincount(choices, minlength=LIVE_ADS)
        self._showings.update(dict(zip(auctions.ads[counts].tolist(), showings[counts].tolist(), strict=True)))
