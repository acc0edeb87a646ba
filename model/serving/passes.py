"""What the layers take: rows in passes, each with its context held once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

FIRST_ROW, END_ROW, INPUTS, PLACES = range(4)  # of a pass


class LayerInputs(NamedTuple):
    """Of some passes, each a run of rows. A pass's context is the fields that are the same in all its rows.

    A row's inputs are those of its pass's context, with its own at the pass's places.
    """

    contexts: np.ndarray  # float32 [passes, inputs], with zeros at the places
    passes: np.ndarray  # int64 [passes, 4]: the bounds of its rows, its count of places, and its row of `places`
    places: np.ndarray  # int64 [passes or more, inputs]
    others: np.ndarray  # float32 [rows, the most places]

    def by_pass(self, logits_of: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """`logits_of` takes a context, its places and its rows' own inputs. With no places, one logit is for all."""
        logits = np.empty(len(self.others), np.float32)
        for each, (start, end, count, places) in enumerate(self.passes.tolist()):
            others = np.ascontiguousarray(self.others[start:end, :count])
            logits[start:end] = logits_of(self.contexts[each : each + 1], self.places[places, :count], others)
        return logits
