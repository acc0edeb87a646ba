"""What `train` and `accept` say and do while `cvr` is unfit or held."""

import csv
import math

import pytest

from onnstream.stream.simulator import Simulator
from onnstream.stream.store.store import Store
from tests.support.campaigns import DAY, HOUR, START, Campaign, clicks_on
from tests.support.commands import call, call_json
from tests.support.processes import write_config

SMALL = {"table": {"memory_mb": 16}, "learn": {"metrics_port": 0}}
CONVERSIONS = {"window_seconds": DAY, "table_mb": 16}


def write_log(folder, days=8, sound_days=99, then_one_in=math.inf):
    """After the sound days, the log has only so many of the conversions."""
    clicks = clicks_on([Campaign("shoes", 0.25, HOUR)], days, 600)
    with (folder / "log.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["ts", "site", "click", "converted_at"])
        for number, (click, converted_at) in enumerate(zip(*clicks, strict=True), 1):
            is_told = converted_at < START + sound_days * DAY or (converted_at > 0 and number % then_one_in == 0)
            told = converted_at if is_told else ""
            rows.writerows([[click["ts"], click["site"], 1, told], [click["ts"], click["site"], 0, ""]])
    (folder / "row.csv").write_text("site\n1\n")
    features = {"label": "click", "categorical": ["site"], "time": "ts"}
    write_config(folder, features=features, conversions=CONVERSIONS | {"column": "converted_at"}, **SMALL)


def served_cvr(folder):
    (row,) = csv.DictReader(call(folder, "predict", "row.csv").stdout.splitlines())
    return float(row["cvr"])


def test_an_unfit_cvr_is_a_note_in_each_output_and_no_failure(tmp_path):
    write_log(tmp_path, days=0.2)
    reason = call_json(tmp_path, "train", "log.csv")["conversions"]["unfit_because"]
    text = call(tmp_path, "train", "log.csv", "--save", "--report", "report.html").stdout
    note = f"cvr is not fit to bid on, and is served as null: {reason}."
    assert note in text and note in (tmp_path / "report.html").read_text()
    assert Store(str(tmp_path / "snapshots")).catalog().served()
    (row,) = csv.DictReader(call(tmp_path, "predict", "row.csv", "--spread").stdout.splitlines())
    assert [name for name, cell in row.items() if not cell] == ["cvr", "cvr_spread"]


def test_a_sound_cvr_gets_no_note(tmp_path):
    write_log(tmp_path)
    conversions = call_json(tmp_path, "train", "log.csv", "--save")["conversions"]
    assert (conversions["unfit_because"], conversions["held_by"]) == (None, [])
    assert "no change to accept" in call(tmp_path, "accept", status=1).stderr
    (row,) = csv.DictReader(call(tmp_path, "predict", "row.csv", "--spread").stdout.splitlines())
    assert list(row) == ["ctr", "cvr", "spread", "cvr_spread"]
    assert 0 < float(row["cvr_spread"]) < 1


@pytest.mark.parametrize(
    ("then_one_in", "cause", "accepted_cvr"),
    [(math.inf, "no conversion comes", 0.25), (5, "were expected", 0.05)],
    ids=["silent", "fallen"],
)
@pytest.mark.slow
def test_a_held_cvr_is_published_as_it_was_and_fails_the_run_until_it_is_accepted(
    tmp_path, then_one_in, cause, accepted_cvr
):
    write_log(tmp_path, days=10, sound_days=4, then_one_in=then_one_in)
    result = call_json(tmp_path, "train", "log.csv")
    assert result["conversions"]["held_by"] == ["conversion_shift"]
    assert [(each["kind"], each["output"]) for each in result["warnings"]] == [("conversion_shift", "cvr")]

    done = call(tmp_path, "train", "log.csv", "--save", "--report", "report.html", status=1)
    for text in (done.stdout, (tmp_path / "report.html").read_text()):
        assert text.count(cause) == text.count("cvr is held by conversion_shift") == 1
    assert Store(str(tmp_path / "snapshots")).catalog().served().events == result["events"]
    assert served_cvr(tmp_path) == pytest.approx(0.25, rel=0.25)
    for failed in (done, call(tmp_path, "train", "log.csv", "--save", "--resume", status=1)):
        error = failed.stderr.splitlines()[-1]
        assert "is saved, but its cvr is held" in error and cause in error
        assert error.endswith("`onnstream accept`")

    said = call(tmp_path, "accept").stdout
    assert "Accepted: conversion_shift" in said and "Published checkpoint" in said and "breaker" not in said
    assert served_cvr(tmp_path) == pytest.approx(accepted_cvr, abs=0.06)
    call(tmp_path, "train", "log.csv", "--save", "--resume")


def test_a_learner_takes_up_an_accept_of_cvr_alone(tmp_path, kafka_broker):
    write_config(
        tmp_path,
        features=Simulator.features.model_dump(exclude_defaults=True) | {"time": "ts"},
        kafka={"bootstrap_servers": kafka_broker.address, "topic": kafka_broker.new_topic()},
        conversions=CONVERSIONS | {"topic": kafka_broker.new_topic()},
        **SMALL,
    )
    store = Store(str(tmp_path / "snapshots"))
    call(
        tmp_path,
        "simulate",
        "--events",
        20_000,
        "--days",
        10,
        "--feedback",
        "macro-id",
        "--fault-after",
        10_000,
    )
    call(tmp_path, "learn", "--stop-at-end")
    held = store.read_status()
    assert (held.conversions.held_by, held.holds) == (("id_reused",), ())

    assert "cvr then learns" in call(tmp_path, "accept").stdout
    call(tmp_path, "learn", "--stop-at-end")
    accepted = store.read_status()
    assert accepted.conversions.held_by == accepted.warnings == ()
    assert accepted.conversions.learned_until > held.conversions.learned_until + 2 * DAY
