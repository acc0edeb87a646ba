from datetime import UTC, date, datetime

import pytest
from pydantic import ValidationError

from onnstream.stream.kafka.settings import KafkaSettings

OAUTH = {"security_protocol": "SASL_SSL", "sasl_mechanism": "OAUTHBEARER"}
ISSUER = OAUTH | {"sasl_oauth_token_url": "http://127.0.0.1/token", "sasl_oauth_client_id": "bidder"}
IAM = {"security_protocol": "SASL_SSL", "sasl_mechanism": "AWS_MSK_IAM"}


@pytest.mark.parametrize(
    "given",
    [
        "2025-03-01",
        "2025-03-01T00:00:00",
        "2025-03-01T02:00:00+02:00",
        1740787200,
        "1740787200000",
        date(2025, 3, 1),
        datetime(2025, 3, 1),
    ],
)
def test_a_start_time_is_utc_unless_it_says_otherwise(given):
    assert KafkaSettings(start=given).start == datetime(2025, 3, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"start": "beginning"}, "earliest"),
        ({"bootstrap_servers": "http://kafka:9092"}, "host:port"),
        ({"bootstrap_servers": "kafka:99999"}, "host:port"),
        ({"topic": "ad events"}, "letters, digits"),
        ({"dead_letter_topic": "events"}, "must differ"),
        ({"ssl_cafile": "ca.pem"}, "security_protocol"),
        ({"sasl_username": "ann"}, "security_protocol"),
        (OAUTH, "needs sasl_oauth_token_url and sasl_oauth_client_id, or"),
        (ISSUER | {"security_protocol": "SSL"}, "needs security_protocol"),
        (ISSUER | {"sasl_mechanism": "PLAIN"}, "sasl_oauth_token_url needs sasl_mechanism"),
        (ISSUER | {"sasl_password": "secret"}, "takes no sasl_password"),
        (ISSUER | {"sasl_oauth_token_file": "token"}, "not both"),
        (ISSUER | {"sasl_oauth_client_secret": "secret", "sasl_oauth_client_secret_file": "secret"}, "not both"),
        (ISSUER | {"sasl_oauth_cafile": "ca.pem"}, "https://"),
        (ISSUER | {"sasl_oauth_extensions": {"extension_logicalCluster": "lkc-1"}}, "only letters"),
        (ISSUER | {"sasl_oauth_extensions": {"logicalCluster": "lkc-1\x01"}}, "printable"),
        (IAM | {"security_protocol": "SASL_PLAINTEXT"}, "SASL_SSL"),
        (IAM | {"sasl_aws_region": "eu-west-1a"}, "as AWS does"),
        ({"sasl_aws_region": "eu-west-1"}, "needs sasl_mechanism"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, named):
    with pytest.raises(ValidationError, match=named):
        KafkaSettings(**keys)
