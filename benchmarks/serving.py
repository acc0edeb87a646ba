"""Measures `serve` over HTTP: 26 context and 13 candidate fields, one worker on one thread.

Run all of it with `python -m benchmarks.serving`, or name parts, as in `python -m benchmarks.serving latency overload`.
"""

import argparse
import asyncio
import json
import re
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from itertools import islice, pairwise, product
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from kafka import KafkaProducer

from benchmarks import serving_rig as rig
from benchmarks.measuring import hardware
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.network.layout import bytes_per_id
from onnstream.model.settings import ModelSettings
from onnstream.service.http.answering import PREDICT
from onnstream.service.http.lineup import Lineup
from onnstream.service.http.settings import ServeSettings
from onnstream.stream.following.cache import private_cache
from onnstream.stream.following.mirror import SnapshotMirror
from onnstream.stream.kafka.embedded import embedded_broker
from onnstream.stream.status import Status
from onnstream.stream.store.roster import Roster
from onnstream.stream.store.settings import url_of_model
from onnstream.stream.store.store import Store
from onnstream.stream.store.watch import Watch
from tests.support.processes import run, running, wait_for, write_config
from tests.support.s3 import new_store, seaweed
from tests.support.s3_meter import dollars_a_month, metered
from tests.support.servers import serving

EVERY_SECONDS = 1


def milliseconds(seconds, percentile=50):
    return 1000 * float(np.percentile(seconds, percentile))


def ratio_row(name, ours, baseline_name, baseline, unit="ms"):
    return name, f"{ours:.2f} {unit}", f"{baseline_name}, {baseline:.2f} {unit}", f"{ours / baseline:.2f}"


