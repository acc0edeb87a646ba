"""Stores that earlier releases left in the middle of a Kafka stream. Mend the code, and never the fixture."""

import json
import re
import shutil
from pathlib import Path

import pytest
import xxhash

from onnstream.stream.store.manifest import FORMAT
from onnstream.stream.store.store import Store
from tests.fixtures import make_kafka_store
from tests.fixtures.make_kafka_store import CLICKS_TOPIC, IMPRESSIONS, TOPIC, messages, outcome, prepare
from tests.support.commands import call


def adopt_topics(store, broker, topics=(TOPIC, CLICKS_TOPIC)):
    """A broker gives each new topic a random ID, so the copy of the store is told those of the topics made here."""
    with broker.admin() as admin:
        ids = {topic["name"]: topic["topic_id"] for topic in admin.describe_topics(list(topics))}
    for path in (store / "manifests").iterdir():
        body = path.read_text().partition("\n")[2]
        for name, topic_id in ids.items():
            body, count = re.subn(rf'(?<="{name}": {{"id": ")[^"]+', topic_id, body)
            assert count == ('"kind": "checkpoint"' in body)
        path.write_text(f'{{"xxh3_128": "{xxhash.xxh3_128_hexdigest(body.encode())}",\n{body}')


@pytest.fixture(scope="module")
def prepared(apache_broker, tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("stored"), apache_broker).parent


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_it_scores_as_it_did_and_goes_on_with_each_event_learned_once(prepared, apache_broker, tmp_path, number):
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    fixture = Path(make_kafka_store.__file__).with_name(f"kafka_store_format_{number}")
    adopt_topics(shutil.copytree(fixture, tmp_path / "snapshots"), apache_broker)
    stopped, ended = json.loads((fixture / "expected.json").read_text()).values()
    assert stopped["waiting_events"] and stopped["waiting_clicks"]
    assert outcome(tmp_path) == stopped | {"ctr": pytest.approx(stopped["ctr"], abs=1e-5)}
    store = Store(str(tmp_path / "snapshots"))
    weights = {each.value: each.sums.weight for each in store.read_status().quality.slices}

    call(tmp_path, "learn", "--stop-at-end")

    assert outcome(tmp_path) == ended | {"ctr": pytest.approx(ended["ctr"], abs=1e-4)}
    assert (ended["scored"], ended["learned"], ended["clicks"]) == (IMPRESSIONS, IMPRESSIONS, len(messages()[1]) - 1)
    counted = sum(weight for weight, *_ in store.read_status().pricing["ctr"].counters["site"].values())
    assert IMPRESSIONS - stopped["scored"] + sum(weights.values()) - 1 <= counted <= IMPRESSIONS
