"""What `[features] history` gains on the public logs, and what it costs in time and memory."""

import argparse
import json
import tempfile
import threading
from contextlib import ExitStack
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import psutil

from benchmarks import serving_rig as rig
from benchmarks.accuracy import last_fifth
from benchmarks.measuring import Rate, hardware, print_table
from benchmarks.serving import in_turns, milliseconds
from benchmarks.vowpal import progressive_run
from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.state import State
from onnstream.stream.publishing.publisher import NoPublisher
from onnstream.stream.source import StillSource
from tests.support import fatigue
from tests.support.commands import call, call_json
from tests.support.logs import GUARD_LOGS
from tests.support.processes import write_config
from tests.support.proposals import proposed_history
from tests.support.servers import serving
from tests.support.streams import new_loop, real, run_loop

ENTRIES = {"ebnerd": ["article_id", ["user_id", "article_id"]], "flights": ["origin", "destination"]}
TIMED_LOGS = "ebnerd", "flights", "talkingdata", "airbnb", "obd", "avazu"
TIMES = {"talkingdata": {"time": "click_time"}, "avazu": {"time": "hour", "time_formats.hour": "%y%m%d%H"}}
VOWPAL_ARGUMENTS = "-q :: --ftrl --ftrl_alpha 0.05"  # the best of 8 settings on both logs
VOWPAL_BLOCK = 256


def features_of(name, entries):
    log = GUARD_LOGS[name]
    return log.features.model_dump(exclude_defaults=True) | TIMES.get(name, {"time": log.time}) | {"history": entries}


def losses(name, entries, seeds, **sections):
    found = []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            write_config(folder, features=features_of(name, entries), model={"seed": seed}, **sections)
            call(folder, "train", GUARD_LOGS[name].path, "--predictions", "scores.csv")
            found.append(last_fifth(*np.loadtxt(Path(folder, "scores.csv"), delimiter=",", skiprows=1).T)[0])
    return f"{np.mean(found):.5f} ({min(found):.5f} to {max(found):.5f})"


def with_inputs(name, window=0):
    """The log with each event's buckets, as the learner saw them."""
    seen, features = [], FeatureSettings(**features_of(name, ENTRIES[name]), label_delay_seconds=window)
    run_loop(new_loop(features, hook=lambda batch, _: seen.append(batch)), real(name))
    return Batch.concat(seen)


def accuracy(seeds):
    rows = []
    for name, window in (("ebnerd", 0), ("ebnerd", 600), ("flights", 0)):
        join = {"join": {"window_seconds": window}} if window else {}
        events = with_inputs(name, window)
        theirs, _ = last_fifth(events.labels, progressive_run(events, VOWPAL_ARGUMENTS, block=VOWPAL_BLOCK)[0])
        ours, entries = losses(name, ENTRIES[name], seeds, **join), f"`{json.dumps(ENTRIES[name])}`"
        rows.append([name, entries, f"{window + 10} s", ours, f"{theirs:.5f}"])
    print_table(["log", "entries", "delay", "logloss (range)", "Vowpal Wabbit, same buckets"], rows)


def proposals(seeds):
    rows = []
    for name in TIMED_LOGS:
        entries = proposed_history(name)
        given = [f"`{json.dumps(entries)}`", losses(name, entries, seeds)] if entries else ["none", ""]
        rows.append([name, losses(name, [], seeds), *given])
    print_table(["log", "without history (range)", "what `init` proposes", "with that (range)"], rows)


def rate_of_train(name, entries):
    with tempfile.TemporaryDirectory() as folder:
        write_config(folder, features=features_of(name, entries))
        return call_json(folder, "train", GUARD_LOGS[name].path)["events_per_second"]


def learning_costs(repeats=5):
    for name, entries in ENTRIES.items():
        _, *turns = ([rate_of_train(name, each) for each in ([], entries)] for _ in range(repeats + 1))
        plain, ours = (Rate(list(rates)) for rates in zip(*turns, strict=True))
        case = f"`train` on {name}, {len(GUARD_LOGS[name].features.fields)} fields: events a second"
        yield case, plain, ours, f"{plain.median / ours.median - 1:.0%}"


def serving_costs(seconds):
    """Every candidate's ad has counts, and a third of its pairs with the user have."""
    for contexts, own in ((26, 13), (12, 4), (11, 1)):
        context, candidate = rig.CONTEXT[:contexts], rig.CANDIDATE[:own]
        user, ad, users = context[0], candidate[0], [f"{number:08x}" for number in range(50)]
        rows = rig.labelled(rig.random_rows(context + candidate, 40_000))
        rows = [row | {user: name} for row, name in zip(rows, cycle(users))]
        queries = [
            {"features": row | {user: name}, "candidates": rig.random_rows(candidate, 500)}
            for row, name in zip(rig.random_rows(context, len(users)), users, strict=True)
        ]
        with ExitStack() as stack:
            calls = []
            for entries in ([], [ad, [user, ad]]):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                features = FeatureSettings(label="click", categorical=context + candidate, history=entries)
                events = Encoder(features).encode_records(rows).batch
                events = replace(events, times=fatigue.START + 0.3 * np.arange(len(rows)))
                run_loop(new_loop(features), events, folder / "snapshots")
                server = stack.enter_context(serving(folder, {"workers": 1}))
                server.wait_for_version(1)
                send, bodies = (
                    stack.enter_context(rig.caller(server.port)),
                    cycle(json.dumps(q).encode() for q in queries),
                )
                calls.append(lambda send=send, bodies=bodies: send(next(bodies)))
            plain, ours = map(milliseconds, in_turns(*calls, seconds))
        case = f"500 candidates over HTTP, {contexts} context and {own} candidate fields: median ms"
        yield case, f"{plain:.2f}", f"{ours:.2f}", f"{ours / plain - 1:.0%}"


def cost(seconds):
    print(hardware(), end="\n\n")
    print_table(["", "without history", "with two entries", "more time"], [*learning_costs(), *serving_costs(seconds)])


class NewPairs(StillSource):
    """Each event has a user of its own, and 10,000 come in a second."""

    def __init__(self):
        super().__init__(State())
        self._usual, self._random = fatigue.encoded(fatigue.tiring_events(4096, 1)[0]), np.random.default_rng(0)
        self.events = self.until = 0

    def read(self, count):
        if not (count := min(count, self.until - self.events)):
            return None
        batch = self._usual[self._random.integers(len(self._usual), size=count)]
        batch.keys[:, 0] = self._random.integers(2**64, size=count, dtype=np.uint64)
        self.events += count
        return replace(batch, times=fatigue.START + np.arange(self.events - count, self.events) / 10_000)


def memory(pairs):
    loop, source, rows, before = new_loop(fatigue.FEATURES), NewPairs(), [], None
    for tenth in (0, 1, 2, 4, 6, 8, 10):
        source.until = max(pairs * tenth // 10, 10_000)
        loop.run(source, threading.Event(), NoPublisher())
        status, used = loop.status().history, psutil.Process().memory_info().rss >> 20
        before = before or used
        rows.append([f"{each:,}" for each in (source.events, status.rows, status.evicted, used - before)])
    print_table(["pairs", "rows", "evicted", "MiB more than at first"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "proposals", "cost", "memory"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="for each shape of request")
    parser.add_argument("--pairs", type=int, default=10_000_000)
    options = parser.parse_args()
    {
        "accuracy": lambda: accuracy(options.seeds),
        "proposals": lambda: proposals(options.seeds),
        "cost": lambda: cost(options.seconds),
        "memory": lambda: memory(options.pairs),
    }[options.part]()


if __name__ == "__main__":
    main()
