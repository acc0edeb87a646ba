"""What the guard finds in the public logs, with and without faults put in, and what it costs."""

import argparse
import inspect
import logging
import tempfile
import threading
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from benchmarks.measuring import hardware, print_table
from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.learner import ModelLearner
from onnstream.model.settings import ModelSettings
from onnstream.stream.files.settings import FileSettings
from onnstream.stream.files.source import FileSource
from onnstream.stream.guard.guard import Guard
from onnstream.stream.history import History
from onnstream.stream.loop import Loop
from onnstream.stream.publishing.publisher import NoPublisher, Publisher
from onnstream.stream.settings import GuardSettings
from onnstream.stream.source import Source
from onnstream.stream.store.settings import StoreSettings
from onnstream.stream.store.store import Store
from tests.support import market
from tests.support.faults import KINDS, break_from, with_times
from tests.support.incidents import Incident, Site
from tests.support.logs import GUARD_LOGS, LOGS
from tests.support.streams import MemorySource, new_loop, real, run_loop

FAULT_AT, PATIENCE_CLICKS = 100_000, 3000
MARKETS, LEAP_SEEDS = 2, {0.0005: 2, 0.002: 4, 0.03: 10}


def default_loop(name: str, **options: object) -> Loop:
    return new_loop(GUARD_LOGS[name].features, model=ModelSettings(), **options)


class Watched:
    """A run that notes its scores, and how many events came while the served model was held."""

    def __init__(self, features: FeatureSettings) -> None:
        self.scores: list[np.ndarray] = []
        self.held = 0
        self.loop = new_loop(features, model=ModelSettings(), hook=self._note)

    def cells(self) -> list[str]:
        totals = self.loop.status().totals
        warnings = ", ".join(f"{count} `{kind}`" for kind, count in totals.warnings.items()) or "none"
        return [warnings, *(f"{count / totals.scored.events:.2%}" for count in (self.held, totals.skipped_events))]

    def _note(self, batch: Batch, ctr: np.ndarray) -> None:
        guard = self.loop.trainer.guard
        self.scores.append(ctr)
        self.held += len(batch) * (guard.breaker.is_open or (guard.hold.since, guard.doubted_since) != (None, None))


