"""Sums of scored events for each value of the monitored fields, in fixed memory however many values they have.

Nothing here depends on how the stream is cut into batches.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from onnstream.model.state import State, Stateful
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.model.validation.membership import NO_TAG, Membership
from onnstream.model.validation.metrics import Slice, Sums
from onnstream.model.validation.pricing import (
    CLICKS,
    COLUMNS,
    COUNTED,
    EVENTS,
    PREDICTED,
    VARIANCE,
    WEIGHT,
    Counters,
    FieldSums,
    Pricing,
    click_weight,
    pricing_of,
)
from onnstream.model.validation.tally import SUMS, Outcomes, add_to_groups

SLICES_OF = "slices of "  # and a field, is the name of their state
# A span holds from one to two times so many clicks. The short one shows a large value's new fault, and the long one
# gives small values enough clicks.
RECENT_SPANS = (2_000.0, 50_000.0)
_COMMONEST = 10


class Slices:
    def __init__(self, fields: Sequence[str], most_values: int, spans: Sequence[float] = RECENT_SPANS) -> None:
        """`fields` names the columns of each batch's `carried`."""
        self._fields = [_FieldSlices(field, most_values, spans) for field in fields]

    def __len__(self) -> int:
        return len(self._fields)

    def add(self, carried: np.ndarray, scored: Outcomes, impressions: np.ndarray | None = None) -> None:
        """A row of totals weighs as much as its `impressions`, which are as many chances."""
        variances = _variances(scored, impressions)
        for column, field in enumerate(self._fields):
            for part, rows in field.enter(carried[:, column]):
                field.add(rows, Outcomes(*(each[part] for each in scored)), variances[part])

    def tags_of(self, carried: np.ndarray) -> np.ndarray:
        """uint32 [events, fields], for events whose outcomes come later."""
        tags = np.empty((len(carried), len(self._fields)), np.uint32)
        for column, field in enumerate(self._fields):
            for part, rows in field.enter(carried[:, column]):
                tags[part, column] = field.members.tags[rows]
        return tags

    def add_tagged(self, tags: np.ndarray, scored: Outcomes) -> None:
        """The tags may be from when other fields were monitored."""
        if tags.size:
            variances = _variances(scored, None)
            for field in self._fields:
                field.add(field.rows_of_tags(tags), scored, variances)

    def commonest(self, weight: float) -> tuple[Slice, ...]:
        """Of the short span, scaled so that all of a field's values would have this weight."""
        return tuple(each for field in self._fields for each in field.commonest(weight))

    def pricing(self) -> Pricing:
        return pricing_of(
            [field.sums() for field in self._fields], {each.name: each.counters() for each in self._fields}
        )

    def count_on_from(self, counters: Counters) -> None:
        """Sets the counters, and changes no span."""
        for field in self._fields:
            field.count_on_from(counters.get(field.name, {}))

    def forget(self, values: ForgottenValues) -> None:
        for field in self._fields:
            if field.name in values.fields:
                field.forget(values)

    def parts(self) -> dict[str, Stateful]:
        return {SLICES_OF + field.name: field for field in self._fields}


class _FieldSlices:
    """A span's sums are the present ones less those at its start."""

    def __init__(self, name: str, most_values: int, spans: Sequence[float]) -> None:
        self.name, self.members, self._spans = name, Membership(name, most_values), spans
        # The present sums, and then for each span those at its start and at its next start.
        self._layers = np.zeros((1 + 2 * len(spans), most_values + 1, COLUMNS))

    def enter(self, values: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of these events with their rows, which hold until the next run is asked for."""
        start = 0
        while start < len(values):
            part = slice(start, start := start + self.members.events_to_review)
            yield part, self.members.rows_of(values[part].tolist())
            if not self.members.events_to_review:
                self._review()

    def rows_of_tags(self, tags: np.ndarray) -> np.ndarray:
        own, others = self.members.tags, self.members.most
        order = np.argsort(own)
        rows = order[np.searchsorted(own[order], tags).clip(max=others)]
        return np.where((own[rows] == tags) & (tags != NO_TAG), rows, others).min(axis=1)

    def add(self, rows: np.ndarray, scored: Outcomes, variances: np.ndarray) -> None:
        add_to_groups(scored, rows, self._layers[0])
        np.add.at(self._layers[0, :, VARIANCE], rows, variances)

    def sums(self) -> FieldSums:
        spans = (self._layers[0, self._used()] - self._layers[1::2, self._used()]).clip(0)
        is_distinct = np.diff(spans[:, :, EVENTS].sum(axis=1), prepend=-1) != 0  # in a young stream they are one
        return FieldSums(self.name, self.members.values(), spans[is_distinct])

    def commonest(self, weight: float) -> list[Slice]:
        _, values, (span, *_) = self.sums()
        scale = weight / max(span[:, WEIGHT].sum(), 1e-300)
        rows = np.argsort(-span[:-1, EVENTS], kind="stable")[:_COMMONEST].tolist()
        return [Slice(self.name, values[row], Sums(*(scale * span[row, :SUMS]).tolist())) for row in rows]

    def counters(self) -> dict[str, tuple[float, float, float]]:
        columns = self._layers[0, : len(self.members.rows)][:, COUNTED].T.tolist()
        return dict(zip(self.members.values(), zip(*columns, strict=True), strict=True))

    def count_on_from(self, counters: dict[str, tuple[float, float, float]]) -> None:
        for value in counters.keys() & self.members.rows:
            layers = self._layers[:, self.members.rows[value]]
            layers[:, COUNTED] += (counters[value] - layers[0, COUNTED]).clip(0)

    def forget(self, values: ForgottenValues) -> None:
        before = self._layers[:, self._used()]
        self._keep(self.members.forget(partial(values.has_text, self.name)), before)

    def state(self) -> State:
        members = self.members.state()
        return State(members.values, members.arrays | {"layers": self._layers[:, self._used()]})

    def restore(self, state: State) -> None:
        self._keep(self.members.restore(state), state.arrays["layers"])

    def _used(self) -> np.ndarray:
        return np.r_[: len(self.members.rows), self.members.most]

    def _keep(self, rows: list[int], layers: np.ndarray) -> None:
        self._layers.fill(0)
        self._layers[:, : len(rows)] = layers[:, rows]
        self._layers[:, -1] = np.delete(layers, rows, axis=1).sum(axis=1)

    def _review(self) -> None:
        changed = self.members.review()
        self._layers[:, -1] += self._layers[:, changed].sum(axis=1)
        self._layers[:, changed] = 0
        now = self._layers[0]
        for clicks, (start, next_start) in zip(self._spans, self._layers[1:].reshape(-1, 2, *now.shape), strict=True):
            since = (now - next_start).sum(axis=0)
            if max(since[CLICKS], since[PREDICTED]) >= clicks * click_weight(since):
                start[:], next_start[:] = next_start, now


def _variances(scored: Outcomes, impressions: np.ndarray | None) -> np.ndarray:
    ctr, labels, weights = (column.astype(np.float64) for column in scored)
    each = weights if impressions is None else weights / np.where(impressions > 0, impressions, 1)
    return np.nan_to_num(weights * each * ((ctr - labels) ** 2 + labels * (1 - labels)))
