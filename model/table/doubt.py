"""How far a score's log odds may lie from the truth, by its IDs' evidence. No score depends on anything here."""

from typing import NamedTuple

import numpy as np

from onnstream.model.kernels.compiling import kernel
from onnstream.model.state import Arrays
from onnstream.model.table import evidence as known
from onnstream.model.table.terms import Terms

# These were fitted to simulated streams of many kinds, so that two spreads hold the truth 95 times in 100.
_FIRST_PRIOR, _FIRST_IDS, _FEW_FIELDS = 0.28, 0.5, 6  # it counts for so many IDs, and is less with more fields
_LEAST_PRIOR, _YOUNG = 0.01, 50.0
# From a newcomer's squared weight to its effect. Where clicks are dense, its embeddings take up most of that.
_RARE_SCALE, _DENSE_SCALE = 0.36, 1.3
_IN_PAIRS, _PAIRS_INFORMATION = 0.3, 15.0  # an ID's effects with other fields, to its own, and when they are half known
_LEAST_COMMON, _YOUNG_COMMON, _COMMON_INFORMATION = 0.009, 0.018, 2000.0


class Doubts(NamedTuple):
    """What a model as a whole is unsure of."""

    priors: np.ndarray  # float32 [fields]: the variance of a new ID's own effect
    common: float  # the variance that is no one field's
    events: int  # the model's count, by which an ID's absence is measured

    @property
    def new_variances(self) -> np.ndarray:
        return self.priors * np.float32(1 + _IN_PAIRS)

    def arrays(self) -> Arrays:
        return {"doubt_priors": self.priors, "doubt": np.array([self.common, self.events], np.float64)}

    @staticmethod
    def of(dense: Arrays) -> "Doubts":
        common, events = dense["doubt"].tolist()
        return Doubts(np.array(dense["doubt_priors"], np.float32), common, int(events))


def doubts_of(of_fields: np.ndarray, rarity: float, events: int) -> Doubts:
    """A field's prior is what its newcomers have shown. Until then it is wide, unless its IDs never come back."""
    total, settled, _, _, squares, ids = of_fields.astype(np.float64).T
    comes_back = (total * np.sqrt(settled.clip(0, 1)) + _YOUNG) / (total + _YOUNG)
    first = _FIRST_PRIOR * comes_back * min(1.0, _FEW_FIELDS / len(of_fields))
    shown = (_DENSE_SCALE + rarity * (_RARE_SCALE - _DENSE_SCALE)) * squares
    priors = np.maximum((shown + _FIRST_IDS * first) / (ids + _FIRST_IDS), _LEAST_PRIOR)
    common = _LEAST_COMMON + _YOUNG_COMMON / np.sqrt(1 + total.max() / _COMMON_INFORMATION)
    return Doubts(priors.astype(np.float32), float(common), events)


def variances_of(terms: Terms, evidence: np.ndarray, doubts: Doubts) -> np.ndarray:
    """As Scored has them. It takes each term's evidence as a server holds it, which is none where it has no row."""
    cells = term_variances(evidence, terms.field_starts, doubts.priors, doubts.events)
    if terms.counts.size:
        plain = terms.plain_fields * terms.events
        cells = np.r_[cells[:plain], pooled(cells[plain:], terms.weights, terms.counts.ravel())]
    variances = np.empty((terms.events, len(doubts.priors) + 1), np.float32)
    variances[:, :-1], variances[:, -1] = cells.reshape(-1, terms.events).T, doubts.common
    return variances


def pooled(variances: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of the weighted sums of so many terms each."""
    return np.bincount(np.arange(len(counts)).repeat(counts), variances * weights**2, len(counts))


@kernel
def term_variances(evidence: np.ndarray, starts: np.ndarray, priors: np.ndarray, events: int) -> np.ndarray:
    """Each run of terms has a prior."""
    variances = np.empty(len(evidence), np.float32)
    for run in range(len(priors)):
        prior = priors[run]
        for term in range(np.uint32(starts[run]), np.uint32(starts[run + 1])):
            gap = max(events - evidence[term, known.SERVED_SEEN], 0.0)
            doubted = known.doubted_after(gap, evidence[term, known.STRETCH])
            information = known.information_left(evidence[term, known.INFORMATION], doubted)
            variances[term] = prior * (
                1 / (1 + prior * information) + _IN_PAIRS / (1 + information / _PAIRS_INFORMATION)
            )
    return variances
