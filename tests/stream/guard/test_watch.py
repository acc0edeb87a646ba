import copy
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.stream.guard.watch import TrafficWatch
from onnstream.stream.settings import GuardSettings, SimulatedFault
from onnstream.stream.simulator import Simulator
from tests.support import market
from tests.support.faults import KINDS, break_from, with_times
from tests.support.incidents import default_loop, with_clicks_times
from tests.support.logs import LOGS
from tests.support.market import DriftingMarket
from tests.support.streams import new_loop, real, run_loop, simulated, weights_of

FEATURES = Simulator.features
SOUND = with_times(simulated(150_000))
FAULT_AT = 50_000


def constant(batch):
    """A model that explains nothing by the traffic's mix, so that every doubt of the counts becomes a warning."""
    return np.full(len(batch), 0.1, np.float32)


def watched(events, watch=None, read=0, features=FEATURES, score=constant):
    watch = copy.deepcopy(watch) if watch else TrafficWatch(features, GuardSettings(), score)
    for start in range(0, len(events), 250):
        watch.add(events[start : start + 250], read + min(start + 250, len(events)))
    return watch


def named(watch):
    return [(warning.kind, warning.field) for warning in watch.warnings.raised]


@pytest.fixture(scope="module")
def warm():
    return watched(SOUND[:FAULT_AT])


@pytest.fixture(scope="module", params=["criteo", "airbnb"])
def real_log(request):
    log, features = with_times(real(request.param)), LOGS[request.param].features
    return log, features, watched(log[:100_000], features=features)


@pytest.mark.parametrize("fault", KINDS)
def test_a_fault_in_a_real_log_is_named_within_3000_expected_clicks(real_log, fault):
    log, features, watch = real_log
    broken = break_from(100_000, 100_000 + int(3000 / log.labels.mean()), log, features, fault)
    assert named(watched(broken.events, watch, 100_000)) == [(broken.kind, broken.field)]


@pytest.mark.parametrize("fault_at", range(50_000, 53_000, 600))
def test_a_warning_gives_the_click_rate_since_the_change_alone(warm, fault_at):
    events = SOUND[FAULT_AT:70_000]
    broken = replace(events, labels=events.labels * (np.arange(FAULT_AT, 70_000) < fault_at))
    messages = [warning.message for warning in watched(broken, warm, FAULT_AT).warnings.raised]
    assert "clicks much less: 0%, against" in messages[0]


@pytest.mark.parametrize("name", ["criteo", "avazu", "talkingdata", "airbnb", "ebnerd"])
def test_a_clean_log_raises_no_warning(name):
    watch = watched(events := real(name), features=LOGS[name].features)
    watch.finish(len(events))
    assert named(watch) == []


@pytest.mark.slow
def test_a_million_simulated_events_with_drift_and_new_ads_raise_no_warning():
    simulator, encoder = Simulator(drift_period=5_000_000, ad_lifetime=300_000), Encoder(FEATURES)
    watch = TrafficWatch(FEATURES, GuardSettings(), constant)
    for read in range(2000, 1_000_001, 2000):
        watch.add(encoder.encode_columns(simulator.draw_columns(2000)[0]).batch, read)
    assert named(watch) == []


@pytest.mark.parametrize("fault", KINDS)
def test_a_warning_says_when_it_began_stands_while_it_lasts_and_clears_after_it(warm, fault):
    broken = break_from(FAULT_AT, 95_000, SOUND, FEATURES, fault)
    if broken.kind == "time_reversed":
        broken = broken._replace(events=replace(broken.events, times=broken.events.times - 5000))
    during = watched(broken.events, warm, FAULT_AT)
    (standing,) = during.warnings.standing
    assert (standing.warning.kind, standing.warning.field) == (broken.kind, broken.field)
    assert SOUND.times[FAULT_AT - 4000] < standing.warning.since <= SOUND.times[FAULT_AT]

    after = watched(with_times(simulated(190_000))[95_000:], during, 95_000)
    assert after.warnings.standing == []
    assert named(after) == named(during)


