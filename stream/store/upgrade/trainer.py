"""The trainer's share of a checkpoint: the metrics, the guard, and the clicks that wait for conversions."""

import math
from typing import Any

import msgspec
import numpy as np

from onnstream.model.state import Arrays, State, gather, scatter
from onnstream.stream.source import Conversions
from onnstream.stream.status import DataWarning
from onnstream.stream.warnings import Moment, Standing

_ADDED_FIELD_COUNTS = 3


def upgrade_trainer(old: State) -> State:
    saved = scatter(old)
    validation = scatter(saved["validation"])
    windows = {name: _unpadded(validation[name]) for name in ("recent", "logged_recent")}
    slices = {name: _slices(part) for name, part in validation.items() if name.startswith("slices of ")}
    new = {"validation": gather(validation | windows | slices), "gate": _gate(_unpadded(saved["gate"]))}
    new["watch"] = _watch(saved)
    if "conversions" in saved:
        new["conversions"] = _tracker(scatter(saved["conversions"]))
    return gather(saved | new | _breaker_and_leaps(saved["breaker"]))


def _unpadded(window: State) -> State:
    events = window.arrays["events"]
    return State(window.values, {"events": events[:, ~np.isnan(events[1])]})


def _slices(old: State) -> State:
    """Their faded sums are where the counters start."""
    sums = old.arrays["sums"][: len(old.values["values"])]
    layers = np.zeros((5, len(sums) + 1, 8))
    layers[0, :-1] = np.c_[sums, sums[:, -1]]
    arrays: Arrays = {"usual": np.full(len(sums), np.nan), "events": np.zeros(len(sums), np.int64)}
    arrays |= {"sightings": np.empty((0, 2), np.uint32), "layers": layers}
    return State(old.values | {"challengers": [], "events_to_review": 8192}, arrays)


def _gate(gate: State) -> State:
    """Format 1 did not count the non-clicks, so they are estimated from its window."""
    _, labels, weights = gate.arrays["events"].astype(np.float64)
    click_rate = labels.dot(weights) / weights.sum() if weights.any() else 0.0
    added = {"accepted_at": 0, "non_clicks": round(gate.values["events"] * (1 - click_rate))}
    return State(added | gate.values, gate.arrays)


def _breaker_and_leaps(breaker: State) -> dict[str, State]:
    usual = breaker.values["usual"]
    click_weight = usual["click_weights"] / usual["clicks"] if usual["clicks"] else 1.0
    weight = usual["click_weights"] + usual.get("other_weights", usual["others"] * click_weight)
    counts = [usual["clicks"] + usual["others"], usual["clicks"], weight, usual["click_weights"]]
    # The breaker doubted only what could be an outage, so such a doubt goes on as a leap that has been confirmed.
    doubts = breaker.values["change"] is not None
    doubt = {"verdict": "leap" if doubts else "sound", "is_waiting": doubts, "click_weight": click_weight}
    return {
        "breaker": State(breaker.values | doubt, breaker.arrays),
        "leaps": State({"spells": {"in_hand": counts, "known": breaker.values.get("known", {})}}),
        "again": State(),
    }


def _watch(trainer: dict[str, State]) -> State:
    progress, breaker = trainer["progress"].values, trainer["breaker"].values
    if "watch" in trainer:
        parts = scatter(trainer["watch"])
        parts |= {
            "warnings": _warnings(parts["warnings"], progress, breaker, trainer["gate"].values),
            "clock": _clock(parts["clock"], unseen=parts["own"].arrays.get("times", np.empty(0))),
            "reversals": State(parts["clock"].values),
            "fields": _fields(parts["fields"]),
            "rates": _rates(parts["rates"]),
        }
    else:  # format 1
        parts = {"own": State({"now": [progress["events_in_bad_spans"] + breaker["events"], None], "labels": [0] * 4})}
    moments = [[parts["own"].values["now"][0], None]] * 4
    rejected = State({"last": [], "in_hand": [], "accepted": [], "moments": moments, "surplus": 0.0})
    return gather(parts | {"rejected": rejected})


