"""Stores with conversions that release 5bb2284 left in mid-stream. Mend the code, and never the fixtures."""

import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.fixtures import make_conversion_stores
from tests.fixtures.make_conversion_stores import (
    CVR,
    IMPRESSIONS,
    configure,
    deliver,
    deliveries,
    scores,
    store_of,
    traffic,
)
from tests.support.commands import call
from tests.support.processes import run
from tests.system.test_stored_stream import adopt_topics

FIXTURES = Path(make_conversion_stores.__file__).with_name("conversions_format_2")
JOINED, IN_2100 = ["joined", "deltas", "two_ranks", "named_models"], ["just_in_2100", "long_in_2100"]


def unpack(fixture, folder):
    shutil.unpack_archive(FIXTURES / f"{fixture}.tar.xz", folder)
    return json.loads((folder / "snapshots" / "expected.json").read_text())


def near(expected):
    return {output: pytest.approx(values, abs=1e-5) for output, values in expected.items()}


def assert_has_learned_it_all(folder, stopped, name="main", strays=0, due=math.inf):
    """What the earlier release had already given up on stays lost. A conversion after `due` may still be to come."""
    status, events = store_of(folder, name).read_status(), traffic()
    assert status.events == status.totals.scored.events == IMPRESSIONS + strays
    assert status.totals.scored.clicks == sum(event["click"] for event in events)
    outcomes, lost = status.totals.conversions.outcomes, stopped["outcomes"]["unmatched"] + stopped["outcomes"]["late"]
    times = np.array([event["converted_at"] for event in events if "converted_at" in event])
    assert (times <= due).sum() <= outcomes["matched"] + outcomes["early"] + lost <= len(times)
    assert outcomes["unmatched"] + outcomes["late"] <= lost
    cvr = np.reshape(scores(folder, "--name", name)["cvr"], (len(CVR), -1)).mean(axis=1)
    assert cvr == pytest.approx(list(CVR.values()), rel=0.15)


@pytest.fixture(scope="module")
def topics(apache_broker):
    """Their names, by whether they are those of the join."""
    names = {}
    for joined in (True, False):
        for number, delivery in enumerate(deliveries(joined=joined)):
            deliver(apache_broker, delivery, is_first=not number)
            names.setdefault(joined, list(delivery))
    return names


@pytest.mark.parametrize("fixture", ["file", *JOINED, *IN_2100])
def test_each_snapshot_scores_as_it_did(tmp_path, fixture):
    expected = unpack(fixture, configure(tmp_path))
    assert scores(tmp_path) == near(expected["served"])
    for name, stopped in expected["models"].items():
        assert stopped["waiting_clicks"] > 100 and stopped["outcomes"]["matched"] > 200
        for version, scored in stopped["scores"].items():
            assert scores(tmp_path, "--name", name, "--version", version) == near(scored)


def test_a_store_from_a_file_goes_on_with_the_next_file(tmp_path):
    stopped = unpack("file", configure(tmp_path))["models"]["main"]
    call(tmp_path, "train", "rest.csv", "--resume", "--save")
    assert_has_learned_it_all(tmp_path, stopped, due=traffic()[-50]["ts"])  # the last batch begins there


@pytest.mark.parametrize("fixture", [*JOINED, *IN_2100])
def test_a_store_from_kafka_goes_on_with_the_topics(tmp_path, apache_broker, topics, fixture):
    joined = fixture in JOINED
    expected = unpack(fixture, configure(tmp_path, apache_broker, joined=joined))
    for name, stopped in expected["models"].items():
        assert fixture in (*IN_2100, "deltas") or (stopped["waiting_in_the_join"] and stopped["waiting_conversions"])
        adopt_topics(Path(store_of(tmp_path, name).url), apache_broker, topics[joined])
        learn = (
            "learn",
            "--stop-at-end",
            "--name",
            name,
            "--config",
            "wide.toml" if name == "wide" else "onnstream.toml",
        )
        if fixture == "two_ranks":
            run(tmp_path, *learn, env=os.environ | {"ONNSTREAM_LEARN__DEVICES": "2"})
        else:
            call(tmp_path, *learn)
        assert_has_learned_it_all(tmp_path, stopped, name, strays=not joined)
    assert scores(tmp_path) == scores(tmp_path, "--name", name)  # the promoted model is still in service
