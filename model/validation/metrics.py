"""Weighted sums over scored events, and the metrics that follow from them. A metric is None where it is undefined."""

import math

from msgspec import Struct


class Sums(Struct, frozen=True):
    """All but `events` are weighted, and so are on the scale of the unsampled traffic."""

    events: float = 0.0
    weight: float = 0.0
    clicks: float = 0.0
    predicted_clicks: float = 0.0
    loss: float = 0.0
    squared_ctr: float = 0.0
    squared_error: float = 0.0

    @property
    def logloss(self) -> float | None:
        return _ratio(self.loss, self.weight)

    @property
    def observed_ctr(self) -> float | None:
        return _ratio(self.clicks, self.weight)

    @property
    def predicted_ctr(self) -> float | None:
        return _ratio(self.predicted_clicks, self.weight)

    @property
    def calibration(self) -> float | None:
        """Predicted over observed clicks."""
        return _ratio(self.predicted_clicks, self.clicks)

    @property
    def rmse(self) -> float | None:
        return math.sqrt(self.squared_error / self.weight) if self.weight else None

    @property
    def constant_logloss(self) -> float | None:
        """The logloss of the best constant in hindsight: the observed click rate of these same events."""
        rate = self.observed_ctr
        return None if rate is None else sum((-share * math.log(share) for share in (rate, 1 - rate) if share > 0), 0.0)

    @property
    def normalized_entropy(self) -> float | None:
        return _ratio(self.logloss or 0.0, self.constant_logloss or 0.0)

    @property
    def pearson_r(self) -> float | None:
        if not 0 < self.clicks < self.weight:
            return None
        ctr_spread = self.squared_ctr - self.predicted_clicks**2 / self.weight
        if ctr_spread <= 1e-11 * self.squared_ctr:  # all scores equal, up to rounding
            return None
        label_spread = self.clicks - self.clicks**2 / self.weight
        product = (self.squared_ctr + self.clicks - self.squared_error) / 2
        return (product - self.predicted_clicks * self.clicks / self.weight) / math.sqrt(ctr_spread * label_spread)


class Metrics(Sums, frozen=True):
    auc: float | None = None


class CalibrationBin(Struct, frozen=True):
    """The events whose score is above the previous bin's `upper`, and at most this one's."""

    upper: float
    sums: Sums


class Slice(Struct, frozen=True):
    """One value of one field, among the latest few thousand clicks. Its sums are scaled to the recent window."""

    field: str
    value: str
    sums: Sums


class CurvePoint(Struct, frozen=True):
    """The stretch of the stream from the previous point up to `events`."""

    events: int
    weight: float
    clicks: float
    logloss: float
    logged_logloss: float | None = None


class Quality(Struct, frozen=True):
    """All that progressive validation knows."""

    lifetime: Metrics = Metrics()
    recent: Metrics = Metrics()
    logged_lifetime: Metrics = Metrics()  # of `logged_ctr`, over the events that have it
    logged_recent: Metrics = Metrics()
    calibration_curve: tuple[CalibrationBin, ...] = ()  # recent; always the same bins, some of them empty
    slices: tuple[Slice, ...] = ()  # commonest first in each field
    history: tuple[CurvePoint, ...] = ()  # the model's whole life in at most about 256 points


def _ratio(above: float, below: float) -> float | None:
    return above / below if below > 0 else None
