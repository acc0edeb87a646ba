"""How far a score's log odds may lie from the truth, from the evidence of its IDs. No score depends on anything here."""

from typing import NamedTuple

import numpy as np

from onnstream.model.kernels.compiling import kernel
from onnstream.model.state import Arrays
from onnstream.model.table import evidence as known
from onnstream.model.table.terms import Terms

OWN, IN_PAIRS = range(2)  # a field's priors: of an ID's own effect, and of its effects with the other fields
_PAIRS_INFORMATION = 40.0  # at which those are half known


class Doubts(NamedTuple):
    """What a model as a whole is unsure of."""

    priors: np.ndarray  # float32 [fields, 2]
    common: float  # the variance that is no one field's
    events: int  # the model's count, by which an ID's absence is measured

    def arrays(self) -> Arrays:
        return {"doubt_priors": self.priors, "doubt": np.array([self.common, self.events], np.float64)}

    @staticmethod
    def of(dense: Arrays) -> "Doubts":
        common, events = dense["doubt"].tolist()
        return Doubts(np.array(dense["doubt_priors"], np.float32), common, int(events))


def doubts_of(fields: np.ndarray, first_prior: float, events: int) -> Doubts:
    """From the evidence in the fields' shared rows."""
    information, settled, shift, _ = fields.astype(np.float64).T
    priors = np.c_[0.1 * settled + np.maximum(first_prior * settled + shift, 0) / 2, 0.12 * settled]
    return Doubts(priors.astype(np.float32), 0.05, events)


def variances_of(terms: Terms, evidence: np.ndarray, doubts: Doubts) -> np.ndarray:
    """As Scored has them. It takes each term's evidence, as a server holds it, and zeros where it has no row."""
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
    """Each run of terms has a row of priors."""
    variances = np.empty(len(evidence), np.float32)
    for run in range(len(priors)):
        own, in_pairs = priors[run, OWN], priors[run, IN_PAIRS]
        for term in range(np.uint32(starts[run]), np.uint32(starts[run + 1])):
            gap = max(events - evidence[term, known.SERVED_SEEN], 0.0)
            doubted = known.doubted_after(gap, evidence[term, known.STRETCH])
            information = known.information_left(evidence[term, known.INFORMATION], doubted)
            variances[term] = own / (1 + own * information) + in_pairs / (1 + information / _PAIRS_INFORMATION)
    return variances
