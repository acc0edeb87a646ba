"""What a log says of each choice, checked: its propensity, its place, and what the candidates were worth."""

import math
from typing import Any

from onnstream.model.encoding.values import BadValue, parse_number
from onnstream.stream.files.records import from_json

_LEAST_PROPENSITY, _MOST_PROPENSITY = 1e-12, 1 + 1e-6  # a sum of rounded chances may pass 1
_ROUNDING = 0.02  # of the sum of a list's propensities


def parse_propensity(value: object, name: str) -> float:
    try:
        propensity = parse_number(value)
    except BadValue as bad:
        in_per_cent = isinstance(value, str) and value.endswith("%")
        raise _bad_propensity(name, bad.detail + ". Give a share, and no per cent" * in_per_cent) from None
    if propensity is None:
        raise _bad_propensity(name, "it is missing. Log the chance of each choice, in [features] propensity's column")
    if propensity > _MOST_PROPENSITY:
        raise _bad_propensity(name, f"{propensity:g} is over 1. Give a share, and neither per cent nor its inverse")
    if propensity < 0:
        raise _bad_propensity(name, f"{propensity:g} is negative. Give the chance itself, and not its logarithm")
    if propensity < _LEAST_PROPENSITY:
        raise _bad_propensity(name, f"{propensity:g} is no chance for what was shown. Log it without rounding")
    return propensity


def _bad_propensity(name: str, detail: str) -> BadValue:
    return BadValue("bad_propensity", f"{name}: {detail}", name)


def parse_propensities(value: object, candidates: int) -> list[float]:
    chances = _one_for_each(value, candidates, "propensities", "bad_propensity")
    if abs((total := sum(chances)) - 1) > _ROUNDING:
        raise _bad_propensity("propensities", f"they add up to {total:g}, and not to 1. Log them as they were answered")
    return chances


def parse_values(value: object, candidates: int) -> list[float]:
    return _one_for_each(value, candidates, "values", "bad_value")


def _one_for_each(value: Any, candidates: int, name: str, reason: str) -> list[float]:
    given = from_json(value) if isinstance(value, str) else value
    if not isinstance(given, list) or len(given) != candidates:
        raise BadValue(reason, f"{name}: it must be a list with a number for each of the {candidates} candidates", name)
    try:
        numbers = list(map(float, given))
    except (TypeError, ValueError, OverflowError):
        numbers = [math.nan]
    if not math.isfinite(sum(numbers)) or min(numbers) < 0:
        raise BadValue(reason, f"{name}: each must be a finite number, and not negative", name)
    return numbers


def parse_choice(value: object, candidates: int) -> int | None:
    try:
        place = value if type(value) is int else parse_number(value)
    except BadValue as bad:
        raise BadValue("bad_choice", f"choice: {bad.detail}. Give the candidate's index, from 0", "choice") from None
    if place is not None and (place % 1 or not 0 <= place < candidates):
        shown = f"{place:g}" if abs(place) < 1e15 else "it"
        raise BadValue("bad_choice", f"choice: {shown} is no index of {candidates} candidates, from 0", "choice")
    return None if place is None else int(place)
