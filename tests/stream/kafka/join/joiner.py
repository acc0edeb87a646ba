"""The join over partitions that are held in lists, with a guard's watch that hears what it finds."""

import json
from random import Random

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.state import State
from onnstream.stream.formats.json import JsonFormat
from onnstream.stream.guard.watch import TrafficWatch
from onnstream.stream.kafka.chunks import ChunkEncoder
from onnstream.stream.kafka.join.join import Join
from onnstream.stream.kafka.ordering.merge import next_run
from onnstream.stream.kafka.settings import JoinSettings
from onnstream.stream.settings import GuardSettings
from tests.stream.kafka.partitions import Partitions
from tests.stream.kafka.reading import EPOCH, FEATURES

WINDOW = 600
IMPRESSIONS = ChunkEncoder(
    Encoder(FEATURES, labelled=False, carried=("id",), join_id="id"), JsonFormat(LimitSettings())
)
CLICKS = ChunkEncoder(Encoder.for_clicks(FEATURES, LimitSettings(), "id"), JsonFormat(LimitSettings()))


def at(name, seconds):
    return {"id": name, "ts": EPOCH + seconds}


def _stored(state):
    return State(json.loads(json.dumps(state.values)), state.arrays)


def _new_watch():
    return TrafficWatch(FEATURES.model_copy(update={"label": None}), GuardSettings(), score=None)


class Joiner:
    def __init__(self, impressions, clicks, seed=0, silence_seconds=600, stop_at_end=False, saved=None):
        self.random, self.stop_at_end = Random(seed), stop_at_end
        most_fetched = 30 + sum(map(len, impressions)) // 10
        self.impressions = Partitions(IMPRESSIONS, [list(log) for log in impressions], self.random, most_fetched)
        self.clicks = Partitions(CLICKS, [list(log) for log in clicks], self.random, most_fetched)
        settings = JoinSettings(id="id", window_seconds=WINDOW, silence_seconds=silence_seconds)
        self.join, self.watch = Join(settings, saved, stop_at_end=stop_at_end), _new_watch()
        self.events = self.most_held = 0
        self.latenesses = []  # told with each batch, which history's delay goes by

    @property
    def warnings(self):
        """Those that hold."""
        return [each for each in self.watch.warnings.standing if each.warning.field == "id" and not each.calm]

    @property
    def raised(self):
        return {kind: count for kind, count in self.watch.warnings.counts.items() if kind[:2] in ("id", "fe")}

    def send(self, impressions=(), clicks=()):
        """Each to the partitions in turn."""
        for topic, messages in ((self.impressions, impressions), (self.clicks, clicks)):
            for message in messages:
                topic.append(sum(map(len, topic.logs)) % len(topic.logs), [message])
            topic.most_fetched = max(topic.most_fetched, len(messages) // 10)

    def released(self, size=10, restarts=0.0):
        """(ID, label) for each impression that can be released, in order."""
        found = []
        while True:
            run = self.join.closed(next_run(self.impressions.queues, size), self.clicks.queues)
            if run.starved:
                self.impressions.fetch()
                self.clicks.fetch()
                continue
            batch = self.join.label(run, run.take()) if len(run) else IMPRESSIONS.encoder.empty()
            self.events, self.most_held = self.events + len(batch), max(self.most_held, len(self.join._clicks))
            if len(batch):
                self.watch.add(batch, self.events)
            self.watch.add_joined(batch, news := self.join.news(), self.events)
            self.latenesses.append(news.lateness_seconds)
            if not len(run):
                return found
            found += zip(batch.carried[:, 0], batch.labels.tolist(), strict=True)
            if self.random.random() < restarts:
                self.restart()

    def restart(self):
        self.impressions.restart()
        self.clicks.restart()
        self.join = Join(self.join.settings, _stored(self.join.state()), stop_at_end=self.stop_at_end)
        saved, self.watch = _stored(self.watch.state()), _new_watch()
        self.watch.restore(saved, fields_changed=False)

    def accept(self):
        self.watch.accept([each.warning.events for each in self.warnings])
