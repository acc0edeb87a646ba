"""Measures on a sample what the recent showings and clicks of a value say of the label, beyond the fields themselves.

It is a rough stand-in for the learner, in NumPy, since `init` must not wait for torch or for kernels to compile.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

Combination = tuple[str, ...]

_WINDOWS = (600.0, 14_400.0, 345_600.0)  # seconds: twice the learner's half-lives
_MOST_CLICKS, _MOST_NON_CLICKS = 12_000, 20_000  # that are tested. All are counted
_WARM_UP = 0.1  # of the sample, in which the fields' own weights are still poor
_STEP_EVENTS, _RATE = 256, 0.2
_WELL_KNOWN = 3.0  # about so many clicks, give a value embeddings that mean something


class Past(NamedTuple):
    """Of each tested event's value or combination."""

    signs: np.ndarray  # [events, columns]: what an entry of `history` would tell
    known: np.ndarray  # [events, columns]: what the model learns of it anyway
    is_seen: np.ndarray  # whether it had been shown, longer ago than the delay
    showings: np.ndarray  # the log of their number


class Worth(NamedTuple):
    chi_square: float  # twice the gain in log likelihood. Chance gives about one for each sign
    effect: float  # by how much it typically moves the log odds


class Slope(NamedTuple):
    estimate: float
    error: float


class _Learned(NamedTuple):
    lasting: np.ndarray  # [events, 2]: a value's rate over days, against the stream's and against the linear model's
    is_well_known: np.ndarray


class Recency:
    """`codes` number each field's values from 1, with 0 for none. `times` never fall."""

    def __init__(self, codes: Mapping[str, np.ndarray], times: np.ndarray, labels: np.ndarray, delay: float) -> None:
        self._codes, self._times, self._labels = codes, times, labels
        logits, weights = _progressive_fit(list(codes.values()), labels)
        chances = _sigmoid(logits)
        self._amounts = np.stack([labels, labels - chances, chances * (1 - chances)], axis=1)

        rows, random = np.arange(int(_WARM_UP * len(labels)), len(labels)), np.random.default_rng(0)
        counts = np.bincount(labels[rows].astype(int), minlength=2).clip(1)
        kept = np.minimum(1, np.array([_MOST_NON_CLICKS, _MOST_CLICKS]) / counts)
        self._rows = rows = rows[random.random(len(rows)) < kept[labels[rows].astype(int)]]
        self._logits = logits[rows] + np.log(kept[1] / kept[0])
        self._weights, self._learned = dict(zip(codes, weights[:, rows], strict=True)), dict[str, _Learned]()
        for _ in range(3):  # with few clicks, the weights point the right way long before they are large enough
            self._logits = _improved(self._logits, np.vstack([np.ones(len(rows)), weights[:, rows]]).T, labels[rows])

        # How many events lie before the delay, and before each window.
        self._edges = np.stack([np.searchsorted(times, times[rows] - delay - back) for back in (0, *_WINDOWS)])
        clicks = np.r_[0, labels.cumsum()][self._edges]
        showings = self._edges[0] - self._edges[1:]
        self._rates = (clicks[0] - clicks[1:] + 1) / (showings + 1 / labels.mean())
        self._context = np.column_stack([np.ones(len(rows)), self._logits, *np.log1p(showings), *np.log(self._rates)])

    def past_of(self, fields: Combination) -> Past:
        keys, count = combined(self._codes, fields), len(self._labels)
        places = np.sort(keys * count + np.arange(count))  # by key, and then by time
        order = places % count
        sums = np.vstack([np.zeros(3), self._amounts[order].cumsum(axis=0)])
        by_key = np.argsort(keys[self._rows], kind="stable")  # sorted searches are far quicker
        starts, found = keys[self._rows[by_key]] * count, np.empty((1 + len(self._edges), len(by_key)), np.intp)
        found[:, by_key] = np.searchsorted(places, np.vstack([starts, starts + self._edges[:, by_key]]))
        is_whole = keys[self._rows] > 0
        found *= is_whole
        first, end, windows = found[0], found[1], found[2:]

        is_seen, showings, clicks = end > first, end - windows, sums[end, 0] - sums[windows, 0]
        gaps = (self._times[self._edges[0] - 1] - self._times[order[end - 1]]) * is_seen
        *recent_rates, long_rate = np.log((clicks + 1) / (showings * self._rates + 1))
        _, surplus, information = (sums[end] - sums[first]).T
        lasting = np.column_stack([long_rate, surplus / (information + 1)])
        if len(fields) == 1:
            self._learned[fields[0]] = _Learned(lasting, information >= _WELL_KNOWN)
        members = [self._learned_of(name) for name in fields]
        signs = [is_seen, np.log1p(gaps / 10), *np.log1p(showings), *recent_rates]
        known = [is_whole, *(self._weights[name] for name in fields), *(member.lasting for member in members)]
        if len(fields) > 1:  # the model learns a pair's lasting rate too, but only if it knows both values well
            are_known = np.all([member.is_well_known for member in members], axis=0)
            signs.append(long_rate * ~are_known)
            known.append(lasting * are_known[:, None])
        return Past(np.column_stack(signs), np.column_stack(known), is_seen, np.log1p(showings[-1]))

    def _learned_of(self, name: str) -> _Learned:
        if name not in self._learned:
            self.past_of((name,))
        return self._learned[name]

    def worth(self, past: Past, beside: Sequence[Past] = ()) -> Worth:
        """A likelihood-ratio test of its signs, in a logistic regression that has all else already."""
        given, labels = self._given(past, beside), self._labels[self._rows]
        without = _improved(self._logits, given, labels)
        with_signs = _improved(without, np.column_stack([given, past.signs]), labels)
        chi_square = 2 * (_loss(_improved(without, given, labels), labels) - _loss(with_signs, labels))
        chances = _sigmoid(without)
        beyond_chance = max(chi_square - past.signs.shape[1], 0)
        return Worth(chi_square, float(np.sqrt(beyond_chance / (chances @ (1 - chances) + 1))))

    def fatigue(self, past: Past, beside: Sequence[Past] = ()) -> Slope:
        """Of the log odds in the log of the earlier showings. One figure needs far fewer clicks than all the signs."""
        given, labels = self._given(past, beside), self._labels[self._rows]
        chances = _sigmoid(_improved(self._logits, given, labels))
        roots = np.sqrt(chances * (1 - chances))
        own = past.showings - given @ np.linalg.lstsq(given * roots[:, None], past.showings * roots, rcond=None)[0]
        information = np.square(own * roots).sum() + 1e-6
        return Slope(float(own @ (labels - chances) / information), float(information**-0.5))

    def _given(self, past: Past, beside: Sequence[Past]) -> np.ndarray:
        return np.column_stack([self._context, past.known, *(np.hstack([each.signs, each.known]) for each in beside)])


