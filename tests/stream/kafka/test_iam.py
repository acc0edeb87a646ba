"""AWS_MSK_IAM against a stand-in for MSK's listener, which checks each signature with botocore."""

from collections import Counter
from contextlib import closing

import pytest

from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.kafka.cluster import Cluster
from onnstream.stream.kafka.connection import BrokerDown
from onnstream.stream.kafka.logins import login_for
from onnstream.stream.kafka.probe import reach_broker
from onnstream.stream.kafka.producer import EventProducer
from onnstream.stream.kafka.settings import KafkaSettings
from tests.stream.kafka.reading import event, numbers_of, source_on
from tests.support.msk import ACCESS_KEY, SECRET_KEY, TokenService, iam_listener, running_server
from tests.support.processes import wait_for


@pytest.fixture
def listener(apache_broker, monkeypatch, tmp_path):
    with iam_listener(apache_broker, monkeypatch, tmp_path) as listener:
        yield listener


@pytest.fixture
def no_keys(listener, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def sts(listener, no_keys, monkeypatch, tmp_path):
    """As in a pod whose service account has a role."""
    (tmp_path / "identity").write_text("test-identity")
    with running_server(TokenService(listener)) as sts:
        monkeypatch.setenv("AWS_ENDPOINT_URL", sts.url)
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/learner")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "identity"))
        yield sts


def test_events_are_sent_and_read_and_dead_letters_written_under_one_assumed_role(apache_broker, listener, sts):
    topic = apache_broker.new_topic()
    with EventProducer(KafkaSettings(**listener.keys, topic=topic)) as producer:
        producer.send([event(0), {}, event(1)])
    with source_on(apache_broker, topic, **listener.keys, dead_letter_topic=f"{topic}-rejected") as source:
        assert numbers_of(source) == [0, 1]
        source.position()

    assert [letter.value for letter in apache_broker.records(f"{topic}-rejected")] == [b"{}"]
    assert len(listener.logins) >= 10  # five clients, each to the first address and then to the broker
    assert len({key for _, key in listener.logins}) == 1


def test_a_connection_logs_in_again_as_the_same_user(listener, sts):
    listener.session_ms = 1000
    with closing(Cluster(KafkaSettings(**listener.keys))) as cluster:
        wait_for(lambda: cluster.topic_names() is not None and 2 in Counter(listener.logins).values())


def test_keys_that_were_rotated_in_their_file_are_read_again(listener, no_keys, tmp_path):
    for key, secret in (("AKIDOLD", "old"), ("AKIDNEW", "new")):
        listener.secrets = {key: secret}
        (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
        reach_broker(KafkaSettings(**listener.keys))
        assert listener.logins[-1][1] == key


def test_too_many_connects_is_no_refusal(listener):
    listener.refusals += 2 * ["Too many connects"]
    assert "answers" in reach_broker(KafkaSettings(**listener.keys))


def test_a_client_whose_logins_fail_pauses_longer_each_time(listener):
    with closing(Cluster(KafkaSettings(**listener.keys))) as cluster:
        cluster.topic_names()
        manager = cluster._client._manager
        listener.refusals += 1000 * ["Too many connects"]
        manager.run(lambda: manager._conns[1].close(ConnectionResetError()))
        wait_for(lambda: len(listener.refusals) <= 997)
        assert manager._backoff[1][0] >= 2


@pytest.mark.parametrize(
    ("host", "keys", "region"),
    [
        ("b-1.ads.k3x9q2.c4.kafka.ap-southeast-2.amazonaws.com", {}, "ap-southeast-2"),
        ("boot-ab12.c1.kafka-serverless.us-gov-west-1.amazonaws.com", {}, "us-gov-west-1"),
        ("b-2.us-east-1.k3x9q2.c2.kafka.cn-north-1.amazonaws.com.cn", {}, "cn-north-1"),
        ("kafka.us-east-1.example.com", {}, "eu-west-1"),
        ("b-1.ads.k3x9q2.c4.kafka.us-east-2.amazonaws.com", {"sasl_aws_region": "sa-east-1"}, "sa-east-1"),
    ],
)
def test_a_login_is_signed_for_the_brokers_region(listener, monkeypatch, host, keys, region):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    login = login_for(KafkaSettings(**listener.keys | keys)).signer(host).first_message()  # nothing is sent
    assert f"/{region}/kafka-cluster/".encode() in login


@pytest.mark.parametrize(
    ("variables", "kind", "named"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, Failure, "Access denied.*kafka-cluster:Connect"),
        ({"AWS_REGION": "us-east-1"}, Failure, "Access denied.*sasl_aws_region"),
        ({"AWS_REGION": None}, ConfigError, "sasl_aws_region is needed"),
        ({"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, ConfigError, "finds no AWS credentials"),
        ({"AWS_SECRET_ACCESS_KEY": None}, Failure, "missing: AWS_SECRET_ACCESS_KEY"),
        ({"AWS_PROFILE": "absent"}, Failure, "profile .absent. could not be found"),
    ],
)
def test_a_mistake_is_named_in_one_line(listener, monkeypatch, variables, kind, named):
    for name, value in variables.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    with pytest.raises(Failure, match=named) as caught:
        reach_broker(KafkaSettings(**listener.keys))
    assert type(caught.value) is kind
    assert not any(text in str(caught.value) for text in ("\n", ACCESS_KEY, SECRET_KEY))


@pytest.mark.parametrize(
    ("error", "kind"), [((503, "ServiceUnavailable"), BrokerDown), ((403, "AccessDenied"), Failure)]
)
def test_an_outage_of_sts_is_waited_for_and_its_refusal_is_not(listener, sts, error, kind):
    sts.error = error
    with pytest.raises(Failure, match=f"Cannot get the AWS credentials.*{error[1]}") as caught:
        reach_broker(KafkaSettings(**listener.keys))
    assert type(caught.value) is kind

    sts.error = None
    assert "answers" in reach_broker(KafkaSettings(**listener.keys))
