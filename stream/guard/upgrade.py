"""Brings the guard's share of a checkpoint of format 1 or 2 up to date."""

from collections.abc import Mapping

from model.state import State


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
    leaps = {"sizes": [], "memory": {"in_hand": counts, "known": breaker.values.get("known", {})}}
    # The breaker doubted only what could be an outage, so such a doubt goes on as a leap that has been confirmed.
    doubts = breaker.values["change"] is not None
    doubt = {"verdict": "leap" if doubts else "sound", "may_be_an_outage": doubts, "click_weight": click_weight}
    return {**saved, "breaker": State(breaker.values | doubt, breaker.arrays), "leaps": State(leaps), "hold": State()}
