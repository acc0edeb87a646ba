"""Requests that the model in service answers."""

from typing import Any

from onnstream.model.encoding.paths import function_of
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.stream.status import Suggested

_MOST_VARIED = 3
_CHOICE_VALUES = 1.2, 0.8


def example_request(features: FeatureSettings | None, suggested: Suggested, most_candidates: int) -> dict[str, Any]:
    """Up to two candidates, which differ in a few fields. A field with no common value gets a made-up one."""
    if not features:
        return {"features": {}, "candidates": [{}, {}][:most_candidates]}
    # Without their time, hour() and weekday() take the server's clock.
    names = [name for name in features.fields if not function_of(name) and name not in features.times]
    pairs = {name: _two_values(features, name, suggested.get(name, ())) for name in names}
    best_last = sorted(names, key=lambda name: (len(suggested.get(name, ())) > 1, name in features.categorical))
    known = [name for name in best_last if len(suggested.get(name, ())) > 1]
    varied = known[-_MOST_VARIED:] or best_last[-1:]
    shared = {name: pairs[name][0] for name in names if name not in varied}
    candidates = [{name: pairs[name][number] for name in varied} for number in range(min(2, most_candidates))]
    return {"features": shared, "candidates": candidates}


def example_choice(request: dict[str, Any]) -> dict[str, Any]:
    return request | {"values": _CHOICE_VALUES[: len(request["candidates"])], "seed": "auction-91"}


def example_batch(request: dict[str, Any], most_candidates: int) -> dict[str, Any]:
    """A second auction has the candidates the other way round, where the limit leaves room for it."""
    other = (
        request | {"candidates": request["candidates"][::-1]} | ({"seed": "auction-92"} if "seed" in request else {})
    )
    return {"requests": [request, other][: most_candidates // len(request["candidates"])]}


def _two_values(features: FeatureSettings, name: str, texts: tuple[str, ...]) -> list[Any]:
    if name in (*features.numeric, *features.scaled):
        return [int(number) if number.is_integer() else number for number in map(float, (*texts, "1", "2")[:2])]
    first, second = (*texts, "a", "b")[:2]
    return [[first], [second]] if name in features.multi_valued else [first, second]
