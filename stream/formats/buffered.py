"""Messages that still lie in the buffer in which they were fetched."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np

PADDING = bytes(32)  # ends the buffer, so that a kernel may read a little past any message


@dataclass(frozen=True, eq=False)
class BufferedMessages(Sequence[bytes | None]):
    """Passes for a list of them. A kernel reads them where they lie, and only those that Python asks for are copied."""

    buffer: bytearray
    starts: np.ndarray  # rising
    sizes: np.ndarray  # negative for a message with no value

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, which: int) -> bytes | None: ...

    @overload
    def __getitem__(self, which: slice) -> "BufferedMessages": ...

    def __getitem__(self, which: int | slice) -> "bytes | BufferedMessages | None":
        if isinstance(which, slice):
            return BufferedMessages(self.buffer, self.starts[which], self.sizes[which])
        start, size = self.starts.item(which), self.sizes.item(which)
        return bytes(self.buffer[start : start + size]) if size >= 0 else None

    def __iter__(self) -> Iterator[bytes | None]:
        stretch, starts = self.stretch()
        data, spans = stretch.tobytes(), zip(starts.tolist(), self.sizes.tolist(), strict=True)
        return iter([data[start : start + size] if size >= 0 else None for start, size in spans])

    def pick(self, places: np.ndarray, skip: int = 0) -> "BufferedMessages":
        """Those at these rising places, without their first `skip` bytes, which each must have."""
        return BufferedMessages(self.buffer, self.starts[places] + skip, self.sizes[places] - skip)

    def stretch(self) -> tuple[np.ndarray, np.ndarray]:
        """The bytes from the first message to a little past the last, and where each starts in those."""
        first, last = (self.starts[0], self.starts[-1] + max(self.sizes[-1], 0)) if len(self) else (0, 0)
        return np.frombuffer(self.buffer, np.uint8)[first : last + len(PADDING)], self.starts - first
