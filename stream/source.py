"""What the learning loop asks of Kafka, files and the simulator alike."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.state import State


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
    reused_impressions: int = 0  # left out, since their ID stands on many
    lateness_seconds: float = 0.0  # how long the join waits past a window for clicks that are delivered out of order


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
    dead_letters_up: bool | None = None  # with a dead-letter topic
    join: JoinStats | None = None
    conversions_fault: str | None = None  # why the topic of conversions cannot be read just now


class Conversions(NamedTuple):
    """As columns, in any order."""

    keys: np.ndarray  # `id_keys` of the IDs that they name
    keys_as_written: np.ndarray
    times: np.ndarray  # their own
    delivered: np.ndarray  # the latest time that the feed had given before each

    @staticmethod
    def none() -> "Conversions":
        return Conversions(np.empty(0, np.uint64), np.empty(0, np.uint64), np.empty(0), np.empty(0))

    @staticmethod
    def concat(parts: Sequence["Conversions"]) -> "Conversions":
        return Conversions(*map(np.concatenate, zip(Conversions.none(), *parts, strict=True)))

    def pick(self, which: np.ndarray | slice) -> "Conversions":
        return Conversions(*(column[which] for column in self))


class ConversionNews(NamedTuple):
    """From a topic of conversions. A file has them in its batches."""

    conversions: Conversions
    feed_time: float  # how far the feed has been read, which in a backlog is ahead of the events
    given_until: float  # those that were read and are dated later wait for the events. Infinite while they pause
    macros: Mapping[int, str]  # by key, the IDs that look like a template which was never filled in


class Verdicts(NamedTuple):
    """Counts of clicks, without their repeats."""

    sound: int = 0
    faulty: int = 0


class JoinNews(NamedTuple):
    """Each pair of counts is of the same clicks, however they were delivered, so that its shares mean something."""

    id_name: str
    by_clock: Verdicts  # of those that name the impressions just labelled. Faulty ones are off by one same offset
    by_match: Verdicts  # of those that the impressions have left behind. Faulty ones labelled no impression
    match_lag_seconds: float  # how far `by_match` trails the impressions that it is about
    foreseen: Verdicts  # as `by_clock`, of the impressions that wait, while the join is young
    offset_seconds: float | None  # from their impressions, where most clicks outside the window have the same
    reused: Counter[str]  # the impressions that were left out, by their ID
    placeholders: Counter[str]  # beside `by_match`: the clicks whose ID stands on many and names no impression
    foreseen_placeholders: float  # their likely share of the clicks that the join holds
    lateness_seconds: float = 0.0  # as in JoinStats


class Cause(NamedTuple):
    """Why an event was rejected."""

    reason: str
    field: str = ""  # the configured name whose value is at fault, where one is


class News(NamedTuple):
    """What a source has found beside its events, since it was last asked."""

    # Those that `position` has passed, so each comes with the same batch however often the learner restarts.
    rejected: Counter[Cause]
    conversions: ConversionNews | None = None
    join: JoinNews | None = None


def sortable(firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """One number for each place of two parts, such as a row and an item of it."""
    return firsts + 1j * seconds  # NumPy orders complex numbers by their real part first


class Source(Protocol):
    def read(self, count: int) -> Batch | None:
        """The next `count` good events, or None at the end.

        Fewer, or none, come at the end, after a short wait on a quiet stream, and where the join leaves some out.
        In a backlog their number never depends on timing.
        """

    def news(self) -> News:
        """Asked once after each read."""

    def position(self) -> State:
        """Where a new source goes on so that its first event is the one after the last that was read.

        Whatever must be durable before a checkpoint passes this place, such as dead letters, is so on return.
        """

    def checkpointed(self, position: State) -> None:
        """Says that a checkpoint holding this position is durable."""

    def stats(self) -> SourceStats: ...

    def close(self) -> None: ...


class StillSource:
    """Stays at one position, and has no events unless a subclass reads some."""

    def __init__(self, position: State) -> None:
        self._position = position

    def read(self, count: int) -> Batch | None:
        return None

    def news(self) -> News:
        return News(Counter())

    def position(self) -> State:
        return self._position

    def checkpointed(self, position: State) -> None:
        pass

    def stats(self) -> SourceStats:
        return SourceStats(rejected=self._position.values.get("rejected", {}))

    def close(self) -> None:
        pass
