"""`accept` reads again what the breaker skipped, and loses nothing where the topic no longer has it."""

import numpy as np
import pytest

from onnstream.stream.simulator import Simulator
from onnstream.stream.store.store import Store
from tests.stream.kafka.test_source import expire
from tests.support.commands import call
from tests.support.forks import forked
from tests.support.processes import free_port, wait_for, write_config
from tests.system.test_rare_clicks import SIMULATED, in_arrays, status_shows

FIRST, SOUND, ALL = 1000, 15_000, 30_000
PER_MESSAGE = 500


class Site:
    """Its breaker is open, and it has a checkpoint from long before that."""

    def __init__(self, folder, broker):
        self.folder, self.broker, self.topic = folder, broker, broker.new_topic()
        self.store = Store(str(folder / "snapshots"))
        self.configure(broker.address)
        is_kept = (np.arange(ALL) < SOUND) | (np.random.default_rng(0).random(ALL) < 0.02)
        events = Simulator().draw(ALL)[0]
        self.events = [
            each | {"click": int(each["click"] and kept)} for each, kept in zip(events, is_kept, strict=True)
        ]
        for events in (self.events[:FIRST], self.events[FIRST:]):
            self.send(events)
            self.learn()
        assert self.store.read_status().breaker.open
        self.learned = self.store.read_status().events

    def configure(self, address):
        kafka = {"bootstrap_servers": address, "topic": self.topic}
        sections = {"learn": {"metrics_port": 0}, "store": {"every_seconds": 1}}
        write_config(self.folder, features=SIMULATED, kafka=kafka, **sections)

    def send(self, events):
        self.broker.send(self.topic, in_arrays(events))

    def learn(self):
        return call(self.folder, "learn", "--stop-at-end").stderr

    def expire_before(self, event):
        expire(self.broker, self.topic, 0, event // PER_MESSAGE)

    def lose_the_checkpoint_of_the_trip(self):
        """A store of format 2 has none."""
        catalog, opened_at = self.store.catalog(), self.store.read_status().breaker.opened_at
        for checkpoint in catalog.checkpoints():
            if checkpoint.events > FIRST and checkpoint.breaker[0] <= opened_at:
                self.store.remove_manifest(checkpoint.version)


@pytest.fixture
def site(tmp_path, apache_broker):
    return Site(tmp_path, apache_broker)


def test_it_goes_back_further_than_the_trip_where_the_topic_has_it_all(site):
    site.lose_the_checkpoint_of_the_trip()
    newest = site.store.catalog().versions[-1]
    call(site.folder, "accept")
    site.learn()
    published = [each.events for each in site.store.catalog().published() if each.version > newest]
    assert published[0] == ALL and min(published) > FIRST


def test_it_gives_up_no_learned_event_that_the_topic_has_lost(site):
    site.lose_the_checkpoint_of_the_trip()
    site.expire_before(ALL)
    said = call(site.folder, "accept").stderr
    site.learn()
    assert site.store.catalog().served().events >= site.learned
    assert "cannot be read again" in said


def test_skipped_events_that_have_expired_stop_no_learner_even_after_a_restart(site):
    call(site.folder, "accept")
    site.expire_before(25_000)
    site.configure(f"127.0.0.1:{free_port()}")  # so that it is killed before it has looked at the topic
    with forked(site.folder, "learn") as learner:
        wait_for(lambda: site.store.read_rewind(site.store.catalog()) is None or learner.poll())
        learner.kill()
        learner.wait()
    site.configure(site.broker.address)
    assert "expired" in site.learn()
    assert site.learned + ALL - 25_000 <= site.store.catalog().served().events < ALL


def test_a_later_loss_stops_a_learner_that_has_taken_up_an_accept(site):
    with forked(site.folder, "learn") as learner:
        status_shows(site.folder, learner, lambda status: status.phase == "learning")
        call(site.folder, "accept")
        status_shows(site.folder, learner, lambda status: status.events == ALL)
        with site.broker.admin() as admin:
            admin.delete_topics([site.topic])
            wait_for(lambda: site.topic not in admin.list_topics())
        site.broker.new_topic(name=site.topic)
        site.send(site.events[SOUND:])
        wait_for(lambda: learner.poll() is not None or site.store.read_status().events > ALL)
        assert learner.poll() == 1
    assert "created again" in learner.log.read_text()
