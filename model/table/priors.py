"""What a model is unsure of before it has seen an ID: each field's prior, and the variance that is no one field's."""

from typing import NamedTuple

import numpy as np

from onnstream.model.state import Arrays

# These were fitted to simulated streams of many kinds, so that two spreads hold the truth 95 times in 100.
_FIRST_PRIOR, _FIRST_IDS, _FEW_FIELDS = 0.28, 0.5, 6  # it counts for so many IDs, and is less with more fields
_LEAST_PRIOR, _YOUNG = 0.01, 50.0
# From a newcomer's squared weight to its effect. Where clicks are dense, its embeddings take up most of that.
_RARE_SCALE, _DENSE_SCALE = 0.36, 1.3
IN_PAIRS, PAIRS_INFORMATION = 0.3, 15.0  # an ID's effects with other fields, to its own, and when they are half known
_LEAST_COMMON, _YOUNG_COMMON, _COMMON_INFORMATION = 0.009, 0.018, 2000.0


class Priors(NamedTuple):
    by_field: np.ndarray  # float32 [fields]: the variance of a new ID's own effect
    common: float  # the variance that is no one field's
    events: int  # the model's count, by which an ID's absence is measured

    @property
    def new_variances(self) -> np.ndarray:
        return self.by_field * np.float32(1 + IN_PAIRS)

    def of_first(self, fields: int) -> "Priors":
        return self._replace(by_field=self.by_field[:fields])

    def arrays(self) -> Arrays:
        return {"doubt_priors": self.by_field, "doubt": np.array([self.common, self.events], np.float64)}

    @staticmethod
    def of(dense: Arrays) -> "Priors":
        common, events = dense["doubt"].tolist()
        return Priors(np.array(dense["doubt_priors"], np.float32), common, int(events))


def priors_of(of_fields: np.ndarray, rarity: float, events: int) -> Priors:
    """A field's prior is what its newcomers have shown. Until then it is wide, unless its IDs never come back."""
    total, settled, _, _, squares, ids = of_fields.astype(np.float64).T
    comes_back = (total * np.sqrt(settled.clip(0, 1)) + _YOUNG) / (total + _YOUNG)
    first = _FIRST_PRIOR * comes_back * min(1.0, _FEW_FIELDS / len(of_fields))
    shown = (_DENSE_SCALE + rarity * (_RARE_SCALE - _DENSE_SCALE)) * squares
    priors = np.maximum((shown + _FIRST_IDS * first) / (ids + _FIRST_IDS), _LEAST_PRIOR)
    common = _LEAST_COMMON + _YOUNG_COMMON / np.sqrt(1 + total.max() / _COMMON_INFORMATION)
    return Priors(priors.astype(np.float32), float(common), events)
