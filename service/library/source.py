"""One frame as a source for the learning loop."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.kernels.threads import available_cpus
from onnstream.service.config import Config
from onnstream.service.library.frames import NAME, Frame, FrameReader, as_frame_errors
from onnstream.stream.files.conversion_column import ConversionColumn
from onnstream.stream.files.overlap import Overlap
from onnstream.stream.history import History
from onnstream.stream.source import StillSource

_MOST_WORKERS = 8


class FrameSource(StillSource):
    """It reads the whole frame as it is made, so a fault in the last row is found before the first is learned."""

    def __init__(
        self, frame: Frame, reader: FrameReader, config: Config, history: History, on_read: Callable[[Batch, int], None]
    ) -> None:
        """`on_read` gets each batch on its way to the loop, and the frame's number of rows."""
        super().__init__(history.rest)
        self._history, self._on_read = history, on_read
        self.overlap = overlap = Overlap(history, config.features.fields)
        with as_frame_errors():
            batches = _encoded(frame, reader, config)
            are_new = [~overlap.taught_by_topic(batch, NAME) for batch in batches]
        self.is_new = np.concatenate([np.empty(0, bool), *are_new])  # for each row
        self._unread = deque(each if new.all() else each[new] for each, new in zip(batches, are_new, strict=True))

    def read(self, count: int) -> Batch | None:
        parts, unread = [], self._unread
        while count and unread:
            batch = unread.popleft()
            if len(batch) > count:
                unread.appendleft(batch[count:])
                batch = batch[:count]
            parts.append(batch)
            count -= len(batch)
        if not any(map(len, parts)):
            return None
        self.overlap.note(batch := Batch.concat(parts))
        self._on_read(batch, len(self.is_new))
        return batch

    def history(self) -> History:
        """With the times of the rows that have been read, so that `learn` takes the topic up where they end."""
        return self._history.after_files(self._history.marks, self.overlap.period, self._history.rejected)


def _encoded(frame: Frame, reader: FrameReader, config: Config) -> list[Batch]:
    column = config.conversion_column()
    conversions = ConversionColumn(column, config.features, config.limits) if column else None
    pool, batches = ThreadPoolExecutor(min(available_cpus(), _MOST_WORKERS), "frames"), []
    try:
        for block in reader.blocks(frame, pool.map):
            batches.append(pool.submit(reader.encode, block))
            if conversions:
                conversions.watch(block)
        return [batch.result() for batch in batches]
    finally:
        pool.shutdown(cancel_futures=True)
