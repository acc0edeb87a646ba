"""What servers bid before, during and after a fault, with the default model and the default guard."""

from dataclasses import replace

import numpy as np
import pytest

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import missing_keys
from onnstream.stream.publishing.publisher import NoPublisher
from onnstream.stream.settings import GuardSettings
from onnstream.stream.store import steering
from onnstream.stream.store.store import Store
from tests.support.incidents import Site, default_loop, follow, served, served_over_truth, with_clicks_times
from tests.support.logs import GUARD_LOGS
from tests.support.market import FEATURES, DriftingMarket, GreedyBidder
from tests.support.streams import MemorySource, real, run_loop, weights_of

pytestmark = pytest.mark.slow

RATE, SOUND_EVENTS = 0.03, 40_000
EVENTS = DriftingMarket(RATE, ad_every=1_000_000).draw(100_000)


@pytest.mark.parametrize("rate", [0.002, 0.03])  # benchmarks/guard.py goes down to 0.0005
def test_a_leap_is_named_within_300_expected_clicks_and_the_served_mean_stays_near_the_truth(tmp_path, rate):
    for incident in map(Site(tmp_path, rate).meet, (0.25, 8)):
        assert 0 < incident.named_after <= 300
        assert incident.warnings.count("rate_shift") == 1
        assert incident.held_from_before
        assert incident.released_after is not None
        assert len(ratios := incident.served_during + incident.served_after) >= 40
        assert 0.75 < min(ratios) < max(ratios) < 1.25


@pytest.mark.parametrize("factor", [0.25, 0])
def test_a_leap_is_named_at_half_of_all_impressions_clicked(factor):
    events = DriftingMarket(0.5).draw(12_000)
    events.labels[10_000:] = with_clicks_times(events[10_000:], factor).labels
    (warning,) = run_loop(default_loop(), events).status().warnings
    assert (warning.kind, warning.events) == ("rate_shift", pytest.approx(10_300, abs=300))


@pytest.mark.parametrize(("rate", "seed"), [(0.0005, 0), (0.002, 1), (0.03, 3), (0.4, 5)])
def test_a_total_loss_is_caught_for_a_model_that_has_learned_30_clicks(tmp_path, rate, seed):
    events = DriftingMarket(rate, seed).draw(round(400 / rate))
    last = np.flatnonzero(events.labels)[29]
    events.labels[last + 1 :] = 0
    status = run_loop(default_loop(), events, tmp_path).status()
    assert [warning.kind for warning in status.warnings] == ["rate_shift"]
    assert 0.5 < served_over_truth(tmp_path, events[: last + 1][-2000:]) < 1.5  # 30 clicks tell the rate no better


def test_the_status_names_the_checks_that_cannot_judge_yet():
    events = DriftingMarket(0.002).draw(450_000)
    waiting = [run_loop(default_loop(), events[:count]).status().waiting_checks for count in (2000, 40_000, None)]
    assert list(map(set, waiting)) == [{"leaps", "shifts", "fields", "gate"}, {"shifts", "fields", "gate"}, set()]


def test_clicks_that_begin_only_after_the_impressions_are_no_leap():
    events = EVENTS[np.arange(60_000)]
    events.labels[:30_000] = 0
    assert run_loop(default_loop(), events).status().totals.warnings == {}


def holds_in(features, get_source):
    """Whatever held the model after any batch, and the run's last status."""
    holds, batches = set(), []

    def look(*_):
        guard = loop.trainer.guard
        batches.append(None)
        objection = len(batches) % 100 == 0 and guard.gate.objection(True)
        holds.update(filter(None, [objection, guard.breaker.opened_at, guard.hold.since, guard.doubted_since]))

    loop = default_loop(features, hook=look)
    source = get_source(loop.trainer.learner.score)
    loop.run(source, source.stopping, NoPublisher())
    return holds, loop.status()


@pytest.mark.parametrize("name", ["criteo", "avazu", "talkingdata", "ebnerd", "airbnb", "obd"])
def test_a_clean_log_is_never_held(name):
    holds, status = holds_in(GUARD_LOGS[name].features, lambda _: MemorySource(real(name)))
    assert (holds, status.totals.warnings, status.events) == (set(), {}, len(real(name)))


def test_two_million_events_of_a_greedy_choice_among_new_ads_are_never_held():
    holds, status = holds_in(FEATURES, lambda score: GreedyBidder(DriftingMarket(0.0008), score, 2_000_000))
    assert status.quality.lifetime.observed_ctr == pytest.approx(0.002, rel=0.25)
    assert (holds, status.totals.warnings, status.events) == (set(), {}, 2_000_000)


def with_fault(fault, start=SOUND_EVENTS, end=60_000):
    events = EVENTS[np.arange(len(EVENTS))]
    if fault == "emptied":
        events.keys[start:end, 0] = missing_keys(FEATURES.fields)[0]
    else:
        events.labels[start:end] = with_clicks_times(events[start:end], fault).labels
    return events


@pytest.mark.parametrize("fault", ["emptied", 0.5, 0.25, 0])
def test_servers_go_back_to_before_a_fault_until_the_model_has_shed_it(tmp_path, fault):
    events, seen = with_fault(fault, end=70_000), {}
    events = Batch.concat([events, DriftingMarket(RATE, ad_every=1_000_000).draw(130_000)[100_000:]])
    loop = follow(default_loop(), events, tmp_path, 1000, lambda read: seen.update({read: served(tmp_path)}))
    at_the_end = seen[min(read for read in seen if read >= 70_000)]
    assert SOUND_EVENTS / 2 < at_the_end.events <= SOUND_EVENTS
    assert served(tmp_path).events == loop.trainer.events
    assert served_over_truth(tmp_path, events[-2000:]) == pytest.approx(1, abs=0.25)


