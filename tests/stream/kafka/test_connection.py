import shutil
import time
from types import SimpleNamespace

import pytest

from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.kafka.connection import BrokerDown
from onnstream.stream.kafka.probe import reach_broker
from onnstream.stream.kafka.responses import ResponseReader
from onnstream.stream.kafka.settings import KafkaSettings
from tests.stream.kafka.reading import event, numbers_of, source_on
from tests.support.commands import call
from tests.support.processes import write_config
from tests.support.security import PASSWORD, USER, make_certificate


@pytest.fixture(scope="module")
def secured(apache_broker, tmp_path_factory):
    """A topic, and the settings that each of the broker's secured listeners accepts."""
    listeners = apache_broker.secured
    folder = shutil.copytree(listeners.folder, tmp_path_factory.mktemp("certificates"), dirs_exist_ok=True)
    make_certificate(folder, "stranger", "-nodes")
    (folder / "password").write_text(PASSWORD + "\r\n", encoding="utf-8-sig")  # as Notepad saves it
    apache_broker.send(topic := apache_broker.new_topic(), [event(0), b"bad", event(1)])
    trust = {"ssl_cafile": str(folder / "broker.pem")}
    sasl = {
        "bootstrap_servers": f"127.0.0.1:{listeners.sasl_port}",
        "security_protocol": "SASL_SSL",
        "sasl_username": USER,
    }
    mutual = {"bootstrap_servers": f"127.0.0.1:{listeners.mutual_port}", "security_protocol": "SSL"}
    client = {"ssl_certfile": folder / "client.pem", "ssl_keyfile": folder / "client.key", "ssl_password": PASSWORD}
    settings = {
        "plain": sasl | trust | {"sasl_password": PASSWORD},
        "scram": sasl | trust | {"sasl_mechanism": "SCRAM-SHA-512", "sasl_password_file": folder / "password"},
        "mutual": mutual | trust | client,
    }
    return SimpleNamespace(broker=apache_broker, topic=topic, folder=folder, settings=settings)


@pytest.mark.parametrize(("way", "workers"), [("plain", 0), ("scram", 1), ("mutual", 0)])
def test_events_are_read_and_dead_letters_written_over_a_secured_listener(secured, way, workers):
    keys = secured.settings[way] | {"dead_letter_topic": f"{secured.topic}-{way}", "workers": workers}
    with source_on(secured.broker, secured.topic, **keys) as source:
        assert numbers_of(source) == [0, 1]
        assert PASSWORD not in repr(source.position())
    assert [letter.value for letter in secured.broker.records(keys["dead_letter_topic"])] == [b"bad"]


@pytest.mark.parametrize(
    ("way", "mistake", "kind", "named"),
    [
        ("plain", {"sasl_password": "wrong"}, Failure, "wrong user name or password"),
        ("scram", {"sasl_password_file": "broker.pem"}, Failure, "wrong user name or password"),
        ("plain", {"sasl_mechanism": "SCRAM-SHA-256"}, Failure, "does not offer this SASL mechanism"),
        ("plain", {"ssl_cafile": "stranger.pem"}, Failure, "broker's TLS certificate is not trusted"),
        ("mutual", {"ssl_certfile": "stranger.pem", "ssl_keyfile": "stranger.key"}, Failure, "our client certificate"),
        ("mutual", {"ssl_certfile": None, "ssl_keyfile": None}, Failure, "our client certificate"),
        ("mutual", {"ssl_password": None}, ConfigError, "needs ssl_password"),
        ("plain", {"sasl_password": None}, ConfigError, "ONNSTREAM_KAFKA__SASL_PASSWORD"),
        ("scram", {"sasl_password_file": "absent"}, ConfigError, "cannot read absent"),
        ("plain", {"ssl_cafile": "password"}, ConfigError, "no readable PEM certificate"),
        ("plain", {"security_protocol": "SASL_PLAINTEXT", "ssl_cafile": None}, BrokerDown, "security_protocol"),
    ],
)
def test_a_mistake_is_named_in_one_line(secured, monkeypatch, way, mistake, kind, named):
    monkeypatch.chdir(secured.folder)
    with pytest.raises(Failure, match=named) as caught:
        reach_broker(KafkaSettings(**secured.settings[way] | mistake))

    assert type(caught.value) is kind
    assert "\n" not in str(caught.value)
    assert PASSWORD not in str(caught.value)


@pytest.mark.parametrize(
    ("way", "mistake", "named"),
    [
        ("plain", {"sasl_password": "wrong"}, "wrong user name or password"),
        ("scram", {"sasl_username": "bob"}, "wrong user name or password"),
        ("plain", {"sasl_mechanism": "SCRAM-SHA-256"}, "does not offer this SASL mechanism"),
    ],
)
def test_a_busy_client_reads_a_refusal_though_the_broker_has_hung_up_since(secured, monkeypatch, way, mistake, named):
    receive = ResponseReader.receive
    monkeypatch.setattr(ResponseReader, "receive", lambda reader: time.sleep(0.1) or receive(reader))
    with pytest.raises(Failure, match=named):
        reach_broker(KafkaSettings(**secured.settings[way] | mistake))


def test_learn_takes_its_password_from_the_environment_and_stops_at_a_wrong_one(secured, tmp_path, monkeypatch):
    write_config(
        tmp_path,
        features={"label": "click", "categorical": ["site"]},
        learn={"metrics_port": 0},
        kafka={key: value for key, value in secured.settings["plain"].items() if key != "sasl_password"}
        | {"topic": secured.topic},
    )
    monkeypatch.setenv("ONNSTREAM_KAFKA__SASL_PASSWORD", "wrong-horse")
    refused = call(tmp_path, "learn", status=1).stderr
    monkeypatch.setenv("ONNSTREAM_KAFKA__SASL_PASSWORD", PASSWORD)
    accepted = call(tmp_path, "learn", "--stop-at-end").stderr

    assert [line for line in refused.splitlines() if "password" in line] == refused.splitlines()[-1:]
    assert "horse" not in refused + accepted
    stored = [path.read_bytes() for path in (tmp_path / "snapshots").rglob("*") if path.is_file()]
    assert stored
    assert not any(PASSWORD.encode() in content for content in stored)
