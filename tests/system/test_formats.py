"""Avro, Protobuf and JSON from Confluent's serializers, through Apache Kafka and a real registry to a server."""

import json
import re
import shlex
import subprocess
import tomllib
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
from safetensors.numpy import load_file

from onnstream.model.encoding.encoder import Encoder
from onnstream.stream.kafka.probe import sample_messages
from onnstream.stream.kafka.settings import KafkaSettings
from tests.model.encoding.twins import assert_same_batch
from tests.stream.formats.decoding import assert_walk_equals_library, opened
from tests.support import bids
from tests.support.brokers import require_java
from tests.support.commands import call, call_json
from tests.support.forks import forked
from tests.support.processes import free_port, running, wait_for, write_config
from tests.support.registries import StandInRegistry, apicurio_registry, frame, from_java
from tests.support.servers import serving_here

PAGE = Path(__file__).parents[2] / "docs" / "openrtb.md"
EVENTS = bids.draw_bids(1500)


@pytest.fixture(scope="module")
def apicurio():
    require_java()
    with apicurio_registry() as url:
        yield url


@pytest.fixture(scope="module")
def topics(apache_broker, apicurio):
    """The same events in each format."""
    found = {kind: apache_broker.new_topic() for kind in ("json", "avro", "protobuf")}
    for kind, topic in found.items():
        apache_broker.send(topic, bids.framed_bids(EVENTS, kind, apicurio, topic))
    return found


def sections(broker, topic, registry_url, **kafka):
    features = bids.FEATURES.model_dump(exclude_defaults=True, exclude={"defaults"})
    return {
        "features": features,
        "table": {"memory_mb": 16},
        "learn": {"metrics_port": 0},
        "kafka": {"bootstrap_servers": broker.address, "topic": topic, "schema_registry": registry_url} | kafka,
    }


def model_in(folder):
    """The newest checkpoint's tensors, without the position in the topic."""
    newest = max(path.parent for path in (folder / "snapshots").rglob("stream.safetensors"))
    files = sorted(set(newest.glob("*.safetensors")) - {newest / "stream.safetensors"})
    return {(file.name, name): tensor.tobytes() for file in files for name, tensor in load_file(file).items()}


def test_same_events_in_every_format_give_the_same_model_and_scores(apache_broker, apicurio, topics, tmp_path):
    models, scores, asked = [], [], bids.draw_bids(40, seed=1)
    for kind, topic in topics.items():
        (folder := tmp_path / kind).mkdir()
        write_config(folder, **sections(apache_broker, topic, apicurio))
        call(folder, "learn", "--stop-at-end")
        assert call_json(folder, "snapshots", "list")[-1]["events"] == len(EVENTS)
        with serving_here(folder / "snapshots") as server:
            scores.append([server.predict(features=bid)["ctr"][0] for bid in asked])
        models.append(model_in(folder))
    assert len(models[0]) > 3
    assert models[0] == models[1] == models[2]
    assert scores[0] == scores[1] == scores[2]
    assert len(set(scores[0])) == len(asked)


def test_openrtb_page_leads_from_a_topic_to_a_served_score(apache_broker, apicurio, topics, tmp_path, monkeypatch):
    port, answers = free_port(), []
    monkeypatch.setenv("ONNSTREAM_SERVE__PORT", str(port))
    monkeypatch.setenv("ONNSTREAM_LEARN__METRICS_PORT", "0")
    page = PAGE.read_text().replace("127.0.0.1:9092", apache_broker.address).replace(":8000", f":{port}")
    page = re.sub(r'(?<=[" ])bids(?=[-" ])', topics["avro"], page.replace("http://127.0.0.1:8081", apicurio))

    def is_ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/readyz").is_success

    with ExitStack() as stack:
        for block in re.findall(r"```sh\n(.+?)```", page, re.S):
            if block == "onnstream serve\n":
                stack.enter_context(running(tmp_path, "serve"))
                wait_for(is_ready)
            elif block.startswith("onnstream"):
                for line in block.splitlines():
                    call(tmp_path, *shlex.split(line)[1:])
            elif printed := subprocess.run(
                ["bash", "-ec", block], cwd=tmp_path, check=True, capture_output=True
            ).stdout:
                answers.append(json.loads(printed)["ctr"])

    draft = tomllib.loads((tmp_path / "draft.toml").read_text())
    assert (draft["features"]["label"], draft["kafka"]["schema_registry"]) == ("click", apicurio)
    assert {"imp[0].tagid", "hour(ts)"} <= set(draft["features"]["categorical"])
    assert "user.data[*].segment[*].id" in draft["features"]["multi_valued"]
    assert call_json(tmp_path, "snapshots", "list")[-1]["events"] == len(EVENTS)
    by_creative, (rectangle, leaderboard) = answers
    assert len(by_creative) == 2
    assert rectangle > leaderboard  # as in the made-up traffic


