from datetime import UTC, date, datetime

import pytest
from pydantic import ValidationError

from onnstream.stream.kafka.settings import KafkaSettings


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
    ],
)
def test_settings_that_cannot_work_are_refused(keys, named):
    with pytest.raises(ValidationError, match=named):
        KafkaSettings(**keys)
