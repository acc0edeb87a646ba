"""A learner that meets an order to forget, with its events in memory."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.settings import StepSettings
from onnstream.model.state import Erasure, ModelSnapshot, State
from onnstream.model.table.forgotten import ForgottenValues, keys_of_texts
from onnstream.stream.period import Period
from onnstream.stream.store import writer
from onnstream.stream.store.manifest import Traffic
from onnstream.stream.store.store import Store
from tests.stream.conversions.test_feeds import text_column
from tests.support import forgetting
from tests.support.campaigns import DAY, HOUR, Campaign, clicks_on, conversion_loop, mean_cvr, replay
from tests.support.campaigns import FEATURES as OF_CLICKS
from tests.support.forgetting import GONE, START, STRANGER, TAG, newest_checkpoint, traces, traffic
from tests.support.streams import Crash, MemorySource, new_loop, run_loop, snapshot_each_batch, weights_of

FEATURES = FeatureSettings(**forgetting.FEATURES)
STEP = StepSettings(device="cpu", batch_size=200)


def encoded(events, features=FEATURES):
    return Encoder(features).encode_records(events).batch


def erasure(field, *values, until=math.inf, features=FEATURES):
    return Erasure(field, until, keys_of_texts(features, field, values))


def order(folder, until=2e9, *, field="user", values=(GONE,), features=FEATURES):
    return Store(str(folder)).erasures.add(erasure(field, *values, until=until, features=features))


def parts_with(trainer, key, text):
    state = trainer.state()
    in_values = {
        name for name, values in state.values.items() if any(f"{x}" in json.dumps(values) for x in (key, text))
    }
    return in_values | {name for name, array in state.arrays.items() if key.tobytes() in array.tobytes()}


def test_an_event_loses_just_the_values_whose_order_covers_its_time():
    orders = [erasure("user", "a", until=20), erasure("user", "a", "b", until=10), erasure("tags", "x|y", until=10)]
    rows = [(10, "b", "x|z"), (11, "b", "x"), (20, "a", ""), (None, "a", "y|x"), (21, "a", "z"), (5, "c", "z|y")]
    left = [(10, "", "z"), (11, "b", "x"), (20, "", ""), (None, "", ""), (21, "a", "z"), (5, "c", "z")]
    encoder = Encoder(FEATURES, carried=("user",))
    events, expected = (
        encoder.encode_records([{"ts": ts, "user": user, "tags": tags, "click": 0} for ts, user, tags in each]).batch
        for each in (rows, left)
    )
    found, is_emptied = ForgottenValues(FEATURES, orders, ["user"]).taken_from_covered(events, events.times)
    for column in ("keys", "bag_sizes", "bag_keys", "carried"):
        assert getattr(found, column).tolist() == getattr(expected, column).tolist()
    assert np.argwhere(is_emptied).tolist() == [[0, 0], [2, 0], [3, 0], [3, 3]]


def test_a_first_sighting_is_forgotten_too():
    once = encoded([{"ts": START, "user": GONE, "click": 0}])
    ids = []
    for erasures in ([erasure("user", STRANGER)], [erasure("user", GONE)]):
        (trainer := new_loop(FEATURES).trainer).learner.learn(once)
        trainer.forget(erasures)
        trainer.learner.learn(once)
        ids.append(trainer.learner.table_stats().ids)
    assert ids[1] == ids[0] - 1


def test_no_other_score_moves_where_the_level_is_steadied():
    trainer = run_loop(new_loop(FEATURES), encoded(traffic(6000, rate=0.02))).trainer
    offset = trainer.export("full").parts["dense"]["level_offset"]
    trainer.forget([erasure("user", GONE)])
    assert trainer.export("full").parts["dense"]["level_offset"] == offset != trainer.guard.level_offset() != 0
    assert trainer.learner.table_stats().evicted == 0


@pytest.mark.slow
def test_a_running_learner_writes_a_checkpoint_next_and_a_kill_after_it_changes_no_bit(tmp_path, monkeypatch):
    events, read, weights = encoded(traffic(3000)), MemorySource.read, []

    def read_and_order(source, count):
        if source.offset < 1000 <= source.offset + count:
            order(folder, START + 2500)
        return read(source, count)

    monkeypatch.setattr(MemorySource, "read", read_and_order)
    monkeypatch.setattr("onnstream.stream.store.pruning._NEWEST_SNAPSHOTS", 1000)
    for folder in (tmp_path / "whole", tmp_path / "killed"):
        if weights:
            with pytest.raises(Crash):
                snapshot_each_batch(new_loop(FEATURES, step=STEP), events, folder, crash_at=2200)
        snapshot_each_batch(loop := new_loop(FEATURES, step=STEP), events, folder)
        weights.append(weights_of(loop))
    assert weights[0] == weights[1]

    later = [each for each in Store(str(folder)).catalog().manifests.values() if each.forgotten]
    assert later[0].checkpoint and later[0].published
    covered = [each for each in later if each.events <= 2500]
    assert len(covered) > 3 and not any(traces(folder, each, "user", GONE) for each in covered)
    assert "rows" in traces(folder, later[-1], "user", GONE)


def test_a_replay_without_most_values_of_a_field_raises_no_warning(tmp_path):
    events = encoded(traffic(14_000))
    run_loop(new_loop(FEATURES), events[:8000], tmp_path)
    order(tmp_path, values=[GONE, *(f"u{number}" for number in range(38))])
    loop = run_loop(new_loop(FEATURES), events, tmp_path)
    assert not loop.trainer.guard.watch.warnings.raised and newest_checkpoint(tmp_path).published


def test_events_that_wait_in_the_breaker_lose_the_value_and_wait_on(tmp_path):
    events = encoded(traffic(3000) + traffic(2000, START + 3000, rate=0))
    trainer = run_loop(new_loop(FEATURES), events, stop_at=3300).trainer
    (key,), waiting = (gone := erasure("user", GONE)).keys, trainer.guard.breaker.status().waiting_events
    assert {"breaker/keys", "leaps/keys", "watch/own/keys", "watch/rates/held"} <= parts_with(trainer, key, GONE)
    trainer.forget([gone, erasure("tags", TAG)])
    assert not parts_with(trainer, key, GONE) | parts_with(trainer, erasure("tags", TAG).keys[0], TAG)
    assert trainer.guard.breaker.status().waiting_events == waiting > 0


@pytest.mark.slow
def test_a_warning_loses_the_value_s_name_and_then_clears(tmp_path):
    features = FeatureSettings(label="click", categorical=["user", "ad"], time="ts")
    records = traffic(30_000)
    for record in records[15_000:]:
        record["click"] *= record["user"] != GONE
    events, gone = encoded(records, features), erasure("user", GONE)
    trainer = run_loop(new_loop(features), events[:19_000], tmp_path).trainer
    assert [(each.kind, each.value) for each in trainer.guard.warnings()] == [("segment_shift", GONE)]

    order(tmp_path)
    (warning,) = run_loop(new_loop(features), events[:19_000], tmp_path).trainer.guard.warnings()
    assert warning.message.startswith('Events with a forgotten value in the field "user"')
    assert not traces(tmp_path, newest_checkpoint(tmp_path), "user", GONE)
    trainer = run_loop(new_loop(features), events, tmp_path).trainer
    assert not trainer.guard.warnings() and not parts_with(trainer, gone.keys[0], GONE)


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_campaign_s_waiting_clicks_go_and_the_others_are_learned_with_no_hold(is_broken):
    gone, others = Campaign(GONE, 0.3, 12 * HOUR, last_day=9), [Campaign(f"c{n}", 0.2, 12 * HOUR) for n in range(2)]
    clicks = clicks_on([gone, *others], 13, 700)
    cells = {name: [str(record[name]) for record in clicks.records] for name in clicks.records[0]}
    events = Encoder(OF_CLICKS).encode_columns({name: text_column(cells[name]) for name in cells}).batch
    is_its = np.array(cells["campaign"]) == GONE
    converted_at = np.where(
        is_broken & is_its & (clicks.converted_at > events.times[0] + 6 * DAY), np.nan, clicks.converted_at
    )
    end, (key,) = np.flatnonzero(is_its)[-1] + 1, (order := erasure("campaign", GONE, features=OF_CLICKS)).keys
    replay(loop := conversion_loop(), events[:end], converted_at[:end])
    trainer, waiting = loop.trainer, loop.status().conversions.waiting_clicks
    assert [each.value for each in trainer.guard.warnings()] == [GONE] * is_broken
    assert {"novelty", "anchor", "cohorts"} <= {
        name.split("/")[2] for name in parts_with(trainer, key, GONE) if name.startswith("conversions/watch/")
    }

    trainer.forget([order])

    assert not parts_with(trainer, key, GONE)
    assert trainer.conversions.status().waiting_clicks == pytest.approx(2 / 3 * waiting, rel=0.05)
    replay(loop, events[end:], converted_at[end:])
    assert len(trainer.guard.watch.warnings.raised) == is_broken and not loop.status().conversions.held_by
    assert key not in trainer.learner.export("full").parts["cvr"]["keys"]
    assert mean_cvr(loop, others[0]) == pytest.approx(0.2, rel=0.15)


def test_the_digest_of_an_event_with_one_field_is_not_its_key():
    features = FeatureSettings(label="click", categorical=["user"], time="ts")
    (period := Period(features.fields)).add(events := encoded([{"ts": START, "user": GONE, "click": 0}], features))
    assert len(digests := period.state().arrays["digests"]) == 1 and events.keys[0, 0] not in digests


@pytest.mark.parametrize(("lag_hours", "order_days"), [(0, 3), (13, 4)])
def test_the_last_copy_leaves_the_store_when_the_page_says(tmp_path, monkeypatch, lag_hours, order_days):
    """With `keep_days = 1`, an order at noon, and a checkpoint every three hours."""
    midnight, keys, forgotten, gone_at = START // DAY * DAY, erasure("user", GONE).keys, (), {}
    writing = writer.Writer(Store(str(tmp_path)), keep_days=1)
    for hour in range(0, 100, 3):
        now = midnight + hour * HOUR
        monkeypatch.setattr(writer, "time", SimpleNamespace(time=lambda now=now: now))
        forgotten = (order(tmp_path, now),) if hour == 12 else forgotten
        model = ModelSnapshot({}, {"rows": {"keys": keys[:0] if forgotten else keys}})
        traffic_then = Traffic(event_time=now - lag_hours * HOUR)
        writing.write(writer.Draft("checkpoint", model, State(), hour, traffic=traffic_then, forgotten=forgotten))
        for folder in ("data", "forget") if forgotten else ():
            if not any(keys.tobytes() in path.read_bytes() for path in (tmp_path / folder).rglob("*.*")):
                gone_at.setdefault(folder, hour / 24)
    assert gone_at == {"data": 3, "forget": order_days}
