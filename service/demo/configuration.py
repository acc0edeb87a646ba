"""The throwaway configuration of the demo's learner and server."""

import json
from collections.abc import Sequence
from pathlib import Path

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.service.demo.parts import HOST, config_of
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.simulator import TRUE_CTR
from onnstream.stream.store.settings import MAIN

_CONFIG = """
[features]
label = "{features.label}"
categorical = {categorical}
numeric = {numeric}
logged_ctr = "{true_ctr}"

[table]
memory_mb = 16

[learn]
device = "cpu"
threads = 1
metrics_port = 0

[kafka]
bootstrap_servers = "{kafka.bootstrap_servers}"
topic = "{kafka.topic}"
workers = 0

[monitor]
fields = ["device", "advertiser"]

[store]
url = "{store}"
every_seconds = 1

[serve]
host = "{host}"
port = {port}
models = {models}
"""
STORE = "snapshots"


def write_config(
    folder: Path, name: str, features: FeatureSettings, kafka: KafkaSettings, port: int, models: Sequence[str]
) -> None:
    """For the learner of one of the `models`. The server reads that of `main`."""
    text = _CONFIG.format(
        features=features,
        categorical=json.dumps(features.categorical),
        numeric=json.dumps(features.numeric),
        true_ctr=TRUE_CTR,
        kafka=kafka,
        store=STORE,
        host=HOST,
        port=port,
        models=json.dumps([each for each in models if each != MAIN]),
    )
    (folder / config_of(name)).write_text(text)
