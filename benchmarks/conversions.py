"""Late conversions: known campaigns, the baselines on Airbnb and on new campaigns, the spread, and what it costs."""

import argparse
import csv
import gzip
import resource
import tempfile
import time
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.accuracy import last_fifth
from benchmarks.measuring import Work, hardware, print_table, rates_of
from benchmarks.streams import batch_of
from onnstream.model.batch import Batch
from onnstream.model.conversions.slots import Slots
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.encoding.values import parse_time
from onnstream.model.learner import ModelLearner
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings
from onnstream.service.config import Config
from onnstream.service.training.assembly import trainer_for
from onnstream.stream.conversions.waiting import WaitingClicks
from onnstream.stream.loop import Loop
from onnstream.stream.publishing.publisher import NoPublisher
from onnstream.stream.store.store import Store
from tests.support import campaigns
from tests.support.campaigns import DAY, HOUR, START, WEEK, Campaign, conversion_loop, labelled, replay
from tests.support.conversion_truth import GROUPS, coverage, rotating_ads, simulated
from tests.support.logs import LOGS
from tests.support.streams import MemorySource, real

SEEDS = range(3)


def known() -> None:
    known = [Campaign("quick", 0.1, 2 * HOUR), Campaign("slow", 0.2, 36 * HOUR), Campaign("new", 0.3, 17 * HOUR, 19)]
    scores = []
    for seed in SEEDS:
        clicks, loop = campaigns.clicks_on(known, 20, 5000, seed), conversion_loop(seed=seed)
        replay(loop, clicks.batch(), clicks.converted_at)
        scores.append([campaigns.mean_cvr(loop, campaign) for campaign in known])
    print_table(
        ["campaign's age", "mean delay", "true rate", "predicted (range)", "predicted / true"],
        (
            [
                f"{20 - campaign.first_day} days" if not campaign.first_day else "1 day",
                f"{campaign.mean_delay / HOUR:g} hours",
                f"{campaign.rate_within(WEEK):.3f}",
                f"{cvr.mean():.3f} ({cvr.min():.3f} to {cvr.max():.3f})",
                f"{cvr.mean() / campaign.rate_within(WEEK):.2f}",
            ]
            for campaign, cvr in zip(known, np.transpose(scores), strict=True)
        ),
    )


def after_waiting(features: FeatureSettings, events: Batch, wait: float, seed: int) -> np.ndarray:
    """The default click model, which is taught each label that long after it has scored the click."""
    features = features.model_copy(update={"label": "converted"})
    learner, scores, taught = ModelLearner(features, ModelSettings(seed=seed), TableSettings(), StepSettings()), [], 0
    for start in range(0, len(events), 256):
        known = min(start, int(np.searchsorted(events.times, events.times[start] - wait, "right")))
        while known - taught >= (size := learner.next_batch_size()):
            learner.learn(events[taught : taught + size])
            taught += size
        scores.append(learner.score(events[start : start + 256]))
    return np.concatenate(scores)


def airbnb(seed: int) -> tuple[FeatureSettings, Batch, np.ndarray, float]:
    with gzip.open(LOGS["airbnb"].path, "rt") as file:
        converted_at = np.array([parse_time(row["conversion_time"]) for row in csv.DictReader(file)], float)
    events = real("airbnb")
    features = LOGS["airbnb"].features.model_copy(update={"label": None})
    return features, replace(events, labels=np.ones_like(events.labels)), converted_at, 30 * DAY


def new_campaigns(seed: int) -> tuple[FeatureSettings, Batch, np.ndarray, float]:
    clicks = campaigns.clicks_on(campaigns.daily_campaigns(30, seed), 30, 700, seed, site_effect=0.5)
    return campaigns.FEATURES, clicks.batch(), clicks.converted_at, WEEK


def baselines() -> None:
    columns = []
    for stream in (airbnb, new_campaigns):
        results = []
        for seed in SEEDS:
            features, events, converted_at, window = stream(seed)
            truth = labelled(events, converted_at, window)
            scores = (
                replay(conversion_loop(features, seed, window_seconds=window), events, converted_at),
                after_waiting(features, truth, window, seed),
                after_waiting(features, labelled(events, converted_at, DAY), DAY, seed),
                after_waiting(features, truth, 0, seed),
            )
            results.append([last_fifth(truth.labels, cvr) for cvr in scores])
        means = np.mean(results, axis=0)
        ours, *waiting, oracle = means[:, 0]
        closed = f"{(min(waiting) - ours) / (min(waiting) - oracle):.0%}" if stream is new_campaigns else ""
        columns.append([*(f"{loss:.4f} ({calibration:.2f})" for loss, calibration in means), closed])
    names = [
        "`cvr`",
        "waiting for the whole window",
        "a window of one day",
        "an oracle that knows each outcome at once",
    ]
    print_table(
        ["logloss (predicted / observed)", "Airbnb, 30 days", "new campaigns every day, 7 days"],
        zip([*names, "share of the gap from the better baseline to the oracle that is closed"], *columns, strict=True),
    )


