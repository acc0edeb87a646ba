"""Files as a source for the learning loop."""

import queue
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from model.batch import Batch
from model.encoding.encoder import Encoder
from model.encoding.settings import FeatureSettings, LimitSettings
from model.kernels.threads import available_cpus
from model.state import State
from stream.files.blocks import Block, Fault
from stream.files.read_ahead import ReadAhead
from stream.files.reading import BLOCK_CHARACTERS, read_blocks
from stream.files.selection import Selection
from stream.files.settings import FileSettings
from stream.rejections import Rejections
from stream.source import Cause, ConversionNews, SourceStats

_MOST_WORKERS = 6


class _Encoded(NamedTuple):
    batch: Batch
    faults: list[tuple[str, Fault]]  # each with its place
    fraction_read: float | None


class FileSource:
    """The events of several files, in order. `quiet` logs neither bad rows nor doubts, for a second pass."""

    def __init__(
        self,
        paths: Sequence[Path],
        settings: FileSettings,
        features: FeatureSettings,
        limits: LimitSettings,
        *,
        carried: tuple[str, ...] = (),
        converted_at: str | None = None,
        quiet: bool = False,
    ) -> None:
        self._encoder = Encoder(features, limits, carried=carried, converted_at=converted_at)
        self._converted_at = np.empty(0) if converted_at else None  # of the last batch
        self._log = None if quiet else Rejections()
        self._rejected: Counter[str] = Counter()
        self._news: Counter[Cause] = Counter()
        self._waiting = self._encoder.empty()
        self._fractions: tuple[float | None, float | None] = (None, None)  # before and after the newest block
        self._block_events = 0
        self._ended = False
        workers = min(_MOST_WORKERS, max(1, available_cpus() // 2))
        selection = Selection.for_learning(features, carried, converted_at=converted_at)
        blocks = read_blocks(paths, settings, limits, selection, workers * BLOCK_CHARACTERS, quiet=quiet)
        self._ahead = ReadAhead(blocks, self._encode, workers)

    @property
    def rejected(self) -> int:
        return self._rejected.total()

    def read(self, count: int) -> Batch | None:
        while len(self._waiting) < count and not self._ended:
            try:
                encoded = self._ahead.next()
            except queue.Empty:
                return self._hand_on(self._waiting[:0])  # a short batch here would make the model depend on timing
            if encoded is None:
                self._ended = True
            else:
                self._take(encoded)
        batch, self._waiting = self._waiting[:count], self._waiting[count:]
        return self._hand_on(batch) if len(batch) else None

    def conversion_news(self) -> ConversionNews:
        assert self._converted_at is not None
        rows = np.flatnonzero(~np.isnan(self._converted_at))
        return ConversionNews(None, rows, self._converted_at[rows])

    def rejected_news(self) -> Counter[Cause]:
        news, self._news = self._news, Counter()
        return news

    def position(self) -> State:
        return State({"kind": "files"})

    def checkpointed(self, position: State) -> None:
        pass

    def stats(self) -> SourceStats:
        before, after = self._fractions
        unread = min(1.0, len(self._waiting) / max(1, self._block_events))
        fraction = None if after is None else after - unread * (after - (before or 0.0))
        return SourceStats(rejected=dict(self._rejected), fraction_read=fraction)

    def close(self) -> None:
        self._ahead.close()

    def _hand_on(self, batch: Batch) -> Batch:
        if self._converted_at is None:
            return batch
        self._converted_at = batch.carried[:, -1].astype(np.float64)
        return replace(batch, carried=batch.carried[:, :-1])

    def _encode(self, block: Block) -> _Encoded:
        encoded = block.encode(self._encoder)
        faults = [(block.place_of(fault), fault) for fault in block.faults_with(encoded)]
        return _Encoded(encoded.batch, faults, block.fraction_read)

    def _take(self, encoded: _Encoded) -> None:
        self._waiting = Batch.concat([self._waiting, encoded.batch])
        self._fractions, self._block_events = (self._fractions[1], encoded.fraction_read), len(encoded.batch)
        for place, fault in encoded.faults:
            self._rejected[fault.reason] += 1
            self._news[Cause(fault.reason, fault.field)] += 1
            if self._log:
                self._log.add(fault.reason, place, fault.detail)
