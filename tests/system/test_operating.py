"""What an operator does to a running learner and server, through the commands."""

from contextlib import contextmanager

import pytest

from onnstream.stream.simulator import Simulator
from tests.support.commands import call, call_json
from tests.support.forks import forked
from tests.support.processes import wait_for
from tests.support.servers import serving

FEATURES = {"label": "click", "categorical": ["site", "ad"], "numeric": ["price"]}


class Site:
    def __init__(self, folder, broker, topic, server):
        self.folder, self.server = folder, server
        self._broker, self._topic, self._traffic, self.sent = broker, topic, Simulator(), 0

    def send(self, count, **overrides):
        """Returns once the server's metrics show that the learner has scored them."""
        self._broker.send(self._topic, [record | overrides for record in self._traffic.draw(count)[0]])
        self.sent += count
        wait_for(lambda: self.server.metric("progressive_events_total") == self.sent)

    def served_once_it_has_learned(self, events):
        wait_for(lambda: self.server.answers("/readyz") and self.server.get("/model").json()["events"] >= events)
        return self.server.predict(features={})["version"]

    def wait_for_hold(self, reason, held):
        wait_for(lambda: self.server.metric("progressive_hold", reason=reason) == held)

    @contextmanager
    def learning(self):
        with forked(self.folder, "learn") as learner:
            yield
        assert learner.returncode == 0, learner.log.read_text()


@pytest.fixture
def site(tmp_path, kafka_broker):
    topic = kafka_broker.new_topic()
    with serving(
        tmp_path,
        features=FEATURES,
        learn={"device": "cpu", "batch_size": 128, "metrics_port": 0},
        kafka={"bootstrap_servers": kafka_broker.address, "topic": topic},
        store={"every_seconds": 0.3},
    ) as server:
        yield Site(tmp_path, kafka_broker, topic, server)


def test_under_a_pin_and_an_open_breaker_servers_show_the_hold_and_the_live_loss(site):
    with site.learning():
        site.send(5000)
        pinned = site.served_once_it_has_learned(5000)
        call(site.folder, "snapshots", "pin", pinned)
        site.wait_for_hold("pin", 1)
        loss = site.server.metric("progressive_logloss")
        site.send(1000)
        assert site.server.metric("progressive_logloss") != loss
        assert site.server.predict(features={})["version"] == pinned
        call(site.folder, "snapshots", "unpin")
        assert site.served_once_it_has_learned(6000) > pinned

        before = site.server.predict(features={})["ctr"]
        site.send(4000, click=0)
        site.wait_for_hold("breaker", 1)
        assert site.server.predict(features={})["ctr"] == pytest.approx(before, rel=0.15)
        call(site.folder, "accept")
        site.wait_for_hold("breaker", 0)
        site.send(5000, click=0)
        site.served_once_it_has_learned(15_000)
        assert site.server.predict(features={})["ctr"][0] < before[0] / 2


def test_a_running_server_follows_a_rewind_and_then_an_added_field(site):
    with site.learning():
        site.send(1000)
    first = call_json(site.folder, "snapshots", "list")[-1]
    assert (first["events"], first["checkpoint"]) == (1000, True)
    with site.learning():
        site.send(1000)
    second = call_json(site.folder, "snapshots", "list")[-1]

    call(site.folder, "rewind", first["version"])
    call(site.folder, "learn", "--stop-at-end")
    since = [each for each in call_json(site.folder, "snapshots", "list") if each["version"] > second["version"]]
    assert (since[0]["events"], since[-1]["events"]) == (1000, 2000)
    site.server.wait_for_version(since[-1]["version"])

    rows = Simulator().draw(50)[0]
    before = site.server.predict(features={}, candidates=rows)["ctr"]
    config = site.folder / "onnstream.toml"
    config.write_text(config.read_text().replace('["site", "ad"]', '["site", "device", "ad"]'))
    call(site.folder, "learn", "--stop-at-end")
    wait_for(lambda: "device" in site.server.get("/model").json()["features"]["categorical"])
    assert site.server.predict(features={}, candidates=rows)["ctr"] == pytest.approx(before, abs=1e-6)
