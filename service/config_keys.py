"""Settings as users type them: values given as plain text, and one-line accounts of what is wrong with a key."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from onnstream.model.errors import ConfigError
from onnstream.stream.files.names import nearest

# Only values of choices, numbers and switches are quoted back, since no secret is one of those.
_SAFE_TO_QUOTE = ("literal_", "int_", "float_", "bool_", "greater_", "less_", "finite_")
_PLAIN_WORDS = {
    "tuple_type": "should be a list in square brackets",
    "model_type": "should be a section",
    "string_type": "should be text in double quotes",
    "string_too_short": "should not be empty",
}


def suggestion(name: str, known: Iterable[str]) -> str:
    known = list(known)
    guess = nearest(name, known)
    return f'Did you mean "{guess}"?' if guess else f"The choices are {', '.join(known)}."


def keys_of(settings: type[BaseModel], place: Sequence[str] = ()) -> dict[str, list[Any]]:
    """The keys that are allowed at a place, each with the types that it takes."""
    keys = {field.alias or name: _alternatives(field.annotation) for name, field in settings.model_fields.items()}
    if not place:
        return keys
    sections = [kind for kind in keys.get(place[0], []) if isinstance(kind, type) and issubclass(kind, BaseModel)]
    return keys_of(sections[0], place[1:]) if sections else {}


def _alternatives(annotation: Any) -> list[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        return _alternatives(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in _alternatives(member)]
    return [origin or annotation]


def kinds_within(annotation: Any) -> set[Any]:
    """Every type in an annotation, with those of a list's members and of a table's values."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is None or origin is Literal:
        return {origin or annotation}
    inner = members[:1] if origin is Annotated else members[1:] if origin is dict else members
    return {kind for member in inner for kind in kinds_within(member)}


def parse_text(text: str, settings: type[BaseModel], place: Sequence[str], where: str) -> object:
    """Lists come as JSON or separated by commas, and tables as JSON. Pydantic converts everything else."""
    kinds = keys_of(settings, place[:-1]).get(place[-1], [])
    if tuple(place) == ("features", "history"):
        return _parse_entries(text, where)
    if (tuple in kinds or dict in kinds) and text.lstrip().startswith(("[", "{")):
        try:
            return json.loads(text)
        except ValueError:
            raise ConfigError(f'{where} is not valid JSON. Write a list as ["a", "b"] or as a,b') from None
    if tuple in kinds and str not in kinds:
        return [item.strip() for item in text.split(",") if item.strip()]
    return text


def _parse_entries(text: str, where: str) -> object:
    """A shell strips the quotes that it is not told to keep, so names may be bare, as in [ad,[user,ad]]."""

    def parse(item: str, depth: int) -> object:
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(item), str | list | dict):
                return value
        if item.startswith("[") and item.endswith("]") and depth:
            return [parse(each, depth - 1) for each in split_at_commas(item[1:-1], where)]
        return item[1:-1] if item[0] == item[-1] == "'" else item

    entries = [parse(item, 2) for item in split_at_commas(text, where)]
    return entries[0] if len(entries) == 1 and not isinstance(entries[0], str) else entries


def split_at_commas(text: str, where: str) -> list[str]:
    """A comma inside brackets or quotes belongs to its item."""
    items, depth = [""], 0
    for piece in re.findall(r'"(?:[^"\\]|\\.)*"|.', text, re.DOTALL):
        depth += (piece in "[{") - (piece in "]}")
        if depth < 0:
            break
        if piece == "," and not depth:
            items.append("")
        else:
            items[-1] += piece
    if depth:
        raise ConfigError(f'{where}: its brackets do not pair up. Write a list as ["a", "b"]')
    return [item.strip() for item in items if item.strip()]


def with_choices_respelt(given: Any, annotation: Any) -> Any:
    """What was given for a type, with each choice from a fixed list in that list's own letter case."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel) and isinstance(given, dict):
        kinds = {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
        return {key: with_choices_respelt(value, kinds.get(key)) for key, value in given.items()}
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Literal and isinstance(given, str):
        return next((choice for choice in members if str(choice).casefold() == given.strip().casefold()), given)
    if origin is tuple and isinstance(given, list):
        return [with_choices_respelt(item, members[0]) for item in given]
    for member in members if origin in (Union, UnionType, Annotated) else ():
        given = with_choices_respelt(given, member)
    return given


def explain(error: ValidationError, settings: type[BaseModel]) -> tuple[tuple[str, ...], str]:
    """The place of the first fault, and a line about it."""
    # A misspelt key also shows as a missing one, and the misspelling is the better clue.
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    place = tuple(part for part in fault["loc"] if isinstance(part, str))
    in_section = len(place) > 1 or (place and keys_of(settings, place))
    name = f"[{place[0]}] {'.'.join(place[1:])}".strip() if in_section else "".join(place)
    if fault["type"] == "extra_forbidden":
        return place, _explain_unknown(name, place, fault["input"], settings)
    if len(place) > 2 and (homes := _homes_of(place[2], settings)):
        return place, f"{name} is under the heading [{place[0]}.{place[1]}]. If it is a key, move it under {homes}"
    if fault["type"] == "missing":
        return place, f"{name} is required. Add it"
    if fault["type"].startswith(_SAFE_TO_QUOTE):
        name += f" = {json.dumps(fault['input'], default=str)[:80]}"
    if fault["type"] == "value_error":
        return place, f"{name}{': ' * bool(name)}{fault['msg'].removeprefix('Value error, ')}"
    return place, f"{name} {_PLAIN_WORDS.get(fault['type'], fault['msg'].removeprefix('Input '))}"


def _homes_of(key: str, settings: type[BaseModel]) -> str:
    return " or ".join(f"[{section}]" for section in keys_of(settings) if key in keys_of(settings, [section]))


def _explain_unknown(name: str, place: tuple[str, ...], value: Any, settings: type[BaseModel]) -> str:
    key, neighbours = place[-1], keys_of(settings, place[:-1])
    steps = [key]
    while len(place) > 1 and isinstance(value, dict) and value:  # TOML makes tables of Kafka's bootstrap.servers
        step, value = next(iter(value.items()))
        steps.append(step)
    for typed in (".".join(steps), key):
        respelt = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", typed.strip()).lower()
        if respelt in neighbours and (len(place) > 1 or not keys_of(settings, [respelt])):
            return f'{name.removesuffix(key)}{typed} is not a known key. Did you mean "{respelt}"?'
        if respelt not in neighbours and (homes := _homes_of(respelt, settings)):
            if len(place) == 1 and isinstance(value, dict) and typed == key:
                return f"there is no section [{key}]. Write {respelt} = ... under {homes}"
            return f"{name} is in the wrong place. Move it under {homes}" + f", as {respelt}" * (respelt != key)
    if len(place) == 1 and keys_of(settings, [next(iter(neighbours))]):
        return f"there is no section [{key}]. {suggestion(key, neighbours)}"
    return f"{name} is not a known key. {suggestion(key, neighbours)}"
