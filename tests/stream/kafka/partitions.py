"""Partitions held in lists, fetched in pieces of any size, for property tests of the merge and the join."""

import json

import numpy as np

from onnstream.stream.kafka.ordering.queues import Bookmark, PartitionQueue
from onnstream.stream.kafka.records import Messages


class Partitions:
    def __init__(self, encoder, logs, random, most_fetched=30):
        self.encoder, self.logs, self.random, self.most_fetched = encoder, logs, random, most_fetched
        self.queues = [self._queue(Bookmark(0), log) for log in logs]

    def restart(self):
        self.queues = [self._queue(queue.bookmark(), log) for queue, log in zip(self.queues, self.logs, strict=True)]

    def append(self, partition, messages):
        self.logs[partition] += messages
        self.queues[partition].end = len(self.logs[partition])

    def fetch(self):
        """A little for the queues that are starving, and for some others."""
        for queue, log in zip(self.queues, self.logs, strict=True):
            if not queue.at_end and (queue.starving or self.random.random() < 0.3):
                size = self.random.randint(1, self.most_fetched)
                offsets = np.arange(queue.next_offset, min(queue.end, queue.next_offset + size))
                values = [json.dumps(log[offset]).encode() for offset in offsets]
                chunk = self.encoder.encode(Messages(offsets, np.zeros(len(offsets)), values))
                queue.add(chunk, int(offsets[-1]) + 1, {})

    def _queue(self, bookmark, log):
        queue = PartitionQueue(self.encoder.encoder.empty(), bookmark)
        queue.end = len(log)
        return queue
