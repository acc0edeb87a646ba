import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.settings import StepSettings
from onnstream.stream.guard.evidence import Change
from onnstream.stream.guard.guard import Guard
from onnstream.stream.publishing.publisher import Publisher
from onnstream.stream.settings import GuardSettings, SamplingSettings
from onnstream.stream.simulator import Simulator
from onnstream.stream.source import News, SourceStats
from onnstream.stream.store import steering
from onnstream.stream.store.loading import load_scorer
from onnstream.stream.store.settings import StoreSettings
from onnstream.stream.store.store import Store
from tests.support.logs import LOGS
from tests.support.streams import MemorySource, new_loop, real, run_loop, simulated, weights_of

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


@pytest.mark.parametrize("name", ["avazu", "bank"])  # test_holds.py has the larger logs
def test_a_real_log_is_learned_whole_and_published(tmp_path, name):
    events = real(name)
    status = run_loop(new_loop(LOGS[name].features), events, tmp_path).status()
    assert status.totals.skipped_events == 0
    assert status.events == len(events)
    assert set(status.totals.warnings) == ({"rate_shift"} if name == "bank" else set())  # whose rate does leap
    assert name == "bank" or Store(str(tmp_path)).catalog().served().events == len(events)


def test_a_stop_at_any_stage_of_an_incident_changes_nothing(tmp_path):
    events = with_incident(simulated(12_000), 5000, 9000)
    whole, stages = run_loop(new_loop(step=STEP), events), []
    for stop_at in (5400, 8000, 9010, None):
        resumed = run_loop(new_loop(step=STEP), events, tmp_path, stop_at)
        stages.append((resumed.status().breaker.waiting_events > 0, resumed.status().breaker.open))
    assert stages[:2] == [(True, False), (False, True)]
    assert weights_of(resumed) == weights_of(whole)
    assert resumed.status().totals == whole.status().totals


def test_with_no_holds_the_last_good_model_is_published_once_and_later_checkpoints_are_held(tmp_path):
    events, guard = with_incident(simulated(10_000), 5000, 10_000), GuardSettings(hold_on=[])
    run_loop(new_loop(step=STEP, guard=guard), events, tmp_path, stop_at=8000)
    run_loop(new_loop(step=STEP, guard=guard), events, tmp_path)
    manifests = Store(str(tmp_path)).catalog().manifests.values()
    assert [manifest.held_by for manifest in manifests] == [None, "breaker", "breaker"]
    assert Store(str(tmp_path)).catalog().served().events == pytest.approx(5000, abs=128)


def test_an_accepted_change_is_learned_and_does_not_excuse_the_next(tmp_path):
    events = with_incident(with_incident(simulated(50_000), 5000, 30_000, "nine in ten"), 30_000, 50_000, "all")
    opened = run_loop(new_loop(step=STEP), events, tmp_path, stop_at=8000).status()
    steering.accept(Store(str(tmp_path)), pytest.fail)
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
    steady = replace(simulated(5376), labels=(np.arange(5376) % 32 == 31).astype(np.float32))
    events, trainer = with_incident(steady, 5120, 5376), new_loop(step=STEP).trainer  # eight clicks are missing
    for start in range(0, 5376, 128):
        trainer.step(events[start : start + 128], News({}))
    assert trainer.events == 5248
    for _ in range(3):
        trainer.guard.note_quiet()
    trainer.step(events[:0], News({}))
    assert trainer.events == 5376


class Bursts(MemorySource):
    """Falls silent after every `size` events, for as many reads as a few seconds take."""

    def __init__(self, events, position, size):
        super().__init__(events, position)
        self.size, self.silent_reads = size, 0

    def read(self, count):
        if self.silent_reads:
            self.silent_reads -= 1
            return self.events[:0]
        batch = super().read(min(count, self.size - self.offset % self.size))
        self.silent_reads = 0 if self.offset % self.size else 4
        return batch

    def stats(self):
        return SourceStats(lag_messages=0 if self.offset % self.size == 0 else 1)