SPREAD_STREAMS = {
    "the simulator, 8,000 clicks": partial(simulated, days=10, clicks=8000),
    "the simulator, 40,000 clicks": simulated,
    "the simulator, 120,000 clicks": partial(simulated, days=30, clicks=120_000),
    "the simulator, before any window has closed": partial(simulated, days=4, clicks=30_000),
    "four new ads a day, 6 fields, 10 % convert": rotating_ads,
    "0.5 % convert": partial(rotating_ads, rate=0.005, clicks=150_000),
    "45 % convert": partial(rotating_ads, rate=0.45),
    "3 fields": partial(rotating_ads, fields=3),
    "35 fields": partial(rotating_ads, fields=35),
    "a list of three": partial(rotating_ads, tags=3),
    "ads differ by 0.15, not 0.5": partial(rotating_ads, ads_differ=0.15),
    "ads differ by 1.3": partial(rotating_ads, ads_differ=1.3, rate=0.05),
    "100 new ads a day": partial(rotating_ads, ads_a_day=100),
    "three days old": partial(rotating_ads, days=3, clicks=12_000),
    "50 days old, with a window of two": partial(rotating_ads, days=50, clicks=150_000, window=2 * DAY),
}


def spread() -> None:
    print_table(
        ["true log odds within two spreads", *(f"{group} ads" for group in GROUPS)],
        ([name, *(f"{share:.1%}" for share in coverage(stream, SEEDS))] for name, stream in SPREAD_STREAMS.items()),
    )


class _Converting(MemorySource):
    def read(self, count: int) -> Batch | None:
        if (batch := super().read(count)) is None:
            return None
        converts = (batch.labels > 0) & (batch.times % 10 < 1)
        converted_at = batch.times + HOUR * (1 + np.arange(len(batch)) % 30)
        return replace(batch, converted_at=np.where(converts, converted_at, np.nan))


def cost() -> None:
    """Criteo with 3 % clicks over 20 days, so that all spans are closing for most of the run."""
    log, features, random = batch_of("criteo"), LOGS["criteo"].features, np.random.default_rng(0)
    labels = log.labels * (random.random(len(log)) < 0.03 / log.labels.mean())
    log = replace(log, labels=labels.astype(np.float32), times=START + np.linspace(0, 20 * DAY, len(log)))

    def learning(conversions: dict | None) -> Work:
        def run(_: None) -> None:
            source = _Converting(log)
            Loop(trainer_for(Config(features=features, conversions=conversions))).run(
                source, source.stopping, NoPublisher()
            )

        return Work(run, iter(lambda: None, 0), len(log))

    without, with_them = rates_of({"without": learning(None), "with": learning({})}, 0, repeats=2).values()
    print(f"{hardware()}\n")
    print_table(
        ["events a second without conversions", "with them", "ratio"],
        [[without, with_them, f"{with_them.median / without.median:.2f}"]],
    )


def memory() -> None:
    """Run it in a process of its own, since a peak never falls."""
    waiting, random, count = WaitingClicks(4096), np.random.default_rng(0), 10_000
    keys, ones = random.integers(2**63, size=(count, 39), dtype=np.uint64), np.ones(count)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(1000):
        waiting.add(
            Slots(keys, 39),
            ones > 0,
            np.empty((count, 0), np.uint32),
            ids=random.integers(2**64, size=count, dtype=np.uint64),
            times=ones,
            weights=ones,
            cvr=ones,
        )
    for block in waiting.blocks:
        block.find(keys[0])
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        state = waiting.state()
        copying = time.perf_counter() - started
        written = Store(folder).write_part("checkpoint", "stream", state.arrays).bytes
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    print_table(
        [
            "waiting clicks of 39 fields",
            "peak GB, with a checkpoint",
            "GB in the checkpoint",
            "seconds for which that stops learning",
        ],
        [[f"{waiting.count():,}", f"{peak / 1e9:.2f}", f"{written / 1e9:.2f}", f"{copying:.2f}"]],
    )


def main() -> None:
    parts = {part.__name__: part for part in (known, baselines, spread, cost, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()


if __name__ == "__main__":
    main()
