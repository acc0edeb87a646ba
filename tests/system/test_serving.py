"""`serve` on a store that the real commands have written."""

import csv

import numpy as np
import pyarrow.csv
import pytest

from onnstream.stream.simulator import Simulator
from tests.support.commands import call, simulated_site
from tests.support.processes import run, wait_for, write_config
from tests.support.servers import serving


def assert_events_reach_a_served_score(folder, broker):
    """Each command is a process of its own, and every setting but the addresses is the default."""
    simulator = Simulator()
    pyarrow.csv.write_csv(simulator.draw_table(5000)[0], folder / "clicks.csv")
    sections = {
        "features": Simulator.features.model_dump(exclude_defaults=True),
        "kafka": {"bootstrap_servers": broker.address, "topic": broker.new_topic()},
        "learn": {"metrics_port": 0},
    }
    write_config(folder, **sections)
    run(folder, "produce", "clicks.csv")
    run(folder, "learn", "--stop-at-end")

    later, true_ctr = simulator.draw(1000)
    with serving(folder, **sections) as server:
        wait_for(lambda: server.answers("/readyz"))
        assert server.get("/model").json()["events"] == 5000
        ctr = server.predict(candidates=later)["ctr"]
    assert np.mean(ctr) == pytest.approx(np.mean(true_ctr), rel=0.15)
    assert np.corrcoef(ctr, true_ctr)[0, 1] > 0.5


@pytest.mark.quick
def test_events_go_through_kafka_to_a_served_score(tmp_path, kafka_broker):
    assert_events_reach_a_served_score(tmp_path, kafka_broker)


def test_server_agrees_with_predict_before_and_after_a_pin(tmp_path):
    clicks = simulated_site(tmp_path)
    call(tmp_path, "train", clicks, "--save")
    simulated_site(tmp_path, 2000)
    call(tmp_path, "train", clicks, "--save", "--resume")
    with clicks.open() as file:
        rows = list(csv.DictReader(file))

    def predicted(version):
        header, *lines = call(tmp_path, "predict", clicks, "--version", version).stdout.split()
        assert header == "ctr"
        return {"ctr": pytest.approx(list(map(float, lines)), abs=1e-5), "version": version}

    with serving(tmp_path) as server:
        server.wait_for_version(2)
        assert server.predict(candidates=rows) == predicted(2)
        assert server.metric("progressive_logloss") > 0
        call(tmp_path, "snapshots", "pin", 1)
        server.wait_for_version(1)
        assert server.predict(candidates=rows) == predicted(1)
