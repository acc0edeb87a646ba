"""Progressive validation: how good the scores were that each event got before it was learned."""

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.state import State, Stateful, gather, restore_parts, scatter
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.model.validation.deferred import PIECE_EVENTS, Deferred
from onnstream.model.validation.metrics import CurvePoint, Quality, Sums
from onnstream.model.validation.slices import Slices
from onnstream.model.validation.tally import SUMS, Outcomes, Tally
from onnstream.model.validation.window import Window

_CURVE_POINTS = 256
_FIRST_STRIDE = 500  # events between two points of a young model's curve


class Validation:
    def __init__(self, recent_events: int, slices: Slices | None = None, recent_clicks: int = 0) -> None:
        self._lifetime, self._logged_lifetime = Tally(), Tally()
        self._recent, self._logged_recent = (Window(recent_events, recent_clicks) for _ in range(2))
        self._slices = slices or Slices((), 0)
        self._curve = _Curve()
        self._deferred, self._due_after = Deferred(), 0.0

    def record(self, batch: Batch, ctr: np.ndarray) -> None:
        of_slices = []
        if self._slices:
            impressions = np.ones(len(batch)) if batch.impressions is None else batch.impressions
            of_slices = [batch.carried, impressions]
        self._deferred.add(ctr, batch.logged_ctr, batch.labels, batch.weights, *of_slices)
        if self._deferred.events >= self._due_after:
            self._enter()

    def slices(self) -> Slices:
        """With all that has been recorded."""
        self._enter()
        return self._slices

    def forget(self, values: ForgottenValues) -> None:
        self.slices().forget(values)

    def quality(self) -> Quality:
        self._enter()
        recent = self._recent.metrics()
        return Quality(
            lifetime=self._lifetime.metrics(),
            recent=recent,
            logged_lifetime=self._logged_lifetime.metrics(),
            logged_recent=self._logged_recent.metrics(),
            calibration_curve=self._recent.calibration_curve(),
            slices=self._slices.commonest(recent.weight),
            history=self._curve.points(self._lifetime.sums, self._logged_lifetime.sums),
        )

    def state(self) -> State:
        self._enter()
        return gather({name: part.state() for name, part in self._parts().items()})

    def restore(self, state: State) -> None:
        restore_parts(self._parts(), scatter(state))
        self._deferred, self._due_after = Deferred(), 0.0

    def _enter(self) -> None:
        """It is due by the batch that brings the curve's next point, so nothing depends on when else it is called."""
        if not self._deferred.events:
            return
        ctr, logged_ctr, labels, weights, *of_slices = self._deferred.take()
        scored, logged = Outcomes(ctr, labels, weights), Outcomes(logged_ctr, labels, weights)
        self._lifetime.add(scored)
        self._recent.add(scored)
        self._logged_lifetime.add(logged)
        self._logged_recent.add(logged)
        if of_slices:
            self._slices.add(of_slices[0], scored, of_slices[1])
        self._curve.extend(self._lifetime.sums, self._logged_lifetime.sums)
        self._due_after = min(self._curve.events_to_next_mark(self._lifetime.sums), PIECE_EVENTS)

    def _parts(self) -> dict[str, Stateful]:
        return {
            "lifetime": self._lifetime,
            "recent": self._recent,
            "logged_lifetime": self._logged_lifetime,
            "logged_recent": self._logged_recent,
            "curve": self._curve,
            **self._slices.parts(),
        }


class _Curve:
    """The lifetime sums at even strides. When it is full, every other mark goes and the stride doubles."""

    def __init__(self) -> None:
        self._marks = np.zeros((1, 2, SUMS))  # [mark, our scores and the logged ones, sums]
        self._stride = _FIRST_STRIDE

    def events_to_next_mark(self, sums: np.ndarray) -> float:
        return float(self._marks[-1, 0, 0] + self._stride - sums[0])

    def extend(self, sums: np.ndarray, logged_sums: np.ndarray) -> None:
        if self.events_to_next_mark(sums) > 0:
            return
        self._marks = np.append(self._marks, [[sums, logged_sums]], axis=0)
        if len(self._marks) > _CURVE_POINTS:
            self._marks, self._stride = self._marks[::2], self._stride * 2

    def points(self, sums: np.ndarray, logged_sums: np.ndarray) -> tuple[CurvePoint, ...]:
        # The last point reaches back over a whole stride, so that it is live and yet no noisier than the others.
        marks = np.append(self._marks[: max(len(self._marks) - 1, 1)], [[sums, logged_sums]], axis=0)
        points = []
        for events, (ours, logged) in zip(marks[1:, 0, 0].tolist(), np.diff(marks, axis=0).tolist(), strict=True):
            stretch = Sums(*ours)
            if stretch.logloss is not None:
                losses = stretch.logloss, Sums(*logged).logloss
                points.append(CurvePoint(int(events), stretch.weight, stretch.clicks, *losses))
        return tuple(points)

    def state(self) -> State:
        return State({"stride": self._stride}, {"marks": self._marks})

    def restore(self, state: State) -> None:
        self._marks, self._stride = state.arrays["marks"].copy(), state.values["stride"]
