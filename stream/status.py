"""The learner's status: what it tells its own /metrics, and through the store the servers'."""

from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct

from onnstream.model.state import Output
from onnstream.model.validation.metrics import Quality, Sums
from onnstream.model.validation.pricing import Pricing
from onnstream.stream.settings import WarningKind
from onnstream.stream.source import SourceStats

_MISSED_REPORTS, _GRACE_SECONDS = 2, 10

Hold = Literal["pin", "gate", "breaker", "catch_up", "warning", "doubt"]
# `stopped` is the last word of a `learn` that ended in good order, and `trained` that of `train --save`.
Phase = Literal["learning", "stopped", "trained"]
# What needs some traffic before it can judge: leaps in the click rate, smaller shifts, the fields, and the gate.
Check = Literal["leaps", "shifts", "fields", "gate"]
CHECKS: dict[Check, str] = {
    "leaps": "lost or false clicks (it needs 20 clicks)",
    "gate": "the model's calibration (about 300 clicks, and twice the recent events)",
    "shifts": "smaller shifts of the click rate (about 600 clicks)",
    "fields": "fields that go empty or are respelt (about 600 clicks, or 70,000 events)",
}
Stage = Literal["read", "learn", "validate", "snapshot"]
Suggested = dict[str, tuple[str, ...]]  # by field, common values to try, the commonest first

# `early` is dated a little before its click, and is learned like `matched`. `impossible` is dated long before it, and
# `late` after the window.
ConversionOutcome = Literal["matched", "early", "repeated", "late", "impossible", "unmatched", "sampled_out"]


class ConversionTotals(Struct, frozen=True):
    outcomes: dict[str, int] = {}
    # Of the clicks whose window has closed, by their score at the click. `clicks` are conversions.
    matured: Sums = Sums()
    expected_so_far: float = 0.0  # conversions in all the spans that have closed
    observed_so_far: float = 0.0


class ConversionStatus(Struct, frozen=True):
    window_seconds: float
    waiting_clicks: int
    waiting_bytes: int
    waiting_conversions: int  # that have not found their click yet
    sampled_share: float
    is_silent: bool
    recent: Sums  # as `matured`
    calibration_so_far: float | None  # lately
    rates_by_delay: list[tuple[float, float]]  # seconds, and the share of clicks that convert by then, where known
    unfit_because: str | None = None  # the gate's objection, while `cvr` is served as null
    held_by: tuple[WarningKind, ...] = ()  # the warnings that keep `cvr` as it was before their change
    lateness_seconds: float = 0.0  # how long after its own time the feed may still deliver a conversion
    learned_until: float | None = None  # the event time up to which the clicks' outcomes have been learned
    quality: Quality | None = None  # where there is no `ctr`: of the clicks whose window has closed

    @property
    def shares_by_delay(self) -> list[tuple[float, float]]:
        """Of the conversions within the window. Unknown until a whole one has closed."""
        delay, whole = self.rates_by_delay[-1] if self.rates_by_delay else (0, 0)
        return [(each, rate / whole) for each, rate in self.rates_by_delay if whole and delay == self.window_seconds]


class JoinTotals(Struct, frozen=True):
    matched_clicks: int = 0
    repeated_clicks: int = 0
    late_clicks: int = 0
    unmatched_clicks: int = 0
    delay_counts: dict[float, int] = {}
    delay_seconds_sum: float = 0.0
    reused_impressions: int = 0


class Totals(Struct, frozen=True):
    """Counters over the store's life that never run backwards.

    They stand still while a learner reads again what it had read before a crash, and count on after a rewind.
    """

    scored: Sums = Sums()
    logged: Sums = Sums()
    learned_events: int = 0
    skipped_events: int = 0  # kept from the learner by the breaker, or by a rewind's skipped span
    breaker_trips: int = 0
    rejected: dict[str, int] = {}  # by reason
    missing_values: dict[str, int] = {}  # by field
    warnings: dict[str, int] = {}  # raised, by kind
    admitted_ids: int = 0
    evicted_ids: int = 0
    join: JoinTotals = JoinTotals()
    conversions: ConversionTotals = ConversionTotals()

    def combine(self, other: "Totals", operation: Callable[[Any, Any], Any]) -> "Totals":
        """Applies the operation to each pair of counters."""

        def pairwise(ours: Any, theirs: Any) -> Any:
            if isinstance(ours, dict):
                return {key: pairwise(ours.get(key, 0), theirs.get(key, 0)) for key in ours | theirs}
            return operation(ours, theirs)

        return msgspec.convert(pairwise(msgspec.to_builtins(self), msgspec.to_builtins(other)), Totals)


class TableStatus(Struct, frozen=True):
    ids: int = 0
    capacity: int = 0
    admitted: int = 0
    evicted: int = 0


