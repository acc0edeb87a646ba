"""One model on several real processes, over Gloo."""

import gzip
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from onnstream.model.snapshot.sharing import share_of
from onnstream.model.state import ModelSnapshot
from onnstream.stream.simulator import Simulator
from onnstream.stream.store.parts import StoredParts
from onnstream.stream.store.store import Store
from tests.fixtures import make_store
from tests.model.events import MIXED, records
from tests.support import fatigue
from tests.support.commands import call
from tests.support.forks import forked, run_forked
from tests.support.logs import LOGS
from tests.support.processes import add_users_modules, free_port, has_ended, wait_for, write_config, write_events
from tests.support.servers import serving_here

ON_THE_CPU = {"device": "cpu", "precision": "float32", "threads": 1}


def with_ranks(count):
    return {"ONNSTREAM_LEARN__DEVICES": str(count)}


def scores_in(path):
    return np.loadtxt(path, delimiter=",", skiprows=1)[:, 1]


def whole_checkpoint(folder):
    """As one rank would hold it."""
    store = Store(str(folder / "snapshots"))
    manifest = store.catalog().checkpoints()[0]
    parts = share_of(ModelSnapshot(manifest.definition, StoredParts(store.url, manifest)), 0, 1).parts
    return {f"{part}/{name}": np.array(array) for part, arrays in parts.items() for name, array in arrays.items()}


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_score_criteo_as_one_does(tmp_path, ranks):
    log = LOGS["criteo"]
    with gzip.open(log.path, "rt") as file:
        (tmp_path / "log.tsv").write_text("".join(islice(file, 5000)))
    features = log.features.model_dump(exclude_defaults=True)
    write_config(tmp_path, features=features, files={"columns": log.columns}, learn=ON_THE_CPU)
    one = json.loads(call(tmp_path, "train", "log.tsv", "--predictions", "one.csv", "--json").stdout)
    printed = run_forked(tmp_path, "train", "log.tsv", "--predictions", "many.csv", "--json", **with_ranks(ranks))
    many = json.loads(printed[printed.index("{") :])
    np.testing.assert_allclose(scores_in(tmp_path / "many.csv"), scores_in(tmp_path / "one.csv"), atol=1e-3)
    assert many["logloss"] == pytest.approx(one["logloss"], abs=5e-4)


def test_ranks_keep_the_same_visitors_waiting_as_one_does(tmp_path):
    write_events(tmp_path / "log.jsonl", fatigue.sessions(14_000, 100))
    features = fatigue.FEATURES.model_dump(exclude_defaults=True) | {"label_delay_seconds": 20}
    for site in (sites := (tmp_path / "ranks", tmp_path / "alone")):
        site.mkdir()
        write_config(site, features=features, table={"memory_mb": 8, "history_mb": 8}, learn=ON_THE_CPU)
    add_users_modules(sites[0])
    run_forked(sites[0], "train", "../log.jsonl", "--save", **with_ranks(2))
    call(sites[1], "train", "../log.jsonl", "--save")
    shared, alone = map(whole_checkpoint, sites)
    assert (alone["learner/sightings"] & 0xFF).max() > 2
    np.testing.assert_array_equal(shared["rows/keys"], alone["rows/keys"])
    for name in ("learner/sightings", "learner/first_seen"):
        assert sorted(shared[name]) == sorted(alone[name])


def test_a_checkpoint_goes_from_two_ranks_to_three_and_to_one_with_conversions_and_an_added_field(tmp_path):
    events = [
        event | {"ts": 1.7e9 + n, "converted_at": 1.7e9 + n + 20 if n % 3 == 0 else None}
        for n, event in enumerate(records(3201))
    ]
    pieces = events[:1600], events[1600:3200], events[3200:]  # the last leaves two of three ranks with nothing
    sites = tmp_path / "ranks", tmp_path / "alone"
    for number, (piece, ranks) in enumerate(zip((*pieces, pieces[0][1:]), (2, 3, 3, 1), strict=True)):
        features = MIXED.model_dump(exclude_defaults=True) | {"time": "ts"}
        features["categorical"] += ("c",) * (number == 3)
        for site in sites:
            site.mkdir(exist_ok=True)
            write_events(site / "log.jsonl", piece)
            conversions = {"column": "converted_at", "window_seconds": 100}
            write_config(site, features=features, table={"memory_mb": 8}, learn=ON_THE_CPU, conversions=conversions)
        run_forked(sites[0], "train", "log.jsonl", "--save", "--resume", "--report", "report.html", **with_ranks(ranks))
        call(sites[1], "train", "log.jsonl", "--save", "--resume")
        (shared, alone), copies = map(whole_checkpoint, sites), ("learner/exact_weights", "rows/evidence")
        for name in alone.keys() - {"learner/sighting_places", "learner/sightings", "learner/first_seen", *copies}:
            np.testing.assert_allclose(shared[name], alone[name], atol=2e-3, rtol=1e-3, err_msg=f"{name} on {ranks}")
        assert sorted(shared["learner/sightings"]) == sorted(alone["learner/sightings"])
        if ranks == 3:
            printed = [
                np.loadtxt(call(site, "predict", "log.jsonl", "--spread").stdout.splitlines()[1:], delimiter=",")
                for site in sites
            ]
            np.testing.assert_allclose(*printed, atol=1e-3)
            with serving_here(sites[0] / "snapshots") as server:
                answer = server.predict(features=piece[0])
                assert [*answer["ctr"], *answer["cvr"]] == pytest.approx(np.atleast_2d(printed[0])[0, :2], abs=1e-6)


