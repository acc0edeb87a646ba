"""Test vectors: made-up auctions, with the inputs that a bidder must make of them and the scores that it must get."""

from typing import Any

import numpy as np

from onnstream.model.encoding import paths, spans, values
from onnstream.model.encoding.columns import Column, column_of
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.export.sides import Side, key_of, signed
from onnstream.model.scorer import ModelScorer
from onnstream.model.state import SPREAD_NAMES

TOLERANCE = 1e-3  # a share of the score, since a fixed margin would pass anything where clicks are rare
# Each rule of spelling has a value, and the lengths reach each branch of xxh64.
_CATEGORIES = (
    *(
        1,
        "2",
        3.0,
        "4.0",
        "5.00",
        -6,
        "007",
        0.5,
        "0,5",
        "1,000",
        True,
        "FALSE",
        None,
        "",
        " padded\t",
        "\u00a0a b\u3000",
    ),
    *(-1.5e-05, 1e23, -0.0, "e\u0301" * 129),
    *("Phone", "caf\u00e9", "cafe\u0301", "\U0001f600", 2**63 - 1, "0123456789abcdef" * 2, "0123456789" * 5),
)
_NUMBERS = 1, 2.5, 0, None, -3, 0.01, 40, 123456.75
_LISTS: tuple[Any, ...] = [1, 2], [], ["a", "a", None, 3.0], None, [" b"], [*range(12)]
_CANDIDATES = 3


def vectors_of(scorer: ModelScorer, context: Side, candidates: Side) -> dict[str, Any]:
    encoder = Encoder(scorer.features, LimitSettings(fields=len(scorer.features.fields)), scoring=True)
    auctions = []
    for turn in range(0, len(_CATEGORIES), _CANDIDATES):
        features, rows = _made_up(context, turn), [_made_up(candidates, turn + each) for each in range(_CANDIDATES)]
        batch = encoder.encode_records([features | row for row in rows]).batch
        scored = scorer.score(batch, spread=True)
        outputs = scored.scores | {SPREAD_NAMES[output]: spreads for output, spreads in scored.spreads.items()}
        auctions.append(
            {
                "features": features,
                "candidates": rows,
                "inputs": {
                    name: _listed(each) for name, each in (context.encode([features]) | candidates.encode(rows)).items()
                },
                "outputs": {
                    name: [None] * len(rows) if each is None else each.tolist() for name, each in outputs.items()
                },
            }
        )
    spelt = [_spelt(value, column_of(scorer.features, "example", spans.CATEGORY)) for value in _CATEGORIES]
    return {"relative_tolerance": TOLERANCE, "values": spelt, "auctions": auctions}


def _made_up(side: Side, turn: int) -> dict[str, Any]:
    return {column.name: _value_of(column, turn + 5 * at) for at, column in enumerate(side.columns)}


def _value_of(column: Column, turn: int) -> Any:
    if paths.function_of(column.name):  # never missing, or the score would go by the clock
        return turn % 7
    choices = {spans.CATEGORY: _CATEGORIES, spans.BAG: _LISTS}.get(column.kind, _NUMBERS)
    return choices[turn % len(choices)]


def _spelt(value: object, column: Column) -> dict[str, Any]:
    text, key = values.category_text(value, column.spelling), signed(key_of(value, column)).item()
    return {"field": column.name, "value": value, "text": text, "key": key}


def _listed(array: np.ndarray) -> list[Any]:
    """JSON has no NaN."""
    return np.where(np.isnan(array), None, array.astype(object)).tolist()  # type: ignore[call-overload]
