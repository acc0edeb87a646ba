"""`simulate` on real topics."""

import json

import pytest

from onnstream.stream.simulator import Simulator, market
from onnstream.stream.store.store import Store
from tests.support.campaigns import DAY, HOUR
from tests.support.commands import call, call_json
from tests.support.processes import write_config

FEATURES = Simulator.features.model_dump(exclude_defaults=True)
TIMED = FEATURES | {"time": "ts"}


def configure(folder, broker, features=TIMED, *, join=True, window_seconds=DAY):
    """Returns the topics of events, clicks and conversions."""
    topics = [broker.new_topic() for _ in range(3)]
    write_config(
        folder,
        features=features,
        table={"memory_mb": 16},
        learn={"metrics_port": 0},
        kafka={"bootstrap_servers": broker.address, "topic": topics[0]},
        conversions={"topic": topics[2], "window_seconds": window_seconds, "table_mb": 16},
        **{"join": {"clicks_topic": topics[1]}} if join else {},
    )
    return topics


def dated(broker, topic):
    """Each message's ID and time, as a learner takes them."""
    messages = ((json.loads(record.value), record.timestamp / 1000) for record in broker.records(topic))
    return [(message["impression_id"], message.get("ts", stamp)) for message, stamp in messages]


def test_history_finds_the_fatigue_of_simulated_users_and_the_guard_no_fault(tmp_path):
    write_config(tmp_path, features=TIMED, table={"memory_mb": 32})
    call(tmp_path, "simulate", "--fatigue", "--events", 20_000, "--days", 1, "--output", "tired.jsonl")
    reports = []
    for entries in ([], ["ad", ["user", "ad"]]):
        write_config(tmp_path, features=TIMED | {"history": entries}, table={"memory_mb": 32})
        reports.append(call_json(tmp_path, "train", "tired.jsonl"))
    assert reports[1]["logloss"] < reports[0]["logloss"] - 0.005 and not reports[1]["warnings"]
    assert "--fatigue does not apply" in call(tmp_path, "simulate", "--fatigue", "--market", status=2).stderr


def test_no_conversion_is_dated_after_its_window_however_slow_the_sender(tmp_path, kafka_broker):
    events, _, conversions = configure(tmp_path, kafka_broker, join=False, window_seconds=0.2)
    call(tmp_path, "simulate", "--rate", 3000, "--events", 4000)
    shown = dict(dated(kafka_broker, events))
    delays = [time - shown[name] for name, time in dated(kafka_broker, conversions)]
    assert max(delays) < 0.2
    assert len(delays) > 50 and min(delays) >= 0


@pytest.mark.parametrize("features", [TIMED, FEATURES], ids=["a field", "timestamps"])
def test_a_backlog_of_days_is_joined_and_its_conversions_matched(tmp_path, kafka_broker, features):
    topics = configure(tmp_path, kafka_broker, features)
    said = call(tmp_path, "simulate", "--events", 5000, "--days", 3).stdout
    events, clicks, conversions = (dated(kafka_broker, topic) for topic in topics)
    assert events[-1][1] - events[0][1] == pytest.approx(3 * DAY, rel=0.01)
    stamps = [record.timestamp / 1000 for record in kafka_broker.records(topics[0])]
    assert (stamps[0] > events[-1][1] - HOUR) == ("time" in features)  # so that retention spares them
    assert f"Sent {len(clicks)} clicks" in said and f"Sent {len(conversions)} conversions" in said

    assert "WARNING" not in call(tmp_path, "learn", "--stop-at-end").stderr
    totals = Store(str(tmp_path / "snapshots")).read_status().totals
    learned = dict(events[: round(totals.scored.events)])  # the last windows are still open
    assert len(learned) > 4900 and totals.scored.clicks == sum(name in learned for name, _ in clicks) > 500
    assert totals.conversions.outcomes["matched"] == sum(name in learned for name, _ in conversions) > 50


def test_a_seed_repeats_a_run_and_feedback_is_odd_only_within_the_spell(tmp_path, kafka_broker):
    def run(*options):
        topics = configure(tmp_path, kafka_broker)
        call(tmp_path, "simulate", "--events", 2000, "--days", 2, *options)
        events, clicks, _ = (dated(kafka_broker, topic) for topic in topics)
        return {name: time - events[0][1] for name, time in clicks}

    tidy, odd = (
        run("--seed", 4),
        run("--seed", 4, "--feedback", "clicks-ahead", "--fault-after", 500, "--fault-for", 1000),
    )
    moved = {name: time + 3 * HOUR * (499 < time / (2 * DAY / 2000) <= 1499) for name, time in tidy.items()}
    assert odd == pytest.approx(moved, abs=0.01) and moved != tidy
    assert run().keys().isdisjoint(run())


def test_the_markets_logged_choices_get_ids_of_their_own_and_their_clicks_a_topic(tmp_path, kafka_broker):
    topics = configure(tmp_path, kafka_broker, market.FEATURES.model_dump(exclude_defaults=True) | {"time": "ts"})
    for start in (0, 500):
        call(
            tmp_path, "simulate", "--market", "--ctr", 0.2, "--seed", 2, "--start", start, "--events", 500, "--days", 1
        )
    events, clicks, _ = (dict(dated(kafka_broker, topic)) for topic in topics)
    assert len(events) == 1000 and len(clicks) > 100 and clicks.keys() <= events.keys()
    first = json.loads(kafka_broker.records(topics[0])[0].value)
    assert (first["propensity"], len(first["candidates"]), "click" in first) == (0.05, 20, False)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--feedback", "late"], "Give one of clicks-late"),
        (["--feedback", "clicks-late"], "needs [join]"),
        (["--feedback", "conversions-ahead"], "needs [features] time"),
        (["--feedback", "impression-2100"], "needs [features] time"),
        (["--days", 3], "needs --events"),
        (["--days", "nan", "--events", 5], "a number above 0"),
        (["--fault-after", 3], "--fault or --feedback"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(tmp_path, options, words):
    write_config(tmp_path, features=FEATURES, kafka={"bootstrap_servers": "127.0.0.1:1"}, conversions={})
    assert words in call(tmp_path, "simulate", *options, status=2).stderr


@pytest.mark.slow
def test_a_file_of_days_has_times_with_no_configuration_so_that_init_proposes_history(tmp_path):
    call(tmp_path, "simulate", "--fatigue", "--events", 30_000, "--days", 1, "--output", "tired.jsonl")
    assert "will keep the history of" in call(tmp_path, "init", "tired.jsonl").stdout
