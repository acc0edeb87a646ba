"""An endless market of ads with known click probabilities, in which a bidder's choices decide what it learns.

Log odds add up from a publisher, a slot, a device, the ad's campaign, the ad itself, and a user segment's taste for the
campaign. Ads are numbered as they arrive, and each new one retires the oldest.
"""

import itertools
from typing import NamedTuple

import numpy as np

from onnstream.model.encoding.settings import FeatureSettings

CONTEXT_FIELDS, AD_FIELDS = ("publisher", "slot", "device", "segment"), ("campaign", "ad")
FEATURES = FeatureSettings(label="click", categorical=CONTEXT_FIELDS + AD_FIELDS)
RANDOM_CTR, LIVE_ADS, AD_EVERY = 0.0013, 20, 25_000
WARM_UP, CHOSEN, REFRESH_EVERY = 100_000, 800_000, 10_000  # impressions, in a trial of a policy

_PUBLISHERS, _SLOTS, _DEVICES, _SEGMENTS, _CAMPAIGNS = 12, 3, 3, 5, 10
CONTEXTS = np.array(list(itertools.product(*map(range, (_PUBLISHERS, _SLOTS, _DEVICES, _SEGMENTS)))))
_DEVICE_NAMES = ("phone", "desktop", "tablet")
CONTEXT_RECORDS = [
    dict(zip(CONTEXT_FIELDS, (publisher, slot, _DEVICE_NAMES[device], segment), strict=True))
    for publisher, slot, device, segment in CONTEXTS.tolist()
]

_PUBLISHER_SPREAD, _SLOT_SPREAD, _DEVICE_SPREAD = 0.4, 0.3, 0.2
_CAMPAIGN_SPREAD, _AD_SPREAD, _TASTE_SPREAD = 0.2, 0.3, 0.25
_GOOD_SHARE, _GOOD_LOG_ODDS = 1 / 7, np.log(3)
_ADS_AT_ONCE, _DRIFT_PERIOD = 1000, 3_000_000


class Auctions(NamedTuple):
    """Impressions that follow one another, among the same live ads."""

    first: int  # the impressions before them
    ads: np.ndarray  # [LIVE_ADS], oldest first
    contexts: np.ndarray  # [impressions]: rows of CONTEXTS
    ctr: np.ndarray  # [impressions, LIVE_ADS]: the true probabilities
    luck: np.ndarray  # [impressions]: the ad that is shown is clicked if its probability is above this

    def ctr_of(self, choices: np.ndarray) -> np.ndarray:
        """`choices` are places in `ads`."""
        return self.ctr[np.arange(len(choices)), choices]

    def clicks_of(self, choices: np.ndarray) -> np.ndarray:
        return self.luck < self.ctr_of(choices)