def status_bytes(process, key):
    return int(re.search(rf"{key}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024


def dense_layers(preset, rows):
    """A function that times a preset's dense layers alone, in plain float32 torch."""
    model, fields = ModelSettings(preset=preset), len(rig.FEATURES.fields)
    sizes = [fields * model.embedding_dim + fields * (fields - 1) // 2, *model.hidden]
    hidden = [layer for shape in pairwise(sizes) for layer in (torch.nn.Linear(*shape), torch.nn.ReLU())]
    network, inputs = torch.nn.Sequential(*hidden, torch.nn.Linear(sizes[-1], 1)), torch.randn(rows, sizes[0])

    @torch.inference_mode()
    def call():
        started = time.perf_counter()
        network(inputs)
        return time.perf_counter() - started

    return call


def in_turns(first, second, seconds):
    """Times two functions in alternating runs, so that a change in the machine's pace falls on both."""
    times, end = ([], []), time.monotonic() + seconds
    while len(times[0]) < 50 or time.monotonic() < end:
        for call, kept in zip((first, second), times, strict=True):
            kept += [call() for _ in range(27)][2:]
    return times


def repeat(call, seconds):
    end = time.monotonic() + seconds
    return [call() for _ in iter(lambda: time.monotonic() < end, False)]


class Parts:
    """Each public method is one part, and yields rows of the table."""

    def __init__(self, folder, size, earlier):
        self._folder, self._size, self._earlier = folder, size, earlier
        self._table_mb = max(8, round(1024 * size))

    def latency(self):
        for name, snapshots, precision, counts in (
            ("", self._default, "float32", (500, 100)),
            (", `int8`", self._default, "int8", (500,)),
            (", `online`", self._online, "float32", (500,)),
            (", `online` in `int8`", self._online, "int8", (500,)),
        ):
            preset = "stream" if snapshots is self._default else "online"
            with self._serving(snapshots.store, precision=precision) as server, rig.caller(server.port) as call:
                for count in counts:
                    is_main = not name and count == 500
                    seconds = (10 if is_main else 2) * self._size
                    ours, dense = in_turns(self._request(call, count), dense_layers(preset, count), seconds)
                    case, median = f"{count} candidates{name}", milliseconds(ours)
                    yield ratio_row(f"{case}: median", median, "its dense layers", milliseconds(dense))
                    if is_main:
                        yield ratio_row(f"{case}: p99", milliseconds(ours, 99), "its median", median)

    def overhead(self):
        with (
            self._serving(self._default.store) as server,
            rig.empty_server(with_fastapi=True) as nothing,
            rig.caller(server.port) as call,
            rig.caller(server.port, "/predict/batch") as call_batch,
            rig.caller(nothing.port) as call_empty,
        ):
            ours, empty = in_turns(self._request(call, 1), self._request(call_empty, 1), 4 * self._size)
            yield ratio_row("1 candidate: median", milliseconds(ours), "an empty FastAPI route", milliseconds(empty))
            bodies = rig.request_bodies(1)
            batch = b'{"requests": [%s]}' % b",".join(islice(bodies, 100))
            together, alone = in_turns(lambda: call_batch(batch), self._request(call, 1), 3 * self._size)
        yield ratio_row("100 such requests in a batch", milliseconds(together), "one by one", 100 * milliseconds(alone))

    def auctions(self):
        """Processor time of all the server's processes, for 20 candidates with 12 context and 4 candidate fields."""
        bodies = rig.request_bodies(20, *rig.NARROW, count=1000)
        with self._serving(self._narrow.store) as server, rig.empty_server(with_fastapi=False) as nothing:

            def load(to, path, connections):
                before = rig.processor_seconds(to.process.pid)
                answered = rig.closed_load(to.port, path, bodies, connections, max(0.2, self._size / 2))
                return rig.processor_seconds(to.process.pid) - before, answered

            for path, connections in (("/predict", 32), ("/choose", 32), ("/predict", 4), ("/predict", 1)):
                _, *turns = ([load(to, path, connections) for to in (server, nothing)] for _ in range(6))
                ours, empty = (1e6 * seconds / answered for seconds, answered in np.sum(turns, axis=0))
                name = f"`{path}`, 20 candidates and 16 fields, {connections} at a time: processor time for each"
                yield ratio_row(name, ours, "uvicorn answering nothing", empty, "µs")

    def alone(self):
        """What one caller waits for those auctions. With `--earlier`, against that release too."""
        with ExitStack() as stack:
            call = stack.enter_context(rig.caller(stack.enter_context(self._serving(self._narrow.store)).port))
            ports = {"uvicorn answering nothing": stack.enter_context(rig.empty_server(with_fastapi=False)).port}
            if self._earlier:
                earlier = rig.other_release(self._earlier, self._narrow.store, tempfile.mkdtemp(dir=self._folder))
                ports["an earlier release"] = stack.enter_context(earlier)
            bodies = rig.request_bodies(20, *rig.NARROW, count=1000)
            for name, port in ports.items():
                other = self._sending(stack.enter_context(rig.caller(port)), bodies)
                ours, theirs = map(milliseconds, in_turns(self._sending(call, bodies), other, 3 * self._size))
                yield ratio_row("20 candidates and 16 fields, one caller: median", ours, name, theirs)
            times = repeat(self._sending(call, rig.request_bodies(500, *rig.NARROW)), 10 * self._size)
        yield ratio_row("500 candidates and 16 fields: p99", milliseconds(times, 99), "its median", milliseconds(times))

    def choosing(self):
        """With a seed and values, against /predict on the same candidates."""
        with self._serving(self._default.store) as server:
            for count, requests in ((20, None), (500, None), (20, 100), (500, 10)):
                suffix, name = ("/batch", f", {requests} in a batch") if requests else ("", "")
                with (
                    rig.caller(server.port, f"/choose{suffix}") as choose,
                    rig.caller(server.port, f"/predict{suffix}") as predict,
                ):
                    to_predict, to_choose = rig.choice_bodies(count, requests)
                    calls = self._sending(choose, to_choose), self._sending(predict, to_predict)
                    ours, plain = map(milliseconds, in_turns(*calls, 3 * self._size))
                yield ratio_row(f"`/choose`, {count} candidates{name}: median", ours, "`/predict`", plain)

    def vowpal(self):
        """Its daemon with all pairs of fields, which is sent each candidate as a whole line."""
        lines = rig.vowpal_lines(500)
        with self._serving(self._default.store) as server, rig.caller(server.port) as call, rig.vowpal_daemon() as ask:
            ours, theirs = in_turns(self._request(call, 500), lambda: ask(next(lines)), 3 * self._size)
        yield ratio_row(
            "500 candidates: median", milliseconds(ours), "Vowpal Wabbit's daemon, `-q ::`", milliseconds(theirs)
        )

    def conversions(self):
        converting = rig.Snapshots(self._folder / "converting", "stream", self._events, with_conversions=True)
        with (
            self._serving(self._default.store) as plain,
            self._serving(converting.store) as server,
            rig.caller(plain.port) as call_plain,
            rig.caller(server.port) as call,
        ):
            for count in (500, 1):
                ours, without = in_turns(self._request(call, count), self._request(call_plain, count), 3 * self._size)
                name = f"{count} candidate{'s' * (count > 1)} with `cvr`: median"
                yield ratio_row(name, milliseconds(ours), "without", milliseconds(without))

    def lists(self):
        """On 39 fields and one list."""
        features = rig.FEATURES.model_copy(update={"multi_valued": ("list",)})
        snapshots = rig.Snapshots(self._folder / "lists", "stream", self._events, features)
        with self._serving(snapshots.store) as server, rig.caller(server.port) as call:
            candidates = rig.random_rows(rig.CANDIDATE[:1], 5000)
            long, short = (
                json.dumps({"features": {"list": [*range(n)]}, "candidates": candidates}).encode() for n in (1000, 1)
            )
            times = map(milliseconds, in_turns(lambda: call(long), lambda: call(short), 0))
            yield ratio_row("5,000 candidates that share 1,000 values", next(times), "one value", next(times))
            (worker,) = server.workers()
            before = worker.memory_info().rss
            seconds, name = max((call(body), name) for name, body in rig.costly_requests())
            peak = status_bytes(worker, "VmHWM")
        yield (
            f"The costliest request that was found: {name}",
            f"{seconds:.2f} s, {(peak - before) / 1e6:.0f} MB",
            "",
            "",
        )

    def promotions(self):
        url = str(self._folder / "promoted")
        for name in ("main", "other"):
            rig.Snapshots(url_of_model(url, name), "stream", self._events)
        (roster := Roster(url)).add("other")
        quiet, busy, delays = [], [], []
        with self._serving(Store(url)) as server, rig.caller(server.port) as call:
            request = self._request(call, 500)
            for name in ("other", "main") * 2:
                quiet += repeat(request, 2)
                roster.put_in_service(name)
                started = time.monotonic()
                while server.predict()["name"] != name:
                    busy += repeat(request, 0.2)
                delays.append(time.monotonic() - started)
                busy += repeat(request, 2 - delays[-1])
        name = f"500 candidates in the 2 s after each of 4 promotions, which took up to {max(delays):.1f} s: p99"
        yield ratio_row(name, milliseconds(busy, 99), "with none", milliseconds(quiet, 99))

    def reloads(self):
        def publish_each_second(done):
            while not done.wait(1):
                self._default.publish()

        quiet, busy = [], []
        with self._serving(self._default.store) as server, rig.caller(server.port) as call:
            request = self._request(call, 500)
            for _ in range(2):
                quiet += repeat(request, 8 * self._size)
                publisher = threading.Thread(target=publish_each_second, args=(done := threading.Event(),))
                publisher.start()
                try:
                    busy += repeat(request, 1.5 + 9 * self._size)
                finally:
                    done.set()
                    publisher.join()
            reloads = server.metric("model_reloads_total") - 1
        name = f"500 candidates, {reloads:.0f} snapshots a second apart, no request failed: p99"
        yield ratio_row(name, milliseconds(busy, 99), "with none", milliseconds(quiet, 99))

    def memory(self):
        """The server's own mirror and reloader, driven from here: a server looks at its store too seldom for this."""
        count, body, resident = max(10, round(300 * self._size)), next(rig.request_bodies(10)), []
        with private_cache() as cache:
            mirror = SnapshotMirror(Watch(Store(self._default.store.url)), cache)
            lineup = Lineup(ServeSettings(), LimitSettings(), [cache], [False], 0)
            for _ in range(count):
                version = self._default.publish().version
                mirror.refresh()
                lineup.refresh()
                assert json.loads(PREDICT.answer(lineup, body))["version"] == version
                resident.append(psutil.Process().memory_info().rss / 1e6)
        name = f"Peak memory in the last tenth of {count:,} reloads"
        yield ratio_row(name, max(resident[-count // 10 :]), "in the first", max(resident[: count // 10]), "MB")

    def overload(self):
        with self._serving(self._default.store) as server, rig.caller(server.port) as call:
            request = self._request(call, 500)
            quiet = repeat(request, 1 + 2 * self._size)
            rate, seconds = 3 / np.median(quiet), 2 + 8 * self._size
            results = asyncio.run(rig.open_load(server.port, rig.request_bodies(500), rate, seconds))
            after = [request() for _ in range(10)]
        assert (statuses := {status for status, _ in results}) == {200, 429}, statuses
        for status, outcome in ((200, "accepted"), (429, "refused")):
            times = [seconds for code, seconds in results if code == status]
            name = f"Three times the sustainable load, {len(times) / len(results):.0%} {outcome}: p99"
            yield ratio_row(name, milliseconds(times, 99), "`queue_ms`", 100)
        yield ratio_row("The next ten requests: median", milliseconds(after), "before", milliseconds(quiet))

    def starting(self):
        """Private memory is Linux's RssAnon: all that no file backs. Snapshots and libraries are mapped, and shared."""
        with self._serving(self._narrow.store):  # fills the cache of kernels
            pass
        for snapshots, shared, own in ((self._narrow, *rig.NARROW), (self._default, rig.CONTEXT, rig.CANDIDATE)):
            name, started = f"{len(shared) + len(own)} fields", time.monotonic()
            with self._serving(snapshots.store) as server:
                seconds = time.monotonic() - started
                for count, row in product((20, 500), rig.random_rows(shared, 25)):
                    server.predict(features=row, candidates=rig.random_rows(own, count))
                (worker,) = server.workers()
                private, resident = (status_bytes(worker, key) / 1e6 for key in ("RssAnon", "VmRSS"))
            yield f"From the start to `/readyz`, {name}", f"{seconds:.1f} s", "", ""
            name = f"A worker's private memory after 20 and 500 candidates, {name}"
            yield name, f"{private:.0f} MB", f"with the files that it maps, {resident:.0f} MB", ""

    def workers(self):
        """The table is shared by both, so all that the second adds is what it alone holds."""
        with self._serving(self._large_store, workers=2) as server:
            for _, body in zip(range(100), rig.request_bodies(500), strict=False):
                server.post("/predict", content=body).raise_for_status()
            private = max(worker.memory_full_info().uss for worker in server.workers()) / 1e6
        name = f"Private memory of a second worker, {self._table_mb:,} MiB table"
        yield name, f"{private:.0f} MB", "", ""

    def freshness(self):
        store, folder, delays = self._large_store, self._folder / "large", []
        with embedded_broker() as address, closing(KafkaProducer(bootstrap_servers=address)) as producer:

            def seconds_until_served():
                (event,) = rig.labelled(rig.random_rows(rig.FEATURES.fields, 1))
                before, started = server.predict(features=event)["ctr"], time.monotonic()
                producer.send("events", json.dumps(event).encode()).get(60)
                wait_for(lambda: server.predict(features=event)["ctr"] != before)
                return time.monotonic() - started

            self._configure_large(folder, kafka={"bootstrap_servers": address, "start": "earliest"})
            with self._serving(store) as server, running(folder, "learn"):
                seconds_until_served()  # this one waits for the learner to start
                for pause in np.linspace(0, EVERY_SECONDS, 6):
                    time.sleep(pause)
                    delays.append(seconds_until_served())
        name = f"From the topic to a changed prediction, {self._table_mb:,} MiB table: slowest of {len(delays)}"
        yield name, f"{max(delays):.1f} s", f"`every_seconds`, {EVERY_SECONDS} s", ""

    def s3(self):
        """An idle server's requests, counted on their way to SeaweedFS. Needs `weed` on the path."""
        (folder := self._folder / "s3").mkdir()
        seconds, delays = 120 * self._size, []
        with seaweed(folder) as endpoint, metered(endpoint) as meter, pytest.MonkeyPatch.context() as environment:
            snapshots = rig.Snapshots(new_store(endpoint, environment), "stream", max(100, round(1000 * self._size)))
            snapshots.store.write_status(Status(time.time()))
            environment.setenv("AWS_ENDPOINT_URL", meter.endpoint)
            with self._serving(snapshots.store) as server:
                meter.requests.clear()
                time.sleep(seconds)
                idle = meter.requests.copy()
                for pause in np.linspace(0, 1, 10):
                    time.sleep(pause)
                    version, started = snapshots.publish().version, time.monotonic()
                    server.wait_for_version(version)
                    delays.append(time.monotonic() - started)
        counts = ", ".join(f"{count} {kind}" for kind, count in sorted(idle.items()))
        name = f"An idle server's S3 requests at AWS's prices: {counts} in {seconds:.0f} s"
        yield name, f"${dollars_a_month(idle, seconds):.2f} a month", "", ""
        name = f"From a manifest on S3 to a served snapshot: slowest of {len(delays)}"
        yield name, f"{max(delays):.1f} s", "", ""

    @property
    def _events(self):
        return max(100, round(4000 * self._size))

    @cached_property
    def _default(self):
        return rig.Snapshots(self._folder / "default", "stream", self._events)

    @cached_property
    def _narrow(self):
        features = rig.FEATURES.model_copy(update={"categorical": sum(rig.NARROW, ())})
        return rig.Snapshots(self._folder / "narrow", "stream", self._events, features)

    @cached_property
    def _online(self):
        return rig.Snapshots(self._folder / "online", "online", self._events)

    @cached_property
    def _large_store(self):
        """With a checkpoint whose table is full."""
        (folder := self._folder / "large").mkdir()
        fields = rig.FEATURES.fields
        events = (self._table_mb << 20) // bytes_per_id(rig.FEATURES, ModelSettings()) // len(fields) - 1
        rows = rig.labelled(rig.rows_of(fields, np.arange(events)[:, None].repeat(len(fields), axis=1)))
        (folder / "events.jsonl").write_text("\n".join(map(json.dumps, rows)))
        self._configure_large(folder, kafka={})
        run(folder, "train", "events.jsonl", "--save")
        return Store(str(folder / "snapshots"))

    def _configure_large(self, folder, kafka):
        write_config(
            folder,
            features=rig.FEATURES.model_dump(exclude_defaults=True),
            table={"memory_mb": self._table_mb, "admit_after": 1},
            learn={"device": "cpu", "metrics_port": 0},
            store={"every_seconds": EVERY_SECONDS},
            kafka=kafka,
        )

    @contextmanager
    def _serving(self, store, workers=1, precision="float32"):
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        with serving(folder, {"workers": workers, "precision": precision}, store={"url": store.url}) as server:
            wait_for(lambda: server.answers("/readyz"))
            yield server

    def _request(self, call, candidates):
        return self._sending(call, rig.request_bodies(candidates))

    @staticmethod
    def _sending(call, bodies):
        return lambda: call(next(bodies))


def main():
    names = [name for name in vars(Parts) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--size", type=float, default=1.0, help="scales the tables, the reloads and the durations")
    parser.add_argument("--earlier", metavar="PROGRAM", help="the full path of another release's `onnstream`")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(names):
        parser.error(f"no such part: {', '.join(unknown)}")
    torch.set_num_threads(1)
    print(hardware(), end="\n\n")
    print("| measure | onnstream | against | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        parts = Parts(Path(folder), arguments.size, arguments.earlier)
        for name in arguments.parts or names:
            for row in getattr(parts, name)():
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
