"""A made-up stream in which users tire of an ad, with each event's true probability."""

import numpy as np

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings

START = 1_700_000_000.0
PLAIN = FeatureSettings(label="click", categorical=("user", "ad", "site"), time="time")
FEATURES = FeatureSettings(**PLAIN.model_dump(exclude_defaults=True), history=("ad", ("user", "ad")))


def tiring_events(count, seconds, click_rate=0.2, users=2000, ads=12, seed=0):
    """Each earlier showing of an ad to the same user lowers the odds. `click_rate` is about that of a first one."""
    random = np.random.default_rng(seed)
    times = START + np.sort(random.uniform(0, seconds, count))
    # Users come and go, so that first showings are common all along.
    user = (np.arange(count) * (users / count) + random.exponential(users / 10, count)).astype(int)
    ad, site = random.integers(ads, size=count), random.integers(10, size=count)
    pairs = user * ads + ad
    order = np.argsort(pairs, kind="stable")
    seen = np.empty(count, int)
    seen[order] = np.arange(count) - np.searchsorted(pairs[order], pairs[order])
    effects = random.normal(0, 0.3, ads)[ad] + random.normal(0, 0.3, 10)[site] - 1.2 * np.log1p(seen)
    truth = 1 / (1 + (1 / click_rate - 1) * np.exp(-effects))
    columns = times.round(3), user, ad, site, (random.random(count) < truth).astype(int)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [{"time": t, "user": f"u{u}", "ad": f"a{a}", "site": f"s{s}", "click": c} for t, u, a, s, c in rows], truth


def encoded(events, features=FEATURES):
    return Encoder(features).encode_records(events).batch
