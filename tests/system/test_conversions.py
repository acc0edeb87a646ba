"""Conversions through the commands, from files and from Kafka."""

import csv
import json
from datetime import UTC, datetime

import numpy as np
import pytest
from playwright.sync_api import expect
from sklearn.metrics import log_loss

from onnstream.service.config import load_config
from onnstream.stream.store.store import Store
from tests.support.campaigns import DAY, HOUR, START, Campaign, clicks_on
from tests.support.commands import call, call_json
from tests.support.logs import LOGS
from tests.support.processes import write_config
from tests.support.servers import serving

CAMPAIGNS = [Campaign("low", 0.05, 2 * HOUR), Campaign("high", 0.3, 10 * HOUR)]


def write_log(folder, *, with_impressions, feed_days=99):
    def spelt(time):
        return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}" if time < START + feed_days * DAY else ""

    clicks = clicks_on(CAMPAIGNS, 10, 400)
    with (folder / "log.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["ts", "campaign", "site", "converted_at", *["click"] * with_impressions])
        for click, converted_at in zip(*clicks, strict=True):
            row = [f"{click['ts']:.0f}", click["campaign"], f"s{click['site']:.0f}"]
            rows.writerows(
                [[*row, spelt(converted_at), 1], [*row, "", 0]] if with_impressions else [[*row, spelt(converted_at)]]
            )
    (folder / "rows.csv").write_text("ts,campaign,site\n1700000000,low,s1\n1700000000,high,s1\n")


def table_in(text):
    return list(csv.DictReader(text.splitlines()))


@pytest.mark.parametrize("outputs", [["ctr", "cvr"], ["cvr"]], ids=",".join)
def test_a_log_goes_from_init_to_a_served_cvr(tmp_path, page, outputs):
    write_log(tmp_path, with_impressions="ctr" in outputs)
    assert "[conversions]" in call(tmp_path, "init", "log.csv").stdout
    assert "FAILED" not in call(tmp_path, "check", "log.csv").stdout
    text = call(tmp_path, "train", "log.csv", "--save", "--predictions", "out.csv", "--report", "report.html").stdout
    assert "Conversions within 7 days" in text and "share of the conversions" in text and "WARNING" not in text

    scored = [row for row in table_in((tmp_path / "out.csv").read_text()) if row.get("label") != "0"]
    summary = call_json(tmp_path, "train", "log.csv")["conversions"]
    matured = np.array([[row["converted"], row["cvr"]] for row in scored[: summary["matured_clicks"]]], float)
    assert summary["logloss"] == pytest.approx(log_loss(*matured.T), abs=1e-4)
    assert summary["matured_clicks"] + summary["waiting_clicks"] == len(scored) == 8000

    low, high = table_in(call(tmp_path, "predict", "rows.csv").stdout)
    assert list(low) == outputs
    assert [float(low["cvr"]), float(high["cvr"])] == pytest.approx([0.05, 0.3], rel=0.4)
    compared = call(tmp_path, "compare", "log.csv", "--vary", "conversions.window_seconds=86400,172800").stdout
    assert ("logloss of cvr" in compared) == ("ctr" in outputs) and "window_seconds = " in compared

    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#conversions")).to_contain_text("Clicks whose window has closed")
    with serving(tmp_path) as server:
        server.wait_for_version(1)
        answer = server.predict(
            features={"ts": 1700000000, "site": "s1"}, candidates=[{"campaign": "low"}, {"campaign": "high"}]
        )
        assert answer == {"version": 1} | {key: pytest.approx([float(low[key]), float(high[key])]) for key in outputs}
        assert server.metric("progressive_conversion_share_by_delay", seconds="604800") == 1
        page.goto(str(server.base_url))
        expect(page.locator("#delays")).to_contain_text("share of conversions")
        page.click("#clear")
        page.get_by_label("campaign").fill("high")
        page.click("#predict")
        expect(page.locator("#answer")).to_contain_text(
            "that it converts" if "ctr" in outputs else "chance of a conversion"
        )
        expect(page.locator("#loss-card")).to_contain_text("Each event is" if "ctr" in outputs else "Each click is")


def test_a_column_that_goes_empty_is_warned_of_and_mistakes_are_named(tmp_path):
    write_log(tmp_path, with_impressions=False, feed_days=5)
    features = {"categorical": ["campaign"], "time": "ts"}
    write_config(tmp_path, features=features, conversions={"column": "converted_at"})
    assert "WARNING conversion_shift" in call(tmp_path, "train", "log.csv", "--save", status=1).stdout
    for sections, words in (
        ({"conversions": {"column": "converted_at", "window_seconds": 60}}, "window_seconds is 60.0, but 604800"),
        ({"conversions": {"column": "convertd_at"}}, "[conversions] column = "),
        ({"conversions": {"column": "campaign"}}, "gives the outcome away"),
        ({"conversions": {}}, "[conversions] column"),
        ({}, "[features] label is"),
    ):
        write_config(tmp_path, features=features, **sections)
        assert words in call(tmp_path, "train", "log.csv", "--resume", status=2).stderr


def test_airbnb_is_calibrated_though_its_conversions_come_weeks_late(tmp_path):
    log = LOGS["airbnb"]
    conversions = {"column": "conversion_time", "window_seconds": 30 * DAY}
    write_config(tmp_path, features={"categorical": log.features.categorical, "time": "time"}, conversions=conversions)
    assert "WARNING" not in call(tmp_path, "train", log.path, "--predictions", "out.csv").stdout
    scores = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)
    cvr, converted = scores[-len(scores) // 5 :].T
    assert cvr.mean() == pytest.approx(converted.mean(), rel=0.1)
    assert log_loss(converted, cvr) < 0.5743 + 0.0005  # the click model, when it waits for the whole window


def test_simulated_topics_are_drafted_checked_and_learned(tmp_path, kafka_broker):
    kafka = {"bootstrap_servers": kafka_broker.address, "topic": kafka_broker.new_topic()}
    conversions = {"topic": kafka_broker.new_topic(), "window_seconds": 2}
    write_config(tmp_path, kafka=kafka, conversions=conversions)
    sent = call(tmp_path, "simulate", "--rate", 3000, "--events", 6000).stdout
    (tmp_path / "onnstream.toml").unlink()
    call(
        tmp_path,
        "init",
        "--broker",
        kafka_broker.address,
        "--topic",
        kafka["topic"],
        "--conversions-topic",
        conversions["topic"],
    )
    config = load_config(tmp_path / "onnstream.toml")
    assert config.conversions.id == "impression_id" not in config.features.fields
    assert call(tmp_path, "check").stdout.count("all fit the configuration") == 2

    kafka_broker.send(conversions["topic"], [json.dumps({"order": 1}).encode()])
    write_config(
        tmp_path,
        features=config.features.model_dump(exclude_defaults=True),
        learn={"metrics_port": 0},
        kafka=kafka,
        conversions=conversions,
    )
    assert "[conversions] id needs it" in call(tmp_path, "learn", "--stop-at-end").stderr
    outcomes = Store(str(tmp_path / "snapshots")).read_status().totals.conversions.outcomes
    assert f"Sent {outcomes['matched'] + outcomes['early']:,} conversions" in sent and outcomes["matched"] > 20
