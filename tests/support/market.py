"""A bidder's traffic as batches, from the simulator's market with a drift. A model may choose among its ads."""

from dataclasses import replace

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.stream.simulator.market import AD_EVERY, CONTEXTS, FEATURES, LIVE_ADS, REFRESH_EVERY, WARM_UP, Market
from tests.support.streams import MemorySource

_MOST_ADS = 1000


class DriftingMarket(Market):
    """`rate` is that of a random choice."""

    def __init__(self, rate, seed=0, *, ad_every=AD_EVERY):
        super().__init__(seed, random_ctr=rate, ad_every=ad_every, drift=0.25, segment_spread=0.1)
        numbers = [dict.fromkeys(FEATURES.fields, number) | {"click": 0} for number in range(_MOST_ADS)]
        self._numbers = Encoder(FEATURES).encode_records(numbers).batch

    def draw(self, count, scores=None):
        """The next events, with each one's true probability as its `logged_ctr`.

        With the `scores` of `score_all`, each shows the live ad that scores highest. Ties are broken at random.
        """
        serials, random = self.shown + np.arange(count), self.random
        self.shown += count
        contexts, oldest = random.integers(len(CONTEXTS), size=count), serials // self._ad_every
        if scores is None:
            ads = oldest + random.integers(LIVE_ADS, size=count)
        else:
            offered = scores[contexts[:, None], self.live_ads(serials) - oldest[0]]
            ads = oldest + np.argmax(offered * (1 + 1e-9 * random.random(offered.shape)), axis=1)
        ctr = self.true_ctr(contexts, ads, serials).astype(np.float32)
        labels = (random.random(count) < ctr).astype(np.float32)
        return replace(self._events(contexts, ads), labels=labels, times=1.7e9 + serials / 100, logged_ctr=ctr)

    def score_all(self, score):
        """[context, ad], for the live ads and the next to come."""
        ads = self.shown // self._ad_every + np.arange(LIVE_ADS + 1)
        contexts = np.arange(len(CONTEXTS))
        return score(self._events(contexts.repeat(len(ads)), np.tile(ads, len(contexts)))).reshape(-1, len(ads))

    def _events(self, contexts, ads):
        keys = np.take_along_axis(self._numbers.keys, self.fields_of(contexts, ads), axis=0)
        return replace(self._numbers[np.zeros(len(ads), int)], keys=keys, sampled_text=None)


class GreedyBidder(MemorySource):
    """After 100,000 random impressions it shows the ad with the top score, from a model that it refreshes now and then.

    `spoil` gets each run of events and the place of its first, and may put a fault in.
    """

    def __init__(self, market, score, count, spoil=lambda events, _: events):
        super().__init__(Batch.none())
        self._market, self._score, self._count, self._spoil = market, score, count, spoil

    def read(self, count):
        if self.offset == len(self.events) and (first := self._market.shown) < self._count:
            scores = self._market.score_all(self._score) if first >= WARM_UP else None
            self.events, self.offset = self._spoil(self._market.draw(REFRESH_EVERY, scores), first), 0
        return super().read(count)
