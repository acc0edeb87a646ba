import shutil
import subprocess
from types import SimpleNamespace

import pytest
from kafka.admin import ScramMechanism, UserScramCredentialUpsertion

from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.kafka.connection import BrokerDown
from onnstream.stream.kafka.probe import reach_broker
from onnstream.stream.kafka.settings import KafkaSettings
from tests.stream.kafka.reading import event, numbers_of, source_on
from tests.support.brokers import apache_kafka, require_java
from tests.support.processes import free_port, run, write_config
from tests.support.requirements import require

PASSWORD = "correct-horse"


def make_certificate(folder, name, *options):
    """Writes NAME.pem, signed by itself, and NAME.key."""
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-days", "2", "-subj", f"/CN={name}"]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", f"{name}.pem", "-keyout", f"{name}.key"]
    subprocess.run([*request, *options], cwd=folder, check=True, capture_output=True)


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """A broker with a listener for SASL over TLS and one for mutual TLS, and the settings that each accepts."""
    require_java()
    require(shutil.which("openssl"), "openssl")
    folder = tmp_path_factory.mktemp("certificates")
    make_certificate(folder, "broker", "-nodes")
    make_certificate(folder, "stranger", "-nodes")
    make_certificate(folder, "client", "-passout", f"pass:{PASSWORD}")
    (folder / "keystore.pem").write_text((folder / "broker.key").read_text() + (folder / "broker.pem").read_text())
    (folder / "password").write_text(PASSWORD + "\n")

    sasl_port, mutual_port = free_port(), free_port()
    listeners = {"SASL": ("SASL_SSL", sasl_port), "MUTUAL": ("SSL", mutual_port)}
    logins = "org.apache.kafka.common.security"
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "keystore.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": folder / "client.pem",
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
        "listener.name.sasl.plain.sasl.jaas.config": f'{logins}.plain.PlainLoginModule required user_ann="{PASSWORD}";',
        "listener.name.sasl.scram-sha-512.sasl.jaas.config": f"{logins}.scram.ScramLoginModule required;",
    }
    with apache_kafka(listeners, properties) as broker:
        with broker.admin() as admin:
            admin.alter_user_scram_credentials([UserScramCredentialUpsertion("ann", ScramMechanism(2), PASSWORD)])
        broker.send(broker.new_topic(name="events"), [event(0), b"bad", event(1)])
        trust = {"ssl_cafile": str(folder / "broker.pem")}
        sasl = {"bootstrap_servers": f"127.0.0.1:{sasl_port}", "security_protocol": "SASL_SSL", "sasl_username": "ann"}
        mutual = {"bootstrap_servers": f"127.0.0.1:{mutual_port}", "security_protocol": "SSL"}
        client = {"ssl_certfile": folder / "client.pem", "ssl_keyfile": folder / "client.key", "ssl_password": PASSWORD}
        settings = {
            "plain": sasl | trust | {"sasl_password": PASSWORD},
            "scram": sasl | trust | {"sasl_mechanism": "SCRAM-SHA-512", "sasl_password_file": folder / "password"},
            "mutual": mutual | trust | client,
        }
        yield SimpleNamespace(broker=broker, folder=folder, settings=settings)


@pytest.mark.parametrize(("way", "workers"), [("plain", 0), ("scram", 1), ("mutual", 0)])
def test_events_are_read_and_dead_letters_written_over_a_secured_listener(secured, way, workers):
    with source_on(secured.broker, "events", dead_letter_topic=way, workers=workers, **secured.settings[way]) as source:
        assert numbers_of(source) == [0, 1]
        assert PASSWORD not in repr(source.position())
    assert [letter.value for letter in secured.broker.records(way)] == [b"bad"]


@pytest.mark.parametrize(
    ("way", "mistake", "kind", "named"),
    [
        ("plain", {"sasl_password": "wrong"}, Failure, "wrong user name or password"),
        ("scram", {"sasl_password_file": "broker.pem"}, Failure, "wrong user name or password"),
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
    for _ in range(4):  # a busy broker can miss the timeout, and a learner would try again too
        with pytest.raises(Failure) as caught:
            reach_broker(KafkaSettings(**secured.settings[way] | mistake))
        if kind is BrokerDown or not isinstance(caught.value, BrokerDown):
            break

    caught.match(named)
    assert type(caught.value) is kind
    assert "\n" not in str(caught.value)
    assert PASSWORD not in str(caught.value)


def test_learn_takes_its_password_from_the_environment_and_stops_at_a_wrong_one(secured, tmp_path, monkeypatch):
    write_config(
        tmp_path,
        features={"label": "click", "categorical": ["site"]},
        model={"preset": "small"},
        learn={"metrics_port": free_port()},
        kafka={key: value for key, value in secured.settings["plain"].items() if key != "sasl_password"},
    )
    monkeypatch.setenv("ONNSTREAM_KAFKA__SASL_PASSWORD", "wrong-horse")
    refused = run(tmp_path, "learn", status=1).stderr
    monkeypatch.setenv("ONNSTREAM_KAFKA__SASL_PASSWORD", PASSWORD)
    accepted = run(tmp_path, "learn", "--stop-at-end").stderr

    assert [line for line in refused.splitlines() if "password" in line] == refused.splitlines()[-1:]
    assert "horse" not in refused + accepted
    stored = [path.read_bytes() for path in (tmp_path / "snapshots").rglob("*") if path.is_file()]
    assert stored
    assert not any(PASSWORD.encode() in content for content in stored)
