"""An operator's day with default settings, a real broker and real processes."""

import csv
import gzip
from itertools import islice

import numpy as np
import pyarrow.csv
import pytest

from onnstream.stream.simulator import Simulator
from onnstream.stream.store.store import Store
from tests.support.commands import call, call_json
from tests.support.forks import forked
from tests.support.logs import LOGS
from tests.support.processes import wait_for, write_config
from tests.support.servers import serving

RATE, SOUND, LOST = 0.002, 150_000, 150_000
SIMULATED = Simulator.features.model_dump(exclude_defaults=True)


def thinned_ebnerd():
    log, random = LOGS["ebnerd"], np.random.default_rng(0)
    with gzip.open(log.path, "rt") as file:
        rows = [
            {name: row[name] for name in ("label", *log.features.fields)}
            for row in islice(csv.DictReader(file), SOUND + LOST)
        ]
    share = RATE / np.mean([int(row["label"]) for row in rows[:SOUND]])
    return [row | {"label": int(row["label"] == "1" and random.random() < share)} for row in rows]


def in_arrays(events):
    return [events[start : start + 500] for start in range(0, len(events), 500)]


def status_shows(folder, learner, condition):
    def shown():
        assert learner.poll() is None, learner.log.read_text()
        return (status := Store(str(folder / "snapshots")).read_status()) and condition(status) and status

    return wait_for(shown, 300)


def test_a_real_log_with_rare_clicks_loses_them_and_keeps_its_price(apache_broker, tmp_path):
    rows, topic = thinned_ebnerd(), apache_broker.new_topic()
    sections = {
        "features": LOGS["ebnerd"].features.model_dump(exclude_defaults=True),
        "kafka": {"bootstrap_servers": apache_broker.address, "topic": topic},
        "learn": {"metrics_port": 0},
    }

    def price():
        version = Store(str(tmp_path / "snapshots")).catalog().served().version
        server.wait_for_version(version)
        return np.mean(server.predict(candidates=rows[SOUND - 50_000 : SOUND : 25])["ctr"])

    with serving(tmp_path, **sections) as server, forked(tmp_path, "learn") as learner:
        apache_broker.send(topic, in_arrays(rows[:SOUND]))
        status_shows(tmp_path, learner, lambda status: status.events == SOUND and status.snapshots.published_version)
        wait_for(lambda: Store(str(tmp_path / "snapshots")).catalog().served().events == SOUND)
        assert price() == pytest.approx(RATE, rel=0.25)

        apache_broker.send(topic, in_arrays([row | {"label": 0} for row in rows[SOUND:]]))
        status = status_shows(tmp_path, learner, lambda status: status.totals.scored.events == SOUND + LOST)
        assert (status.holds, [warning.kind for warning in status.warnings]) == (("breaker", "warning"), ["rate_shift"])
        assert price() == pytest.approx(RATE, rel=0.25)
        wait_for(lambda: server.get("/status/summary").json()["verdict"] == "Needs attention")


def test_a_flood_of_rejected_events_is_named_listed_and_holds_the_served_model(kafka_broker, tmp_path):
    events, topic = Simulator().draw(30_000)[0], kafka_broker.new_topic()
    sections = {"kafka": {"bootstrap_servers": kafka_broker.address, "topic": topic}, "learn": {"metrics_port": 0}}
    with serving(tmp_path, features=SIMULATED, **sections) as server:
        kafka_broker.send(topic, in_arrays(events[:10_000]))
        call(tmp_path, "learn", "--stop-at-end")
        spoilt = [
            event | {"price": "free"} if index % 10 else event for index, event in enumerate(events[10_000:20_000])
        ]
        kafka_broker.send(topic, in_arrays(spoilt))
        assert 'rejected, most often as bad_value in "price"' in call(tmp_path, "learn", "--stop-at-end").stderr
        assert [each["events"] for each in call_json(tmp_path, "snapshots", "list") if each["served"]] == [10_000]
        assert "9,000" in call(tmp_path, "rejected", "list").stdout
        wait_for(lambda: server.metric("progressive_warning", kind="rejected", field="price", output="ctr") == 1)
        page = server.get("/status/summary").json()
        assert (page["tone"], {"rejected", "warning_hold"} <= {each["kind"] for each in page["notices"]}) == (
            "bad",
            True,
        )

        kafka_broker.send(topic, in_arrays(events[20_000:]))
        call(tmp_path, "learn", "--stop-at-end")
        assert [each["events"] for each in call_json(tmp_path, "snapshots", "list") if each["served"]] == [21_000]


