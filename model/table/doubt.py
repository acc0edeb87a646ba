"""How far a score's log odds may lie from the truth, by its IDs' evidence and how long they have been away."""

import numpy as np

from onnstream.model.kernels.compiling import inlined_part, kernel
from onnstream.model.table import evidence as known
from onnstream.model.table.priors import IN_PAIRS, PAIRS_INFORMATION, Priors
from onnstream.model.table.terms import Terms


@inlined_part
def doubted_after(gap: float, stretch: float) -> float:
    """The share of its prior's variance that an ID regains. One that has always come seldom may do so again."""
    share = gap / (gap + stretch + known.LEAST_STRETCH)
    return share * share


@inlined_part
def information_left(information: float, doubted: float) -> float:
    return information * (1 - doubted) / (1 + doubted * known.USUAL_PRIOR * information)


def variances_of(terms: Terms, evidence: np.ndarray, priors: Priors) -> np.ndarray:
    """As Scored has them. It takes each term's evidence as a server holds it, which is none where it has no row."""
    cells = term_variances(evidence, terms.field_starts, priors.by_field, priors.events)
    if terms.counts.size:
        plain = terms.plain_fields * terms.events
        cells = np.r_[cells[:plain], pooled(cells[plain:], terms.weights, terms.counts.ravel())]
    variances = np.empty((terms.events, len(priors.by_field) + 1), np.float32)
    variances[:, :-1], variances[:, -1] = cells.reshape(-1, terms.events).T, priors.common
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
            doubted = doubted_after(gap, evidence[term, known.STRETCH])
            information = information_left(evidence[term, known.INFORMATION], doubted)
            variances[term] = prior * (1 / (1 + prior * information) + IN_PAIRS / (1 + information / PAIRS_INFORMATION))
    return variances
