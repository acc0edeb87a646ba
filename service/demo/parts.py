"""The demo's learner and server: the real commands, in processes of their own, on a throwaway configuration."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import Failure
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
fields = ["device"]

[store]
url = "{store}"
every_seconds = 1

[serve]
host = "{host}"
port = {port}
models = {models}
"""
HOST = "127.0.0.1"
STORE = "snapshots"
_STOP_SECONDS = 3  # nothing of a demo is worth waiting longer for


def config_of(name: str) -> str:
    return "onnstream.toml" if name == MAIN else f"{name}.toml"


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


class Part:
    def __init__(self, command: str, process: subprocess.Popen[str]) -> None:
        self._command, self._process = command, process

    def require_running(self) -> None:
        if (status := self._process.poll()) is not None:
            raise Failure(f"the demo's `onnstream {self._command}` ended with status {status}")


@contextmanager
def running(folder: Path, command: str, *options: str) -> Iterator[Part]:
    # The user's overrides could point the demo at a real topic or store.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ONNSTREAM_")}
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "onnstream", command, *options],
        cwd=folder,
        env=environment | {"TMPDIR": str(folder)},
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    threading.Thread(target=_pass_on_trouble, args=(process.stderr,), daemon=True).start()
    try:
        yield Part(command, process)
    finally:
        process.terminate()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _pass_on_trouble(lines: Iterable[str]) -> None:
    for line in lines:
        if " INFO " not in line:
            sys.stderr.write(line)