@pytest.mark.parametrize("fault", KINDS)
def test_an_accepted_change_raises_no_second_warning(warm, fault):
    events = break_from(FAULT_AT, 130_000, SOUND, FEATURES, fault).events
    watch = watched(events[:25_000], warm, FAULT_AT)
    assert watch.accept([warning.events for warning in watch.warnings.raised])
    watch = watched(events[25_000:], watch, FAULT_AT + 25_000)
    assert (len(named(watch)), watch.warnings.standing) == (1, [])


def test_a_second_spell_is_a_second_warning(warm):
    spells = [break_from(start, start + 20_000, SOUND, FEATURES, "clicks doubled").events for start in (50_000, 95_000)]
    watch = watched(Batch.concat([spells[0], SOUND[70_000:95_000], spells[1]]), warm, FAULT_AT)
    assert [warning.since for warning in watch.warnings.raised] == pytest.approx(SOUND.times[[48_000, 93_000]], abs=250)


def test_a_warning_stands_for_ten_minutes_of_event_time_however_short_the_fault():
    events = replace(SOUND, keys=SOUND.keys.copy(), times=1.7e9 + np.arange(len(SOUND)) / 200)
    events.keys[28_000:48_000, 2] = Encoder(FEATURES).missing_keys[2]
    watch = watched(events[:130_000])
    assert "field_missing" in [each.warning.kind for each in watch.warnings.standing]
    later = replace(events[130_000:], times=events.times[130_000:] + 300)
    assert watched(later, watch, 130_000).warnings.standing == []


@pytest.mark.parametrize("slots", [1, 100])
@pytest.mark.slow
def test_another_mix_of_the_same_traffic_is_no_shift(slots):
    """Traffic that always clicked more grows. Counts explain that of one large value, and the model that of many."""
    random, features = np.random.default_rng(0), FeatureSettings(label="y", categorical=["slot"])
    is_top = random.random(60_000) < np.where(np.arange(60_000) < 40_000, 0.1, 0.7)
    clicks = random.random(60_000) < np.where(is_top, 0.5, 0.1)
    numbers = is_top * slots + random.integers(slots, size=60_000)
    records = [{"slot": int(slot), "y": int(click)} for slot, click in zip(numbers, clicks, strict=True)]
    events = Encoder(features).encode_records(records).batch
    assert named(watched(events, features=features)) == [("rate_shift", None)] * (slots > 1)
    assert run_loop(new_loop(features), events).status().totals.warnings == {}


def test_a_better_ad_that_had_no_luck_in_its_first_impressions_is_no_shift_when_it_wins_the_traffic():
    """It clicks once in 22 and the old one once in 50, but its first 400 impressions brought three clicks."""
    places, features = np.arange(150_000), FeatureSettings(label="y", categorical=["ad"])
    is_won, is_tried = places >= 100_000, (places % 200 == 0) & (places >= 20_000)
    is_new = is_tried | is_won & (places % 7 > 0)
    clicks = np.where(is_new, np.where(is_won, places % 22 == 0, places % 30_000 == 0), places % 50 == 1)
    kinds = Encoder(features).encode_records([{"ad": ad, "y": click} for ad in (0, 1) for click in (0, 1)]).batch
    events = kinds[2 * is_new + clicks]
    assert named(watched(events, features=features)) == []


@pytest.mark.parametrize(
    ("fault", "field", "value"),
    [(SimulatedFault.SITE_CLICKS_LOST, "site", "0"), (SimulatedFault.FIELD_EMPTIED, "country", None)],
)
def test_the_field_and_the_value_are_named(fault, field, value):
    simulator, encoder = Simulator(), Encoder(FEATURES)
    records = simulator.draw_with_truth(40_000) + simulator.draw_with_truth(20_000, fault)
    (warning,) = watched(encoder.encode_records(records).batch).warnings.raised
    assert (warning.field, warning.value) == (field, value)
    assert f'"{field}"' in warning.message


def test_a_member_of_a_list_is_a_segment_too():
    random, features = np.random.default_rng(0), FeatureSettings(label="y", multi_valued=["tags"])
    records = [{"tags": random.choice(20, 2).tolist(), "y": int(random.random() < 0.3)} for _ in range(30_000)]
    for record in records[22_000:]:
        record["y"] *= 7 not in record["tags"]
    (warning,) = watched(Encoder(features).encode_records(records).batch, features=features).warnings.raised
    assert (warning.kind, warning.field, warning.value) == ("segment_shift", "tags", "7")


