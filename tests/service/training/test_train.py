import json

import numpy as np
import pyarrow.csv
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from onnstream.stream.simulator import Simulator
from onnstream.stream.store.store import Store
from tests.support.commands import call, call_json, simulated_site


def scores(path):
    assert path.read_text().startswith("label,ctr\n")
    return np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2).T


def split(path, at):
    header, *rows = path.read_text().splitlines(keepends=True)
    for name, part in (("head.csv", rows[:at]), ("tail.csv", rows[at:])):
        path.with_name(name).write_text("".join([header, *part]))


def test_metrics_are_those_of_the_predictions_file(tmp_path):
    simulated_site(tmp_path, 6000, {"logged_ctr": "p"})
    result = call_json(tmp_path, "train", "clicks.csv", "--predictions", "out.csv")
    labels, ctr = scores(tmp_path / "out.csv")
    rows = np.genfromtxt(tmp_path / "clicks.csv", delimiter=",", names=True, usecols=("p",))
    assert (result["events"], result["rejected"], len(labels)) == (6000, 0, 6000)
    assert result["events_per_second"] > 0
    assert result["logloss"] == pytest.approx(log_loss(labels, ctr), rel=1e-6)
    assert result["auc"] == pytest.approx(roc_auc_score(labels, ctr), abs=2e-3)
    assert result["pearson_r"] == pytest.approx(np.corrcoef(labels, ctr)[0, 1], rel=1e-5)
    assert result["rmse"] == pytest.approx(np.sqrt(np.mean((labels - ctr) ** 2)), rel=1e-6)
    assert result["calibration"] == pytest.approx(ctr.sum() / labels.sum(), rel=1e-6)
    assert result["logged_ctr"]["logloss"] == pytest.approx(log_loss(labels, rows["p"]), rel=1e-6)
    assert not (tmp_path / "snapshots").exists()


def test_shuffled_labels_leave_nothing_to_learn(tmp_path):
    path = simulated_site(tmp_path, 40_000, learn={"batch_size": 256})
    table = pyarrow.csv.read_csv(path)
    shuffled = np.random.default_rng(0).permutation(table["click"].to_numpy())
    pyarrow.csv.write_csv(table.drop_columns("click").append_column("click", [shuffled]), tmp_path / "shuffled.csv")
    assert call_json(tmp_path, "train", "shuffled.csv")["auc"] == pytest.approx(0.5, abs=0.02)
    assert call_json(tmp_path, "train", "clicks.csv")["auc"] > 0.6


def test_several_files_are_one_stream(tmp_path):
    split(simulated_site(tmp_path), 1234)
    whole, parts = call_json(tmp_path, "train", "clicks.csv"), call_json(tmp_path, "train", "head.csv", "tail.csv")
    assert (parts["events"], parts["logloss"]) == (3000, whole["logloss"])


def test_short_row_is_reported_once_and_the_rest_is_used(tmp_path):
    path = simulated_site(tmp_path, 500)
    path.write_text(path.read_text().rpartition(",")[0] + "\n")
    done = call(tmp_path, "train", path.name, "--json", "--epochs", 2)
    assert [json.loads(done.stdout)[key] for key in ("events", "rejected")] == [499, 1]
    assert done.stderr.count("clicks.csv, line 501") == 1


def test_undefined_metrics_are_null(tmp_path):
    simulated_site(tmp_path)
    (tmp_path / "one.jsonl").write_text('{"click": 0, "ad": 1}')
    result = call_json(tmp_path, "train", "one.jsonl")
    assert (result["events"], result["auc"], result["pearson_r"], result["calibration"]) == (1, None, None, None)
    assert "1 events" in call(tmp_path, "train", "one.jsonl", "--report", "one.html").stdout


def test_holdout_is_measured_and_never_learned(tmp_path):
    split(simulated_site(tmp_path), 2400)
    result = call_json(tmp_path, "train", "clicks.csv", "--holdout", 0.2, "--epochs", 2, "--save", "--predictions", "o")
    labels, ctr = scores(tmp_path / "o")
    assert (result["events"], result["measured_events"], len(ctr)) == (3000, 600, 3000)
    assert result["logloss"] == pytest.approx(log_loss(labels[2400:], ctr[2400:]), rel=1e-6)
    assert Store(str(tmp_path / "snapshots")).catalog().candidates()[0].events == 2 * 2400
    served = np.array(call(tmp_path, "predict", "tail.csv").stdout.split()[1:], float)
    np.testing.assert_allclose(served, ctr[2400:], atol=0.01)


