"""One policy in one market: random choices at first, then its own, and it learns from what was shown."""

from typing import NamedTuple, Protocol

import numpy as np

from onnstream.stream.simulator.market import (
    AD_EVERY,
    CHOSEN,
    CONTEXTS,
    LIVE_ADS,
    RANDOM_CTR,
    REFRESH_EVERY,
    WARM_UP,
    Market,
)
from onnstream.stream.simulator.scoreboard import Scoreboard

MOST_ADS = 1000  # that a policy keeps counts for


class MarketKind(NamedTuple):
    title: str
    random_ctr: float
    ad_every: int | None

    def market(self, seed: int) -> Market:
        return Market(seed, random_ctr=self.random_ctr, ad_every=self.ad_every)


KINDS = {
    "usual": MarketKind("0.13 % clicks", RANDOM_CTR, AD_EVERY),
    "rich": MarketKind("3 % clicks", 0.03, AD_EVERY),
    "still": MarketKind("0.13 % clicks, no new ads", RANDOM_CTR, None),
    "rich-still": MarketKind("3 % clicks, no new ads", 0.03, None),
}


class Showings(NamedTuple):
    contexts: np.ndarray
    ads: np.ndarray
    propensities: np.ndarray
    clicks: np.ndarray


class Policy(Protocol):
    def propensities(self, ads: np.ndarray) -> np.ndarray:
        """[CONTEXTS, ads]. They hold until it learns again."""

    def learn(self, showings: Showings) -> None: ...


def run_trial(market: Market, policy: Policy, seed: int, chosen: int = CHOSEN) -> Scoreboard:
    random, board = np.random.default_rng([seed, 2]), Scoreboard(market)
    for end in range(REFRESH_EVERY, WARM_UP + chosen + 1, REFRESH_EVERY):
        parts = []
        while market.shown < end:
            auctions, is_warm = market.auctions(end - market.shown), end > WARM_UP
            chances = policy.propensities(auctions.ads) if is_warm else np.full((len(CONTEXTS), LIVE_ADS), 1 / LIVE_ADS)
            passed, contexts = chances.cumsum(axis=1), auctions.contexts
            draws = random.random(len(contexts)) * passed[contexts, -1]
            choices = (passed[contexts] <= draws[:, None]).sum(axis=1)
            if is_warm:
                board.add(auctions, choices)
            parts.append((contexts, auctions.ads[choices], chances[contexts, choices], auctions.clicks_of(choices)))
        policy.learn(Showings(*map(np.concatenate, zip(*parts, strict=True))))
    return board
