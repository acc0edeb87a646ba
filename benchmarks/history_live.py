"""Served against progressive logloss, by the wall clock: Apache Kafka, `learn` and `serve` with default settings."""

import argparse
import heapq
import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from sklearn.metrics import log_loss

from benchmarks.measuring import print_table
from onnstream.stream.simulator import Simulator
from onnstream.stream.store.settings import MAIN, url_of_model
from onnstream.stream.store.store import Store
from tests.support.brokers import apache_kafka
from tests.support.processes import running, wait_for, write_config
from tests.support.servers import serving

RATE, TICK_SECONDS, BACKLOG = 500, 0.1, 300_000
ENTRIES = {MAIN: ["ad", ["user", "ad"]], "plain": []}  # by the model's name


class AdServer:
    """Sends impressions, and with a window their clicks a few seconds later."""

    def __init__(self, broker, producer, window):
        self._producer, self._window, self._random = producer, window, np.random.default_rng(0)
        self.topic, self.clicks_topic = broker.new_topic(3), broker.new_topic()
        self._clicks_to_come, self.sent = [], 0

    def send(self, events, now):
        for event in events:
            event["impression_id"] = self.sent = self.sent + 1
            if self._window and event.pop("click"):
                delay = min(self._random.exponential(3), self._window - 1)
                heapq.heappush(self._clicks_to_come, (event["ts"] + delay, self.sent))
        self._producer.send(self.topic, json.dumps(events).encode())
        while self._clicks_to_come and self._clicks_to_come[0][0] <= now:
            self._send_click(*heapq.heappop(self._clicks_to_come))

    def close_windows(self, at):
        if self._window:
            self.send([], np.inf)
            self._send_click(at, f"the end at {at}")

    def _send_click(self, at, impression):
        self._producer.send(self.clicks_topic, json.dumps({"impression_id": impression, "ts": at}).encode())


def rows_of_a_run(broker, window, seconds):
    simulator, served, labels = Simulator(fatigue=True), {name: [] for name in ENTRIES}, []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ads, url = AdServer(broker, stack.enter_context(broker.producer()), window), str(folder / "snapshots")
        sections = {"kafka": {"bootstrap_servers": broker.address, "topic": ads.topic}, "store": {"url": url}}
        sections |= {"join": {"clicks_topic": ads.clicks_topic, "window_seconds": window}} if window else {}

        def sums_once_all_is_learned(name):
            store = Store(url_of_model(url, name))
            return wait_for(lambda: (own := store.read_status()) and own.events == ads.sent and own, 300).totals.scored

        start = time.time() - BACKLOG / RATE - window - 2
        for first in range(0, BACKLOG, 100):
            events = [event | {"ts": start + at / RATE} for at, event in enumerate(simulator.draw(100)[0], first)]
            ads.send(events, events[-1]["ts"])
        ads.close_windows(time.time())
        for name, entries in ENTRIES.items():
            (folder / name).mkdir()
            features = Simulator.features.model_dump(exclude_defaults=True) | {"time": "ts", "history": entries}
            write_config(folder / name, features=features, learn={"metrics_port": 0}, **sections)
            stack.enter_context(running(folder / name, "learn", "--name", name))
        before = {name: sums_once_all_is_learned(name) for name in ENTRIES}
        server = stack.enter_context(serving(folder, {"models": list(ENTRIES)}, **sections))
        wait_for(lambda: all(server.get(f"/model?name={name}").json().get("events") == ads.sent for name in ENTRIES))

        started = time.time()
        for tick in range(round(seconds / TICK_SECONDS)):
            time.sleep(max(0, started + tick * TICK_SECONDS - time.time()))
            events, now = simulator.draw(round(RATE * TICK_SECONDS))[0], time.time()
            labels += [event["click"] for event in events]
            for name, scores in served.items():
                scores += server.predict(candidates=events, name=name)["ctr"]
            ads.send([event | {"ts": now} for event in events], now)
        ads.close_windows(time.time() + window + 1)
        for name, scores in served.items():
            after = sums_once_all_is_learned(name)
            progressive, logloss = (after.loss - before[name].loss) / len(labels), log_loss(labels, scores)
            figures = f"{logloss:.4f}", f"{progressive:.4f}", f"{sum(scores) / sum(labels):.2f}"
            yield f"{window} s" if window else "none", "two entries" if ENTRIES[name] else "none", *figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--windows", type=int, nargs="+", default=[0, 30], help="of the join; 0 is none")
    options = parser.parse_args()
    with apache_kafka() as broker:
        rows = [row for window in options.windows for row in rows_of_a_run(broker, window, options.seconds)]
    print_table(["join", "history", "served logloss", "progressive", "served over observed clicks"], rows)


if __name__ == "__main__":
    main()
