"""Scores a file's rows, keeping a place for each bad one."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoded, Encoder
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.scorer import ModelScorer
from onnstream.stream.files.blocks import Block
from onnstream.stream.files.read_ahead import ReadAhead
from onnstream.stream.files.reading import Files, require_whole
from onnstream.stream.files.selection import Selection
from onnstream.stream.files.settings import FileSettings
from onnstream.stream.rejections import Rejections

_ROWS_AT_ONCE = 2048


Row = TypeVar("Row")


class FileRows(NamedTuple, Generic[Row]):
    rows: list[Row | None]  # None for a bad row
    kept: list[tuple[str, ...]]  # for each of them
    fraction_read: float | None


def score_file(
    path: Path,
    settings: FileSettings,
    limits: LimitSettings,
    scorer: ModelScorer,
    stopping: threading.Event,
    work: Callable[[ModelScorer, Batch], list[Row]],
    keep: Sequence[str] = (),
) -> Iterator[FileRows[Row]]:
    encoder = Encoder(scorer.features, limits, scoring=True)
    selection = Selection.for_scoring(scorer.features).keeping(keep)
    require_whole(path, settings, limits, selection, stopping)
    blocks = Files([path], settings, limits, selection).blocks()
    rejections = Rejections()
    with closing(ReadAhead(blocks, lambda block: (block, block.encode(encoder)), workers=1)) as ahead:
        for block, encoded in ahead.until(stopping):
            for fault in block.faults_with(encoded):
                rejections.add(fault.reason, block.place_of(fault), fault.detail)
            rows: list[Row | None] = []
            for start in range(0, len(encoded.batch), _ROWS_AT_ONCE):
                rows += work(scorer, encoded.batch[start : start + _ROWS_AT_ONCE])
                if stopping.is_set():
                    return
            yield _with_gaps(rows, block, encoded, keep)


def _with_gaps(rows: list[Row | None], block: Block, encoded: Encoded, keep: Sequence[str]) -> FileRows[Row]:
    """Several JSON objects may share a line, so the order is by line, then by message, then within that."""
    kept = [*block.cells(keep, encoded), *[("",) * len(keep)] * len(block.faults)]
    gaps = [(block.lines[bad.origin], bad.origin, bad.item) for bad in encoded.rejections]
    gaps += [(fault.line, 0, 0) for fault in block.faults]
    if gaps:
        scored = np.column_stack([block.lines[encoded.origins], encoded.origins, encoded.items])
        order = np.lexsort(np.concatenate([scored, gaps]).T[::-1]).tolist()
        rows, kept = [rows[row] if row < len(rows) else None for row in order], [kept[row] for row in order]
    return FileRows(rows, kept, block.fraction_read)
