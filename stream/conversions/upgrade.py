"""Brings the conversions' share of a checkpoint of format 2 up to date."""

import math

import numpy as np

from onnstream.model.state import State, gather, scatter
from onnstream.stream.source import Conversions


def upgraded(saved: dict[str, State], blank: dict[str, State]) -> dict[str, State]:
    """`blank` is the state of a new tracker. The old one's own clock is left behind, since a stray could move it."""
    if "matcher" in saved:
        return saved
    values, arrays = saved["own"].values, saved["own"].arrays
    keys, times = (np.concatenate([arrays[f"unmatched_{name}"], arrays[name]]) for name in ("keys", "times"))
    waiting = State({}, Conversions(keys, keys, times, times)._asdict())
    own = {name: values[name] for name in ("rows_read", "has_ids")} | {"respells_until": math.inf}
    learned = round(float(saved["measures"].arrays["spans"][0, 1].sum()))
    return blank | {
        "own": State(blank["own"].values | own),
        "waiting": _with_old_keys(saved["waiting"]),
        "matcher": gather(scatter(blank["matcher"]) | {"own": State(values["outcomes"]), "new": waiting}),
        "click_times": State({}, {"times": np.sort(arrays["clicks"]), "marks": np.ones(len(arrays["clicks"]))}),
        "outages": saved["outages"],
        "measures": State({"conversions": learned}, saved["measures"].arrays),
    }


def _with_old_keys(waiting: State) -> State:
    """New clicks start a block of their own, and nothing is expected of the old ones."""
    blocks = scatter(waiting)
    own = State(blocks.pop("own").values | {"room": 0})
    for name, block in blocks.items():
        flags = {"is_finished": not block.arrays["keys"].shape[1], "is_as_written": True}
        blocks[name] = State(block.values | flags, block.arrays | {"watched": np.zeros_like(block.arrays["closed"])})
    return gather({"own": own} | blocks)
