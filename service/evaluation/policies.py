"""What a model would have chosen at each logged event, and the sums that its estimates are made of."""

from typing import TextIO

import msgspec
import numpy as np

from onnstream.model.choosing import Offers, propensities_of
from onnstream.service.evaluation.choices import LoggedChoices
from onnstream.service.evaluation.estimators import EventTerms, PolicySums
from onnstream.stream.sampling import Sampler
from onnstream.stream.settings import SamplingSettings


class Policies:
    """That of /choose at one exploration, and the top score. `terms` gets a line for each event, of the first."""

    def __init__(self, exploration: float, sampling: SamplingSettings, terms: TextIO | None = None) -> None:
        self.exploration, self._sampler, self._terms = exploration, Sampler(sampling), terms
        self.sums = {each: PolicySums(sampling.upstream_negatives) for each in (exploration, 0.0)}
        self.has_values = False
        self.is_deterministic = True  # the logged policy, so far

    def add(self, logged: LoggedChoices, ctr: np.ndarray, variances: np.ndarray, new_variances: np.ndarray) -> None:
        """Takes the candidates' scores and variances, as Offers does."""
        offers = Offers(ctr, variances, new_variances, logged.candidates.keys, logged.sizes, logged.values)
        starts, ctr = logged.starts, ctr.astype(np.float64)
        labels = logged.events.labels.astype(np.float64)
        weights = self._sampler.weigh(logged.events).weights.astype(np.float64)
        self.has_values |= bool((logged.values != logged.values[starts].repeat(logged.sizes)).any())
        self.is_deterministic &= bool((logged.propensities >= 1).all())
        for exploration, sums in self.sums.items():
            chances = propensities_of(offers, exploration)
            ratios = np.add.reduceat(chances * logged.is_shown, starts) / logged.propensities
            terms = EventTerms(
                labels, weights, ratios, ctr[starts + logged.choices], np.add.reduceat(chances * ctr, starts)
            )
            sums.add(terms)
            if self._terms and exploration == self.exploration:
                self._terms.write(_lines_of(logged, terms, ctr.tolist(), chances.tolist()))


class _Line(msgspec.Struct, gc=False):
    line: int
    label: int
    weight: float
    choice: int
    propensity: float
    ratio: float
    ctr: list[float]
    model_propensities: list[float]


def _lines_of(logged: LoggedChoices, terms: EventTerms, ctr: list[float], chances: list[float]) -> str:
    columns = logged.lines, terms.labels.astype(int), terms.weights, logged.choices, logged.propensities, terms.ratios
    rows = zip(*(column.tolist() for column in (logged.starts, logged.sizes.cumsum(), *columns)), strict=True)
    lines = [_Line(*own, ctr[start:end], chances[start:end]) for start, end, *own in rows]  # type: ignore[call-arg]
    return msgspec.json.Encoder().encode_lines(lines).decode()
