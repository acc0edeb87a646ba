"""Opens sources on test topics. Each event carries its number, so that tests can tell which were read."""

import json
import threading
import time
from contextlib import closing

from onnstream.model.batch import Batch
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.state import State
from onnstream.stream.kafka.opening import open_source
from onnstream.stream.kafka.settings import KafkaSettings

FEATURES = FeatureSettings(label="click", categorical=["site"], time="ts")
EPOCH = 1_700_000_000


def event(number, seconds=None):
    return {
        "n": number,
        "click": number % 2,
        "site": number % 7,
        "ts": EPOCH + (number if seconds is None else seconds),
    }


def source_on(broker, topic, *, position=None, stop_at_end=True, join=None, features=FEATURES, **keys):
    kafka = KafkaSettings(**{"bootstrap_servers": broker.address, "topic": topic, "workers": 0} | keys)
    position = position and State(json.loads(json.dumps(position.values)), position.arrays)
    source = open_source(
        kafka,
        join,
        features,
        LimitSettings(),
        carried=("n",),
        position=position,
        stop_at_end=stop_at_end,
        stopping=threading.Event(),
    )
    return closing(source)


def batches_of(source, size=100, at_least=None):
    """Reads to the end, or until so many events have come."""
    deadline, batches = time.monotonic() + 120, []
    while at_least is None or sum(map(len, batches)) < at_least:
        assert time.monotonic() < deadline
        if (batch := source.read(size)) is None:
            break
        batches += [batch] if len(batch) else []
    return batches


def numbers_of(source, size=100, at_least=None):
    return [int(number) for batch in batches_of(source, size, at_least) for number in batch.carried[:, 0]]


def labels_of(batches):
    events = Batch.concat(batches)
    assert len(set(events.carried[:, 0])) == len(events)
    return dict(zip(map(int, events.carried[:, 0]), events.labels.tolist(), strict=True))
