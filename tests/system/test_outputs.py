"""What `cvr` has as `ctr` does: a gate, explanations, marks on unknown values, and the comparison of shadows."""

import csv
import json
import math
import re

import numpy as np
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from onnstream.stream.store.store import Store
from tests.support.browser import cut_off_on_a_phone
from tests.support.campaigns import DAY, HOUR, START, Campaign, clicks_on
from tests.support.commands import call, call_json
from tests.support.forks import forked
from tests.support.processes import wait_for, write_config
from tests.support.servers import serving, serving_here

CLICKS = clicks_on([Campaign("low", 0.05, HOUR), Campaign("high", 0.4, HOUR)], 10, 400)
ROWS = [{"campaign": "low", "site": "s1"}, {"campaign": "high", "site": "unseen"}, {"campaign": "high"}]
BOTH, ALONE = ["ctr", "cvr"], ["cvr"]


def write_log(path, outputs, clicks=slice(None)):
    """With `ctr`, each click has an impression beside it, on a site that is never clicked."""
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["ts", "campaign", "site", "converted_at", "click"])
        for click, converted_at in zip(CLICKS.records[clicks], CLICKS.converted_at[clicks], strict=True):
            row = [f"{click['ts']:.0f}", click["campaign"]]
            rows.writerow([*row, f"s{click['site']:.0f}", "" if np.isnan(converted_at) else f"{converted_at:.0f}", 1])
            rows.writerows([[*row, "unclicked", "", 0]] * ("ctr" in outputs))
    path.with_name("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))


def configure(folder, outputs, fields=("campaign", "site"), window=DAY, **sections):
    features = {"categorical": fields, "time": "ts"} | ({"label": "click"} if "ctr" in outputs else {})
    conversions = {"conversions": {"column": "converted_at", "window_seconds": window}} if "cvr" in outputs else {}
    write_config(folder, features=features, table={"memory_mb": 8}, **conversions | sections)


def of_cvr(explanation):
    return explanation.get("cvr_explanation", explanation)


def assert_the_figures_are_of_cvr(page, status):
    expect(page.locator("#loss-title")).to_have_text("Logloss of cvr")
    figures = [float(page.inner_text(card)) for card in ("#logloss", "#calibration", "#auc")]
    # Two campaigns that convert at 5 and 40 % can be told apart with an AUC of 0.75 at best.
    assert figures == pytest.approx([status.recent.logloss, status.recent.calibration, 0.75], abs=0.04)
    expect(page.locator("#loss-chart polyline")).to_have_count(2)
    expect(page.locator("#calibration-chart .title")).to_contain_text(["conversion rate"] * 2)


@pytest.mark.parametrize("outputs", [BOTH, ALONE], ids=",".join)
def test_cvr_is_null_until_it_is_fit_and_is_then_explained(tmp_path, page, outputs):
    configure(tmp_path, outputs)
    write_log(tmp_path / "first.csv", outputs, slice(200))
    write_log(tmp_path / "rest.csv", outputs, slice(200, None))
    call(tmp_path, "train", "first.csv", "--save")
    (snapshot,) = call_json(tmp_path, "snapshots", "list")
    why = snapshot["unfit"]["cvr"]
    predicted = call(tmp_path, "predict", "rows.jsonl")
    rows = list(csv.DictReader(predicted.stdout.splitlines()))
    assert [row["cvr"] for row in rows] == [""] * 3 and predicted.stderr.count(why) == 1
    assert all(0 < float(row[output]) < 1 for row in rows for output in outputs[:-1])
    assert why in call(tmp_path, "explain", "rows.jsonl", status=int(outputs == ALONE)).stderr

    with serving(tmp_path) as server:
        server.wait_for_version(1)
        answer = server.predict(candidates=ROWS)
        assert list(answer) == [*outputs, "version"] and answer["cvr"] is None
        assert server.post("/predict/batch", json={"requests": [{"candidates": ROWS}]}).json()["responses"] == [answer]
        assert server.get("/model").json()["cvr_unfit_because"] == why
        assert server.predict(spread=True)["cvr_spread"] is None
        chosen = server.post("/choose", json={"candidates": ROWS[:1]})
        if outputs == ALONE:
            assert chosen.status_code == 503 and why in chosen.json()["detail"]
        else:
            assert [chosen.json()[key] for key in ("choice", "cvr", "cvr_spread")] == [0, None, None]
        schema = server.get("/openapi.json").json()["components"]["schemas"]["Prediction"]
        assert {"type": "null"} in schema["properties"]["cvr"]["anyOf"]
        explained = server.post("/explain", json={}).json()
        assert why in explained["detail"] if outputs == ALONE else explained["explanations"][0]["cvr"] is None
        page.goto(str(server.base_url))
        expect(page.locator("#conversions-state")).to_contain_text(why)
        if outputs == ALONE:
            expect(page.locator("#logloss-note")).to_have_text("once a window of 1 day has closed")
        else:
            page.click("#explain")
            expect(page.locator("#answer")).to_contain_text(re.compile("cvr is null.*adds to the log odds"))
        page.click("#predict")
        expect(page.locator("#answer")).to_contain_text(f"cvr is null, since it is not fit to bid on: {why}")

        configure(tmp_path, outputs)
        call(tmp_path, "train", "rest.csv", "--save", "--resume")
        server.wait_for_version(call_json(tmp_path, "snapshots", "list")[-1]["version"])
        assert "cvr_unfit_because" not in server.get("/model").json()
        low, high, _ = rows = server.post("/explain", json={"candidates": ROWS}).json()["explanations"]
        assert rows == call_json(tmp_path, "explain", "rows.jsonl") and ("ctr" in low) == ("ctr" in outputs)
        for row, cvr in zip(map(of_cvr, rows), server.predict(candidates=ROWS)["cvr"], strict=True):
            assert row["baseline"] + sum(row["shares"].values()) == pytest.approx(math.log(cvr / (1 - cvr)), abs=1e-4)
        assert of_cvr(low)["shares"]["campaign"] < -0.7 and of_cvr(high)["shares"]["campaign"] > 0.7
        marks = [(row["unknown"], row["missing"]) for row in map(of_cvr, rows)]
        assert marks == [([], []), (["site"], []), ([], ["site"])]

        counter = "predict_cvr_unknown_values_total" if outputs == BOTH else "predict_unknown_values_total"
        wait_for(lambda: server.metric(counter, field="site") == 3)
        assert server.metric("predict_missing_values_total", field="site") >= 3
        auction = {"candidates": [ROWS[0], ROWS[0] | {"campaign": "high"}]}
        chosen, predicted = server.choose(**auction), server.predict(**auction, spread=True)
        assert chosen == predicted | {key: chosen[key] for key in ("choice", "propensities")}
        assert min(chosen["cvr_spread"]) > 0 and ("spread" in chosen) == (outputs == BOTH)
        assert outputs == BOTH or chosen["propensities"][1] > 0.99

        expect(page.locator("#conversions-state")).to_be_empty()
        page.click("#clear")
        page.get_by_label("campaign").fill("high")
        page.get_by_label("site").fill("unclicked")
        page.click("#predict")
        campaign, site = (page.locator(".field").nth(at) for at in range(2))
        expect(site.locator(".of-cvr" if outputs == BOTH else ".mark")).to_contain_text("unknown")
        page.click("#explain")
        expect(campaign.locator(".of-cvr" if outputs == BOTH else ".share")).to_contain_text("+1.")
        cvr = server.predict(features={"campaign": "high", "site": "unclicked"})["cvr"][0]
        expect(page.locator("#answer")).to_contain_text(f"{100 * cvr:#.3g}%")
        if outputs == ALONE:
            assert_the_figures_are_of_cvr(page, Store(str(tmp_path / "snapshots")).read_status().conversions)
        assert cut_off_on_a_phone(page) == []

    text = call(tmp_path, "explain", "rows.jsonl").stdout
    assert f"cvr {high['cvr']:.3%}, a logit of" in text and "typical shares of cvr" in text


def test_the_change_of_cvr_between_two_versions_is_explained(tmp_path):
    configure(tmp_path, BOTH)
    for clicks in (slice(5000), slice(5000, None)):
        write_log(tmp_path / "log.csv", BOTH, clicks)
        call(tmp_path, "train", "log.csv", "--save", "--resume")
    for row in map(of_cvr, call_json(tmp_path, "explain", "rows.jsonl", "--versions", "1,2")):
        before, after = (math.log(row[each]["cvr"] / (1 - row[each]["cvr"])) for each in ("before", "after"))
        assert row["baseline_change"] + sum(row["shares"].values()) == pytest.approx(after - before, abs=1e-4)
    assert call(tmp_path, "explain", "rows.jsonl", "--versions", "1,2").stdout.count("\ncvr from ") == 3


def test_shadows_are_compared_by_output_and_promote_guards_cvr(tmp_path, page):
    for name, outputs, settings, pieces in (
        ("main", BOTH, {}, [slice(None)]),
        ("resumed", BOTH, {}, [slice(6000), slice(6000, None)]),
        ("blind", BOTH, {"fields": ["site"]}, [slice(None)]),
        ("shorter", BOTH, {"window": DAY / 2}, [slice(None)]),
        ("young", BOTH, {}, [slice(-100, None)]),
        ("clicks", ["ctr"], {}, [slice(None)]),
    ):
        configure(tmp_path, outputs, **settings)
        for clicks in pieces:
            write_log(tmp_path / "log.csv", BOTH, clicks)
            call(tmp_path, "train", "log.csv", "--save", "--resume", "--name", name)
    models = {model["name"]: model["cvr"] for model in call_json(tmp_path, "models", "list")}
    assert models["resumed"]["shared_events"] == models["blind"]["shared_events"] > 3000
    assert abs(models["resumed"]["logloss_difference"]) < 0.002 and models["blind"]["logloss_difference"] > 0.05
    assert [models[name]["verdict"] for name in ("main", "blind", "shorter", "young", "clicks")] == [
        "in service",
        "worse",
        "another window than the model in service",
        "too few closed windows in common",
        "gives no cvr",
    ]
    assert "served as null" in call(tmp_path, "models", "list").stdout.partition("cvr of")[2]

    for name, doubt in (("blind", "cvr is worse"), ("young", "cvr would be null"), ("clicks", "gives no cvr")):
        assert doubt in call(tmp_path, "promote", name, status=1).stderr
    assert "within 43,200 seconds" in call(tmp_path, "promote", "shorter").stdout
    call(tmp_path, "promote", "young", "--force")
    call(tmp_path, "promote", "clicks")
    call(tmp_path, "promote", "main")

    store = Store(str(tmp_path / "snapshots"))
    status = store.read_status()
    feed = {"held_by": ("conversion_shift",), "lateness_seconds": 6 * HOUR, "learned_until": START}
    store.write_status(replace(status, conversions=replace(status.conversions, **feed)))
    with serving(tmp_path) as server:
        page.goto(str(server.base_url))
        expect(page.locator("#models tr").filter(has_text="cvrblind")).to_contain_text("worse")
        for words in ("held by conversion_shift", "up to 6 hours late", "learned up to 2023-11-15T00:00:00Z"):
            expect(page.locator("#conversions-card")).to_contain_text(words)
        assert server.metric("shadow_cvr_logloss_difference", name="blind") == models["blind"]["logloss_difference"]


def test_cvr_is_served_and_resumed_from_s3(tmp_path, s3_url):
    configure(tmp_path, ALONE, store={"url": s3_url})
    for clicks in (slice(7900), slice(7900, None)):
        write_log(tmp_path / "log.csv", ALONE, clicks)
        call(tmp_path, "train", "log.csv", "--save", "--resume")
    manifest = Store(s3_url).catalog().served()
    assert "cvr" in manifest.served_parts and set(manifest.files) - set(manifest.served_parts) >= {"cvr_learner"}
    with serving_here(s3_url) as server:
        assert server.predict(candidates=ROWS)["cvr"] == pytest.approx([0.05, 0.4, 0.4], rel=0.5)


def test_conversions_that_come_while_events_pause_reach_the_servers(tmp_path, kafka_broker):
    events, conversions = kafka_broker.new_topic(), kafka_broker.new_topic()
    kafka_broker.send(events, [click | {"id": number} for number, click in enumerate(CLICKS.records)])
    sections = {
        "kafka": {"bootstrap_servers": kafka_broker.address, "topic": events},
        "conversions": {"topic": conversions, "id": "id", "window_seconds": DAY},
        "store": {"every_seconds": 0.2},
        "learn": {"metrics_port": 0},
    }
    configure(tmp_path, ALONE, **sections)
    store = Store(str(tmp_path / "snapshots"))
    with forked(tmp_path, "learn"):
        wait_for(lambda: (served := store.catalog().served()) and served.events == len(CLICKS.records))
        with serving_here(store.url) as server:
            assert server.predict(candidates=ROWS)["cvr"] is None
            order = np.argsort(CLICKS.converted_at)[: np.isfinite(CLICKS.converted_at).sum()].tolist()
            kafka_broker.send(conversions, [{"id": at, "ts": float(CLICKS.converted_at[at])} for at in order])
            wait_for(lambda: server.follow() or server.predict(candidates=ROWS)["cvr"])
            assert server.get("/model").json()["events"] == len(CLICKS.records)