def last_fifth_logloss(name: str, *, is_guarded: bool) -> tuple[float, Watched]:
    run = Watched(GUARD_LOGS[name].features)
    run.loop.trainer.guard.is_watching = is_guarded
    run_loop(run.loop, real(name))
    labels = real(name).labels
    likelihoods = np.where(labels == 1, ctr := np.concatenate(run.scores).astype(float), 1 - ctr)
    return float(-np.log(likelihoods[len(labels) * 4 // 5 :]).mean()), run


def clean_logs() -> None:
    rows = []
    for name in GUARD_LOGS:
        (guarded, run), (unguarded, _) = (last_fifth_logloss(name, is_guarded=on) for on in (True, False))
        rows.append([name, *run.cells(), f"{guarded - unguarded:+.5f}"])
    for seed in range(MARKETS):
        run = Watched(market.FEATURES)
        source = market.GreedyBidder(market.DriftingMarket(0.0008, seed), run.loop.trainer.learner.score, 5_000_000)
        run.loop.run(source, source.stopping, NoPublisher())
        rows.append([f"a greedy market at {run.loop.status().totals.scored.observed_ctr:.2%}", *run.cells(), ""])
    headings = ["warnings", "events held", "skipped by the breaker", "logloss, less that with no guard"]
    print_table(["clean stream", *headings], rows)


def span(numbers: list[float | None], form: str) -> str:
    found = [number for number in numbers if number is not None]
    missed = f"; never in {len(numbers) - len(found)}" * (len(found) < len(numbers))
    return f"{min(found):{form}} to {max(found):{form}}{missed}" if found else "never"


def leaps() -> None:
    rows = []
    for rate, seeds in LEAP_SEEDS.items():
        incidents: dict[float, list[Incident]] = {0.25: [], 8: []}
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as folder:
                site = Site(folder, rate, seed)
                for factor, found in incidents.items():
                    found.append(site.meet(factor))
        for factor, found in incidents.items():
            cells = (
                span([each.named_after for each in found], ".0f"),
                span([ratio for each in found for ratio in each.served_during], ".2f"),
                span([ratio for each in found for ratio in each.served_after], ".2f"),
                span([each.released_after for each in found], ".0f"),
            )
            rows.append([f"{rate:.2%}", f"{factor:g}", str(seeds), *cells])
    headings = ["named after", "served over true, during", "and after", "hold ends after"]
    print_table(["click rate", "clicks times", "seeds", *headings], rows)


def clicks_until_named(name: str) -> list[str]:
    log, cells = with_times(real(name)), []
    rate = log.labels[:FAULT_AT].mean()
    with tempfile.TemporaryDirectory() as folder:
        run_loop(default_loop(name), log[:FAULT_AT], folder)
        store = Store(folder)
        for fault in KINDS:
            broken = break_from(FAULT_AT, FAULT_AT + int(PATIENCE_CLICKS / rate), log, LOGS[name].features, fault)
            loop = run_loop(default_loop(name), Batch.concat([log[:FAULT_AT], broken.events]), folder)
            store.remove_manifest(store.catalog().versions[-1])
            raised = loop.trainer.guard.watch.warnings.raised
            named = [each.events for each in raised if (each.kind, each.field) == (broken.kind, broken.field)]
            cells.append(f"{(named[0] - FAULT_AT) * rate:,.0f}" if named else "missed")
    return cells


def faults() -> None:
    names = ["criteo", "airbnb", "ebnerd", "flights"]
    print_table(["expected clicks until it is named", *names], zip(KINDS, *map(clicks_until_named, names), strict=True))


class Meter:
    """The processor time of some methods. A call from within another of them is not counted twice."""

    def __init__(self, patches: ExitStack, methods: Iterable[tuple[type, str]]) -> None:
        self.seconds, self._is_running = 0.0, False
        self._reading = min(timeit.repeat(time.thread_time, number=100, repeat=10)) / 100  # is no work of theirs
        for owner, name in methods:
            patches.enter_context(patch.object(owner, name, self._timed(getattr(owner, name))))

    def _timed(self, method):
        def run(*arguments, **options):
            if self._is_running:
                return method(*arguments, **options)
            self._is_running, started = True, time.thread_time()
            try:
                return method(*arguments, **options)
            finally:
                self.seconds += time.thread_time() - started - self._reading
                self._is_running = False

        return run


def cost_of(features: FeatureSettings, open_source: Callable[[], Source]) -> list[str]:
    """One run of the loop as `learn` has it, from reading to the last checkpoint: a pair would differ more by chance.

    With default settings only the guard asks for a scoring pass, so all of them are put down to it.
    """
    passes = [(ModelLearner, "score")]
    methods = [(Guard, name) for name, member in vars(Guard).items() if inspect.isfunction(member) and name[0] != "_"]
    with ExitStack() as held:
        scoring, guard = Meter(held, passes), Meter(held, methods + passes)
        loop, store = new_loop(features), StoreSettings(url=held.enter_context(tempfile.TemporaryDirectory()))
        publisher, started = Publisher(store, loop.trainer), time.process_time()
        loop.run(held.enter_context(closing(open_source())), threading.Event(), publisher)
        whole, events = time.process_time() - started, loop.status().totals.scored.events
    each = (f"{1e6 * seconds / events:.2f}" for seconds in (whole, guard.seconds, scoring.seconds))
    return [*each, f"{guard.seconds / whole:.1%}"]


def cost_on_a_log(name: str) -> list[str]:
    log = GUARD_LOGS[name]
    files = FileSettings(columns=log.columns) if log.columns else FileSettings()
    features = log.features.model_copy(update={"time": log.time})
    history = History.of(None, features.fields)
    return cost_of(features, lambda: FileSource([log.path], files, features, LimitSettings(), history=history))


def cost() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run_loop(default_loop("criteo"), real("criteo")[:15_000], folder)  # loads the kernels
    rows = [[name, *cost_on_a_log(name)] for name in ("criteo", "airbnb", "ebnerd")]
    rare = market.DriftingMarket(0.002).draw(500_000)
    rows.append(["a market at 0.2%, from memory", *cost_of(market.FEATURES, lambda: MemorySource(rare))])
    headings = ["the loop, µs an event", "of that the guard", "of that its scoring passes", "the guard's share"]
    print_table([hardware(), *headings], rows)


def peak_megabytes() -> float:
    """The most fields, lists of 5,000 values that never recur, a doubt that fills the breaker, and a checkpoint."""
    features = FeatureSettings(label="y", categorical=[f"f{n}" for n in range(255)], multi_valued=["list"])
    template, random = Encoder(features).encode_records([{"y": 0}] * 50).batch, np.random.default_rng(0)
    scores = type("Constant", (), {"ctr": np.full(50, 0.1, np.float32)})
    tracemalloc.start()
    guard = Guard(features, GuardSettings(), 20_000, lambda batch: np.full(len(batch), 0.1))
    for read in range(0, 70_000, 50):
        keys, bag_keys = (random.integers(2**64, size=size, dtype=np.uint64) for size in ((50, 256), 250_000))
        labels = (random.random(50) < 0.1 * (read < 65_000)).astype(np.float32)
        batch = replace(template, keys=keys, labels=labels, bag_keys=bag_keys, bag_sizes=template.bag_sizes * 5000)
        guard.admit(batch, scores, {})
        if read >= 65_000:
            guard.states()
    assert guard.breaker.trips
    return tracemalloc.get_traced_memory()[1] / 2**20


def memory() -> None:
    print_table(["the guard", ""], [["peak memory on the worst events", f"{peak_megabytes():.0f} MB"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = {"clean": clean_logs, "leaps": leaps, "faults": faults, "cost": cost, "memory": memory}
    parser.add_argument("table", choices=tables)
    logging.disable(logging.CRITICAL)
    tables[parser.parse_args().table]()


if __name__ == "__main__":
    main()
