"""Streams held in memory, and the learning loop over them."""

import threading
from collections import Counter
from concurrent.futures import wait
from contextlib import closing
from functools import cache

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.learner import ModelLearner
from onnstream.model.scorer import ModelScorer
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings
from onnstream.model.state import State
from onnstream.stream.files.settings import FileSettings
from onnstream.stream.files.source import FileSource
from onnstream.stream.loop import Loop
from onnstream.stream.publishing.publisher import NoPublisher, Publisher
from onnstream.stream.settings import GuardSettings, MonitorSettings, SamplingSettings
from onnstream.stream.simulator import Simulator
from onnstream.stream.source import News, SourceStats
from onnstream.stream.store.settings import StoreSettings
from onnstream.stream.trainer import Trainer
from tests.support.logs import GUARD_LOGS


class MemorySource:
    """Ends with its events. With `stop_at`, it asks the loop to stop once it has got that far, as SIGTERM would."""

    def __init__(self, events, position=None, stop_at=None):
        self.events, self.stop_at = events, stop_at
        self.offset = position.values["offset"] if position else 0
        self.stopping = threading.Event()
        self.committed = []

    def read(self, count):
        batch = self.events[self.offset : self.offset + count]
        self.offset += len(batch)
        if self.stop_at is not None and self.offset >= self.stop_at:
            self.stopping.set()
        return batch if len(batch) else None

    def news(self):
        return News(Counter())

    def position(self):
        return State({"kind": "memory", "offset": self.offset})

    def checkpointed(self, position):
        self.committed.append(position.values["offset"])

    def stats(self):
        return SourceStats()

    def close(self):
        pass


def simulated(count, seed=0, features=Simulator.features, carried=()):
    columns, _ = Simulator(seed).draw_columns(count)
    encoder = Encoder(features, carried=carried)
    return encoder.encode_columns({name: columns[name] for name in encoder.names}).batch


@cache
def real(name):
    log = GUARD_LOGS[name]
    files = FileSettings(columns=log.columns) if log.columns else FileSettings()
    features = log.features.model_copy(update={"time": log.time})
    with closing(FileSource([log.path], files, features, LimitSettings())) as source:
        return Batch.concat(list(iter(lambda: source.read(1 << 16), None)))


def new_loop(features=Simulator.features, *, model=None, step=None, sampling=None, guard=None, monitor=None, hook=None):
    learner = ModelLearner(
        features, model or ModelSettings(), TableSettings(memory_mb=128), step or StepSettings(device="cpu")
    )
    settings = sampling or SamplingSettings(), guard or GuardSettings(), monitor or MonitorSettings()
    return Loop(Trainer(learner, *settings, hook))


def run_loop(loop, events, url=None, stop_at=None):
    """With a store, it resumes from there and writes one checkpoint."""
    publisher = Publisher(StoreSettings(url=str(url)), loop.trainer, periodic=False) if url else NoPublisher()
    source = MemorySource(events, publisher.position, stop_at)
    loop.run(source, source.stopping, publisher)
    return loop


class Crash(Exception):
    pass


class _PacedSource(MemorySource):
    """Lets the writes in progress finish before each batch."""

    def __init__(self, publisher, events, crash_at, stop_at):
        super().__init__(events, publisher.position, stop_at)
        self.publisher, self.crash_at = publisher, crash_at

    def read(self, count):
        snapshot, status = self.publisher._writes.under_way, self.publisher._reporter._writing
        wait([write for write in (snapshot and snapshot.outcome, status) if write])
        if self.offset == self.crash_at:
            raise Crash
        return super().read(count)


def snapshot_each_batch(loop, events, url, crash_at=None, stop_at=None, checkpoint_seconds=300):
    """Runs the loop so that what the store holds doesn't depend on timing. Returns the source."""
    settings = StoreSettings(url=str(url), every_seconds=1e-9, checkpoint_seconds=checkpoint_seconds)
    publisher = Publisher(settings, loop.trainer)
    source = _PacedSource(publisher, events, crash_at, stop_at)
    loop.run(source, source.stopping, publisher)
    return source


def scores_when_served(learner, events):
    """From the whole model, with its rows rounded as in a snapshot. The learner's next delta starts from here."""
    return ModelScorer(learner.export("full")).score(events).ctr


def weights_of(loop):
    """Every array of a checkpoint's model, as bytes."""
    parts = loop.trainer.learner.export("checkpoint").parts
    return {f"{part}/{name}": array.tobytes() for part, arrays in parts.items() for name, array in arrays.items()}
