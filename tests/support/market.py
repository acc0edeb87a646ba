"""A bidder's traffic, with rare clicks and known probabilities: ads come and go, and a model may choose among them."""

import itertools
from dataclasses import replace

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from tests.support.streams import MemorySource

FEATURES = FeatureSettings(label="click", categorical=("publisher", "slot", "device", "segment", "campaign", "ad"))
LIVE_ADS, AD_EVERY, REFRESH_EVERY = 20, 25_000, 10_000
_CONTEXTS = np.array(list(itertools.product(range(12), range(3), range(3), range(5))))
_SPREADS, _CAMPAIGNS, _MOST_ADS = (0.4, 0.3, 0.2, 0.1), 10, 1000
_DRIFT, _DRIFT_PERIOD = 0.25, 3_000_000


class Market:
    """Every 25,000 impressions the oldest of 20 ads retires. One in seven clicks three times as well as the rest.

    `rate` is that of a random choice. Each publisher's and each ad's appeal drifts.
    """

    def __init__(self, rate, seed=0, *, ad_every=AD_EVERY):
        self.shown, self._ad_every = 0, ad_every
        self._random = random = np.random.default_rng(seed)
        self._campaigns = random.integers(_CAMPAIGNS, size=_MOST_ADS)
        of_contexts = sum(random.normal(0, spread, 12)[ids] for spread, ids in zip(_SPREADS, _CONTEXTS.T, strict=True))
        of_ads = random.normal(0, 0.2, _CAMPAIGNS)[self._campaigns] + random.normal(0, 0.3, _MOST_ADS)
        of_ads += np.log(3) * (random.random(_MOST_ADS) < 1 / 7)
        tastes = random.normal(0, 0.25, (5, _CAMPAIGNS))[_CONTEXTS[:, 3]][:, self._campaigns]
        self._log_odds = of_contexts[:, None] + of_ads + tastes
        self._log_odds += np.log(rate / (1 - rate) / np.exp(self._log_odds).mean())
        self._phases = random.uniform(0, 2 * np.pi, 12), random.uniform(0, 2 * np.pi, _MOST_ADS)
        numbers = [dict.fromkeys(FEATURES.fields, number) | {"click": 0} for number in range(_MOST_ADS)]
        self._numbers = Encoder(FEATURES).encode_records(numbers).batch

    def draw(self, count, scores=None):
        """The next events, with each one's true probability as its `logged_ctr`.

        With the `scores` of `score_all`, each shows the live ad that scores highest. Ties are broken at random.
        """
        serials, random = self.shown + np.arange(count), self._random
        self.shown += count
        contexts, oldest = random.integers(len(_CONTEXTS), size=count), serials // self._ad_every
        if scores is None:
            ads = oldest + random.integers(LIVE_ADS, size=count)
        else:
            offered = scores[contexts[:, None], (oldest - oldest[0])[:, None] + np.arange(LIVE_ADS)]
            ads = oldest + np.argmax(offered * (1 + 1e-9 * random.random(offered.shape)), axis=1)
        angles, (of_publishers, of_ads) = 2 * np.pi * serials / _DRIFT_PERIOD, self._phases
        drift = _DRIFT * (np.cos(angles + of_publishers[_CONTEXTS[contexts, 0]]) + np.cos(angles + of_ads[ads]))
        ctr = (1 / (1 + np.exp(-self._log_odds[contexts, ads] - drift))).astype(np.float32)
        labels = (random.random(count) < ctr).astype(np.float32)
        return replace(self._events(contexts, ads), labels=labels, times=1.7e9 + serials / 100, logged_ctr=ctr)

    def score_all(self, score):
        """[context, ad], for the live ads and the next to come."""
        ads = self.shown // self._ad_every + np.arange(LIVE_ADS + 1)
        contexts = np.arange(len(_CONTEXTS))
        return score(self._events(contexts.repeat(len(ads)), np.tile(ads, len(contexts)))).reshape(-1, len(ads))

    def _events(self, contexts, ads):
        numbers = np.column_stack([_CONTEXTS[contexts], self._campaigns[ads], ads])
        keys = np.take_along_axis(self._numbers.keys, numbers, axis=0)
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
            scores = self._market.score_all(self._score) if first >= 100_000 else None
            self.events, self.offset = self._spoil(self._market.draw(REFRESH_EVERY, scores), first), 0
        return super().read(count)
