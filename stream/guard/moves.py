"""How far the click rate has moved from the reference to the recent stretches: in all, and for each large value."""

import math

import numpy as np
from numba import uint64

from onnstream.model.kernels.compiling import kernel, part
from onnstream.stream.guard.common import COMMON_VALUES
from onnstream.stream.guard.odds import CLICKS, EVENTS, log_odds
from onnstream.stream.guard.stretches import RECENT, REFERENCE

LARGE_SHARE = 0.03  # of the events
_NOTABLE_ERRORS = 3.0  # a move with less evidence is no swing
_REFERENCE_END, _RECENT_START = REFERENCE.stop, RECENT.start
_BEFORE, _AFTER = range(2)
_log_odds = part(log_odds)


@kernel
def find_moves(
    totals: np.ndarray, counts: np.ndarray, slots: np.ndarray, places: np.ndarray, moves: np.ndarray
) -> tuple[float, float, float, np.ndarray]:
    """Of all events: the range of the log odds in the reference, their shift, and its standard error.

    Then four rows, for the values at these `places` of CommonValues: the shift, that of the other events, how far
    the first goes beyond the second, and the evidence for that. Those that are not large and steady have zeros.
    `counts` is [slot, place, 4]. `moves` gets the size of the whole shift, and then each field's largest move.
    """
    reference, recent = len(totals) + _REFERENCE_END, len(totals) + _RECENT_START
    whole, own, rest = np.zeros((2, 4)), np.zeros((2, 4)), np.zeros((2, 4))
    lowest, highest = np.inf, -np.inf
    for stretch in range(len(totals)):
        if stretch < reference:
            level = _log_odds(totals[stretch])
            lowest, highest = min(lowest, level), max(highest, level)
        if not reference <= stretch < recent:
            for number in range(4):
                whole[int(stretch >= recent), number] += totals[stretch, number]

    # Fetched by themselves, so that the waits for memory overlap.
    history = np.empty((len(places), len(totals), 4), np.float32)
    for stretch in range(uint64(len(totals))):
        for value in range(uint64(len(places))):
            for number in range(4):
                history[value, stretch, number] = counts[uint64(slots[stretch]), uint64(places[value]), number]

    found = np.zeros((4, len(places)))
    for value in range(len(places)):
        if not _is_large_and_steady(history[value], totals, reference, recent):
            continue
        for number in range(4):
            before = after = 0.0
            for stretch in range(uint64(reference)):
                before += history[value, stretch, number]
            for stretch in range(uint64(recent), uint64(len(totals))):
                after += history[value, stretch, number]
            own[_BEFORE, number], rest[_BEFORE, number] = before, whole[_BEFORE, number] - before
            own[_AFTER, number], rest[_AFTER, number] = after, whole[_AFTER, number] - after
        shift, rest_shift = _shift(own), _shift(rest)
        apart = min(max(shift - rest_shift if shift > 0 else rest_shift - shift, 0.0), abs(shift))
        evidence = _evidence(own, rest_shift) if apart > 0 else 0.0
        found[0, value], found[1, value], found[2, value], found[3, value] = shift, rest_shift, apart, evidence
        if evidence > _NOTABLE_ERRORS:
            field = places[value] // COMMON_VALUES
            moves[1 + field] = max(moves[1 + field], apart)

    shift, rate = _shift(whole), _rate(whole)
    moves[0], variance = abs(shift), 1 / (whole[_BEFORE, EVENTS] + 1) + 1 / (whole[_AFTER, EVENTS] + 1)
    return highest - lowest, shift, math.sqrt(variance / (rate * (1 - rate))), found


@part
def _is_large_and_steady(own: np.ndarray, totals: np.ndarray, reference: int, recent: int) -> bool:
    earlier, later, least = 0.0, 0.0, np.inf
    for stretch in range(len(totals)):
        share = own[uint64(stretch), EVENTS] / totals[uint64(stretch), EVENTS]
        earlier, later = earlier + share * (stretch < reference), later + share * (stretch >= recent)
        least = min(least, share)
    earlier, later = earlier / reference, later / (len(totals) - recent)
    is_steady = least >= earlier / 4 and max(earlier, later) <= 3 * min(earlier, later)
    return is_steady and earlier >= LARGE_SHARE and max(earlier, later) <= 1 - LARGE_SHARE


@part
def _shift(sides: np.ndarray) -> float:
    return _log_odds(sides[_AFTER]) - _log_odds(sides[_BEFORE])


@part
def _rate(sides: np.ndarray) -> float:
    return (sides[_BEFORE, CLICKS] + sides[_AFTER, CLICKS] + 0.5) / (sides[_BEFORE, EVENTS] + sides[_AFTER, EVENTS] + 1)


@part
def _evidence(own: np.ndarray, rest_shift: float) -> float:
    """In standard errors: how far a value's recent clicks lie from what its past and the others' shift would give."""
    # The deviance of a table of two by two, since the normal curve fails where a value has few clicks.
    rate, before, after = _rate(own), own[_BEFORE, CLICKS], own[_AFTER, CLICKS]
    earlier = own[_BEFORE, EVENTS] + 1e-9
    later = (own[_AFTER, EVENTS] + 1e-9) / (rate + (1 - rate) * math.exp(-rest_shift))
    scale = (before + after + 1e-9) / (earlier + later)
    deviance = before * math.log(max(before, 1e-9) / (earlier * scale))
    deviance += after * math.log(max(after, 1e-9) / (later * scale))
    return math.sqrt(max(2 * deviance, 0.0) / (1 - rate))