def _warnings(old: State, progress: dict[str, Any], breaker: dict[str, Any], gate: dict[str, Any]) -> State:
    """None said where its change began, so each counts from this checkpoint."""
    began = progress["events"] + progress["events_in_bad_spans"] + breaker["skipped_events"]
    standing = [each | {"began": began} for each in old.values["standing"]]
    if gate["level"]["shut_at"] is not None:
        others = [each for each in standing if each["warning"]["kind"] != "rate_shift"]
        standing = [*others, _rate_shift(gate["level"], breaker["events"], skipped=breaker["events"] - gate["events"])]
    return State(old.values | {"standing": standing})


def _rate_shift(level: dict[str, Any], events: int, *, skipped: int) -> dict[str, Any]:
    """The gate stayed shut against a model that had followed a leap. Now this warning holds it."""
    message = f"The click rate went from {100 * level['usual']:.3g}% to {100 * level['shut_rate']:.3g}%"
    began = skipped + max(0, level["shut_at"] - round(2 * level["spell_events"]))  # it shut within two spells
    log_odds = math.log(max(level["usual"], 1e-9) / max(1 - level["usual"], 1e-9))
    warning = DataWarning("rate_shift", None, None, events, None, message)
    return msgspec.to_builtins(Standing(warning, Moment(events), log_odds, began))


def _clock(old: State, unseen: np.ndarray) -> State:
    """It got the times only with each look."""
    highest = -math.inf if old.values["latest"] is None else old.values["latest"]
    return State({"highest": highest}, {"whole": np.empty(0), "since": np.r_[old.arrays.get("block", ()), unseen]})


def _fields(old: State) -> State:
    def widened(counts: np.ndarray) -> np.ndarray:
        return np.pad(counts, [(0, 0)] * (counts.ndim - 1) + [(0, _ADDED_FIELD_COUNTS)])

    wider = {name: widened(old.arrays[name]) for name in ("counts", "lifetime", "history")}
    return State(old.values, old.arrays | wider)


def _rates(old: State) -> State:
    events, clicks, *_ = old.arrays["totals"].sum(axis=0).tolist()
    added = {"lifetime_clicks": min(clicks, events - clicks), "has_more": True, "offered_bytes": 0}
    return State(old.values | added, old.arrays)


def _tracker(old: dict[str, State]) -> State:
    """Its own clock is left behind, since a stray could move it."""
    values, arrays = old["own"].values, old["own"].arrays
    keys, times = (np.concatenate([arrays[f"unmatched_{name}"], arrays[name]]) for name in ("keys", "times"))
    new, none = State({}, Conversions(keys, keys, times, times)._asdict()), State({}, Conversions.none()._asdict())
    outcomes = {"impossible": 0} | values["outcomes"]
    learned = round(float(old["measures"].arrays["spans"][0, 1].sum()))
    own = {"rows_read": values["rows_read"], "has_ids": values["has_ids"], "as_written_until": math.inf}
    return gather(
        {
            "own": State(own),
            "waiting": _waiting_clicks(scatter(old["waiting"])),
            "matcher": gather({"own": State(outcomes), "new": new, "waiting": none, "lingering": none}),
            "click_times": State({}, {"times": np.sort(arrays["clicks"]), "marks": np.ones(len(arrays["clicks"]))}),
            "outages": old["outages"],
            "gate": State({"is_finite": True, "stays_grown": False}),  # it judges the measures as it is restored
            "measures": State({"conversions": learned}, old["measures"].arrays),
        }
    )


def _waiting_clicks(blocks: dict[str, State]) -> State:
    """New clicks start a block of their own, and nothing is expected of the old ones."""
    own = State(blocks.pop("own").values | {"room": 0})
    for name, block in blocks.items():
        flags = {"is_finished": not block.arrays["keys"].shape[1], "is_as_written": True}
        closed = block.arrays["closed"]
        added = {"watched": np.zeros_like(closed), "tags": np.empty((len(closed), 0), np.uint32)}
        blocks[name] = State(block.values | flags, block.arrays | added)
    return gather({"own": own} | blocks)
