"""Puts a fault into a market, and watches what a server would bid meanwhile. For the guard's tests and benchmark."""

import shutil
from concurrent.futures import wait
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnstream.stream.publishing.publisher import Publisher
from onnstream.stream.store.loading import load_scorer
from onnstream.stream.store.settings import StoreSettings
from onnstream.stream.store.store import Store
from tests.support.market import FEATURES, DriftingMarket
from tests.support.streams import MemorySource, new_loop

AGE_CLICKS, FAULT_CLICKS, AFTER_CLICKS, SNAPSHOT_CLICKS = 1000, 300, 500, 20


def default_loop(features=FEATURES, **options):
    return new_loop(features, **options)


def with_clicks_times(events, factor, seed=0):
    """Loses clicks at random, or adds some at random."""
    luck, rate = np.random.default_rng(seed).random(len(events)), events.labels.mean()
    labels = (
        events.labels * (luck < factor)
        if factor < 1
        else np.maximum(events.labels, luck < (factor - 1) * rate / (1 - rate))
    )
    return replace(events, labels=labels.astype(np.float32))


class _Watched(MemorySource):
    """Has a snapshot taken after every so many events, in place of seconds, and then calls `look`."""

    def __init__(self, publisher, events, every, look):
        super().__init__(events)
        self.publisher, self.every, self.look, self.due = publisher, every, look, every

    def read(self, count):
        wait([write.outcome] if (write := self.publisher._writes.under_way) else [])
        if self.offset >= self.due:
            self.due += self.every
            self.look(self.offset)
            self.publisher._schedule._snapshot_at = 0.0
            if self.due // self.every % 30 == 0:  # as with the default intervals
                self.publisher._schedule._checkpoint_at = 0.0
        return super().read(count)


def follow(loop, events, folder, every, look=lambda read: None):
    """Goes on from the store's checkpoint with these events, as `learn` would."""
    publisher = Publisher(StoreSettings(url=str(folder), every_seconds=1e6, checkpoint_seconds=1e6), loop.trainer)
    source = _Watched(publisher, events, every, look)
    loop.run(source, source.stopping, publisher)
    return loop


def served(folder):
    return Store(str(folder)).catalog().served()


def served_over_truth(folder, events):
    """Of a market's events."""
    return float(load_scorer(Store(str(folder)))[0].score(events).ctr.mean() / events.logged_ctr.mean())


@dataclass
class Incident:
    named_after: float | None  # expected clicks, from the start of the fault
    warnings: list[str]
    served_during: list[float]  # over the truth, every 20 expected clicks
    served_after: list[float]
    held_from_before: bool  # whether the model that is served at the fault's end has learned none of it
    released_after: float | None  # expected clicks, from the end of the fault


class Site:
    """A market, and a store whose model has learned a thousand of its clicks. Its ads outlast the incident."""

    def __init__(self, folder, rate, seed=0):
        self._folder, market = Path(folder), DriftingMarket(rate, seed, ad_every=round(1000 / rate))
        self._before = round(AGE_CLICKS / rate)
        follow(default_loop(), market.draw(self._before), self._folder / "sound", round(10 * SNAPSHOT_CLICKS / rate))
        self._coming = market.draw(round(2 * (FAULT_CLICKS + AFTER_CLICKS) / rate))
        self._expected = np.cumsum(self._coming.logged_ctr, dtype=float)
        self._seed = seed

    def meet(self, factor):
        """Multiplies the clicks by `factor` for 300 expected ones, after 100 that are sound."""
        folder = shutil.copytree(self._folder / "sound", self._folder / f"times {factor}")
        start, end, last = np.searchsorted(self._expected, np.cumsum([100, FAULT_CLICKS, AFTER_CLICKS])).tolist()
        events = self._coming[np.arange(last)]
        events.labels[start:end] = with_clicks_times(events[start:end], factor, self._seed).labels
        looks = []

        def look(read):
            looks.append(
                (
                    read,
                    served(folder).events - self._before,
                    served_over_truth(folder, events[read - 2000 : read] if read > 2000 else events[:2000]),
                )
            )

        loop = follow(
            default_loop(), events, folder, last * SNAPSHOT_CLICKS // (100 + FAULT_CLICKS + AFTER_CLICKS), look
        )
        raised = loop.trainer.guard.watch.warnings.raised
        named = [each.events - self._before for each in raised if each.kind == "rate_shift"]
        during, after = (
            [each for each in looks if first < each[0] <= until] for first, until in ((start, end), (end, last))
        )
        released = [read for read, learned, _ in after if learned > during[-1][1]]
        return Incident(
            named_after=self._expected[named[0] - 1] - self._expected[start] if named else None,
            warnings=[each.kind for each in raised],
            served_during=[ratio for *_, ratio in during],
            served_after=[ratio for *_, ratio in after],
            held_from_before=during[-1][1] <= start,
            released_after=self._expected[released[0] - 1] - self._expected[end] if released else None,
        )