@pytest.mark.parametrize("order", ["by label", "clicks first", "newest first", "shuffled"])
def test_a_log_in_another_order_than_time_raises_a_warning(order):
    log = replace(SOUND[:5000], times=1.7e9 + 60.0 * np.arange(5000))
    keys = {"by label": log.labels, "clicks first": -log.labels, "newest first": -log.times}
    events = log[np.argsort(keys.get(order, np.random.default_rng(0).random(5000)), kind="stable")]
    assert ("time_reversed", None) in named(watched(events))
    if order in ("by label", "clicks first"):
        assert named(watched(replace(events, times=events.times * np.nan))) == [("rate_shift", None)]


@settings(max_examples=20)
@given(st.floats(0, 1800), st.lists(st.integers(0, 19_999), max_size=20))
def test_steady_disorder_and_stray_times_are_no_reversal_and_do_not_move_the_clock(disorder, strays):
    times = SOUND.times[:20_000] - disorder * np.random.default_rng(0).random(20_000)
    times[strays] = 4e9
    watch = watched(replace(SOUND[:20_000], times=times))
    assert named(watch) == []
    assert watch.event_time() == pytest.approx(SOUND.times[19_999], abs=60)


def test_its_memory_does_not_grow_with_the_values_or_the_lists():
    random, features = np.random.default_rng(0), FeatureSettings(label="y", categorical=["id"], multi_valued=["tags"])
    watch = TrafficWatch(features, GuardSettings(), constant)
    template = Encoder(features).encode_records([{"y": number % 2} for number in range(500)]).batch
    for read in range(500, 16_001, 500):
        keys, bag_keys = (random.integers(2**64, size=size, dtype=np.uint64) for size in ((500, 2), 500 * 2000))
        watch.add(replace(template, keys=keys, bag_keys=bag_keys, bag_sizes=template.bag_sizes * 2000), read)
    assert 20 << 20 < sum(array.nbytes for array in watch.state().arrays.values()) < 30 << 20


@pytest.mark.slow
def test_a_stop_anywhere_ends_in_the_same_warnings_and_the_same_state(tmp_path):
    broken = [break_from(40_000, 50_000, SOUND, FEATURES, "one value's clicks lost").events]
    broken.append(break_from(50_000, 70_000, SOUND, FEATURES, "a field respelt").events)
    events = Batch.concat([SOUND[:40_000], *broken])
    whole = run_loop(new_loop(), events)
    for stop_at in (300, 33_333, 44_000, 52_500, 61_000, None):
        resumed = run_loop(new_loop(), events, tmp_path, stop_at)
    assert set(whole.status().totals.warnings) == {"segment_shift", "field_unknown"}
    assert (resumed.status().warnings, resumed.status().totals) == (whole.status().warnings, whole.status().totals)
    assert weights_of(resumed) == weights_of(whole)
    ours, theirs = (loop.trainer.guard.watch.state().arrays for loop in (resumed, whole))
    assert {name: array.tobytes() for name, array in ours.items()} == {n: a.tobytes() for n, a in theirs.items()}


@pytest.mark.parametrize("fault", ["a field emptied", "a field respelt"])
@pytest.mark.parametrize("kept", [0.5, 0.25])
@pytest.mark.slow
def test_a_broken_field_does_not_hide_lost_clicks(fault, kept):
    broken = break_from(FAULT_AT, 80_000, SOUND, FEATURES, fault)
    loop = run_loop(default_loop(FEATURES), Batch.concat([SOUND[:FAULT_AT], with_clicks_times(broken.events, kept)]))
    assert set(named(loop.trainer.guard.watch)) == {(broken.kind, broken.field), ("rate_shift", None)}


def test_a_new_ad_that_wins_all_the_traffic_is_no_new_spelling_but_new_spellings_of_the_devices_are():
    events = DriftingMarket(0.002).draw(400_000)
    ad, device = (market.FEATURES.fields.index(field) for field in ("ad", "device"))
    events.keys[200_000:, ad] = np.where(np.arange(200_000) % 2, 1234567, 7654321)
    events.keys[300_000:, device] *= np.uint64(0x9E3779B97F4A7C15)
    assert named(watched(events, features=market.FEATURES)) == [("field_unknown", "device")]
