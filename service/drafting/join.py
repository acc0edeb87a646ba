"""Finds the ID by which a click names its impression."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnstream.model.encoding.values import category_text
from onnstream.model.errors import ConfigError
from onnstream.service.drafting.sample import Sample
from onnstream.service.drafting.times import time_column
from onnstream.service.drafting.words import words_of
from onnstream.stream.ids import id_keys

_ID_WORDS = {"id", "uuid", "impression", "imp", "request", "req", "auction", "bid", "event"}
_MOST_MACROS = 3


@dataclass(frozen=True)
class JoinDraft:
    clicks_topic: str
    id: str
    reason: str


def draft_join(impressions: Sample, clicks: Sample, clicks_topic: str, section: str = "join") -> JoinDraft:
    """The ID differs in each impression. The two samples may not overlap in time, and then its name decides."""
    noun = "click" if section == "join" else "conversion"
    ids = {name: values for name, cells in impressions.columns.items() if (values := _if_distinct(cells))}
    ids = {name: values for name, values in ids.items() if not time_column(name, impressions, None)}
    clicked = {name: set(_keys(cells)) for name, cells in clicks.columns.items()}
    matches = {(name, other): len(ids[name] & clicked[other]) for name in ids for other in clicked}

    def merit(pair: tuple[str, str]) -> tuple[bool, bool, int]:
        return pair[0] == pair[1], words_of(pair[0]) <= _ID_WORDS, matches[pair]

    if pair := max((pair for pair, count in matches.items() if count), key=merit, default=None):
        if pair[0] == pair[1]:
            return JoinDraft(
                clicks_topic, pair[0], f"{matches[pair]:,} of the sample's {noun}s name an impression by it"
            )
        if words_of(pair[1]) & _ID_WORDS:
            raise ConfigError(
                f'the ID is "{pair[0]}" in {impressions.origin} and "{pair[1]}" in {clicks.origin}, '
                f"and [{section}] id is one name for both. Have one of them send the other's name too"
            )
    for name in sorted(ids, key=lambda name: not words_of(name) <= _ID_WORDS):
        if words_of(name) & _ID_WORDS and (name in clicked or not clicked):
            return JoinDraft(clicks_topic, name, f"a guess from its name: no {noun} in the sample names an impression")
    for name, cells in impressions.columns.items():
        if name in clicked and words_of(name) & _ID_WORDS and words_of(name) <= _ID_WORDS and any(cells):
            return JoinDraft(clicks_topic, name, "a guess from its name, though impressions share its values")
    raise ConfigError(
        f"no name is in both {impressions.origin} and {clicks.origin}, and differs in each impression. "
        f"[{section}] needs such an ID: have both send one"
    )


def _keys(cells: list[Any]) -> list[int]:
    texts = [category_text(cell) for cell in cells if isinstance(cell, str | int) and cell != ""]
    return id_keys(np.array(texts, object)).tolist()


def _if_distinct(cells: list[Any]) -> set[int]:
    """A producer that retries sends a few impressions twice, and a platform may leave a macro in all of its own."""
    counts = Counter(_keys(cells))
    macros = {key: count for key, count in counts.most_common(_MOST_MACROS) if count >= 10}
    others, keys = len(cells) - sum(macros.values()), counts.keys() - macros.keys()
    return keys if len(keys) >= max(0.9 * others, 0.1 * len(cells)) else set()
