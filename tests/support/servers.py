"""A store that a test fills snapshot by snapshot, and a real server on it."""

import gc
import os
import socket
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.learner import ModelLearner
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings
from onnstream.service.http.lineup import Lineup
from onnstream.service.http.settings import ServeSettings
from onnstream.service.http.worker import Worker
from onnstream.stream.following.cache import Cache
from onnstream.stream.following.mirror import ListedMirror, SnapshotMirror
from onnstream.stream.store.errors import Unreachable
from onnstream.stream.store.roster import Roster
from onnstream.stream.store.settings import url_of_model
from onnstream.stream.store.store import Store
from onnstream.stream.store.watch import Watch
from onnstream.stream.store.writer import Draft, Writer
from tests.support.processes import free_port, running, short_link_to, wait_for, write_config
from tests.support.streams import scores_when_served

FEATURES = FeatureSettings(
    label="click",
    categorical=("site_id", "user.device", "ad"),
    numeric=("price",),
    scaled=("quality",),
    multi_valued=("tags",),
)
LONG_ID = 10**30 + 1
ADS = (1, 2, 123, LONG_ID)
PROBE = {"site_id": "a91", "user": {"device": 7}, "ad": 1, "price": 3.5, "quality": 0.5, "tags": ["x", "y"]}


class Author:
    """Learns a little before each snapshot, and remembers what each version scores for PROBE."""

    def __init__(self, url, features=FEATURES):
        self.store = Store(str(url))
        self.expected = {}
        self._writer = Writer(self.store, keep_days=1)
        self._start(features)

    def publish(self, kind="full", held_by=None):
        events = [PROBE | {"ad": ad, "click": ad in (1, LONG_ID)} for ad in ADS] * 8
        self.learner.learn(Encoder(self.learner.features).encode_records(events).batch)
        manifest = self._writer.write(Draft(kind, self.learner.export(kind), None, self.learner.events, held_by))
        self.expected[manifest.version] = self.score([PROBE])[0]
        return manifest

    def score(self, events):
        batch = Encoder(self.learner.features, scoring=True).encode_records(events).batch
        return scores_when_served(self.learner, batch).tolist()

    def add_field(self, name):
        checkpoint = self.learner.export("checkpoint")
        self._start(FEATURES.model_copy(update={"categorical": (*FEATURES.categorical, name)}))
        self.learner.restore(checkpoint)

    def _start(self, features):
        self.learner = ModelLearner(features, ModelSettings(), TableSettings(memory_mb=8), StepSettings(device="cpu"))


def named_author(url, name):
    """Of another model in the store at `url`."""
    Roster(url).add(name)
    return Author(url_of_model(url, name))


class Server(httpx.Client):
    def __init__(self, port, process):
        # A new connection for each request, so that every worker gets some.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        super().__init__(base_url=f"http://127.0.0.1:{port}", timeout=120, limits=limits, trust_env=False)
        self.port, self.process = port, process

    def predict(self, **body):
        response = self.post("/predict", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def choose(self, **body):
        response = self.post("/choose", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def answers(self, path):
        assert self.process.poll() is None, self.process.log.read_text()
        with suppress(httpx.TransportError):
            return self.get(path).status_code == 200

    def wait_for_version(self, version):
        wait_for(lambda: self.answers("/readyz") and self.predict()["version"] == version)

    def workers(self):
        children = psutil.Process(self.process.pid).children(recursive=True)
        return [child for child in children if any(c.laddr.port == self.port for c in child.net_connections())]

    def metric(self, name, /, **labels):
        for family in text_string_to_metric_families(self.get("/metrics").text):
            for sample in family.samples:
                if sample.name == f"onnstream_{name}" and sample.labels == labels:
                    return sample.value
        return None


@contextmanager
def serving(folder, serve=None, **sections):
    """`onnstream serve` in its own process group, once /healthz answers. Its TMPDIR is folder/tmp."""
    port = free_port()
    write_config(folder, serve={"port": port} | (serve or {}), **sections)
    with (
        short_link_to(folder / "tmp") as temporary,
        running(folder, "serve", env=os.environ | {"TMPDIR": temporary}, start_new_session=True) as process,
        Server(port, process) as server,
    ):
        wait_for(lambda: server.answers("/healthz"))
        yield server
    assert "Traceback" not in process.log.read_text(), process.log.read_text()


@contextmanager
def serving_here(url, limits=None, **serve):
    """One worker in a thread of this process, which starts at once. It looks at the store on `server.follow()`."""
    limits = limits or LimitSettings()
    with tempfile.TemporaryDirectory() as root, socket.create_server(("127.0.0.1", 0)) as listener:
        cache = Cache(Path(root))
        cache.metrics_folder.mkdir()
        settings = ServeSettings(**serve)
        listed = [cache.for_listed(name) for name in settings.models]
        mirrors = [SnapshotMirror(Watch(Store(str(url))), cache), *(ListedMirror(str(url), own) for own in listed)]
        lineup = Lineup(settings, limits, [cache, *listed], [False], 0)
        worker = Worker(settings, limits, cache, [listener], listed).http_server(lineup)
        thread = threading.Thread(target=worker.run, args=([listener],))

        def follow():
            for each in (*mirrors, *lineup.listed.values(), lineup):
                with suppress(Unreachable):
                    each.refresh()

        with Server(listener.getsockname()[1], None) as server:
            server.follow, server.cache = follow, cache
            server.follow()
            thread.start()
            try:
                yield server
            finally:
                worker.should_exit = True
                thread.join()
                gc.unfreeze()
