"""Named models: docs/shadow.md as it is written, and promotions under load."""

import hashlib
import json
import math
import re
import shlex
import sqlite3
import statistics
import subprocess
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path

import pyarrow.csv
import pytest
from playwright.sync_api import expect

from onnstream.stream.simulator import Simulator
from onnstream.stream.store.roster import Roster
from onnstream.stream.store.settings import url_of_model
from tests.support.commands import call, call_json, simulated_site
from tests.support.forks import forked
from tests.support.processes import wait_for
from tests.support.servers import FEATURES, PROBE, Author, named_author, serving, serving_here

PAGE = Path(__file__).parents[2] / "docs" / "shadow.md"
EVENTS = 30_000


def test_the_page_adds_a_field_in_the_shadow_promotes_it_and_goes_back(tmp_path, kafka_broker, page):
    simulator, topic = Simulator(), kafka_broker.new_topic()
    events = [event | {"ts": 1.7e9 + n / 100} for n, event in enumerate(simulator.draw(EVENTS)[0])]
    kafka_broker.send(topic, [events[start : start + 500] for start in range(0, EVENTS, 500)])
    pyarrow.csv.write_csv(simulator.draw_table(3)[0], tmp_path / "today.csv")
    sections = {
        "features": {"label": "click", "categorical": ["advertiser", "ad"], "time": "ts"},
        "table": {"memory_mb": 8},
        "learn": {"metrics_port": 0},
        "kafka": {"bootstrap_servers": kafka_broker.address, "topic": topic, "group_id": topic},
        "store": {"every_seconds": 0.3, "checkpoint_seconds": 0.5},
    }
    copy, start_shadow, verdict, promote, go_back, explain = re.findall(r"```sh\n(.+?)\n```", PAGE.read_text(), re.S)

    def onnstream(line):
        return call(tmp_path, *shlex.split(line)[1:]).stdout

    def has_learned_all():
        return [each["events"] for each in call_json(tmp_path, "models", "list")] == [EVENTS] * 2

    with ExitStack() as stack:
        server = stack.enter_context(serving(tmp_path, **sections))
        stack.enter_context(forked(tmp_path, "learn"))
        wait_for(lambda: server.answers("/readyz"))
        assert "name" not in server.predict() and "name" not in server.get("/model").json()
        assert "shadow" not in server.get("/metrics").text

        subprocess.run(["bash", "-ec", copy], cwd=tmp_path, check=True)
        shadow = stack.enter_context(forked(tmp_path, *shlex.split(start_shadow)[1:]))
        wait_for(has_learned_all)
        wait_for(lambda: kafka_broker.committed(f"{topic}-wide"))
        main, wide = call_json(tmp_path, "models", "list")
        assert (main["serving"], main["interval"], wide["serving"]) == (True, None, False)
        assert wide["interval"][0] < wide["logloss_difference"] < wide["interval"][1] < 0
        assert re.search(r"wide .* better", onnstream(verdict))
        wait_for(lambda: (server.metric("shadow_logloss_difference_high", name="wide") or 0) < 0)
        page.goto(str(server.base_url))
        expect(page.locator("#models tr")).to_have_text(
            [re.compile(text) for text in ("verdict", "mainin service", "widebetter")]
        )

        wait_for(lambda: Roster(str(tmp_path / "snapshots")).store_of("wide").catalog().served().events == EVENTS)
        assert 'bidders must send them: "site"' in onnstream(promote)
        wait_for(lambda: server.predict()["name"] == server.get("/model").json()["name"] == "wide")
        wait_for(lambda: server.metric("progressive_events_total", name="wide") == EVENTS)
        expect(page.locator("#version-note")).to_contain_text("wide")
        assert "in service" in call(tmp_path, "models", "remove", "wide", status=1).stderr
        assert "site" in call(tmp_path, "explain", "today.csv").stdout

        onnstream(go_back)
        wait_for(lambda: server.predict()["name"] == "main")
        assert "advertiser" in (explained := onnstream(explain)) and "site" not in explained
        assert "Stop it first" in call(tmp_path, "models", "remove", "wide", status=1).stderr
        shadow.terminate()
        assert shadow.wait(60) == 0
        call(tmp_path, "models", "remove", "wide")
        wait_for(lambda: "name" not in server.predict())
    assert not any(path.is_file() for path in (tmp_path / "snapshots/models").rglob("*"))


class SampleDeviation(list):
    """Standard SQL's stddev_samp, which SQLite lacks."""

    step = list.append

    def finalize(self):
        return statistics.stdev(self)


