"""`produce`, `learn` and `serve` around a real broker."""

import csv
import gzip
import json
import time
from datetime import UTC, datetime
from itertools import islice

import numpy as np
import pytest

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.stream.kafka.settings import JoinSettings
from onnstream.stream.store.store import Store
from tests.stream.kafka.reading import batches_of, labels_of, source_on
from tests.support.commands import call, call_json, simulated_site
from tests.support.forks import forked
from tests.support.logs import LOGS
from tests.support.processes import free_port, wait_for, write_config
from tests.support.servers import serving

CRITEO, CRITEO_ROWS = LOGS["criteo"], 165_148


def criteo_sections(broker, store="snapshots", **kafka):
    return {
        "features": CRITEO.features.model_dump(exclude_defaults=True),
        "files": {"columns": CRITEO.columns},
        "learn": {"metrics_port": free_port()},
        "monitor": {"recent_events": CRITEO_ROWS // 5},
        "store": {"url": store, "every_seconds": 2},
        "kafka": {"bootstrap_servers": broker.address, "topic": f"criteo-{free_port()}"} | kafka,
    }


def write_criteo_rows(path, start, stop):
    with gzip.open(CRITEO.path, "rt") as lines:
        path.write_text("".join(islice(lines, start, stop)))


def status_of(folder, store="snapshots"):
    return Store(str(folder / store)).read_status()


def learned(folder):
    status = status_of(folder)
    return status.events if status else 0


def test_criteo_goes_through_produce_learn_and_serve(apache_broker, tmp_path):
    write_criteo_rows(tmp_path / "rows.tsv", 0, 20)
    with serving(tmp_path, **criteo_sections(apache_broker)) as server:
        with forked(tmp_path, "learn") as learner, forked(tmp_path, "produce", CRITEO.path) as producer:
            assert producer.wait() == 0, producer.log.read_text()
            wait_for(lambda: learned(tmp_path) >= CRITEO_ROWS or learner.poll() is not None, 300)
        assert learner.returncode == 0, learner.log.read_text()

        last = call_json(tmp_path, "snapshots", "list")[-1]
        assert (last["events"], last["checkpoint"], last["published"]) == (CRITEO_ROWS, True, True)
        server.wait_for_version(last["version"])
        wait_for(lambda: server.metric("progressive_events_total") == CRITEO_ROWS)
        assert 0.45 < server.metric("progressive_logloss") <= 0.485

        rows = csv.DictReader((tmp_path / "rows.tsv").read_text().splitlines(), CRITEO.columns, delimiter="\t")
        served = [server.predict(features=row)["ctr"][0] for row in rows]
    predicted = np.array(call(tmp_path, "predict", "rows.tsv").stdout.split()[1:], float)
    np.testing.assert_allclose(served, predicted, atol=1e-5)


def test_a_stopped_learner_goes_on_from_its_checkpoint(kafka_broker, tmp_path):
    kafka = {"bootstrap_servers": kafka_broker.address, "topic": kafka_broker.new_topic(3)}
    rows = simulated_site(tmp_path, 2000, kafka=kafka, learn={"metrics_port": 0}, store={"every_seconds": 0.2})
    call(tmp_path, "produce", rows)
    with forked(tmp_path, "learn") as learner:
        wait_for(lambda: learned(tmp_path) or learner.poll() is not None)
    assert learner.returncode == 0, learner.log.read_text()

    call(tmp_path, "produce", rows)
    for _ in range(2):
        call(tmp_path, "learn", "--stop-at-end")
        assert call_json(tmp_path, "snapshots", "list")[-1]["events"] == 4000
        assert status_of(tmp_path).quality.lifetime.events == 4000


def test_criteo_half_from_a_file_and_half_from_kafka_matches_the_whole_file(apache_broker, tmp_path):
    rows, half = 40_000, 20_000
    pieces = {"whole": (0, rows), "first": (0, half), "overlap": (half - 1000, half), "second": (half, rows)}
    for name, (start, stop) in pieces.items():
        write_criteo_rows(tmp_path / f"{name}.tsv", start, stop)
    topic = apache_broker.new_topic()
    write_config(tmp_path, **criteo_sections(apache_broker, "whole", topic=topic))
    call(tmp_path, "train", "whole.tsv", "--save")
    call(tmp_path, "produce", "overlap.tsv")

    write_config(tmp_path, **criteo_sections(apache_broker, "warm", topic=topic, start=datetime.now(UTC).isoformat()))
    call(tmp_path, "train", "first.tsv", "--save")
    call(tmp_path, "produce", "second.tsv")
    call(tmp_path, "learn", "--stop-at-end")

    warm, whole = status_of(tmp_path, "warm"), status_of(tmp_path, "whole")
    assert warm.events == whole.events == rows
    assert warm.quality.recent.logloss == pytest.approx(whole.quality.recent.logloss, abs=0.001)


def test_talkingdata_s_real_delays_give_the_labels_of_a_batch_join(apache_broker):
    def seconds(text):
        return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()

    with gzip.open(LOGS["talkingdata"].path, "rt") as file:
        rows = list(csv.DictReader(file))
    delays = {
        n: seconds(r["attributed_time"]) - seconds(r["click_time"]) for n, r in enumerate(rows) if r["attributed_time"]
    }
    impressions = [{"n": n, "app": row["app"], "ts": row["click_time"]} for n, row in enumerate(rows)]
    clicks = sorted(({"n": n, "ts": rows[n]["attributed_time"]} for n in delays), key=lambda click: click["ts"])
    topic, join = (
        apache_broker.new_topic(3),
        JoinSettings(clicks_topic=apache_broker.new_topic(2), id="n", window_seconds=3600),
    )
    apache_broker.send(topic, [impressions[first : first + 20] for first in range(0, len(rows), 20)])
    apache_broker.send(join.clicks_topic, [*clicks, {"n": "last", "ts": "2017-11-11 00:00:00"}])
    features = FeatureSettings(label="is_attributed", categorical=["app"], time="ts")

    with source_on(apache_broker, topic, join=join, features=features) as source:
        batches, position = batches_of(source, 256, at_least=len(rows) // 2), source.position()
    with source_on(apache_broker, topic, join=join, features=features, position=position) as source:
        batches += batches_of(source, 256)
        stats = source.stats().join

    in_time = {n for n, delay in delays.items() if delay <= join.window_seconds}
    assert 0 < len(in_time) < len(delays)
    assert labels_of(batches) == {n: n in in_time for n in range(len(rows))}
    assert stats.matched_clicks == len(in_time)
    assert stats.late_clicks + stats.unmatched_clicks + stats.waiting_clicks == len(delays) - len(in_time)


def test_produce_creates_the_topic_and_keeps_to_its_rate(kafka_broker, tmp_path):
    topic = f"new-{free_port()}"
    write_config(tmp_path, kafka={"bootstrap_servers": kafka_broker.address, "topic": topic})
    (tmp_path / "rows.csv").write_text("click,site\n" + "".join(f"{n % 2},00{n}\n" for n in range(50)))

    started = time.monotonic()
    assert call(tmp_path, "produce", "rows.csv", "--rate", 100).stdout == f'Sent 50 events to "{topic}"\n'

    assert time.monotonic() - started >= 0.4
    events = [json.loads(record.value) for record in kafka_broker.records(topic)]
    assert sorted(event["site"] for event in events) == sorted(f"00{n}" for n in range(50))


def test_produce_names_an_event_too_large_for_kafka_and_sends_the_rest(kafka_broker, tmp_path):
    topic = kafka_broker.new_topic()
    write_config(
        tmp_path, kafka={"bootstrap_servers": kafka_broker.address, "topic": topic}, limits={"event_bytes": 4 << 20}
    )
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"site": "x" * size}) + "\n" for size in (1, 2 << 20, 2)))

    assert "event 2: rejected (too_large)" in call(tmp_path, "produce", "rows.jsonl", status=1).stderr
    assert [record.value for record in kafka_broker.records(topic)] == [b'{"site":"x"}', b'{"site":"xx"}']