class Market:
    """Its auctions depend on the seed alone, so two policies can meet the same users with the same luck."""

    def __init__(
        self,
        seed: int = 0,
        *,
        random_ctr: float = RANDOM_CTR,
        ad_every: int | None = AD_EVERY,
        drift: float = 0.0,
        segment_spread: float = 0.0,
    ) -> None:
        """`random_ctr` is what a random choice gets, and `ad_every` the impressions between new ads, or None for none.

        Each publisher's and each ad's log odds swing by `drift`, once in 3,000,000 impressions. `segment_spread` gives
        a segment an effect on all ads alike.
        """
        self.seed, self.random_ctr, self.shown = seed, random_ctr, 0
        self._ad_every, self._drift = ad_every, drift
        self._pcg = np.random.PCG64(seed)
        self.random = random = np.random.Generator(self._pcg)
        self._later_ads = np.random.default_rng([seed, 1])
        self._campaigns = random.integers(_CAMPAIGNS, size=_ADS_AT_ONCE)
        spreads = _PUBLISHER_SPREAD, _SLOT_SPREAD, _DEVICE_SPREAD, segment_spread
        effects = random.standard_normal((len(spreads), _PUBLISHERS)) * np.array(spreads)[:, None]
        self._of_contexts = np.take_along_axis(effects, CONTEXTS.T, axis=1).sum(axis=0)
        self._of_campaigns = random.normal(0, _CAMPAIGN_SPREAD, _CAMPAIGNS)
        self._of_ads, self._is_good = _appeals(random)
        self._tastes = random.normal(0, _TASTE_SPREAD, (_SEGMENTS, _CAMPAIGNS))
        self._publisher_phases, self._ad_phases = _phases(random, _PUBLISHERS), _phases(random, _ADS_AT_ONCE)
        odds = np.exp(self._steady_log_odds(np.arange(len(CONTEXTS))[:, None], np.arange(_ADS_AT_ONCE)))
        self._of_contexts += np.log(random_ctr / (1 - random_ctr) / odds.mean())

    def auctions(self, most: int) -> Auctions:
        """The next impressions. They end early where a new ad arrives."""
        first, ads = self.shown, self.live_ads(self.shown)
        count = min(most, self._ad_every - first % self._ad_every) if self._ad_every else most
        self.shown += count
        places, luck = self.random.random((count, 2)).T
        contexts = (places * len(CONTEXTS)).astype(np.int64)
        if self._drift:
            ctr = self.true_ctr(contexts[:, None], ads, first + np.arange(count)[:, None])
        else:
            ctr = self.true_ctr(np.arange(len(CONTEXTS))[:, None], ads)[contexts]
        return Auctions(first, ads, contexts, ctr, luck)

    def skip(self, count: int) -> None:
        """Passes over so many impressions at no cost."""
        self.shown += count
        self._pcg.advance(2 * count)

    def live_ads(self, shown: int | np.ndarray) -> np.ndarray:
        """[..., LIVE_ADS], after so many impressions."""
        oldest = np.asarray(shown) // self._ad_every if self._ad_every else np.zeros_like(shown)
        return oldest[..., None] + np.arange(LIVE_ADS)

    def true_log_odds(self, contexts: np.ndarray, ads: np.ndarray, shown: int | np.ndarray = 0) -> np.ndarray:
        """The arguments are broadcast. `shown` matters only with a drift."""
        self._draw_ads_up_to(ads)
        log_odds = self._steady_log_odds(contexts, ads)
        if not self._drift:
            return log_odds
        angles, of_publishers = 2 * np.pi * shown / _DRIFT_PERIOD, self._publisher_phases[CONTEXTS[contexts, 0]]
        return log_odds + self._drift * (np.cos(angles + of_publishers) + np.cos(angles + self._ad_phases[ads]))

    def true_ctr(self, contexts: np.ndarray, ads: np.ndarray, shown: int | np.ndarray = 0) -> np.ndarray:
        return 1 / (1 + np.exp(-self.true_log_odds(contexts, ads, shown)))

    def is_good(self, ads: np.ndarray) -> np.ndarray:
        """One ad in seven clicks three times as well."""
        self._draw_ads_up_to(ads)
        return self._is_good[ads]

    def fields_of_ads(self, ads: np.ndarray) -> np.ndarray:
        """[..., AD_FIELDS]"""
        self._draw_ads_up_to(ads)
        return np.stack([self._campaigns[ads], ads], axis=-1)

    def candidates(self, ads: np.ndarray) -> list[dict[str, int]]:
        """As a bidder sends them, beside one of CONTEXT_RECORDS."""
        return [dict(zip(AD_FIELDS, fields, strict=True)) for fields in self.fields_of_ads(ads).tolist()]

    def fields_of(self, contexts: np.ndarray, ads: np.ndarray) -> np.ndarray:
        """[pairs, FEATURES.fields], for as many contexts as ads."""
        return np.column_stack([CONTEXTS[contexts], self.fields_of_ads(ads)])

    def _steady_log_odds(self, contexts: np.ndarray, ads: np.ndarray) -> np.ndarray:
        campaigns = self._campaigns[ads]
        tastes = self._tastes[CONTEXTS[contexts, -1], campaigns]
        return self._of_contexts[contexts] + self._of_campaigns[campaigns] + self._of_ads[ads] + tastes

    def _draw_ads_up_to(self, ads: np.ndarray) -> None:
        random = self._later_ads
        while len(self._campaigns) <= ads.max(initial=0):
            appeals, is_good = _appeals(random)
            self._of_ads, self._is_good = np.append(self._of_ads, appeals), np.append(self._is_good, is_good)
            self._campaigns = np.append(self._campaigns, random.integers(_CAMPAIGNS, size=_ADS_AT_ONCE))
            self._ad_phases = np.append(self._ad_phases, _phases(random, _ADS_AT_ONCE))


def _appeals(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The next ads' own log odds, and which of them are good."""
    usual, is_good = random.normal(0, _AD_SPREAD, _ADS_AT_ONCE), random.random(_ADS_AT_ONCE) < _GOOD_SHARE
    return usual + _GOOD_LOG_ODDS * is_good, is_good


def _phases(random: np.random.Generator, count: int) -> np.ndarray:
    return random.uniform(0, 2 * np.pi, count)
