"""`[features] history` beside the other parts: ranks, named models, rewinds, warm starts, S3 and a server's routes."""

import json

import numpy as np
import pytest

from onnstream.model.history.records import CLICKS, SHOWINGS
from onnstream.stream.status import spell_time
from onnstream.stream.store.settings import MAIN, url_of_model
from onnstream.stream.store.store import Store
from tests.support.commands import call
from tests.support.fatigue import FEATURES, START, tiring_events
from tests.support.forks import run_forked
from tests.support.processes import write_config
from tests.support.servers import serving_here

DECLARED = FEATURES.model_dump(exclude_defaults=True)
EVENTS = tiring_events(4000, 2000, users=200)[0]


def configure(folder, features=DECLARED, **sections):
    folder.mkdir(exist_ok=True)
    learn = {"device": "cpu", "precision": "float32", "threads": 1, "metrics_port": 0, "batch_size": 100}
    write_config(folder, features=features, table={"memory_mb": 8, "history_mb": 1}, learn=learn, **sections)
    return folder


def file_of(folder, events, name="log.jsonl"):
    (folder / name).write_text("\n".join(map(json.dumps, events)))
    return name


def topic_of(broker, events, hidden=()):
    """Its messages' timestamps are the events' times."""
    topic, stamps = broker.new_topic(), iter([round(1000 * event["time"]) for event in events])
    messages = [{key: value for key, value in event.items() if key not in hidden} for event in events]
    broker.send(topic, messages, timestamp_ms=lambda _: next(stamps))
    return {"bootstrap_servers": broker.address, "topic": topic}


def predicted(folder, *options):
    printed = call(folder, "predict", file_of(folder, EVENTS[-300:], "asked.jsonl"), *options).stdout
    return np.array(printed.split()[1:], float)


def counts_in(url, name=MAIN):
    """Of the last checkpoint."""
    store = Store(url_of_model(str(url), name))
    own = store.map_part(store.catalog().checkpoints()[0], "history_learner")
    return {key: np.array(own[key]) for key in ("fresh", "stale", "members", "times")}


@pytest.fixture(scope="module")
def from_a_file(tmp_path_factory):
    folder = configure(tmp_path_factory.mktemp("file"))
    call(folder, "train", file_of(folder, EVENTS), "--save")
    return folder


def assert_same_model(folder, other, url=None, atol=1e-6):
    np.testing.assert_equal(counts_in(url or folder / "snapshots"), counts_in(other / "snapshots"))
    np.testing.assert_allclose(predicted(folder), predicted(other), atol=atol)


def test_a_checkpoint_goes_from_one_rank_to_two_and_back(tmp_path, from_a_file):
    configure(tmp_path)
    call(tmp_path, "train", file_of(tmp_path, EVENTS[:1000]), "--save")
    run_forked(
        tmp_path, "train", file_of(tmp_path, EVENTS[1000:3000]), "--save", "--resume", ONNSTREAM_LEARN__DEVICES="2"
    )
    with serving_here(tmp_path / "snapshots") as server:
        assert server.predict(candidates=EVENTS[-300:])["ctr"] == pytest.approx(predicted(tmp_path), abs=1e-6)
    call(tmp_path, "train", file_of(tmp_path, EVENTS[3000:]), "--save", "--resume")
    assert_same_model(tmp_path, from_a_file, atol=1e-3)


def test_a_warm_start_on_s3_counts_each_event_once(tmp_path, kafka_broker, s3_url, from_a_file):
    configure(tmp_path, kafka=topic_of(kafka_broker, EVENTS), store={"url": s3_url})
    call(tmp_path, "train", file_of(tmp_path, EVENTS[:2000]), "--save")
    call(tmp_path, "learn", "--stop-at-end")
    expected = predicted(from_a_file)
    np.testing.assert_allclose(predicted(tmp_path), expected, atol=1e-6)
    with serving_here(s3_url) as server:
        assert server.predict(candidates=EVENTS[-300:])["ctr"] == pytest.approx(expected, abs=1e-6)


def test_kafkas_timestamps_stand_in_for_times_and_a_named_model_has_its_own_counts(tmp_path, kafka_broker, from_a_file):
    kafka, timeless = topic_of(kafka_broker, EVENTS, ["time"]), {k: v for k, v in DECLARED.items() if k != "time"}
    for name, entries in (("sites", ["site"]), (MAIN, DECLARED["history"])):
        call(
            configure(tmp_path, timeless | {"history": entries}, kafka=kafka), "learn", "--stop-at-end", "--name", name
        )
    assert_same_model(tmp_path, from_a_file)
    assert len(counts_in(tmp_path / "snapshots", "sites")["members"]) == 10
    with serving_here(tmp_path / "snapshots", models=["sites"]) as server:
        assert server.get("/model?name=sites").json()["features"]["history"] == ["site"]
        asked = server.predict(candidates=EVENTS[-300:], name="sites")["ctr"]
    assert asked == pytest.approx(predicted(tmp_path, "--name", "sites"), abs=1e-6)


def test_a_rewind_takes_the_counts_back_and_its_skipped_span_is_not_counted(tmp_path, kafka_broker):
    kafka = topic_of(kafka_broker, EVENTS[:1000])
    call(configure(tmp_path, kafka=kafka), "learn", "--stop-at-end")
    first = Store(str(tmp_path / "snapshots")).catalog().checkpoints()[0].version
    kafka_broker.send(kafka["topic"], [EVENTS[1000:]])
    call(tmp_path, "learn", "--stop-at-end")
    call(tmp_path, "rewind", first, "--skip", spell_time(START + 1000), spell_time(START + 1500))
    call(tmp_path, "learn", "--stop-at-end")

    sound = configure(tmp_path / "sound")
    call(sound, "train", file_of(sound, [each for each in EVENTS if not 1000 <= each["time"] - START < 1500]), "--save")
    rewound, expected = counts_in(tmp_path / "snapshots"), counts_in(sound / "snapshots")
    np.testing.assert_array_equal(rewound["members"], expected["members"])
    # The first events after the file's gap count as of its start, which only the shorter horizons can tell.
    longest = np.s_[:, [SHOWINGS + 2, CLICKS + 2]]
    np.testing.assert_allclose(rewound["fresh"][longest], expected["fresh"][longest], rtol=0.005)
