"""The source's share of a checkpoint: how far it had read, and the feedback that waited."""

import math
from collections.abc import Sequence

import numpy as np

from onnstream.model.state import State, gather, part_of, with_parts
from onnstream.stream.clock import FAR_SECONDS, EventClock
from onnstream.stream.period import Period
from onnstream.stream.source import Conversions

_WAITING, _TOLD = 0, 1  # a click's fates
_TRACE_SLOTS = 1 << 16


def upgrade_position(old: State, trainer: State, fields: Sequence[str]) -> State:
    """`trainer` has been upgraded."""
    values, parts = old.values, {"history": _history(old, trainer, fields)}
    if values.get("topics"):  # its rejected events were only counted
        parts["rejected_list"] = State({"unlisted": sum(values["rejected"].values())})
    if values.get("join"):
        parts["join"] = upgrade_join(State(values["join"], old.arrays))
    if "conversion_keys" in old.arrays:
        keys, times = old.arrays["conversion_keys"], old.arrays["conversion_times"]
        reached = {"reached": -math.inf, "events_time": -math.inf, "macros": []}
        parts["conversions"] = gather({"own": State(reached, Conversions(keys, keys, times, times)._asdict())})
    return with_parts(State(values), parts)


def upgrade_join(old: State) -> State:
    """Its clock is left behind, since one stray may have set it. The clicks' own times count."""
    times, closed = old.arrays["times"], old.arrays["closed_keys"] != 0
    latest = float(times[times < np.median(times) + FAR_SECONDS].max()) if len(times) else -math.inf
    fates = np.where(old.arrays["counted"], _TOLD, _WAITING)
    held = State(
        old.values | {"outside": [], "untold": [0, 0, 0.0]},
        {"keys": old.arrays["keys"], "times": times, "fates": fates, "behind": np.zeros(len(times))},
    )
    keys = old.arrays["closed_keys"][closed]
    shown_at = np.nan_to_num(old.arrays["closed_times"][closed], nan=math.inf)  # which stands for "has had its click"
    labelled = State({}, {"slots": keys % _TRACE_SLOTS, "keys": keys, "times": shown_at})
    delivery = State({"highest": -math.inf, "missed": [], "read": 0}, {"recent": times, "partitions": np.empty((0, 6))})
    return gather(
        {
            "own": State({"clicks_begin": -math.inf, "as_written_until": latest}),
            "clicks": gather({"held": held, "labelled": labelled}),
            "delivery": gather({"own": delivery}),
        }
    )


def _history(old: State, trainer: State, fields: Sequence[str]) -> State:
    """It doesn't say which events had its last time, so all that have it count as taught."""

    def period(first: float | None, last: float | None) -> State:
        if last is None:
            return Period(fields).state()
        first = -math.inf if first is None else math.nextafter(first, -math.inf)
        return Period.between(fields, first, math.nextafter(last, math.inf)).state()

    if old.values["kind"] == "files":
        clock = EventClock()
        if saved := part_of(part_of(trainer, "watch") or State(), "clock"):
            clock.restore(saved)
        return gather({"files": period(None, clock.highest)})
    if not (topic := next(iter(old.values.get("topics", {}).values()), None)):
        return State()
    times = [time for _, _, time, *_ in topic["partitions"] if time is not None]
    return gather({"topic": period(topic["not_before"], max(times, default=None))})