def test_ids_that_apicurios_serializers_put_in_headers_are_read(apache_broker, apicurio):
    # A schema under a second name has a global ID of its own, and no content ID. From here on, the two differ.
    for subject in ("first", "second"):
        httpx.post(f"{apicurio}/subjects/{subject}/versions", json={"schema": '"int"'}).raise_for_status()
    written = {kind: bids.small_event_as(kind) for kind in ("AVRO", "PROTOBUF")}
    orders = [(kind, way, *written[kind]) for kind in written for way in ("globalId", "contentId", "payload")]
    sent = from_java("Apicurio", apicurio.replace("ccompat/v6", "registry/v2"), orders)
    assert dict(sent[0][1])["apicurio.value.globalId"] != dict(sent[1][1])["apicurio.value.contentId"]
    topic = apache_broker.new_topic()
    with apache_broker.producer() as producer:
        for value, headers in [*sent, (b"\2", [("apicurio.value.globalId", (999).to_bytes(8))])]:
            producer.send(topic, value, headers=headers).get()
    messages = sample_messages(KafkaSettings(bootstrap_servers=apache_broker.address), topic, 100)
    encoded, left = assert_walk_equals_library(opened(schema_registry=apicurio), messages, bids.SMALL_FEATURES)
    assert_same_batch(encoded.batch, Encoder(bids.SMALL_FEATURES).encode_records([bids.SMALL_EVENT] * 6).batch)
    assert (left, encoded.rejections[0].detail) == (1, "global ID 999: the registry has no such schema")


def test_learner_waits_out_a_registry_outage_and_keeps_an_unknown_id_as_a_dead_letter(kafka_broker, tmp_path):
    topic, letters, port = kafka_broker.new_topic(), kafka_broker.new_topic(), free_port()

    def metrics():
        assert learner.poll() is None, learner.log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/metrics").text
        return ""

    with StandInRegistry() as registry:
        stranger = frame(999) + b"\0"
        first = bids.framed_bids(EVENTS[:100], "avro", registry.url, topic)
        second = bids.framed_bids(EVENTS[100:200], "protobuf", registry.url, topic)
        kafka_broker.send(topic, [*first, stranger, *second])
        registry.stop()
        url = registry.url.replace("//", "//ann:s3cret@")
        given = sections(kafka_broker, topic, url, dead_letter_topic=letters)
        write_config(tmp_path, **given | {"learn": {"metrics_port": port}})
        with forked(tmp_path, "learn", "--stop-at-end") as learner:
            wait_for(lambda: re.search(r"^onnstream_learner_registry_up\S* 0", metrics(), re.M))
            assert not re.search(r"rejected_total\S* [1-9]", metrics())
            assert kafka_broker.records(letters) == []
            registry.start()
            assert learner.wait(120) == 0, learner.log.read_text()

    log = learner.log.read_text()
    assert f"Cannot reach the schema registry at {registry.url}" in log
    assert "s3cret" not in log
    assert not any(b"s3cret" in path.read_bytes() for path in (tmp_path / "snapshots").rglob("*") if path.is_file())
    assert call_json(tmp_path, "snapshots", "list")[-1]["events"] == 200
    (letter,) = kafka_broker.records(letters)
    assert (letter.value, dict(letter.headers)["reason"]) == (stranger, b"unknown_schema")
