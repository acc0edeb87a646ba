"""What the learning loop asks of Kafka, files and the simulator alike."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_64_intdigest

from model.batch import Batch
from model.state import State


@dataclass(frozen=True)
class JoinStats:
    matched_clicks: int = 0
    repeated_clicks: int = 0
    late_clicks: int = 0
    unmatched_clicks: int = 0
    waiting_clicks: int = 0
    clicks_silent: bool = False
    delay_counts: dict[float, int] = field(default_factory=dict)  # upper bound in seconds: cumulative count
    delay_seconds_sum: float = 0.0


@dataclass(frozen=True)
class SourceStats:
    rejected: dict[str, int] = field(default_factory=dict)  # by reason, over the model's life
    fraction_read: float | None = None  # where the source has a known end
    lag_messages: int | None = None
    lag_seconds: float | None = None
    broker_up: bool | None = None
    blocked_partitions: int | None = None  # that wait behind another producer's open transaction
    blocked_seconds: float | None = None  # for which the longest of those has stood still
    registry_up: bool | None = None  # with a schema registry
    join: JoinStats | None = None


class ConversionNews(NamedTuple):
    """What a source knows of conversions, along with one batch."""

    ids: np.ndarray | None  # from Kafka: each event's ID, as text
    keys: np.ndarray  # of the clicks that converted: `id_keys` of their IDs or, from files, their places in the batch
    times: np.ndarray  # of those conversions. From files, they may lie in the stream's future


class Cause(NamedTuple):
    """Why an event was rejected."""

    reason: str
    field: str = ""  # the configured name whose value is at fault, where one is


def id_keys(ids: np.ndarray) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, ids.tolist())), np.uint64, len(ids))


def sortable(firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """One number for each place of two parts, such as a row and an item of it."""
    return firsts + 1j * seconds  # NumPy orders complex numbers by their real part first


class Source(Protocol):
    def read(self, count: int) -> Batch | None:
        """The next `count` good events, or None at the end.

        Fewer, or none, come only at the end or after a short wait on a quiet stream: never while a backlog exists.
        """

    def conversion_news(self) -> ConversionNews:
        """Asked once after each read, where there are conversions."""

    def rejected_news(self) -> Counter[Cause]:
        """The events that were rejected since the last call. Asked once after each read.

        They are those that `position` has passed, so each comes with the same batch however often the learner restarts.
        """

    def position(self) -> State:
        """Where a new source goes on so that its first event is the one after the last that was read.

        Whatever must be durable before a checkpoint passes this place, such as dead letters, is so on return.
        """

    def checkpointed(self, position: State) -> None:
        """Says that a checkpoint holding this position is durable."""

    def stats(self) -> SourceStats: ...

    def close(self) -> None: ...
