"""`train` learns each row once, and takes no file that is cut off."""

import gzip
import os
import shutil
import signal
import threading
import time
from contextlib import contextmanager
from unittest.mock import patch

import pyarrow.csv
import pytest

from onnstream.stream.store import steering
from onnstream.stream.store.store import Store
from onnstream.stream.trainer import Trainer
from tests.service.training.test_train import scores, split
from tests.support.commands import call, call_json, simulated_site


def learned(folder):
    return Store(str(folder / "snapshots")).catalog().checkpoints()[0].events


@contextmanager
def ctrl_c_after(events):
    step, is_sent = Trainer.step, []

    def step_and_interrupt(trainer, *arguments):
        step(trainer, *arguments)
        if trainer.events >= events and not is_sent:
            is_sent.append(True)
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.2)  # another thread sets the event

    with patch.object(Trainer, "step", step_and_interrupt):
        yield


@pytest.mark.parametrize(
    ("options", "stops", "events"),
    [
        ((), (700, 1900), 3000),
        (("--holdout", 0.2), (700,), 2400),
        (("--epochs", 3), (700, 4000, 8000), 9000),
        (("--epochs", 2, "--holdout", 0.2), (3000,), 4800),
    ],
)
@pytest.mark.slow
def test_a_run_that_is_stopped_and_resumed_ends_as_an_unbroken_one(tmp_path, options, stops, events):
    train = ("train", simulated_site(tmp_path), "--save", "--resume", *options)
    call(tmp_path, *train)
    unbroken = call(tmp_path, "predict", "clicks.csv").stdout
    shutil.rmtree(tmp_path / "snapshots")
    for stop in stops:
        with ctrl_c_after(stop):
            call(tmp_path, *train)
        assert stop <= learned(tmp_path) < events
    call(tmp_path, *train)
    assert learned(tmp_path) == events
    assert call(tmp_path, "predict", "clicks.csv").stdout.split() == unbroken.split()
    assert "nothing new" in call(tmp_path, *train).stdout
    assert learned(tmp_path) == events


def test_a_run_that_finds_nothing_new_says_so_and_still_saves(tmp_path):
    path = simulated_site(tmp_path, 1000)
    call(tmp_path, "train", path, "--save")
    (tmp_path / "copy.gz").write_bytes(gzip.compress(path.read_bytes()))
    done = call(tmp_path, "train", "copy.gz", "--save", "--resume", "--predictions", "out", "--report", "out.html")
    assert "Passed over 1,000 rows that were already learned. There was nothing new to learn." in done.stdout
    assert [each.events for each in Store(str(tmp_path / "snapshots")).catalog().checkpoints()] == [1000, 1000]
    assert (tmp_path / "out").read_text() == "label,ctr\n"


def test_a_run_that_finds_nothing_new_takes_up_an_accept(tmp_path):
    table = pyarrow.csv.read_csv(path := simulated_site(tmp_path))
    pyarrow.csv.write_csv(table.sort_by("click"), path)
    store = Store(str(tmp_path / "snapshots"))
    call(tmp_path, "train", path, "--save", status=1)
    assert store.read_status().warnings
    steering.accept(store, pytest.fail)
    call(tmp_path, "train", path, "--save", "--resume")
    assert (store.read_status().warnings, learned(tmp_path)) == ((), 3000)


def test_a_new_file_whose_rows_are_all_rejected_is_not_marked_as_read(tmp_path):
    split(simulated_site(tmp_path), 2000)
    call(tmp_path, "train", "head.csv", "--save")
    simulated_site(tmp_path, features={"logged_ctr": "p"})
    (tmp_path / "bad.jsonl").write_text('{"click": 1, "p": 7}\n')
    train = ("train", "head.csv", "bad.jsonl", "--save", "--resume")
    assert "all 1 rows were rejected" in call(tmp_path, *train, status=1).stderr
    simulated_site(tmp_path)
    assert call_json(tmp_path, *train)["events"] == 1


def test_only_a_run_that_saves_is_remembered_and_a_rewind_forgets_it(tmp_path):
    split(simulated_site(tmp_path), 2000)
    call(tmp_path, "train", "head.csv", "--save")
    for saving in ((), ("--save",)):
        result = call_json(tmp_path, "train", "clicks.csv", "--resume", "--predictions", "out", *saving)
        assert (result["events"], result["already_learned"], len(scores(tmp_path / "out")[0])) == (1000, 2000, 1000)
    call(tmp_path, "rewind", 1)
    assert call_json(tmp_path, "train", "clicks.csv", "--resume", "--save")["events"] == 1000
    assert learned(tmp_path) == 3000


def test_a_folder_that_gained_a_file_and_a_file_given_twice_are_learned_once(tmp_path):
    split(simulated_site(tmp_path), 2000)
    (tmp_path / "logs").mkdir()
    shutil.copy(tmp_path / "head.csv", tmp_path / "logs" / "b.csv")
    assert call_json(tmp_path, "train", "logs", "head.csv", "--save")["events"] == 2000
    shutil.copy(tmp_path / "tail.csv", tmp_path / "logs" / "a.csv")
    call(tmp_path, "train", "logs", "--save", "--resume")
    assert learned(tmp_path) == 3000


def test_held_out_rows_are_still_to_be_learned(tmp_path):
    path = simulated_site(tmp_path)
    call(tmp_path, "train", path, "--save", "--holdout", 0.2)
    assert call_json(tmp_path, "train", path, "--resume", "--holdout", 0.2)["measured_events"] == 600
    call(tmp_path, "train", path, "--save", "--resume")
    assert learned(tmp_path) == 3000
    assert call_json(tmp_path, "train", path, "--resume", "--holdout", 0.2)["measured_events"] == 0


@pytest.fixture
def cut_site(tmp_path):
    """With a cut that lies past the first block of rows."""
    packed = gzip.compress(simulated_site(tmp_path, 30_000).read_bytes(), 1)
    (tmp_path / "cut.gz").write_bytes(packed[: len(packed) * 9 // 10])
    return tmp_path


def test_a_file_that_is_cut_off_fails_and_leaves_nothing(cut_site):
    for command in (("train", "--save", "--predictions", "out"), ("compare", "--model", "onn")):
        done = call(cut_site, *command, "cut.gz", "--json", status=1)
        assert ("cut.gz is cut off" in done.stderr, done.stdout) == (True, "")
    assert not Store(str(cut_site / "snapshots")).catalog().manifests
    assert not (cut_site / "out").exists()
    assert not (cut_site / "compare.png").exists()


def test_a_pipe_that_is_cut_off_fails_too(cut_site):
    os.mkfifo(pipe := cut_site / "pipe")
    threading.Thread(target=pipe.write_bytes, args=((cut_site / "cut.gz").read_bytes(),), daemon=True).start()
    assert "pipe is cut off" in call(cut_site, "train", "pipe", "--save", status=1).stderr
    assert not Store(str(cut_site / "snapshots")).catalog().manifests


def test_a_file_that_is_cut_off_is_not_scored(cut_site):
    split(cut_site / "clicks.csv", 500)
    call(cut_site, "train", "head.csv", "--save")
    assert call(cut_site, "predict", "cut.gz", status=1).stdout == ""


def test_a_file_that_is_cut_off_is_not_sent(cut_site, kafka_broker):
    kafka = {"bootstrap_servers": kafka_broker.address, "topic": kafka_broker.new_topic()}
    simulated_site(cut_site, 10, kafka=kafka)
    assert "cut.gz is cut off" in call(cut_site, "produce", "cut.gz", status=1).stderr
    assert kafka_broker.records(kafka["topic"]) == []
