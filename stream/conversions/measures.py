"""Progressive metrics of `cvr`. A click counts only for what is known of it: a span once that has closed."""

import numpy as np

from onnstream.model.conversions.weights import SPANS
from onnstream.model.state import State
from onnstream.model.validation.metrics import Sums

_AT_RISK, _CONVERTED, _EXPECTED = range(3)
_RECENT_CONVERSIONS = 2000  # the recent figures fade over so many
_SEEN_CONVERSIONS = 30  # of the clicks that have passed a span, for its own rate to say anything
_TO_COME, _STEEP, _TELLING_SPAN = 0.25, 0.35, 5


class Measures:
    def __init__(self) -> None:
        self.conversions = 0  # that were learned, whatever their weights
        self._matured = np.zeros((2, len(Sums.__struct_fields__)))  # over the model's life, and lately
        self._spans = np.zeros((2, 3, SPANS))

    def note_spans(self, spans: np.ndarray, converted: np.ndarray, chances: np.ndarray, weights: np.ndarray) -> None:
        sums = np.array([np.bincount(spans, weights * each, SPANS) for each in (1, converted, chances)])
        # Each span fades by its own clicks, so that one which has only begun to close is not lost among the others.
        rate = (self._spans[1, _CONVERTED] / self._spans[1, _AT_RISK].clip(1e-9)).sum()
        self._spans[1] /= 1 + np.bincount(spans, minlength=SPANS) * rate / _RECENT_CONVERSIONS
        self._spans += sums
        self.conversions += int(np.count_nonzero(converted))

    def note_matured(self, cvr: np.ndarray, converted: np.ndarray, weights: np.ndarray) -> None:
        """`cvr` are the scores from the time of the clicks."""
        cvr = cvr.astype(np.float64)
        terms = (
            np.ones(len(cvr)),
            converted,
            cvr,
            -np.log(np.where(converted, cvr, 1 - cvr)),
            cvr**2,
            (cvr - converted) ** 2,
        )
        self._matured[1] /= 1 + np.count_nonzero(converted) / _RECENT_CONVERSIONS
        self._matured += [len(cvr), *((weights * term).sum() for term in terms)]

    def matured(self) -> tuple[Sums, Sums]:
        """Over the model's life, and lately. Their `clicks` are conversions."""
        lifetime, recent = (Sums(*sums) for sums in self._matured.tolist())
        return lifetime, recent

    def so_far(self) -> tuple[float, float, float | None]:
        """Over all the spans that have closed: expected and observed conversions, and lately their ratio."""
        (_, observed, expected), (_, lately, expected_lately) = self._spans.sum(axis=2).tolist()
        return expected, observed, expected_lately / lately if lately else None

    def levelled_off_by(self) -> int | None:
        """The last span that enough clicks have passed, if few conversions seem left to come after it."""
        at_risk, converted, _ = self._spans[0]
        rates = converted / at_risk.clip(1e-9)
        seen = np.flatnonzero(at_risk * np.cumsum(rates) >= _SEEN_CONVERSIONS)
        if not len(seen) or not (last := int(seen[-1])):
            return None
        # Each span is twice as long as the one before. An early fall must be steep, or a slow tail may yet show.
        growth = min(rates[last] / max(rates[last - 1], 1e-9), 2.0)
        growth = growth if growth <= _STEEP or last >= _TELLING_SPAN else 2.0
        to_come = rates[last] * (growth ** np.arange(1, SPANS - last)).sum()
        return last if to_come <= _TO_COME * rates[: last + 1].sum() else None

    def rates_by_delay(self) -> list[float]:
        """The share of clicks that convert by the end of each span that has ever closed, after Kaplan and Meier."""
        at_risk, converted, _ = self._spans[1]
        known = int(np.argmin(np.r_[at_risk > 0, False]))
        return (1 - np.cumprod(1 - converted[:known] / at_risk[:known])).tolist()

    def state(self) -> State:
        return State({"conversions": self.conversions}, {"matured": self._matured.copy(), "spans": self._spans.copy()})

    def restore(self, state: State) -> None:
        self.conversions = state.values["conversions"]
        self._matured, self._spans = state.arrays["matured"].copy(), state.arrays["spans"].copy()
