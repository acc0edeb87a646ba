"""From a fault to a repaired model, with the commands that an operator uses."""

import re
import time
from dataclasses import replace

import numpy as np
import pytest

from onnstream.stream.simulator import Simulator
from onnstream.stream.status import spell_time
from onnstream.stream.store.loading import load_scorer
from onnstream.stream.store.store import Store
from tests.support.commands import call, call_json
from tests.support.processes import write_config
from tests.support.streams import new_loop, run_loop, simulated

START = 1_700_000_000


def at(event):
    return spell_time(START + event)


def timed(count):
    return replace(simulated(count), times=START + np.arange(count, dtype=float))


def mean_served(folder, events):
    return load_scorer(Store(str(folder / "snapshots")))[0].score(events).ctr.mean()


def test_two_spells_of_false_clicks_are_undone_by_one_rewind(tmp_path):
    sound, events, store = timed(60_000), timed(60_000), tmp_path / "snapshots"
    for spell in (slice(30_000, 38_000), slice(52_000, 60_000)):
        events.labels[spell] = np.maximum(events.labels[spell], np.random.default_rng(0).random(8000) < 0.3)
    for end in (10_000, 29_000, 31_000, None):
        run_loop(new_loop(), events[:end], store)
    assert mean_served(tmp_path, sound[-5000:]) > 2 * sound.labels.mean()
    listed = call_json(tmp_path, "snapshots", "list")
    assert [each["event_time"] for each in listed] == [at(9999), at(28_999), at(30_999), at(59_999)]
    assert [each["warnings"] for each in listed] == [[], [], [], ["rate_shift"]]
    assert listed[-1]["observed_ctr"] > 1.5 * listed[1]["observed_ctr"]
    assert listed[-1]["logloss"] > listed[1]["logloss"]
    assert "rate_shift" in call(tmp_path, "snapshots", "list").stdout

    call(tmp_path, "snapshots", "pin", 1)
    skips = ["--skip", at(30_000), at(38_000), "--skip", at(52_000), at(60_000)]
    told = call(tmp_path, "rewind", "--to", at(30_000), *skips).stdout
    assert "checkpoint 2" in told and "pinned to snapshot 1" in told
    status = run_loop(new_loop(), events, store).status()
    assert (status.totals.skipped_events, status.warnings, status.holds) == (16_000, (), ("pin",))
    call(tmp_path, "snapshots", "unpin")
    assert mean_served(tmp_path, sound[-5000:]) == pytest.approx(sound.labels[-5000:].mean(), rel=0.2)

    Store(str(store)).remove_manifest(5)  # the rewound copy of checkpoint 2, as pruning would in time
    assert "checkpoint 2" in call(tmp_path, "rewind", "--to", at(40_000)).stdout  # and not 3, which was undone
    assert "no checkpoint" in call(tmp_path, "rewind", "--to", at(5000), status=1).stderr
    for arguments in ([], [2, "--to", at(30_000)]):
        assert "either" in call(tmp_path, "rewind", *arguments, status=2).stderr


def test_the_runbooks_rehearsal_ends_in_a_sound_model(kafka_broker, tmp_path):
    write_config(
        tmp_path,
        features=Simulator.features.model_dump(exclude_defaults=True),
        table={"memory_mb": 64},
        learn={"metrics_port": 0},
        kafka={"bootstrap_servers": kafka_broker.address, "topic": kafka_broker.new_topic()},
    )
    simulate = ["simulate", "--rate", 100_000, "--events"]
    call(tmp_path, *simulate, 15_000)
    call(tmp_path, "learn", "--stop-at-end")
    time.sleep(1)  # messages give times in whole seconds
    call(tmp_path, *simulate, 33_000, "--fault", "half-clicks-lost", "--fault-after", 15_000)
    log = call(tmp_path, "learn", "--stop-at-end").stderr
    (began,) = re.findall(r"rate_shift: The same traffic clicks much less.* began at about (\S+)", log)
    probe = simulated(5000)
    assert Store(str(tmp_path / "snapshots")).catalog().served().events <= 30_000
    assert mean_served(tmp_path, probe) == pytest.approx(probe.labels.mean(), rel=0.2)

    call(tmp_path, "rewind", "--to", began, "--skip", began, time.time())
    assert "rate_shift" not in call(tmp_path, "learn", "--stop-at-end").stderr
    assert mean_served(tmp_path, probe) == pytest.approx(probe.labels.mean(), rel=0.2)
    assert "no change to accept" in call(tmp_path, "accept", status=1).stderr
