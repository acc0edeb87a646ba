"""The numbers of the table, on the device, and their way to and from a snapshot."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onnstream.model.network.layout import Layout
from onnstream.model.table import evidence
from onnstream.model.table.copying import LARGEST_HALF, KeptMemory, copy_rows

EMBEDDING_STD = 0.01
NOISE_KINDS = 256
COPY_BYTES = 1 << 24  # rows move between a device and a snapshot in pieces of this size


class Rows(NamedTuple):
    """The table's numbers. The first rows are the fields' shared ones."""

    weights: Tensor  # [capacity, width]
    optimizer: Tensor  # [capacity, optimizer width]
    evidence: Tensor  # [capacity, 4]: see evidence.py
    of_fields: Tensor  # [fields, 6]: their own evidence
    inherited: Tensor  # [fields, width]: 1 for each number that a new row takes from its field's shared row, or else 0
    noise: Tensor  # [kinds, width]: to which it adds one of these

    def starts(self) -> Tensor:
        """A copy, since the shared rows are updated while new ones are started."""
        return self.weights[: len(self.inherited)] * self.inherited


def first_rows(layout: Layout, count: int, device: torch.device) -> Rows:
    """A new model's: random shared rows, and zeros."""
    random = np.random.default_rng(layout.settings.seed)
    shared, embeddings = len(layout.fields), layout.width - layout.has_linear
    noise = torch.zeros(NOISE_KINDS, layout.width)
    noise[:, :embeddings] = torch.from_numpy(random.normal(0, EMBEDDING_STD, (NOISE_KINDS, embeddings)))
    weights = _zeros(count, layout.width, device)
    weights[:shared, :embeddings] = torch.from_numpy(random.normal(0, EMBEDDING_STD, (shared, embeddings)))
    inherited = torch.ones(shared, layout.width, device=device)
    inherited[:, :embeddings] = layout.settings.inherit_embeddings
    optimizer, known = (_zeros(count, width, device) for width in (layout.optimizer_width, evidence.WIDTH))
    of_fields = _zeros(shared, evidence.FIELD_WIDTH, device)
    return Rows(weights, optimizer, known, of_fields, inherited, noise.to(device))


def _zeros(rows: int, width: int, device: torch.device) -> Tensor:
    if device.type == "cpu":  # NumPy's zeros take no memory until they are written, and then use huge pages
        return torch.from_numpy(np.zeros((rows, width), np.float32))
    return torch.zeros(rows, width, device=device)


def are_finite(table: Tensor, rows: np.ndarray) -> bool:
    picked = torch.from_numpy(rows).to(table.device)
    starts = torch.arange(0, len(rows), 256, device=table.device)
    return bool(torch.nn.functional.embedding_bag(picked, table, starts, mode="sum").isfinite().all())  # copies no row


def weighted_sums(table: Tensor, rows: np.ndarray, starts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """One sum for each run of the rows."""
    picked, offsets = (torch.from_numpy(each).to(table.device, torch.int64) for each in (rows, starts))
    scales = torch.from_numpy(weights).to(table)
    return (
        torch.nn.functional.embedding_bag(picked, table, offsets, mode="sum", per_sample_weights=scales).cpu().numpy()
    )


class RowsForServers:
    """Copies a table's rows for servers. On the host, one pass both checks a delta's rows and copies them.

    `last_seen` has a number for each of the table's rows, which moves whenever that row changes.
    """

    def __init__(self, table: Tensor, dtype: str) -> None:
        self._table, self._dtype = table, dtype
        self._memory = KeptMemory(table.numel() * np.dtype(dtype).itemsize)
        self._checked: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None  # rows, their `last_seen`, their copy

    def are_finite(self, rows: np.ndarray, last_seen: np.ndarray) -> bool:
        if self._table.is_cuda:
            return are_finite(self._table, rows)
        copy = self._empty(len(rows))
        self._checked = rows, last_seen[rows], copy
        return copy_rows(self._table.numpy(), rows, copy)

    def read(self, rows: np.ndarray, last_seen: np.ndarray) -> np.ndarray:
        if self._checked and np.array_equal(self._checked[0], rows) and (self._checked[1] == last_seen[rows]).all():
            copy, self._checked = self._checked[2], None
            return copy
        return _fill(self._empty(len(rows)), self._table, rows)

    def drop_copy(self) -> None:
        self._checked = None

    def _empty(self, rows: int) -> np.ndarray:
        self.drop_copy()  # which frees the memory
        return self._memory.empty((rows, self._table.shape[1]), self._dtype)


def read_rows(table: Tensor, rows: np.ndarray, dtype: str = "float32") -> np.ndarray:
    """Only these rows leave the device."""
    return _fill(np.empty((len(rows), table.shape[1]), dtype), table, rows)


def _fill(copy: np.ndarray, table: Tensor, rows: np.ndarray) -> np.ndarray:
    if table.is_cuda:
        copy_in_pieces(table, torch.from_numpy(rows).to(table.device), torch.from_numpy(copy))
    else:
        copy_rows(table.numpy(), rows, copy)
    return copy


def copy_in_pieces(table: Tensor, rows: Tensor, target: Tensor) -> None:
    """The device converts each piece, and fills one half of a pinned buffer while the host empties the other.

    The buffer is small, since torch rounds pinned memory up to a power of two and never gives it back.
    """
    step = max(1, COPY_BYTES // 2 // (target.shape[1] * target.element_size()))
    pieces = (_as_type(table.index_select(0, piece), target.dtype) for piece in rows.split(step))
    if len(rows) <= step or not table.is_cuda:
        for place, piece in zip(target.split(step), pieces, strict=True):
            place.copy_(piece)
        return
    halves = torch.empty(2, step, target.shape[1], dtype=target.dtype, pin_memory=True)
    stream, arrivals = torch.cuda.current_stream(table.device), (torch.cuda.Event(), torch.cuda.Event())

    def send_next(half: int) -> None:
        if (piece := next(pieces, None)) is not None:
            halves[half, : len(piece)].copy_(piece, non_blocking=True)
            arrivals[half].record(stream)

    send_next(0)
    for turn, place in enumerate(target.split(step)):
        half = turn % 2
        send_next(1 - half)
        arrivals[half].synchronize()
        place.copy_(halves[half, : len(place)])


def _as_type(numbers: Tensor, dtype: torch.dtype) -> Tensor:
    return numbers.clamp_(-LARGEST_HALF, LARGEST_HALF).half() if dtype == torch.float16 else numbers


def write_rows(table: Tensor, rows: np.ndarray) -> None:
    """To the start of the table."""
    step = max(1, COPY_BYTES // (4 * table.shape[1]))
    for start in range(0, len(rows), step):
        piece = torch.tensor(rows[start : start + step])
        table[start : start + len(piece)] = piece