def run_in_bursts(folder, events, size):
    loop = new_loop()
    publisher = Publisher(StoreSettings(url=str(folder)), loop.trainer, periodic=False)
    source = Bursts(events, publisher.position, size)
    loop.run(source, source.stopping, publisher)
    return loop.status()


@pytest.fixture(scope="module")
def simulated_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    run_loop(new_loop(), simulated(30_000), folder)
    return folder


@pytest.mark.parametrize("size", [1500, 4])
@pytest.mark.slow
def test_evidence_adds_up_across_silences(simulated_store, tmp_path, size):
    events, probe = with_incident(simulated(34_500), 30_000, 34_500), simulated(2000, seed=0)
    shutil.copytree(simulated_store, tmp_path, dirs_exist_ok=True)
    status = run_in_bursts(tmp_path, events, size)
    assert "breaker" in status.holds
    assert status.events + status.totals.skipped_events == len(events)
    assert mean_served(tmp_path, probe) == pytest.approx(mean_served(simulated_store, probe), rel=0.2)


def test_a_quiet_healthy_topic_is_learned_promptly(simulated_store, tmp_path):
    shutil.copytree(simulated_store, tmp_path, dirs_exist_ok=True)
    assert run_in_bursts(tmp_path, simulated(31_000), 5).events == 31_000


def test_the_end_of_the_stream_lets_no_outage_through(simulated_store, tmp_path):
    """As when a job runs `learn --stop-at-end` on a few events at a time."""
    events = with_incident(simulated(33_000), 30_000, 33_000)
    shutil.copytree(simulated_store, tmp_path, dirs_exist_ok=True)
    statuses = [run_loop(new_loop(), events[:end], tmp_path).status() for end in (31_000, 32_000, 33_000)]
    assert statuses[0].breaker.waiting_events == pytest.approx(1000, abs=100)
    assert (statuses[-1].breaker.open, statuses[-1].events) == (True, pytest.approx(30_000, abs=100))


def test_what_waits_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr("onnstream.stream.guard.breaker._MAX_WAITING_BYTES", 4 << 20)
    features = FeatureSettings(label="y", multi_valued=["tags"])
    guard, template = new_guard(features), Encoder(features).encode_records([{"y": 0}] * 100).batch
    feed(guard, 0.1, 0.1, 10_000, template, np.random.default_rng(0))
    batch = replace(template[:10], bag_sizes=np.full((10, 1), 10_000, np.int32), bag_keys=np.ones(100_000, np.uint64))
    sizes = []
    while not guard.breaker.trips:
        guard.admit(batch, Scores(0.1, 10), {})
        sizes.append(sum(array.nbytes for array in guard.breaker.state().arrays.values()))
    assert 3 << 20 < max(sizes[:-1]) <= 4 << 20


def test_the_end_of_a_storm_is_no_outage_but_lost_clicks_in_a_storm_are():
    guard, random = new_guard(), np.random.default_rng(0)
    for true_ctr, scored_ctr in ((0.05, 0.05), (0.2, 0.2), (0.6, 0.6), (0.05, 0.6), (0.2, 0.2), (0.6, 0.6)):
        feed(guard, true_ctr, scored_ctr, 20_000, simulated(100), random)
    assert guard.breaker.trips == 0
    feed(guard, 0, 0.6, 2000, simulated(100), random)
    assert guard.breaker.trips == 1


def test_a_rewind_undoes_an_accept(tmp_path):
    events, store = with_incident(simulated(12_000), 5000, 12_000, "nine in ten"), Store(str(tmp_path))
    run_loop(new_loop(step=STEP), events, tmp_path, stop_at=4096)
    run_loop(new_loop(step=STEP), events, tmp_path, stop_at=9000)
    steering.accept(store, pytest.fail)
    assert not run_loop(new_loop(step=STEP), events, tmp_path).status().breaker.open
    steering.rewind(store, 1, None)
    assert run_loop(new_loop(step=STEP), events, tmp_path).status().breaker.open


