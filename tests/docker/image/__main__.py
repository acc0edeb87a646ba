"""`make image-test`: builds the image, has it learn from Apache Kafka and serve a score, and times both starts."""

import os
import re
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
from numba.core.registry import cpu_target

from onnstream.model.kernels.processors import Processor
from tests.docker.image.building import build_image
from tests.docker.image.containers import container
from tests.support.brokers import apache_kafka
from tests.support.processes import free_port, wait_for
from tests.support.shipping import DOCKER

USER = 10001
MOST_SECONDS = 15
EVENTS = 30_000
PROGRAMS = ("buildah", "debootstrap", "podman", "runc", "java", "mvn")
PACKAGES = "buildah debootstrap podman runc openjdk-17-jre-headless maven"
REQUEST = {"features": {"price": 1.5}, "candidates": [{"position": 0}, {"position": 4}]}
CONFIG = DOCKER / "onnstream.toml"
CLIENT = httpx.Client(trust_env=False)  # no proxy stands before loopback


class Deployment:
    """Containers on Compose's configuration that share a store. Each has an empty /tmp, as a new pod does."""

    def __init__(self, folder, broker, **environment):
        self.folder, self.learner_port, self.server_port = Path(tempfile.mkdtemp(dir=folder)), free_port(), free_port()
        self._store = self._new_folder()
        self._environment = environment | {
            "ONNSTREAM_KAFKA__BOOTSTRAP_SERVERS": broker.address,
            "ONNSTREAM_KAFKA__TOPIC": broker.new_topic(),
            "ONNSTREAM_STORE__URL": "/data/snapshots",
            "ONNSTREAM_LEARN__METRICS_PORT": self.learner_port,
            "ONNSTREAM_SERVE__PORT": self.server_port,
        }

    def start(self, *arguments):
        config = "/etc/onnstream/onnstream.toml"
        mounts = {"/data": self._store, "/tmp": self._new_folder(), config: shutil.copy(CONFIG, self.folder)}
        Path(mounts[config]).chmod(0o444)
        return container([*arguments, "--config", config], mounts, self._environment)

    def send_traffic(self):
        with self.start("simulate", f"--events={EVENTS}", "--rate=1000000") as traffic:
            traffic.wait()

    def compiled(self):
        """A kernel is saved as soon as it is compiled."""
        return sorted(file.name.partition("-")[0] for file in self.folder.rglob("*.nbc"))

    def _new_folder(self):
        os.chown(folder := tempfile.mkdtemp(dir=self.folder), USER, USER)
        return folder


def ask(running, port, path, request=None):
    """The answer, or None while there is no good one."""
    running.require_running()
    with suppress(httpx.TransportError):
        answer = CLIENT.request("POST" if request else "GET", f"http://127.0.0.1:{port}{path}", json=request)
        return answer if answer.is_success else None


def metric_of(learner, port, name):
    """0 while there is none."""
    metrics = ask(learner, port, "/metrics")
    found = metrics and re.search(rf"^onnstream_learner_{name}(?:{{.*}})? (\S+)", metrics.text, re.MULTILINE)
    return float(found[1]) if found else 0


def require_confined(running):
    assert running.output_of("stat", "--format=%u", "/proc/1") == str(USER)
    assert "ro" in running.output_of("findmnt", "--noheadings", "--output=VFS-OPTIONS", "/").split(",")


def served_by(server, port):
    model = ask(server, port, "/model")
    return model.json()["events"] if model else 0


def learn_and_serve(deployment):
    """Seconds from `podman run` until the learner has learned its first events, and until the server gives a score."""
    deployment.send_traffic()
    started, port = time.monotonic(), deployment.server_port
    with deployment.start("learn") as learner:
        wait_for(lambda: metric_of(learner, deployment.learner_port, "learned_events_total"), 600)
        seconds = {"learner": time.monotonic() - started}
        wait_for(lambda: metric_of(learner, deployment.learner_port, "published_version"), 600)
        started = time.monotonic()
        with deployment.start("serve") as server:
            wait_for(lambda: ask(server, port, "/readyz"), 600)
            assert ask(server, port, "/predict", REQUEST), "the server is ready, and gives no score"
            seconds["server"] = time.monotonic() - started
            deployment.send_traffic()
            wait_for(lambda: served_by(server, port) > EVENTS, 600)
            top, bottom = ask(server, port, "/predict", REQUEST).json()["ctr"]
            assert 0 < bottom < top < 1, "the model has not learned that the top position gets more clicks"
            for running in (server, learner):
                require_confined(running)
                running.stop()
    deployment.send_traffic()
    with deployment.start("learn", "--stop-at-end") as resumed:
        resumed.wait()
    assert not deployment.compiled(), f"kernels were compiled at the start: {deployment.compiled()}"
    return seconds


def processors():
    """Numba's settings for this one, and for one that the image was not built on, if its kernels can run here."""
    own = Processor(*cpu_target.target_context.codegen().magic_tuple())
    yield "the processor that built the image", {}
    for level in filter(own.runs, own.levels()):
        settings = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": level.features}
        yield f"another processor of the level {level.name}", settings


def main():
    if os.geteuid() or not all(map(shutil.which, PROGRAMS)):
        sys.exit(f"make image-test needs root, and these packages of Debian's: {PACKAGES}")
    build_image()
    with tempfile.TemporaryDirectory() as folder, apache_kafka() as broker:
        starts = {name: learn_and_serve(Deployment(folder, broker, **settings)) for name, settings in processors()}
        other_model = Deployment(folder, broker, ONNSTREAM_MODEL__EMBEDDING_DIM=8)
        other_model.send_traffic()
        with other_model.start("learn", "--stop-at-end") as learner:
            learner.wait()
        assert other_model.compiled(), "a model that the image has no kernels for did not save its own"

    print(f"\nAs user {USER} on a read-only root, the default model learned and scored with nothing to compile.")
    for name, seconds in starts.items():
        print(f"On {name}: learning after {seconds['learner']:.1f} s, and a score after {seconds['server']:.1f} s")
    if max(each for seconds in starts.values() for each in seconds.values()) > MOST_SECONDS:
        sys.exit(f"A start took over {MOST_SECONDS} s. If this machine was busy, try again when it is quiet")


if __name__ == "__main__":
    main()
