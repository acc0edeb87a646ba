"""OAUTHBEARER against Apache Kafka, which checks each token's signature, issuer, audience and expiry."""

import json
import time
from contextlib import closing

import pytest
from kafka.net.sasl.oauth import SaslMechanismOAuth

from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.kafka import feed
from onnstream.stream.kafka.cluster import Cluster
from onnstream.stream.kafka.connection import BrokerDown
from onnstream.stream.kafka.probe import reach_broker
from onnstream.stream.kafka.settings import KafkaSettings
from tests.stream.kafka.reading import event, numbers_of, source_on
from tests.support.commands import call
from tests.support.issuers import CLIENT_ID, CLIENT_SECRET, SigningKey, running_issuer
from tests.support.processes import wait_for, write_config

STRANGER = SigningKey()


@pytest.fixture
def issuer(apache_broker):
    with running_issuer(apache_broker.secured.signing_key) as issuer:
        client = {"sasl_oauth_client_id": CLIENT_ID, "sasl_oauth_client_secret": CLIENT_SECRET}
        issuer.keys = apache_broker.secured.oauth_keys(sasl_oauth_token_url=issuer.url, **client)
        yield issuer


@pytest.fixture
def sent(monkeypatch):
    """What the clients have said in their logins."""
    messages, write = [], SaslMechanismOAuth.auth_bytes
    monkeypatch.setattr(SaslMechanismOAuth, "auth_bytes", lambda self: messages.append(said := write(self)) or said)
    return messages


def test_produce_check_and_learn_log_in_with_one_token_and_show_no_secret(
    apache_broker, issuer, sent, tmp_path, monkeypatch
):
    topic, letters = apache_broker.new_topic(), apache_broker.new_topic()
    keys = {key: str(value) for key, value in issuer.keys.items() if key != "sasl_oauth_client_secret"}
    write_config(
        tmp_path,
        features={"label": "click", "categorical": ["site"]},
        learn={"metrics_port": 0},
        kafka=keys | {"topic": topic, "group_id": topic, "dead_letter_topic": letters, "sasl_oauth_scope": "kafka"},
    )
    with (tmp_path / "onnstream.toml").open("a") as config:
        config.write('[kafka.sasl_oauth_extensions]\nlogicalCluster = "lkc-1"\nidentityPoolId = "pool-2"\n')
    monkeypatch.setenv("ONNSTREAM_KAFKA__SASL_OAUTH_CLIENT_SECRET", CLIENT_SECRET)
    (tmp_path / "log.jsonl").write_text("".join(json.dumps(event(n)) + "\n" for n in range(20)))
    runs = [call(tmp_path, "produce", "log.jsonl"), call(tmp_path, "check")]
    apache_broker.send(topic, [b"bad"])
    runs += [call(tmp_path, "learn", "--stop-at-end"), call(tmp_path, "rejected", "show")]

    [token] = issuer.tokens
    assert set(sent) == {f"n,,\1auth=Bearer {token}\1logicalCluster=lkc-1\1identityPoolId=pool-2\1\1".encode()}
    assert [letter.value for letter in apache_broker.records(letters)] == [b"bad"]
    assert list(apache_broker.committed(topic).values()) == [21]
    shown = [(run.stdout + run.stderr).encode() for run in runs]
    stored = [path.read_bytes() for path in (tmp_path / "snapshots").rglob("*") if path.is_file()]
    assert not any(secret.encode() in text for secret in (token, CLIENT_SECRET) for text in shown + stored)


def test_a_worker_gets_a_token_of_its_own(apache_broker, issuer):
    apache_broker.send(topic := apache_broker.new_topic(), [event(0), event(1)])
    with source_on(apache_broker, topic, **issuer.keys, workers=1) as source:
        assert numbers_of(source) == [0, 1]
    assert len(issuer.tokens) == 2


def test_a_connection_outlives_its_first_token(issuer):
    issuer.seconds = 4
    with closing(Cluster(KafkaSettings(**issuer.keys))) as cluster:
        cluster.topic_names()
        expiry, issuer.seconds = time.time() + 4, 600
        [connection] = cluster._client._manager._conns.values()
        wait_for(lambda: time.time() > expiry and connection._reauth.session_lifetime_ms > 4000)
        cluster.topic_names()  # at which the broker would hang up on a session that has ended
        assert connection.connected


def test_reading_waits_for_a_token_file_to_be_renewed(apache_broker, sent, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(feed, "_SECONDS_BETWEEN_WARNINGS", 0)
    topic, file, key = apache_broker.new_topic(), tmp_path / "token", apache_broker.secured.signing_key
    keys = apache_broker.secured.oauth_keys(sasl_oauth_token_file=file)
    file.write_text(key.token(seconds=3))
    with source_on(apache_broker, topic, stop_at_end=False, **keys) as source:
        wait_for(lambda: not len(source.read(100)) and "holds a token that expired at" in caplog.text)
        assert source.stats().broker_up is False
        apache_broker.send(topic, [event(0), event(1)])
        file.write_text(renewed := key.token() + "\n")
        assert numbers_of(source, at_least=2) == [0, 1]
        assert source.stats().broker_up
    assert renewed.strip().encode() in sent[-1]


def test_a_token_that_the_broker_no_longer_takes_is_replaced(issuer):
    issuer.answer = 200, {"access_token": STRANGER.token(), "expires_in": 600}
    with pytest.raises(Failure, match=r"refused our OAuth token .*invalid_token.*sasl_oauth_scope") as caught:
        reach_broker(KafkaSettings(**issuer.keys))
    assert type(caught.value) is Failure

    issuer.answer = None
    assert "answers over SASL_SSL" in reach_broker(KafkaSettings(**issuer.keys))


@pytest.mark.parametrize(
    ("answer", "kind", "named"),
    [((503, b""), BrokerDown, "OAuth issuer .* gives no token now"), ((401, b""), Failure, "sasl_oauth_client_id")],
)
def test_an_issuers_outage_is_waited_for_and_its_refusal_is_not(issuer, answer, kind, named):
    issuer.answer = answer
    with pytest.raises(Failure, match=named) as caught:
        reach_broker(KafkaSettings(**issuer.keys))
    assert type(caught.value) is kind


@pytest.mark.parametrize(
    ("token", "kind", "named"),
    [
        ("opaque-secret", Failure, "refused our OAuth token .*sasl_oauth_token_file"),
        ("Bearer opaque-secret", ConfigError, "Leave out the word Bearer"),
        (None, ConfigError, "sasl_oauth_token_file: cannot read"),
        ("\n", BrokerDown, "is empty"),
    ],
)
def test_a_faulty_token_file_is_named_in_one_line(apache_broker, tmp_path, token, kind, named):
    if token:
        (tmp_path / "token").write_text(token)
    with pytest.raises(Failure, match=named) as caught:
        reach_broker(KafkaSettings(**apache_broker.secured.oauth_keys(sasl_oauth_token_file=tmp_path / "token")))
    assert type(caught.value) is kind
    assert "\n" not in str(caught.value)
    assert "opaque" not in str(caught.value)
