import shutil
from dataclasses import replace

import numpy as np
import pytest

from model.batch import Batch
from model.settings import StepSettings
from stream.guard.breaker import Breaker
from stream.settings import GuardSettings, SamplingSettings
from stream.store import steering
from stream.store.loading import load_scorer
from stream.store.store import Store
from tests.support.logs import LOGS
from tests.support.streams import new_loop, real, run_loop, simulated, weights_of

STEP = StepSettings(device="cpu", batch_size=128)
CRITEO = LOGS["criteo"].features


def broken(events, fault):
    survives = np.random.default_rng(0).random(len(events)) < 0.1
    labels = {"lost": events.labels * 0, "nine in ten": events.labels * survives, "all": events.labels * 0 + 1}[fault]
    return replace(events, labels=labels)


def with_incident(events, start, end, fault="lost"):
    return Batch.concat([events[:start], broken(events[start:end], fault), events[end:]])


def mean_served(folder, events):
    return load_scorer(Store(str(folder)))[0].score(events).ctr.mean()


@pytest.fixture(scope="module")
def criteo_store(tmp_path_factory):
    """Stops short of the incident, so that it begins in the middle of a batch."""
    folder = tmp_path_factory.mktemp("criteo")
    run_loop(new_loop(CRITEO), real("criteo")[:39_990], folder)
    return folder


@pytest.mark.parametrize("fault", ["lost", "nine in ten", "all"])
def test_broken_tracking_on_criteo_leaves_the_served_model_alone(criteo_store, tmp_path, fault):
    events, probe = with_incident(real("criteo")[:63_000], 40_000, 60_000, fault), real("criteo")[100_000:102_000]
    shutil.copytree(criteo_store, tmp_path, dirs_exist_ok=True)
    before = mean_served(tmp_path, probe)

    during = run_loop(new_loop(CRITEO), events[:60_000], tmp_path).status()
    assert "breaker" in during.holds
    assert during.quality.lifetime.events == 60_000 == during.events + during.totals.skipped_events
    assert mean_served(tmp_path, probe) == pytest.approx(before, rel=0.15)

    after = run_loop(new_loop(CRITEO), events, tmp_path).status()
    assert after.holds == ()
    assert after.totals.breaker_trips == 1
    assert after.events > during.events + 2500
    assert Store(str(tmp_path)).catalog().served().events == after.events
    assert mean_served(tmp_path, probe) == pytest.approx(before, rel=0.15)


@pytest.mark.parametrize("name", ["criteo", "avazu", "talkingdata", "bank"])
def test_a_real_log_is_learned_whole_and_published(tmp_path, name):
    events = real(name)
    status = run_loop(new_loop(LOGS[name].features), events, tmp_path).status()
    assert status.totals.skipped_events == 0
    assert Store(str(tmp_path)).catalog().served().events == len(events)


def test_a_stop_at_any_stage_of_an_incident_changes_nothing(tmp_path):
    events = with_incident(simulated(12_000), 5000, 9000)
    whole, stages = run_loop(new_loop(step=STEP), events), []
    for stop_at in (5400, 8000, 9010, None):
        resumed = run_loop(new_loop(step=STEP), events, tmp_path, stop_at)
        stages.append((resumed.status().breaker.waiting_events > 0, resumed.status().breaker.open))
    assert stages[:2] == [(True, False), (False, True)]
    assert weights_of(resumed) == weights_of(whole)
    assert resumed.status().totals == whole.status().totals


def test_the_last_good_model_is_published_once_and_later_checkpoints_are_held(tmp_path):
    events = with_incident(simulated(10_000), 5000, 10_000)
    run_loop(new_loop(step=STEP), events, tmp_path, stop_at=8000)
    run_loop(new_loop(step=STEP), events, tmp_path)
    manifests = Store(str(tmp_path)).catalog().manifests.values()
    assert [manifest.held_by for manifest in manifests][-2:] == [None, "breaker"]


def test_an_accepted_change_is_learned_and_does_not_excuse_the_next(tmp_path):
    events = with_incident(with_incident(simulated(50_000), 5000, 30_000, "nine in ten"), 30_000, 50_000, "all")
    opened = run_loop(new_loop(step=STEP), events, tmp_path, stop_at=8000).status()
    steering.accept(Store(str(tmp_path)))
    accepted = run_loop(new_loop(step=STEP), events, tmp_path, stop_at=29_000).status()
    assert (opened.breaker.open, accepted.breaker.open) == (True, False)
    assert accepted.events > opened.events + 20_000
    assert run_loop(new_loop(step=STEP), events, tmp_path).status().breaker.open


def test_switched_off_it_lets_everything_be_learned():
    events = with_incident(simulated(9000), 5000, 9000)
    assert run_loop(new_loop(step=STEP, guard=GuardSettings(breaker=False)), events).status().events == 9000


def test_it_trips_and_recovers_on_traffic_that_was_sampled_upstream():
    events = with_incident(simulated(60_000), 20_000, 40_000)
    sampled = events[(events.labels > 0) | (np.random.default_rng(0).random(len(events)) < 0.1)]
    status = run_loop(new_loop(step=STEP, sampling=SamplingSettings(upstream_negatives=0.1)), sampled).status()
    assert (status.totals.breaker_trips, status.breaker.open) == (1, False)
    assert status.totals.skipped_events == pytest.approx(2000, rel=0.2)


def test_doubted_events_are_learned_when_the_topic_goes_quiet():
    events, trainer = with_incident(simulated(5248), 5120, 5248), new_loop(step=STEP).trainer
    for start in range(0, 5248, 128):
        batch = events[start : start + 128]
        trainer.learn(trainer.guard.admit(batch, trainer.score(batch)))
    assert trainer.events == 5120
    for _ in range(3):
        trainer.guard.breaker.note_quiet()
    trainer.learn(trainer.guard.admit(events[:0], trainer.score(events[:0])))
    assert trainer.events == 5248


def feed(breaker, true_ctr, scored_ctr, count, size, random):
    """Gives the share of batches that needed a scoring pass of their own."""
    template, doubted = simulated(size), 0
    for _ in range(count // size):
        batch = replace(template, labels=(random.random(size) < true_ctr).astype(np.float32))
        if not breaker.passes(batch):
            doubted += 1
            breaker.judge(batch, np.full(size, scored_ctr, np.float32))
    return doubted / (count // size)


@pytest.mark.parametrize("ctr", [0.002, 0.03, 0.25, 0.9])
def test_steady_traffic_is_seldom_doubted_and_lost_clicks_trip_at_any_rate(ctr):
    breaker, random = Breaker(GuardSettings()), np.random.default_rng(0)
    assert feed(breaker, ctr, ctr, 1_000_000, 256, random) < 0.02
    assert breaker.trips == 0
    feed(breaker, ctr / 10, ctr, 150_000, 256, random)
    assert breaker.trips == 1
    assert breaker.status().odds_ratio < 1 / 6
    feed(breaker, ctr, ctr, 50_000, 256, random)
    assert not breaker.status().open


@pytest.mark.parametrize(("true_ctr", "scored_ctr"), [(0.01, 0.01), (0.99, 0.99), (0.1, 0.25), (0.6, 0.25)])
def test_a_change_that_is_mild_or_that_the_model_foresaw_does_not_trip_it(true_ctr, scored_ctr):
    breaker, random = Breaker(GuardSettings()), np.random.default_rng(0)
    feed(breaker, 0.25, 0.25, 10_000, 100, random)
    feed(breaker, true_ctr, scored_ctr, 50_000, 100, random)
    assert breaker.skipped_events == 0
