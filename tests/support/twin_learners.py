"""`learn` on one stream in several folders, to hold a device's results to a CPU's. Needs no more than the product."""

import json
import uuid
from itertools import count

import numpy as np
from kafka import KafkaAdminClient, KafkaProducer

import onnstream
from onnstream.model.snapshot.sharing import share_of
from onnstream.model.state import CVR, CVR_LEARNER, ModelSnapshot
from onnstream.stream.store.parts import StoredParts
from onnstream.stream.store.store import Store
from tests.support.fatigue import FEATURES
from tests.support.processes import write_config

LEARN = "learn", "--stop-at-end"
_OUTPUTS = "ctr", "cvr", "spread", "cvr_spread"
_IN_A_MESSAGE = 500


class Topics:
    """Labelled events of `fatigue`, and a conversion for every second click."""

    def __init__(self, address):
        self.address, self._ids = address, count()
        self.events, self.conversions = names = [f"topic-{uuid.uuid4().hex[:12]}" for _ in range(2)]
        with KafkaAdminClient(bootstrap_servers=address) as admin:
            shapes = {name: {"num_partitions": 1, "replication_factor": 1} for name in names}
            admin.create_topics(shapes, wait_for_metadata=True)

    def send(self, events):
        events = [event | {"impression_id": next(self._ids)} for event in events]
        converted = [event for event in events if event["click"]][::2]
        conversions = [{"impression_id": click["impression_id"], "time": click["time"] + 1} for click in converted]
        with KafkaProducer(bootstrap_servers=self.address) as producer:
            for topic, records in (self.events, events), (self.conversions, conversions):
                for start in range(0, len(records), _IN_A_MESSAGE):
                    producer.send(topic, json.dumps(records[start : start + _IN_A_MESSAGE]).encode()).get(60)


class Twin:
    """A folder whose learner has the default model, with history and conversions. Keywords are keys of `[learn]`."""

    def __init__(self, folder, topics, **learn):
        self.folder, self._url = folder, str(folder / "snapshots")
        folder.mkdir(exist_ok=True)
        write_config(
            folder,
            features=FEATURES.model_dump(exclude_defaults=True),
            table={"memory_mb": 8, "history_mb": 4},
            learn={"metrics_port": 0} | learn,
            kafka={"bootstrap_servers": topics.address, "topic": topics.events, "workers": 0},
            conversions={"topic": topics.conversions, "window_seconds": 60, "table_mb": 4},
        )

    @property
    def status(self):
        return Store(self._url).read_status()

    def served(self, events):
        """By output, as a server on a CPU scores them."""
        with onnstream.Scorer(self._url) as scorer:
            return {output: scorer.predict(events, output) for output in _OUTPUTS}

    def checkpoint(self, *, with_cvr=True):
        """The models' arrays. The click model's rows are sorted by key, since their places depend on the ranks."""
        manifest = Store(self._url).catalog().checkpoints()[0]
        parts = share_of(ModelSnapshot(manifest.definition, StoredParts(self._url, manifest)), 0, 1).parts
        rows, learner = parts["rows"], dict(parts["learner"])
        order, shared = np.argsort(rows["keys"]), len(rows["shared"])
        learner |= {"keys": rows["keys"][order], "weights": learner.pop("exact_weights", rows["weights"])[order]}
        for name in "optimizer", "evidence", "last_seen":
            learner[name] = learner[name][np.r_[:shared, shared + order]]
        for name in "sighting_places", "sightings", "first_seen":  # each rank counts IDs with no row in its own way
            del learner[name]
        kept = {"learner": learner, "dense": parts["dense"]}
        kept |= {part: parts[part] for part in (CVR, CVR_LEARNER) if with_cvr}
        return {f"{part}/{name}": np.array(array) for part in kept for name, array in kept[part].items()}