class Scores:
    def __init__(self, ctr, count):
        self._ctr, self.were_needed = np.full(count, ctr, np.float32), False

    @property
    def ctr(self):
        self.were_needed = True
        return self._ctr


def new_guard(features=Simulator.features):
    return Guard(features, GuardSettings(), 20_000, lambda batch: np.full(len(batch), 0.1, np.float32))


def feed(guard, true_ctr, scored_ctr, count, template, random):
    """Gives the share of batches that needed a scoring pass of their own."""
    size, doubted = len(template), 0
    for _ in range(count // size):
        scores = Scores(scored_ctr, size)
        guard.admit(replace(template, labels=(random.random(size) < true_ctr).astype(np.float32)), scores, {})
        doubted += scores.were_needed
    return doubted / (count // size)


@pytest.mark.parametrize("ctr", [0.0005, 0.002, 0.03, 0.25, 0.5, 0.9])
@pytest.mark.slow
def test_steady_traffic_is_seldom_doubted_and_lost_clicks_trip_at_any_rate(ctr):
    guard, random, template = new_guard(), np.random.default_rng(0), simulated(256)
    assert feed(guard, ctr, ctr, min(1_000_000, round(30_000 / min(ctr, 1 - ctr))), template, random) < 0.1
    assert (guard.breaker.trips, guard.warnings()) == (0, ())
    feed(guard, ctr / 10, ctr, round(300 / min(ctr, 0.1)), template, random)
    assert guard.breaker.trips == 1
    feed(guard, ctr, ctr, round(100 / min(ctr, 0.1)), template, random)
    assert not guard.breaker.status().open


def test_a_leap_that_outlived_the_watchs_doubt_ends_once_the_clicks_are_back():
    """As after an upgrade from format 2."""
    guard, random, template = new_guard(), np.random.default_rng(0), simulated(50)
    feed(guard, 0.25, 0.25, 5000, template, random)
    saved = guard.states()
    saved["breaker"].values.update(verdict="leap", is_waiting=True, change=asdict(Change(1, 80, 80.0, 20.0)))
    guard.restore(saved, fields_changed=False)
    feed(guard, 0.25, 0.25, 500, template, random)
    assert (guard.breaker.status().waiting_events, guard.breaker.trips) == (0, 0)


def test_dense_clicks_next_to_never_raise_a_doubt_by_chance():
    assert feed(new_guard(), 0.25, 0.25, 500_000, simulated(256), np.random.default_rng(0)) < 0.002


@pytest.mark.parametrize(("true_ctr", "scored_ctr"), [(0.01, 0.01), (0.99, 0.99), (0.1, 0.25), (0.6, 0.25)])
def test_a_change_that_is_mild_or_that_the_model_foresaw_does_not_trip_it(true_ctr, scored_ctr):
    guard, random = new_guard(), np.random.default_rng(0)
    feed(guard, 0.25, 0.25, 10_000, simulated(100), random)
    feed(guard, true_ctr, scored_ctr, 50_000, simulated(100), random)
    assert guard.skipped_events == 0


@pytest.mark.parametrize(
    ("ctr", "broken_ctr", "size", "seed"),
    [(0.25, 1, 32, 15), (0.03, 1, 256, 2), (0.25, 0, 32, 21), (0.03, 0, 256, 37), (0.03, 0.003, 32, 26)],
)
def test_an_outage_that_begins_during_a_doubt_trips_it(ctr, broken_ctr, size, seed):
    """With these seeds chance has just raised a doubt, whose sound events make the whole change look mild."""
    guard, random, template = new_guard(), np.random.default_rng(seed), simulated(size)
    onset = int(700 / ctr) + int(random.integers(size))
    events = np.arange((onset + int(500 / ctr)) // size * size)
    clicks = random.random(len(events)) < np.where(events < onset, ctr, broken_ctr)
    for labels in clicks.astype(np.float32).reshape(-1, size):
        guard.admit(replace(template, labels=labels), Scores(ctr, size), {})
    assert guard.breaker.trips == 1
