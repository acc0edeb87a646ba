"""How the watches look back: the stream is cut into stretches, and the latest few are set against earlier ones.

    reference, up to 8 | gap | recent, 3

A sudden change comes to lie in the gap at some look. The reference is then wholly from before it, and the recent
stretches wholly from after it.
"""

import numpy as np

from onnstream.stream.warnings import Moment

KEPT = 12
RECENT, REFERENCE = slice(-3, None), slice(None, -4)
FIRST_LOOK = 7  # stretches before anything is judged
CALM_LOOKS = 8  # after a recovery, until the reference is from after it too
_DELAY = 5
_FADING = 0.998  # halves in 350 stretches


def pushed(history: np.ndarray, newest: np.ndarray) -> np.ndarray:
    return np.concatenate([history[1 - KEPT :], newest[None]])


def onset(bounds: list[Moment], levels: np.ndarray, before: float, after: float) -> Moment:
    """Where a level that is measured in each stretch went from `before` to `after`. It errs on the early side.

    `bounds` has the start of each stretch, and then the end of the last.
    """
    changed, first = _change(levels, before, after)
    place = max(0.0, first + 1 - changed[first] - (changed[first - 1] if first else 0) - 0.5)
    start, end, share = bounds[int(place)], bounds[int(place) + 1], place % 1
    time = None if start.time is None or end.time is None else float(start.time + share * (end.time - start.time))
    return Moment(int(start.events + share * (end.events - start.events)), time)


def since_change(levels: np.ndarray, before: float, after: float) -> slice:
    """The recent stretches that are wholly from after the change, or else the last. `after` may mix both sides."""
    return slice(min(max(_change(levels, before, after)[1] + 1 - len(levels), RECENT.start), -1), None)


def _change(levels: np.ndarray, before: float, after: float) -> tuple[np.ndarray, int]:
    """The share of each stretch that has changed, and the stretch from which on the new level fits best."""
    changed = ((levels - before) / (after - before or 1)).clip(0, 1)
    return changed, int(np.argmax(np.cumsum(changed[::-1] - 0.5)[::-1]))


class Swings:
    """The largest moves that a stream has lately made without a warning, so that its own habits raise none."""

    def __init__(self, count: int) -> None:
        self.moves = np.zeros((1 + _DELAY, count))  # the largest, and then the latest, which don't count yet

    @property
    def largest(self) -> np.ndarray:
        return self.moves[0]

    def add(self, moves: np.ndarray) -> None:
        """The first looks at a fault see only a part of it. So a move counts only once a few more looks have passed."""
        largest = np.maximum(self.moves[0] * _FADING, self.moves[1])
        self.moves = np.concatenate([largest[None], self.moves[2:], moves[None]])

    def forget_latest(self, place: int | slice) -> None:
        self.moves[1:, place] = 0
