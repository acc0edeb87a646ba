"""A model has one writer. The first is a real process."""

import subprocess

import pytest

from onnstream.stream.simulator import Simulator
from onnstream.stream.store.storage import open_storage
from onnstream.stream.store.store import Store
from tests.support.commands import call, call_json, simulated_site
from tests.support.forks import forked
from tests.support.processes import running, wait_for


@pytest.fixture(params=["folder", "s3"])
def url(request, tmp_path):
    return request.getfixturevalue("s3_url") if request.param == "s3" else str(tmp_path / "snapshots")


@pytest.fixture
def topic(tmp_path, kafka_broker, url):
    topic = kafka_broker.new_topic()
    kafka_broker.send(topic, [Simulator().draw(500)[0]])
    kafka = {"bootstrap_servers": kafka_broker.address, "topic": topic, "group_id": topic}
    simulated_site(tmp_path, kafka=kafka, learn={"metrics_port": 0}, store={"url": url, "every_seconds": 0.3})
    return topic


def written(url):
    """The snapshots, but for the draft that a manifest leaves for a moment. The writer goes on with other files."""
    storage = open_storage(url)
    manifests = {name: stamp for name, stamp in storage.names("manifests").items() if name.endswith(".json")}
    return manifests, set(storage.names("data"))


def refused(folder, *arguments):
    (line,) = (line for line in call(folder, *arguments, status=1).stderr.splitlines() if "learning on" not in line)
    return "a model has one writer" in line


def test_a_live_learner_keeps_others_out_until_it_is_killed(tmp_path, kafka_broker, url, topic, monkeypatch):
    store = Store(url)
    with forked(tmp_path, "learn") as learner:
        wait_for(lambda: (served := store.catalog().served()) and served.events == 500)
        before = written(url)
        assert refused(tmp_path, "train", "clicks.csv", "--resume", "--save")
        assert refused(tmp_path, "learn", "--stop-at-end")
        assert call_json(tmp_path, "train", "clicks.csv", "--resume")["events"] == 3000
        assert written(url) == before

        kafka_broker.send(topic, [Simulator(seed=2).draw(500)[0]])
        wait_for(lambda: store.catalog().served().events == 1000)
        learner.kill()
        learner.wait()
    monkeypatch.setattr("onnstream.stream.store.lease._EXPIRY_SECONDS", 1)
    call(tmp_path, "learn", "--stop-at-end")
    assert store.catalog().checkpoints()[0].events == 1000


@pytest.mark.parametrize("url", ["folder"], indirect=True)
def test_a_long_train_keeps_others_out_of_its_own_model_alone(tmp_path, url, topic):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "snapshots").rglob("*") if path.is_file()}

    header, rows = (tmp_path / "clicks.csv").read_bytes().split(b"\n", 1)
    with running(tmp_path, "train", "-", "--save", "--name", "wide", stdin=subprocess.PIPE) as train, train.stdin:
        train.stdin.write(header + b"\n" + rows * 3)  # more than a pipe holds, so it has begun to read
        train.stdin.flush()
        before = contents()
        assert refused(tmp_path, "models", "remove", "wide")
        assert refused(tmp_path, "learn", "--stop-at-end", "--name", "wide")
        assert refused(tmp_path, "train", "clicks.csv", "--save", "--name", "wide")
        assert contents() == before
        call(tmp_path, "train", "clicks.csv", "--save")
        train.stdin.close()
        assert train.wait(120) == 0, train.log.read_text()
    assert [each["events"] for each in call_json(tmp_path, "models", "list")] == [3000, 9000]
