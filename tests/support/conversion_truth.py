"""Streams of clicks whose true log odds of converting are known, and how often `cvr`'s spread covers them."""

from typing import NamedTuple

import numpy as np

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.scorer import ModelScorer
from onnstream.stream.simulator.feedback import SimulatedFeed, SimulatedFeedback, true_cvr
from onnstream.stream.simulator.traffic import Simulator
from tests.support.campaigns import DAY, START, WEEK, conversion_loop, replay

PROBES, GROUPS = 1500, ("unseen", "young", "old")


class KnownClicks(NamedTuple):
    """The last PROBES of them are only scored."""

    features: FeatureSettings
    window: float
    records: list[dict]
    converted_at: np.ndarray
    log_odds: np.ndarray
    unseen: list[dict]  # those last clicks again, each on an ad that has never been shown
    unseen_log_odds: np.ndarray


def logit(chances):
    return np.log(chances) - np.log1p(-chances)


def _times(random, days, clicks):
    return START + DAY * np.r_[np.sort(random.uniform(0, days, clicks)), np.full(PROBES, days)]


def simulated(seed, days=14, clicks=40_000):
    """The simulator's own clicks and conversions. Its ads convert as their advertisers do."""
    simulator, records = Simulator(seed), []
    while len(records) < clicks + PROBES:
        table = simulator.draw_table(50_000)[0]
        records += table.filter(table["click"].to_numpy() > 0).to_pylist()
    records, times = records[: clicks + PROBES], _times(np.random.default_rng(seed), days, clicks)
    feed = SimulatedFeed("conversions", "id", "ts", WEEK)
    records = [shown.record for shown in SimulatedFeedback("ts", None, feed, seed).show(records, times)]
    by_id = {message.record["id"]: message.record["ts"] for message in feed.due(np.inf)}
    converted_at, log_odds = np.array([by_id.get(each["id"], np.nan) for each in records]), logit(true_cvr(records))
    features = Simulator.features.model_copy(update={"label": None, "time": "ts"})
    unseen = [each | {"ad": "unseen"} for each in records[-PROBES:]]
    return KnownClicks(features, WEEK, records, converted_at, log_odds, unseen, log_odds[-PROBES:])


def rotating_ads(seed, days=15, clicks=45_000, rate=0.1, ads_differ=0.5, fields=6, window=WEEK, ads_a_day=4, tags=0):
    """Each ad runs for five days, at a speed of its own. The user has no effect, and nor have most other fields."""
    random = np.random.default_rng(seed)
    times, ad_count = _times(random, days, clicks), (days + 6) * ads_a_day
    count, sizes = len(times), [30, 3, *[2, 5, 10, 100, 1000] * 8][: fields - 2]
    ads = (((times - START) / DAY + 5 * random.random(count)) * ads_a_day).astype(int)
    columns = {"ad": ads, "user": (1e6 ** random.random(count)).astype(int)}
    others = np.full(count, logit(rate))
    for number, size in enumerate(sizes):
        columns[f"f{number}"] = values = random.zipf(1.3, count) % size
        others += random.normal(0, 0.3 if number < 2 else 0.15 * (number % 3 == 0), size)[values]
    features = FeatureSettings(categorical=tuple(columns), multi_valued=("tags",) * bool(tags), time="ts")
    if tags:
        columns["tags"] = (random.integers(50, size=(count, tags)) * tags + np.arange(tags)).astype(int)
        others += random.normal(0, 0.5, 50 * tags)[columns["tags"]].mean(axis=1)
    log_odds = others + random.normal(0, ads_differ, ad_count)[ads]
    mean_delays = (window / 84 * 24 ** random.random(ad_count))[ads]
    delays = -mean_delays * np.log1p(random.random(count) * np.expm1(-window / mean_delays))
    converted_at = np.where(logit(random.random(count)) < log_odds, times + delays, np.nan)
    columns["ts"] = times
    records = [
        dict(zip(columns, row, strict=True)) for row in zip(*map(np.ndarray.tolist, columns.values()), strict=True)
    ]
    unseen, effects = [each | {"ad": "unseen"} for each in records[-PROBES:]], random.normal(0, ads_differ, PROBES)
    return KnownClicks(features, window, records, converted_at, log_odds, unseen, others[-PROBES:] + effects)


def errors_in_spreads(stream, seed=0):
    """For each of GROUPS. The young ads are those of the half of the probes whose ads have had fewer clicks."""
    encoder, loop = Encoder(stream.features), conversion_loop(stream.features, seed, window_seconds=stream.window)
    learned, probes = stream.records[:-PROBES], stream.records[-PROBES:]
    replay(loop, encoder.encode_records(learned).batch, stream.converted_at[:-PROBES])
    scored = ModelScorer(loop.trainer.learner.export("full")).score(
        encoder.encode_records(stream.unseen + probes).batch, spread=True
    )
    truth = np.r_[stream.unseen_log_odds, stream.log_odds[-PROBES:]]
    errors = (logit(scored.cvr) - truth) / scored.spreads["cvr"]
    clicks = np.bincount([each["ad"] for each in stream.records])[[each["ad"] for each in probes]]
    return [errors[:PROBES], *np.split(errors[PROBES:][np.argsort(clicks, kind="stable")], 2)]


def coverage(make_stream, seeds):
    """For each of GROUPS, the share of clicks whose true log odds lie within two spreads."""
    runs = [errors_in_spreads(make_stream(seed), seed) for seed in seeds]
    return [float(np.mean(np.abs(np.concatenate(errors)) < 2)) for errors in zip(*runs, strict=True)]
