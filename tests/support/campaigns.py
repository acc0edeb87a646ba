"""Clicks on campaigns whose conversion rates and delays are known, and the conversion model over them in memory."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.conversions.slots import slots_of
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.state import State
from onnstream.service.config import Config
from onnstream.service.training.assembly import trainer_for
from onnstream.stream.kafka.pacing import Pacing
from onnstream.stream.loop import Loop
from onnstream.stream.publishing.publisher import NoPublisher
from tests.support.streams import MemorySource

HOUR, DAY, START = 3600, 86_400, 1_700_006_400
WEEK, YEAR_2100 = 7 * DAY, 4_102_444_800
FEATURES = FeatureSettings(categorical=("campaign", "site", "device"), time="ts")


class Campaign(NamedTuple):
    name: str
    rate: float  # of clicks that convert in the end
    mean_delay: float
    first_day: float = 0
    last_day: float = np.inf

    def rate_within(self, window):
        return self.rate * -np.expm1(-window / self.mean_delay)


class Clicks(NamedTuple):
    records: list[dict]
    converted_at: np.ndarray  # NaN for never

    def batch(self, features=FEATURES, carried=()):
        return Encoder(features, carried=carried).encode_records(self.records).batch


def clicks_on(campaigns, days, clicks_a_day, seed=0, site_effect=0.0):
    """Each campaign gets so many for each day that it runs. A site moves the odds by up to `site_effect`, in logs."""
    random, columns = np.random.default_rng(seed), []
    for number, campaign in enumerate(campaigns):
        first, last = max(campaign.first_day, 0), min(campaign.last_day, days)
        times = START + DAY * random.uniform(first, last, round(clicks_a_day * (last - first)))
        sites = random.integers(30, size=len(times))
        odds = campaign.rate / (1 - campaign.rate) * np.exp(site_effect * np.cos(sites))
        converts = random.random(len(times)) < odds / (1 + odds)
        converted_at = np.where(converts, times + random.exponential(campaign.mean_delay, len(times)), np.nan)
        columns.append([times, np.full(len(times), number), sites, random.integers(3, size=len(times)), converted_at])
    table = np.hstack(columns)
    times, numbers, sites, devices, converted_at = table[:, np.argsort(table[0])]
    rows = zip(times.tolist(), numbers.astype(int).tolist(), sites.tolist(), devices.tolist(), strict=True)
    records = [
        {"ts": ts, "campaign": campaigns[at].name, "site": site, "device": device} for ts, at, site, device in rows
    ]
    return Clicks(records, converted_at)


def daily_campaigns(days, seed):
    """Three start each day, and run for five."""
    random = np.random.default_rng(seed)
    return [
        Campaign(
            f"{day}-{n}", 1 / (1 + np.exp(-random.normal(-2.2, 0.8))), HOUR * 2 * 24 ** random.random(), day, day + 5
        )
        for day in range(-4, days)
        for n in range(3)
    ]


class ReplayedSource(MemorySource):
    """Like a file with a column of conversion times. It notes each event's `cvr` as it is read."""

    def __init__(self, events: Batch, converted_at, learner, position=None, stop_at=None):
        super().__init__(replace(events, converted_at=converted_at), position, stop_at)
        self.cvr, self._learner = [], learner

    def read(self, count):
        if batch := super().read(count):
            self.cvr.append(self._learner.conversions.score(slots_of(batch)))
        return batch


class Feed(NamedTuple):
    """Conversions in the order of their delivery."""

    ids: np.ndarray
    times: np.ndarray
    delivered: np.ndarray

    def pick(self, which):
        return Feed(*(column[which] for column in self))

    def messages(self):
        return [{"impression_id": name, "ts": time} for name, time in zip(self.ids, self.times.tolist(), strict=True)]


DELIVERIES = "sorted", "late", "daily", "daily by campaign", "daily sorted"


def feed_of(clicks, delivery="sorted", seed=0):
    """The conversions of `Clicks`, which are named by their numbers."""
    rows, random = np.flatnonzero(~np.isnan(clicks.converted_at)), np.random.default_rng(seed)
    times = clicks.converted_at[rows]
    late = times + random.uniform(0, 6 * HOUR, len(rows))
    delivered = {"sorted": times, "late": late}.get(delivery, np.ceil(times / DAY) * DAY + HOUR)
    campaigns = np.array([clicks.records[row]["campaign"] for row in rows])
    within = {"daily": (late % 1,), "daily by campaign": (times, campaigns)}.get(delivery, (times,))
    return Feed(rows.astype(str).astype(object), times, delivered).pick(np.lexsort((*within, delivered)))


class FedSource(MemorySource):
    """Like a topic of events and one of conversions, of which a live learner has only what has been delivered."""

    def __init__(self, events, feed, is_live, position=None, stop_at=None):
        if events.conversion_ids is None:
            events = replace(events, conversion_ids=np.arange(len(events)).astype(str).astype(object))
        super().__init__(events, position, stop_at)
        self._feed, self._pacing, self._nothing = feed, Pacing(self._delivered), events[:0]
        is_stray = events.times > np.median(events.times) + 100 * DAY
        self._times = np.minimum.accumulate(np.where(is_stray | (events.times < START), np.inf, events.times)[::-1])[
            ::-1
        ]
        self._read, self._now = (position.values["read"] if position else 0), -np.inf if is_live else np.inf
        if position:
            self._pacing.restore(State(position.values["pacing"], position.arrays))

    def read(self, count):
        batch = super().read(count)
        self._now = max(self._now, self._times[self.offset - 1]) if batch else np.inf
        self._pacing.follow(batch or self._nothing)
        return batch or (self._nothing if self._pacing.has_news else None)

    def news(self):
        return super().news()._replace(conversions=self._pacing.news())

    def position(self):
        pacing = self._pacing.state()
        return State(super().position().values | {"read": self._read, "pacing": pacing.values}, pacing.arrays)

    def _delivered(self, count):
        end = min(self._read + count, int(np.searchsorted(self._feed.delivered, self._now, "right")))
        ids, times, _ = self._feed.pick(slice(self._read, end))
        self._read += len(ids)
        return [replace(Batch.of_outcomes(times, times, times), join_ids=ids)] if len(ids) else []


def conversion_loop(features=FEATURES, seed=0, guard=None, monitored=(), **conversions):
    sections = {"guard": guard or {}, "model": {"seed": seed}, "table": {"memory_mb": 64}, "learn": {"device": "cpu"}}
    sections["monitor"] = {"fields": monitored}
    return Loop(trainer_for(Config(features=features, conversions={"table_mb": 16} | conversions, **sections)))


def replay(loop, events, converted_at, publisher=None, stop_at=None):
    """Each event's `cvr` at its own time."""
    publisher = publisher or NoPublisher()
    source = ReplayedSource(events, converted_at, loop.trainer.learner, publisher.position, stop_at)
    loop.run(source, source.stopping, publisher)
    return np.concatenate(source.cvr)


def follow_feed(loop, events, feed, *, is_live=True, publisher=None, stop_at=None):
    publisher = publisher or NoPublisher()
    source = FedSource(events, feed, is_live, publisher.position, stop_at)
    loop.run(source, source.stopping, publisher)
    return loop


def mean_cvr(loop, campaign):
    """Of the model as it is now, over the sites and devices."""
    records = [{"campaign": campaign.name, "site": site, "device": site % 3} for site in range(30)]
    return float(loop.trainer.learner.conversions.score(slots_of(Clicks(records, None).batch())).mean())


def labelled(events, converted_at, window):
    return replace(events, labels=(converted_at - events.times <= window).astype(np.float32))