def combined(codes: Mapping[str, np.ndarray], fields: Combination) -> np.ndarray:
    """A number for each event's combination, and 0 where it lacks a field."""
    keys = codes[fields[0]]
    for name in fields[1:]:
        keys = (keys * (codes[name].max() + 1) + codes[name]) * ((keys > 0) & (codes[name] > 0))
    return keys


def _progressive_fit(codes: Sequence[np.ndarray], labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each event's log odds by an online linear model that has not seen it, and each field's part of them."""
    columns = [*codes, np.zeros(len(labels), np.int64)]  # the last is the bias
    starts = np.cumsum([0, *(column.max() + 1 for column in columns)])
    ids = np.column_stack(columns) + starts[:-1]
    weights, squares, curvature, parts = (*np.zeros((3, starts[-1])), np.empty(ids.shape))
    weights[-1] = np.log(labels.mean() / (1 - labels.mean()))
    for start in range(0, len(labels), _STEP_EVENTS):
        step = slice(start, start + _STEP_EVENTS)
        parts[step] = weights[ids[step]]
        own, chances = ids[step].ravel(), _sigmoid(parts[step].sum(axis=1)).repeat(len(columns))
        errors = labels[step].repeat(len(columns)) - chances
        np.add.at(squares, own, errors**2)
        np.add.at(curvature, own, chances * (1 - chances))
        # Adagrad, damped so that the fields together don't overshoot.
        np.add.at(weights, own, errors / (np.sqrt(1 + squares[own]) / _RATE + len(columns) * curvature[own]))
        curvature[own] = 0
    return parts.sum(axis=1), parts.T[:-1]


def _improved(logits: np.ndarray, columns: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """After one step of Newton's method, which is shortened where it would overshoot."""
    chances = _sigmoid(logits)
    scaled = columns * np.sqrt(chances * (1 - chances))[:, None]
    move = columns @ np.linalg.solve(scaled.T @ scaled + 0.1 * np.eye(columns.shape[1]), (labels - chances) @ columns)
    return min((logits + move, logits + move / 3), key=lambda moved: _loss(moved, labels))


def _loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(np.log1p(np.exp(logits.clip(max=30))).sum() - logits.clip(max=30) @ labels)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits.clip(-30, 30)))