def test_the_page_splits_users_between_two_models_and_compares_the_arms_by_user(tmp_path):
    blocks = dict(re.findall(r"```(toml|python|sql)\n(.+?)```", PAGE.read_text(), re.S))
    Author(tmp_path).publish(), named_author(str(tmp_path), "wide").publish()
    auction, requests = {"hashlib": hashlib, "features": PROBE, "candidates": [{"ad": 1}, {"ad": 2}]}, []
    for user in range(1000):
        for serial in range(2):
            exec(blocks["python"], names := auction | {"user_id": user, "auction_id": f"{user}-{serial}"})
            requests.append(names["request"])
    with serving_here(tmp_path, **tomllib.loads(blocks["toml"])["serve"]) as server:
        arms = [each["name"] for each in server.post("/choose/batch", json={"requests": requests}).json()["responses"]]
    assert arms[::2] == arms[1::2] and 70 < arms[::2].count("wide") < 130

    with closing(sqlite3.connect(":memory:")) as database:
        database.create_aggregate("stddev_samp", 1, SampleDeviation)
        database.create_function("sqrt", 1, math.sqrt)
        database.execute("CREATE TABLE auctions (arm, user_id, click)")
        rows = [(arm, n // 2, n // 2 % 4 == 0) for n, arm in enumerate(arms)]
        database.executemany("INSERT INTO auctions VALUES (?, ?, ?)", rows)
        found = {arm: figures for arm, *figures in database.execute(blocks["sql"])}
    for arm in ("main", "wide"):
        clicks = [2 * click for name, _, click in rows[::2] if name == arm]
        error = statistics.stdev(clicks) / math.sqrt(len(clicks))
        assert found[arm] == pytest.approx([len(clicks), statistics.mean(clicks), error])


@pytest.mark.parametrize("where", ["folder", "s3"])
def test_under_load_promotions_fail_no_request_and_each_answer_names_its_model(tmp_path, request, where):
    url = request.getfixturevalue("s3_url") if where == "s3" else str(tmp_path / "store")
    wider = FEATURES.model_copy(update={"categorical": (*FEATURES.categorical, "hour")})
    authors = {"main": Author(url), "wide": Author(url_of_model(url, "wide"), wider)}
    for author in (authors["main"], authors["wide"], authors["wide"]):
        author.publish()
    Roster(url).add("wide")
    done, answers = threading.Event(), []

    def ask():
        while not done.is_set():
            answers.append(server.predict(features=PROBE))

    with serving(tmp_path, store={"url": url}) as server, ThreadPoolExecutor() as threads:
        wait_for(lambda: server.answers("/readyz"))
        asking = threads.submit(ask)
        try:
            for name in ("wide", "main"):
                wait_for(lambda: answers)
                call(tmp_path, "promote", name)
                wait_for(lambda name=name: asking.done() or answers[-1]["name"] == name)
        finally:
            done.set()
        asking.result()
    assert [name for name, _ in groupby(answer["name"] for answer in answers)] == ["main", "wide", "main"]
    for answer in answers:
        assert answer["ctr"] == [pytest.approx(authors[answer["name"]].expected[answer["version"]], abs=1e-5)]


def test_a_model_that_is_held_or_far_behind_needs_force_and_has_its_own_orders(tmp_path):
    simulated_site(tmp_path, features={"time": "ts"})
    events = [event | {"ts": 1.7e9 + n} for n, event in enumerate(Simulator().draw(3000)[0])]
    for name, count in (("main", 3000), ("behind", 2000)):
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, events[:count])))
        call(tmp_path, "train", "log.jsonl", "--save", "--name", name)
    roster = Roster(str(tmp_path / "snapshots"))
    held = Author(url_of_model(roster.url, "held"))
    held.publish(), held.publish(held_by="gate"), roster.add("held")

    assert "17 minutes of event time behind" in call(tmp_path, "promote", "behind", status=1).stderr
    assert "held by gate" in call(tmp_path, "promote", "held", status=1).stderr
    assert "It has: main, behind, held" in call(tmp_path, "promote", "other", status=1).stderr
    assert "small letters" in call(tmp_path, "train", "log.jsonl", "--name", "../up", status=2).stderr
    of_main = call(tmp_path, "predict", "log.jsonl").stdout
    call(tmp_path, "promote", "behind", "--force")
    assert (
        call(tmp_path, "predict", "log.jsonl", "--name", "main").stdout
        == of_main
        != call(tmp_path, "predict", "log.jsonl").stdout
    )

    call(tmp_path, "snapshots", "pin", 1, "--name", "behind")
    assert [call_json(tmp_path, "snapshots", "list", *name)[0]["pinned"] for name in (("--name", "main"), ())] == [
        False,
        True,
    ]
    call(tmp_path, "models", "remove", "main")
    assert not roster.store_of("main").catalog().versions and roster.store_of("behind").catalog().served()
