"""A bidder in the market, with a real learner, store and server."""

import json
import threading
from contextlib import closing

import numpy as np
import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.service.config import load_config
from onnstream.service.market import client
from onnstream.service.market.bidder import Bidder
from onnstream.service.market.client import ServerClient
from onnstream.stream.publishing.publisher import Publisher
from onnstream.stream.simulator.market import CONTEXT_FIELDS, FEATURES, Market
from onnstream.stream.store.settings import StoreSettings
from tests.support.commands import call
from tests.support.processes import write_config
from tests.support.servers import serving_here
from tests.support.streams import MemorySource, new_loop

SECTION = {"label": "click", "categorical": FEATURES.fields, "propensity": "chance"}


def simulate(folder, *options, status=0):
    """What it said, and the events that it logged."""
    done = call(folder, "simulate", "--market", "--ctr", 0.03, "--output", "log.jsonl", *options, status=status)
    return done.stdout + done.stderr, [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_choose_tries_the_good_new_ads_and_wins_clicks(tmp_path):
    """The usual market in small: 23 times the clicks, and ads that come 25 times as often."""
    market, loop, encoder = Market(6, random_ctr=0.03, ad_every=1000), new_loop(FEATURES), Encoder(FEATURES)
    with serving_here(tmp_path) as server, closing(ServerClient(str(server.base_url), threading.Event())) as asked:
        bidder = Bidder(market, asked, warm_up=4000)
        for count in [4000, *[1000] * 16]:
            events = [{name: event[name] for name in (*FEATURES.fields, "click")} for event in bidder.draw(count)]
            source = MemorySource(encoder.encode_records(events).batch)
            loop.run(source, source.stopping, Publisher(StoreSettings(url=str(tmp_path)), loop.trainer, periodic=False))
            server.follow()
    board, ads = bidder.board, bidder.board.good_new_ads()
    assert bidder.unadvised == 0 and board.expected_clicks > 1.3 * board.random_clicks, bidder.report()
    assert (ads.arrived, ads.untried) == (3, 0), bidder.report()  # the top score never shows two of them


def test_simulate_logs_the_servers_choices_and_chooses_at_random_until_there_is_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_LOADING_SECONDS", 0)
    with serving_here(tmp_path / "snapshots", tokens=["sesame"], models=["main"]) as server:
        sections = {"features": SECTION, "table": {"memory_mb": 16}, "limits": {"candidates": 200}}
        write_config(tmp_path, serve={"port": server.port, "tokens": ["sesame"]}, **sections)
        said, events = simulate(tmp_path, "--events", 3000, "--warm-up", 2900)
        assert "no model for 100 of the choices" in said
        assert {event["chance"] for event in events} == {0.05}
        assert np.bincount([event["choice"] for event in events]).tolist() == pytest.approx([150] * 20, abs=50)

        call(tmp_path, "train", "log.jsonl", "--save")
        server.follow()
        sequel = "--start", 3000, "--warm-up", 0, "--events", 45, "--ad-every", 3020
        said, events = simulate(tmp_path, *sequel, "--name", "main")
        assert "45 impressions got" in said and "no model" not in said
        assert [event["candidates"][0]["ad"] for event in events] == [0] * 20 + [1] * 25
        server.headers["Authorization"] = "Bearer sesame"
        for serial, event in enumerate(events, 3000):
            context = {name: event[name] for name in CONTEXT_FIELDS}
            answer = server.choose(features=context, candidates=event["candidates"], seed=f"0-{serial}")
            assert (event["choice"], event["chance"]) == (answer["choice"], answer["propensities"][answer["choice"]])
            assert event["candidates"][event["choice"]].items() <= event.items()

        assert "[serve] models lists main" in simulate(tmp_path, *sequel, "--name", "wide", status=1)[0]
        write_config(tmp_path, serve={"tokens": ["barley"]})
        said, _ = simulate(tmp_path, *sequel, "--url", server.base_url, status=1)
        assert "HTTP 401" in said and "ONNSTREAM_SERVE__TOKENS" in said and "barley" not in said


def test_init_drafts_the_markets_fields_and_neither_the_truth_nor_the_choice(tmp_path):
    simulate(tmp_path, "--events", 1500)
    call(tmp_path, "init", "log.jsonl")
    features = load_config(tmp_path / "onnstream.toml").features
    assert (features.fields, features.logged_ctr, features.propensity) == (FEATURES.fields, "true_ctr", "propensity")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--ad-every", 0], "--ad-every needs --market"),
        (["--market", "--ctr", 3], "For 3 %, give 0.03"),
        (["--market", "--ctr", "nan"], "--ctr must lie"),
        (["--market", "--drift", "nan"], "--drift is in log odds"),
        (["--market", "--ad-every", 1], "100 or more"),
        (["--market", "--url", "http://me:secret@127.0.0.1:1"], "with no password"),
        (["--market", "--fault", "clicks-lost"], "does not apply"),
        (["--market"], 'with no field "ad"'),
        (["--output", "log.csv", "--events", 1], "Name it log.jsonl"),
        (["--output", "log.jsonl"], "needs --events or --rate"),
        (["--output", "log.jsonl", "--events", 1, "--feedback", "impression-2100"], "needs topics"),
    ],
)
def test_a_mistake_is_named_before_anything_is_asked_or_written(tmp_path, options, words):
    features = {"label": "click", "categorical": ["site"]}
    write_config(tmp_path, features=features, kafka={"bootstrap_servers": "127.0.0.1:1"})
    assert words in call(tmp_path, "simulate", *options, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["onnstream.toml"]
