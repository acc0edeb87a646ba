"""What a format has to do, and the one way from messages to a batch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from model.batch import Batch
from model.encoding.columns import Cells, ColumnReader
from model.encoding.encoder import Encoded, Encoder, Rejection


class Decoded(NamedTuple):
    """The events of a run of messages."""

    cells: Cells
    origins: np.ndarray  # for each row of cells, the index of its message
    items: np.ndarray  # and its index in that message
    rejections: list[Rejection]  # of whatever gave no row


class Format(Protocol):
    def decode(self, messages: Sequence[bytes | None], reader: ColumnReader) -> Iterator[Decoded]:
        """The cells that `reader` names, in order and in one or more runs. A bad message is a rejection."""


def encode_messages(messages: Sequence[bytes | None], message_format: Format, encoder: Encoder) -> Encoded:
    runs = [encoder.encode_cells(*decoded) for decoded in message_format.decode(messages, encoder.reader)]
    return Encoded(
        Batch.concat([run.batch for run in runs]),
        np.concatenate([run.origins for run in runs]),
        np.concatenate([run.items for run in runs]),
        sorted(rejection for run in runs for rejection in run.rejections),
    )
