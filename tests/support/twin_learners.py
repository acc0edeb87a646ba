"""`learn` on one stream in several folders, to hold a device's results to a CPU's. Needs no more than the product."""

import numpy as np

import onnstream
from onnstream.model.snapshot.sharing import share_of
from onnstream.model.state import ModelSnapshot
from onnstream.stream.store.parts import StoredParts
from onnstream.stream.store.store import Store
from tests.support.fatigue import FEATURES
from tests.support.processes import write_config

LEARN = "learn", "--stop-at-end"
WINDOW_SECONDS = 60


class Topics:
    """Labelled events of `fatigue`, and a conversion for every second click."""

    def __init__(self, broker):
        self.broker, self.events, self.conversions = broker, broker.new_topic(), broker.new_topic()
        self.sent = 0

    def send(self, events):
        events = [event | {"impression_id": number} for number, event in enumerate(events, self.sent)]
        self.sent += len(events)
        self.broker.send(self.events, [events[start : start + 500] for start in range(0, len(events), 500)])
        converted = [event for event in events if event["click"]][::2]
        conversions = [{"impression_id": click["impression_id"], "time": click["time"] + 1} for click in converted]
        self.broker.send(self.conversions, conversions)


class Twin:
    """A folder whose learner has the default model, with history and conversions. Keywords are keys of `[learn]`."""

    def __init__(self, folder, topics, **learn):
        self.folder, self._store = folder, Store(str(folder / "snapshots"))
        folder.mkdir(exist_ok=True)
        write_config(
            folder,
            features=FEATURES.model_dump(exclude_defaults=True),
            table={"memory_mb": 8, "history_mb": 4},
            learn={"metrics_port": 0} | learn,
            kafka={"bootstrap_servers": topics.broker.address, "topic": topics.events, "workers": 0},
            conversions={"topic": topics.conversions, "window_seconds": WINDOW_SECONDS, "table_mb": 4},
        )

    @property
    def status(self):
        return self._store.read_status()

    def served(self, events):
        """By output, as a server on a CPU scores them."""
        with onnstream.Scorer(self._store.url) as scorer:
            return {output: scorer.predict(events, output) for output in scorer.outputs}

    def click_model(self):
        """Its arrays in the last checkpoint, as one rank would hold them."""
        manifest = self._store.catalog().checkpoints()[0]
        parts = share_of(ModelSnapshot(manifest.definition, StoredParts(self._store.url, manifest)), 0, 1).parts
        names = "dense", "rows", "learner"
        return {f"{part}/{name}": np.array(array) for part in names for name, array in parts[part].items()}