def test_later_epochs_do_not_flatter_the_metrics(tmp_path):
    simulated_site(tmp_path, 1000)
    once, thrice = (call_json(tmp_path, "train", "clicks.csv", "--epochs", epochs) for epochs in (1, 3))
    assert thrice["logloss"] == once["logloss"]


def test_save_refuses_a_used_store_and_resume_goes_on_from_it(tmp_path):
    split(simulated_site(tmp_path, learn={"batch_size": 100}), 2000)
    call(tmp_path, "train", "clicks.csv", "--predictions", "whole.csv")
    call(tmp_path, "train", "head.csv", "--save")
    assert "--resume" in call(tmp_path, "train", "tail.csv", "--save", status=2).stderr
    call(tmp_path, "train", "tail.csv", "--resume")
    assert call_json(tmp_path, "train", "tail.csv", "--save", "--resume", "--predictions", "rest.csv")["events"] == 1000
    np.testing.assert_array_equal(scores(tmp_path / "rest.csv"), scores(tmp_path / "whole.csv")[:, 2000:])
    manifests = Store(str(tmp_path / "snapshots")).catalog().manifests.values()
    assert [manifest.events for manifest in manifests] == [2000, 3000]


def test_file_with_no_good_row_fails_and_saves_nothing(tmp_path):
    split(simulated_site(tmp_path), 0)
    assert "it has no rows" in call(tmp_path, "train", "head.csv", "--save", status=1).stderr
    assert not Store(str(tmp_path / "snapshots")).catalog().manifests


def test_saving_says_where_the_topic_goes_on(tmp_path):
    simulated_site(tmp_path, features={"time": "ts"})
    events = [{"click": click, "site": "a", "ts": "2025-03-01T10:00:00.250Z"} for click in (1, 0)]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, events)))
    assert "go on from 2025-03-01T10:00:00Z" in call(tmp_path, "train", "log.jsonl", "--save").stderr


def test_a_sorted_log_and_an_empty_field_are_named_in_the_output(tmp_path):
    table = pyarrow.csv.read_csv(path := simulated_site(tmp_path)).sort_by("click")
    pyarrow.csv.write_csv(table.drop_columns("ad").append_column("ad", pyarrow.nulls(len(table), "string")), path)
    result = call_json(tmp_path, "train", path)
    assert [(each["kind"], each["field"], each["value"]) for each in result["warnings"]] == [
        ("rate_shift", None, None),
        ("field_missing", "ad", None),
    ]
    assert (result["warnings"][1]["events"], result["skipped"]) == (3000, 0)
    assert 'WARNING field_missing: The field "ad"' in call(tmp_path, "train", path).stdout


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda event: {name: value for name, value in event.items() if value or name != "click"}, "defaults"),
        (lambda event: {name.upper(): value for name, value in event.items()} | {"click": event["click"]}, "no field"),
    ],
    ids=["zeros left out", "keys in upper case"],
)
def test_no_model_is_published_from_a_stream_that_cannot_be_what_was_meant(kafka_broker, tmp_path, spoil, reason):
    kafka = {"bootstrap_servers": kafka_broker.address, "topic": kafka_broker.new_topic()}
    simulated_site(tmp_path, 10, kafka=kafka, learn={"metrics_port": 0})
    kafka_broker.send(kafka["topic"], [spoil(event) for event in Simulator().draw(300)[0]])
    assert reason in call(tmp_path, "learn", "--stop-at-end").stderr
    assert not any(each["published"] for each in call_json(tmp_path, "snapshots", "list"))


def test_a_stored_model_keeps_its_settings_where_the_configuration_is_silent(tmp_path):
    path = simulated_site(tmp_path, 500, model={"preset": "small", "hidden": [8], "linear_rate": 0.5})
    call(tmp_path, "train", path, "--save")
    simulated_site(tmp_path, 1000, model={})
    split(path, 500)
    call(tmp_path, "train", "tail.csv", "--save", "--resume")
    new, old = Store(str(tmp_path / "snapshots")).catalog().checkpoints()
    assert (new.events, new.definition) == (1000, old.definition)
