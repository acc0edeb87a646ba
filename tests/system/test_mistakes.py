"""Likely mistakes each end in one line that names the cause and the fix. `check` finds them beforehand."""

import socket

import pytest
import torch

from onnstream.service.config import load_config
from tests.support.commands import call
from tests.support.processes import free_port, write_config

pytestmark = pytest.mark.quick

FEATURES = {"label": "click", "categorical": ["site"]}
EVENTS = [{"click": n % 2, "site": n % 3, "price": n / 7} for n in range(60)]
TRAIN = ("train", "clicks.csv")

MISTAKES = {
    "misspelt key": ({"model": {"embeding_dim": 4}}, TRAIN, 2, 'embeding_dim is not a known key. Did you mean "embedd'),
    "misspelt label": (
        {"features": FEATURES | {"label": "clik"}},
        TRAIN,
        2,
        'onnstream.toml: [features] label = "clik" is not a column of clicks.csv. Did you mean "click"?',
    ),
    "misspelt field": ({"features": FEATURES | {"numeric": ["prise"]}}, TRAIN, 2, '[features] numeric: "prise" is not'),
    "label among the fields": ({"features": FEATURES | {"numeric": ["click"]}}, TRAIN, 2, "also listed as a field"),
    "no label in the label": ({"features": FEATURES | {"label": "price"}}, TRAIN, 1, "all 2 rows were rejected"),
    "misspelt file": ({}, ("train", "click.csv"), 2, "click.csv does not exist. Check the name"),
    "misspelt configuration": ({}, (*TRAIN, "--config", "on.toml"), 2, "Check --config"),
    "result over its input": ({}, (*TRAIN, "--predictions", "clicks.csv"), 2, "would be overwritten. Name another"),
    "result in no folder": ({}, (*TRAIN, "--report", "no/r.html"), 2, "Name a file in a folder that exists"),
    "unwritable store": ({"store": {"url": "clicks.csv/store"}}, (*TRAIN, "--save"), 1, "[store] url"),
    "predict before train": ({}, ("predict", "clicks.csv"), 1, "train --save"),
    "sample is a folder": ({}, ("init", ".", "--config", "new.toml"), 2, "is a folder. Name the files"),
}


@pytest.fixture
def site(tmp_path):
    (tmp_path / "clicks.csv").write_text("click,site,price\n1,a,2.5\n0,b,3.5\n")

    def site(*arguments, status=0, **sections):
        write_config(tmp_path, **{"features": FEATURES, **sections})
        return call(tmp_path, *arguments, status=status)

    return site


def error_of(done):
    assert done.stderr.splitlines()[-1].startswith("error: ")
    return done.stderr.splitlines()[-1]


def findings(done):
    """By subject: the outcome and what was said."""
    return {line.split()[1]: (line.split()[0], line) for line in done.stdout.splitlines()}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake_ends_in_a_line_with_the_cause_and_the_fix(site, mistake):
    sections, arguments, status, message = MISTAKES[mistake]
    done = site(*arguments, status=status, **sections)
    assert message in error_of(done)
    assert done.stdout == ""


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_cuda_with_no_gpu_names_the_key(site):
    assert '[learn] device = "cuda"' in error_of(site(*TRAIN, status=2, learn={"device": "cuda"}))


@pytest.mark.parametrize(("command", "key"), [("serve", "port"), ("learn", "metrics_port")])
def test_port_in_use_names_the_key(site, command, key):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        message = error_of(site(command, status=1, **{command: {key: taken.getsockname()[1]}}))
    assert "in use" in message
    assert f"[{command}] {key}" in message


def test_check_passes_a_working_site_and_init_drafts_it_from_the_topic(site, tmp_path, kafka_broker):
    topic = kafka_broker.new_topic(partitions=2)
    kafka_broker.send(topic, EVENTS)
    call(tmp_path, "init", "--topic", topic, "--broker", kafka_broker.address)
    features = load_config(tmp_path / "onnstream.toml").features
    assert (features.label, features.categorical, features.numeric) == ("click", ("site",), ("price",))
    outcomes = {subject: outcome for subject, (outcome, _) in findings(call(tmp_path, "check")).items()}
    assert outcomes == dict.fromkeys(("configuration", "broker", "topic", "events", "store", "device"), "ok")


def test_check_finds_each_fault_in_one_run(site, kafka_broker):
    topic = kafka_broker.new_topic()
    kafka_broker.send(topic, EVENTS)
    site(*TRAIN, "--save")
    kafka = {"bootstrap_servers": kafka_broker.address, "topic": topic}
    features = FEATURES | {"numeric": ["prise"]}
    found = findings(site("check", status=1, kafka=kafka, features=features, model={"preset": "online"}))
    assert [subject for subject, (outcome, _) in found.items() if outcome == "FAILED"] == ["events", "store"]
    assert '"prise" (did you mean "price"?)' in found["events"][1]
    assert "[model] embedding_dim" in found["store"][1]
    assert topic in findings(site("check", status=1, kafka=kafka | {"topic": topic[:-1]}))["topic"][1]


def test_check_warns_of_a_few_bad_events_and_reads_both_topics_of_a_join(site, kafka_broker):
    impressions, clicks = kafka_broker.new_topic(), kafka_broker.new_topic()
    kafka_broker.send(impressions, [*({"site": 1, "id": n} for n in range(9)), b"not JSON"])
    kafka_broker.send(clicks, [{"impression": 1}])
    kafka = {"bootstrap_servers": kafka_broker.address, "topic": impressions}
    done = site("check", status=1, kafka=kafka, join={"clicks_topic": clicks, "id": "id"})
    warning, failure = (line for line in done.stdout.splitlines() if line.split()[1] == "events")
    assert warning.startswith("warning")
    assert "1 of the latest 10" in warning
    assert f'on {clicks} has "id"' in failure


def test_check_goes_on_past_a_broker_that_is_down(site):
    found = findings(site("check", status=1, kafka={"bootstrap_servers": f"127.0.0.1:{free_port()}"}))
    assert [found[subject][0] for subject in ("broker", "topic", "store")] == ["FAILED", "skipped", "ok"]
    assert "bootstrap_servers" in found["broker"][1]