def test_two_launchers_resume_a_store_of_format_1_as_two_machines_would(tmp_path):
    shutil.copytree(Path(make_store.__file__).with_name("store_format_1"), tmp_path / "one/snapshots")
    write_events(tmp_path / "one/log.jsonl", make_store.records(1000, seed=1))
    write_config(tmp_path / "one", features=make_store.FEATURES.model_dump(exclude_defaults=True), learn=ON_THE_CPU)
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    train, port = ("train", "log.jsonl", "--resume", "--save", "--predictions", "scores.csv"), free_port()
    call(tmp_path / "one", *train)  # first, or all three would compile the same kernels
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    launchers = [
        subprocess.Popen(
            [*launch, f"--node-rank={node}", "--nproc-per-node=1", "-m", "onnstream", *train],
            cwd=tmp_path / "two",
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        for node in range(2)
    ]
    try:
        assert [launcher.wait(300) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    np.testing.assert_allclose(*(scores_in(tmp_path / name / "scores.csv") for name in ("one", "two")), atol=1e-4)
    assert "rows-1" in Store(str(tmp_path / "two/snapshots")).catalog().served().files


class Topic:
    """More IDs than two small tables hold."""

    EVENTS = 16_000

    def __init__(self, broker):
        self._broker, self._name = broker, broker.new_topic(partitions=2)
        events = [event | {"ts": 1.7e9 + n, "user": n // 2} for n, event in enumerate(Simulator().draw(self.EVENTS)[0])]
        broker.send(self._name, [events[start : start + 100] for start in range(0, self.EVENTS, 100)])

    def configure(self, folder, seconds, port=0):
        folder.mkdir(exist_ok=True)
        write_config(
            folder,
            features=Simulator.features.model_dump(exclude_defaults=True) | {"time": "ts"},
            table={"memory_mb": 1},
            learn=ON_THE_CPU | {"devices": 2, "batch_size": 64, "metrics_port": port, "rank_timeout_seconds": 8},
            kafka={"bootstrap_servers": self._broker.address, "topic": self._name},
            store={"every_seconds": seconds, "checkpoint_seconds": 2 * seconds},
        )
        return Store(str(folder / "snapshots"))


@pytest.fixture(scope="module")
def topic(kafka_broker):
    return Topic(kafka_broker)


def follower_of(leader):
    (follower,) = (
        child for child in psutil.Process(leader.pid).children() if "spawn_main" in " ".join(child.cmdline())
    )
    return follower


def wait_until_learned(store, leader, events):
    wait_for(lambda: leader.poll() is not None or ((status := store.read_status()) and status.events >= events), 300)
    assert leader.poll() is None, leader.log.read_text()


def test_either_rank_is_killed_or_hangs_and_the_run_ends_in_the_same_bits(topic, tmp_path):
    calm, troubled, port = tmp_path / "calm", tmp_path / "troubled", free_port()
    store = topic.configure(calm, 1, port)
    with forked(calm, "learn") as leader:
        wait_until_learned(store, leader, topic.EVENTS)
        metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        assert 'onnstream_learner_rank_waiting_seconds_total{rank="1"}' in metrics
        os.killpg(leader.pid, signal.SIGTERM)
        assert leader.wait(60) == 0
    status = store.read_status()
    assert status.table.evicted and status.table.ids > 1.8 * status.ranks[0].capacity
    assert store.catalog().checkpoints()[0].events == topic.EVENTS

    store = topic.configure(troubled, 0.05)
    moments = sorted(random.Random(0).sample(range(topic.EVENTS // 2), 3))
    for events, (rank, number) in zip(
        moments, [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP)], strict=True
    ):
        (troubled / "learn.log").unlink(missing_ok=True)
        (troubled / "snapshots/status.json").unlink(missing_ok=True)
        with forked(troubled, "learn") as leader:
            wait_until_learned(store, leader, events)
            follower = follower_of(leader)
            os.kill((follower if rank else leader).pid, number)
            assert leader.wait(60) != 0
            wait_for(lambda follower=follower: has_ended(follower), 60)
        assert f"rank {rank} has died or hangs" in leader.log.read_text()
    assert 0 < store.catalog().checkpoints()[0].events < topic.EVENTS
    run_forked(troubled, "learn", "--stop-at-end")
    np.testing.assert_equal(whole_checkpoint(troubled), whole_checkpoint(calm))


def test_batch_normalisation_is_refused_with_the_cause(tmp_path):
    write_events(tmp_path / "log.jsonl", records(10))
    write_config(
        tmp_path, features=MIXED.model_dump(exclude_defaults=True), model={"preset": "paper"}, learn=ON_THE_CPU
    )
    assert "whole batch in one place" in run_forked(tmp_path, "train", "log.jsonl", status=2, **with_ranks(2))