class HistoryStatus(Struct, frozen=True):
    """Of the counts of `[features] history`."""

    rows: int
    capacity: int
    evicted: int
    waiting_events: int  # counted for the servers, and not yet for the learner
    waiting_capacity: int
    uncounted_events: int  # that found no room to wait
    delay_seconds: float  # how stale the learner sees the counts


class RankStatus(Struct, frozen=True):
    ids: int
    capacity: int
    waiting_seconds: float


class DataWarning(Struct, frozen=True):
    """Says that the model is learning something suspect."""

    kind: WarningKind
    field: str | None
    value: str | None
    events: int  # read when it was raised
    since: float | None  # the event time at which the change began, where events have one
    message: str  # for a person; it names the field and the value
    output: Output = "ctr"  # the score whose data is suspect. A warning of `cvr` holds only that


class WarningSpan(Struct, frozen=True):
    """Where a warning's change lies in the stream, which is what a repair needs to know."""

    began: int  # the events read before it, at least
    holds: bool = False  # whether it is a cause of the hold
    has_ended: bool = False
    until: float | None = None  # the event time by which it had


class Suspicions(Struct, frozen=True):
    """The changes that the guard doubts, each named by a count of events, so that no later one is mistaken for it."""

    opened_at: int | None = None  # the breaker's trip
    warnings: tuple[int, ...] = ()
    shedding_since: int | None = None  # the hold that goes on after its data has recovered
    doubted_since: int | None = None  # the leap that is not sure yet


class BreakerStatus(Struct, frozen=True):
    opened_at: int | None = None  # while it is open: how many events it had seen when it tripped
    waiting_events: int = 0  # scored, and neither learned nor skipped yet

    @property
    def open(self) -> bool:
        return self.opened_at is not None


class SnapshotStatus(Struct, frozen=True):
    """The counts are this process's, and start from zero with it."""

    version: int | None = None  # the newest
    published_version: int | None = None
    pinned_version: int | None = None
    held_version: int | None = None  # that servers have gone back to
    checkpoint_time: float | None = None  # seconds since 1970
    written: dict[str, int] = {}  # by kind: delta, full, checkpoint
    written_bytes: int = 0
    held_back: int = 0  # by the gate
    failures: int = 0


class Status(Struct, frozen=True):
    time: float  # when it was taken, in seconds since 1970
    device: str = ""
    phase: Phase = "learning"
    every_seconds: float = 10.0  # how often a running learner writes its status
    config_file: str | None = None  # as the learner was given it, unless that is the default
    scored_time: float | None = None  # when the latest event was scored, in seconds since 1970
    event_time: float | None = None  # the latest that has been read
    events: int = 0  # learned by this model; goes back with a crash or a rewind, as `totals` does not
    events_per_second: float = 0.0  # over the last few seconds
    totals: Totals = Totals()
    fields: tuple[str, ...] = ()
    quality: Quality = Quality()
    pricing: dict[Output, Pricing] = {}  # with `[monitor] fields`
    source: SourceStats = SourceStats()
    stage_seconds: dict[Stage, float] = {}  # in this process
    skipped_steps: int = 0  # not finite, and so not applied
    table: TableStatus = TableStatus()
    breaker: BreakerStatus = BreakerStatus()
    warnings: tuple[DataWarning, ...] = ()  # those that stand
    warning_spans: tuple[WarningSpan, ...] = ()  # one for each of those
    suspicions: Suspicions = Suspicions()  # what `accept` would accept
    waiting_checks: tuple[Check, ...] = ()  # that cannot judge yet
    gate_objection: str | None = None  # why the newest snapshot was held back
    holds: tuple[Hold, ...] = ()  # whatever keeps the served model still
    snapshots: SnapshotStatus = SnapshotStatus()
    conversions: ConversionStatus | None = None
    history: HistoryStatus | None = None
    ranks: tuple[RankStatus, ...] = ()  # where there are several
    suggested: Suggested = {}  # only in the store


def running_until(status: Status) -> float:
    """The time after which its learner counts as gone, unless it reports again."""
    return status.time + _MISSED_REPORTS * status.every_seconds + _GRACE_SECONDS if status.phase == "learning" else 0.0


def spell_waiting(checks: Collection[Check]) -> str | None:
    needs = [need for check, need in CHECKS.items() if check in checks]
    return f"The guard cannot yet judge {'; '.join(needs)}." if needs else None


def spell_time(seconds: float) -> str:
    """As `rewind` takes it. Rounded down, so that a span that starts there leaves nothing out."""
    try:
        return f"{datetime.fromtimestamp(seconds // 1, UTC):%Y-%m-%dT%H:%M:%SZ}"
    except (OverflowError, ValueError, OSError):
        return f"{seconds:.0f}"
