"""Brings the guard's share of a checkpoint of format 1 or 2 up to date."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from onnstream.model.state import State, gather, scatter
from onnstream.stream.guard.odds import logit
from onnstream.stream.status import DataWarning
from onnstream.stream.warnings import Moment, Standing


def upgraded(saved: Mapping[str, State]) -> Mapping[str, State]:
    if "leaps" in saved:
        return saved
    breaker, usual = saved["breaker"], saved["breaker"].values["usual"]
    click_weight = usual["click_weights"] / usual["clicks"] if usual["clicks"] else 1.0
    other_weights = usual.get("other_weights", usual["others"] * click_weight)  # format 1 has none
    counts = [
        usual["clicks"] + usual["others"],
        usual["clicks"],
        usual["click_weights"] + other_weights,
        usual["click_weights"],
    ]
    leaps = {"spells": {"in_hand": counts, "known": breaker.values.get("known", {})}}
    # The breaker doubted only what could be an outage, so such a doubt goes on as a leap that has been confirmed.
    doubts = breaker.values["change"] is not None
    doubt = {"verdict": "leap" if doubts else "sound", "is_waiting": doubts, "click_weight": click_weight}
    if "watch" in saved and (level := saved["gate"].values["level"])["shut_at"] is not None:
        read, learned = breaker.values["events"], saved["gate"].values["events"]
        saved = {**saved, "watch": _with_rate_shift(saved["watch"], level, read, skipped=read - learned)}
    if "watch" in saved:
        saved = {**saved, "watch": _with_one_clock(saved["watch"])}
    return {
        **saved,
        "again": State(),
        "breaker": State(breaker.values | doubt, breaker.arrays),
        "leaps": State(leaps),
        "hold": State(),
    }


def _with_one_clock(watch: State) -> State:
    """The guard's own clock also looked for reversals, and got the times only with each look."""
    parts = scatter(watch)
    old, unseen = parts["clock"], parts["own"].arrays.get("times", np.empty(0))
    highest = -math.inf if old.values["latest"] is None else old.values["latest"]
    clock = State({"highest": highest}, {"whole": np.empty(0), "since": np.r_[old.arrays.get("block", ()), unseen]})
    return gather(parts | {"clock": clock, "reversals": State(old.values)})


def _with_rate_shift(watch: State, level: dict[str, Any], events: int, *, skipped: int) -> State:
    """The gate used to stay shut against a model that had followed a leap. Now the warning holds it."""
    message = f"The click rate went from {100 * level['usual']:.3g}% to {100 * level['shut_rate']:.3g}%"
    began = skipped + max(0, level["shut_at"] - round(2 * level["spell_events"]))  # it shut within two spells
    warning = DataWarning("rate_shift", None, None, events, None, message)
    shift = Standing(warning, Moment(events), logit(level["usual"]), began=began)
    warnings = watch.values["warnings"]
    others = [each for each in warnings["standing"] if each["warning"]["kind"] != "rate_shift"]
    standing = {"standing": [*others, msgspec.to_builtins(shift)]}
    return State(watch.values | {"warnings": warnings | standing}, watch.arrays)
