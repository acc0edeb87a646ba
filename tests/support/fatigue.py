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


def sessions(count, per_second, seconds_apart=6, seed=0):
    """Users stay for some 30 showings, each of one of three ads, and seconds apart. So a count is soon out of date."""
    random, seats, events = np.random.default_rng(seed), {}, []
    for number, (seat, leaving, pick, site, luck) in enumerate(random.random((count, 5)).tolist()):
        if (
            seat := int(seat * seconds_apart * per_second)
        ) not in seats:  # in the midst of a session, so the click rate is steady
            seats[seat] = number, [int(-10 * np.log1p(-leaving))] * 3
        elif leaving < 1 / 30:
            seats[seat] = number, [0, 0, 0]
        (user, seen), pick, site = seats[seat], int(3 * pick), int(10 * site)
        ad = (user + pick) % 12
        odds = np.exp(0.3 * np.cos(ad) + 0.3 * np.cos(site)) / (1 + seen[pick]) ** 1.2
        seen[pick] += 1
        values = {"user": f"u{user}", "ad": f"a{ad}", "site": f"s{site}", "click": int(luck < odds / (1 + odds))}
        events.append(values | {"impression_id": number, "time": round(START + number / per_second, 3)})
    return events


def encoded(events, features=FEATURES):
    return Encoder(features).encode_records(events).batch
