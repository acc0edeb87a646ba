"""What a format has to do, and the one way from messages to a batch."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoded, Encoder, Rejection
from onnstream.model.encoding.reader import Cells, ColumnReader


class Decoded(NamedTuple):
    """The events of a run of messages."""

    cells: Cells
    origins: np.ndarray  # for each row of cells, the index of its message
    items: np.ndarray  # and its index in that message
    rejections: list[Rejection]  # of whatever gave no row


class Format(Protocol):
    def decode(self, messages: Sequence[bytes | None], reader: ColumnReader) -> Iterator[Decoded]:
        """The cells that `reader` names, in one or more runs of any order. A bad message is a rejection."""

    def parse(self, message: bytes | None) -> Any:
        """The whole message, as JSON would hold it. Raises BadValue."""


def encode_messages(
    messages: Sequence[bytes | None], message_format: Format, encoder: Encoder, times: np.ndarray | None = None
) -> Encoded:
    """`times` has each message's timestamp in seconds, for the events that lack a time of their own."""
    runs = [encoder.encode_cells(*decoded, times) for decoded in message_format.decode(messages, encoder.reader)]
    batch = Batch.concat([run.batch for run in runs])
    origins, items = np.concatenate([run.origins for run in runs]), np.concatenate([run.items for run in runs])
    if (origins[1:] < origins[:-1]).any():
        order = np.lexsort((items, origins))
        batch, origins, items = batch[order], origins[order], items[order]
    return Encoded(batch, origins, items, sorted(rejection for run in runs for rejection in run.rejections))