@pytest.mark.parametrize("fault", [{"site": None}, {"price": "free"}])
def test_a_new_learner_that_meets_a_fault_in_its_backlog_serves_a_model_from_before_it(kafka_broker, tmp_path, fault):
    events, topic = Simulator().draw(50_000)[0], kafka_broker.new_topic()
    kafka_broker.send(topic, in_arrays(events[:40_000] + [event | fault for event in events[40_000:]]))
    kafka = {"bootstrap_servers": kafka_broker.address, "topic": topic}
    write_config(tmp_path, features=SIMULATED, kafka=kafka, learn={"metrics_port": 0}, store={"every_seconds": 600})
    call(tmp_path, "learn", "--stop-at-end")
    store = Store(str(tmp_path / "snapshots"))
    assert "warning" in store.read_status().holds
    assert 15_000 < store.catalog().served().events <= 40_000


@pytest.mark.parametrize("kept", [0.25, 0.02])
def test_train_ends_with_status_1_under_a_hold_and_accept_serves_and_learns_it_all(tmp_path, kept):
    table, _ = Simulator().draw_table(30_000)
    clicks = table["click"].to_numpy() * (
        (np.arange(30_000) < 15_000) | (np.random.default_rng(0).random(30_000) < kept)
    )
    pyarrow.csv.write_csv(table.set_column(0, "click", pyarrow.array(clicks)), tmp_path / "log.csv")
    write_config(tmp_path, features=SIMULATED)

    def mean_score():
        return np.array(call(tmp_path, "predict", "log.csv").stdout.split()[1:], float).mean()

    assert "`onnstream accept`" in call(tmp_path, "train", "log.csv", "--save", status=1).stderr
    assert mean_score() == pytest.approx(clicks[:15_000].mean(), rel=0.25)
    assert "Published" in call(tmp_path, "accept").stdout
    call(tmp_path, "train", "log.csv", "--save", "--resume")
    assert [each["events"] for each in call_json(tmp_path, "snapshots", "list") if each["served"]] == [30_000]
    assert mean_score() < 0.4 * clicks[:15_000].mean()


@pytest.mark.parametrize(("label", "cause"), [(0, "no click"), (1, "only clicks")])
def test_train_ends_with_status_1_where_the_gate_holds_its_model(tmp_path, label, cause):
    table, _ = Simulator().draw_table(5000)
    pyarrow.csv.write_csv(table.set_column(0, "click", pyarrow.array([label] * 5000)), tmp_path / "log.csv")
    write_config(tmp_path, features=SIMULATED)
    error = call(tmp_path, "train", "log.csv", "--save", status=1).stderr
    assert cause in error and "`onnstream snapshots pin 1`" in error
    assert [each["served"] for each in call_json(tmp_path, "snapshots", "list")] == [False]
    call(tmp_path, "snapshots", "pin", "1")
    call(tmp_path, "predict", "log.csv")


def test_a_cut_file_saves_nothing_even_where_the_breaker_tripped_before_the_cut(tmp_path):
    table, _ = Simulator().draw_table(200_000)
    clicks = table["click"].to_numpy() * (np.arange(200_000) < 10_000)
    pyarrow.csv.write_csv(table.set_column(0, "click", pyarrow.array(clicks)), tmp_path / "log.csv")
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress((tmp_path / "log.csv").read_bytes(), 1)[:-5000])
    write_config(tmp_path, features=SIMULATED)
    assert "breaker is open" in call(tmp_path, "train", "log.csv.gz", "--save", status=1).stderr
    assert Store(str(tmp_path / "snapshots")).catalog().versions == []