def test_a_fault_that_begins_with_a_new_file_keeps_the_last_files_model_in_service(tmp_path):
    for end in (20_000, SOUND_EVENTS, 55_000):
        run_loop(default_loop(), with_fault(0)[:end], tmp_path)
    assert served(tmp_path).events == SOUND_EVENTS


def test_with_no_holds_a_shift_is_only_named(tmp_path):
    status = run_loop(default_loop(guard=GuardSettings(hold_on=[])), with_fault(0.25)[:55_000], tmp_path).status()
    assert ([warning.kind for warning in status.warnings], status.holds) == (["rate_shift"], ())
    assert served(tmp_path).events == 55_000


def test_with_no_holds_and_no_breaker_a_model_that_has_learned_an_outage_is_still_held(tmp_path):
    guard = GuardSettings(hold_on=[], breaker=False)
    for end in (30_000, 55_000):
        status = run_loop(default_loop(guard=guard), with_fault(0)[:end], tmp_path).status()
    assert (status.events, status.holds, served(tmp_path).events) == (55_000, ("warning",), 30_000)


def test_a_field_that_never_had_a_value_holds_nothing(tmp_path):
    status = run_loop(default_loop(), with_fault("emptied", 0)[:20_000], tmp_path).status()
    assert ([warning.kind for warning in status.warnings], status.holds) == (["field_missing"], ())


@pytest.mark.parametrize("fault", ["emptied", 0.5, 0.25, 8, 0.05])
def test_what_is_accepted_is_all_learned_and_is_the_new_normal(tmp_path, fault):
    events = with_fault(fault, end=None)
    for end in (30_000, 72_000):
        held = run_loop(default_loop(), events[:end], tmp_path).status()
    assert ("warning" in held.holds, served(tmp_path).events) == (True, 30_000)
    assert bool(held.totals.skipped_events) == (fault == 0.05)
    steering.accept(Store(str(tmp_path)), pytest.fail)
    loop = run_loop(default_loop(), events, tmp_path)
    assert (loop.status().holds, loop.trainer.guard.watch.warnings.raised) == ((), [])
    assert served(tmp_path).events == loop.status().events == len(events)


@pytest.mark.parametrize("fault", [0.25, 0.05])
def test_accept_is_taken_up_by_a_learner_that_has_counts_but_no_sample_yet(tmp_path, fault):
    """As after an upgrade, or a change of fields."""
    events = with_fault(fault, end=None)[:72_000]
    run_loop(default_loop(), events, tmp_path)
    steering.accept(Store(str(tmp_path)), pytest.fail)
    fewer = FEATURES.model_copy(update={"categorical": FEATURES.categorical[:-1]})
    status = run_loop(default_loop(fewer), replace(events, keys=events.keys[:, :-1].copy()), tmp_path).status()
    assert (status.holds, status.warnings) == ((), ())


def test_the_level_that_is_served_after_accept_is_the_new_one(tmp_path):
    events = with_fault(0.25, end=None)[:48_000]
    run_loop(default_loop(), events, tmp_path)
    steering.accept(Store(str(tmp_path)), pytest.fail)
    run_loop(default_loop(), events, tmp_path)
    assert served_over_truth(tmp_path, events[-2000:]) == pytest.approx(0.25, rel=0.25)


def test_a_second_fault_that_came_while_the_breaker_was_open_is_accepted_with_it(tmp_path):
    events = with_fault(0.05, end=None)
    events.keys[55_000:, 0] = missing_keys(FEATURES.fields)[0]
    held = run_loop(default_loop(), events[:95_000], tmp_path).status()
    assert {warning.kind for warning in held.warnings} == {"rate_shift", "field_missing"}
    steering.accept(Store(str(tmp_path)), pytest.fail)
    status = run_loop(default_loop(), events, tmp_path).status()
    assert (status.holds, status.warnings, status.events) == ((), (), len(events))


def test_accept_ends_a_hold_that_only_waits_for_the_model_to_shed_a_fault(tmp_path):
    events, end = with_fault(0.25, end=50_000), 52_000
    while (status := run_loop(default_loop(), events[:end], tmp_path).status()).suspicions.shedding_since is None:
        assert "warning" in status.holds
        end += 1000
    steering.accept(Store(str(tmp_path)), pytest.fail)
    assert run_loop(default_loop(), events[:end], tmp_path).status().holds == ()


def test_a_stop_at_any_stage_of_a_hold_ends_in_the_same_bits_and_the_same_warnings(tmp_path):
    events = with_fault(0.25, 30_000, 42_000)[:60_000]
    whole, stages = run_loop(default_loop(), events), set()
    for stop_at in (*range(30_200, 32_000, 300), *range(32_000, 56_000, 1700), None):
        resumed = run_loop(default_loop(), events, tmp_path, stop_at)
        stages.add((resumed.status().holds, resumed.status().suspicions.shedding_since is not None))
    assert stages == {((), False), (("doubt",), False), (("warning",), False), (("warning",), True)}
    assert weights_of(resumed) == weights_of(whole)
    assert (resumed.status().quality, resumed.status().totals) == (whole.status().quality, whole.status().totals)
    assert resumed.trainer.state().values == whole.trainer.state().values
