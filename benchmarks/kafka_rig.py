"""Runs what `learn` runs over a full topic, and times it."""

import threading
import time
from contextlib import closing
from typing import NamedTuple

import psutil

from onnstream.model.batch import Batch
from onnstream.model.learner import ModelLearner
from onnstream.model.state import State
from onnstream.service.config import Config
from onnstream.stream.kafka.opening import open_source
from onnstream.stream.loop import Loop
from onnstream.stream.publishing.publisher import Publisher
from onnstream.stream.source import Source
from onnstream.stream.trainer import Trainer

_WARM_UP_EVENTS = 5000  # connecting and loading the kernels happen once, so they are left out


class Learned(NamedTuple):
    events: int
    rate: float  # events a second, up to the last step
    rate_by_processor: float  # the same for each second of this process's threads
    peak_bytes: int  # resident
    join_bytes: int  # of the last checkpoint


def open_topic(config: Config, position: State | None = None) -> Source:
    return open_source(
        config.kafka,
        config.join,
        config.features,
        config.limits,
        position=position,
        stop_at_end=True,
        stopping=threading.Event(),
    )


def learn_topic(config: Config) -> Learned:
    process, events, peak = psutil.Process(), 0, 0
    first = last = (0.0, 0, 0.0)

    def note(batch: Batch, _: object) -> None:
        nonlocal events, first, last, peak
        events += len(batch)
        last = (time.perf_counter(), events, time.process_time())
        if first[1] < _WARM_UP_EVENTS:
            first = last
        if events % 20_000 < len(batch):
            peak = max(peak, process.memory_info().rss)

    learner = ModelLearner(config.features, config.model, config.table, config.learn)
    loop = Loop(Trainer(learner, config.sampling, config.guard, config.monitor, note))
    publisher = Publisher(config.store, loop.trainer)
    with closing(open_topic(config, publisher.position)) as source:
        loop.run(source, threading.Event(), publisher)
        join_bytes = sum(array.nbytes for array in source.position().arrays.values())
    timed = events - first[1]
    return Learned(events, timed / (last[0] - first[0]), timed / (last[2] - first[2]), peak, join_bytes)
