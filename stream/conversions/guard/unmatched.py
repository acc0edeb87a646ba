"""Notices when no conversion fits a click, or suddenly fewer do. A steady share may be other channels' sales."""

import msgspec
import numpy as np
from msgspec import Struct

from onnstream.model.state import State
from onnstream.stream.conversions.guard.concern import Concern
from onnstream.stream.conversions.matching import IMPOSSIBLE, LATE, REPEATED, UNMATCHED
from onnstream.stream.warnings import Moment

_FEWEST, _FEWEST_FOUND = 100, 40  # in a piece, which is what is judged: conversions, and those expected to fit
_FEWEST_FOR_NONE, _SECONDS_FOR_NONE = 200, 3600.0
_PURE_SHARE = 0.8  # a feed in which more fit has no other channel, whose share would vary with the hour
_PURE_FALL, _MIXED_FALL = 0.8, 0.55
_SURE_PIECES, _CALM_PIECES = 3, 2
_FADING = 0.1


class _Fits(Struct):
    first: float | None = None  # when the piece in hand began
    piece: list[int] = msgspec.field(default_factory=lambda: [0] * (UNMATCHED + 1))  # by outcome
    usual: list[float] | None = None  # of a piece: those that fit, those that don't, and its seconds
    fallen: list[float] = msgspec.field(default_factory=lambda: [0.0] * 3)  # the same, summed since the share fell
    fell_at: float = 0.0
    bad_pieces: int = 0
    calm_pieces: int = 0
    since: float | None = None  # of a fall that stops the teaching


class UnmatchedWatch:
    def __init__(self, concern: Concern, patience_seconds: float) -> None:
        self.concern = concern
        self._patience, self._fits = patience_seconds, _Fits()

    @property
    def since(self) -> float | None:
        """Of the fall that is doubted or sure."""
        return self._fits.since

    def add(self, times: np.ndarray, outcomes: np.ndarray, now: Moment) -> None:
        """In the order of their own times."""
        if self.concern.course == "accepted" and self._fits.usual is not None:
            self._fits = _Fits()
        for start in range(0, len(times), _FEWEST // 4):
            fits, step = self._fits, slice(start, start + _FEWEST // 4)
            fits.first = float(times[start]) if fits.first is None else fits.first
            fits.piece = (np.bincount(outcomes[step].astype(int), minlength=len(fits.piece)) + fits.piece).tolist()
            self._look(fits.first, float(times[step][-1]), now)
        if (fits := self._fits).usual is None and fits.first is not None and now.time:
            self._look(fits.first, now.time, now)

    def state(self) -> State:
        return State(msgspec.to_builtins(self._fits))

    def restore(self, state: State) -> None:
        self._fits = msgspec.convert(state.values, _Fits)

    def _look(self, first: float, last: float, now: Moment) -> None:
        fits = self._fits
        # The late ones grow in number as a stream ages, so they count for neither.
        found, others = sum(fits.piece[: REPEATED + 1]), fits.piece[IMPOSSIBLE] + fits.piece[UNMATCHED]
        if fits.usual is None and found:
            self.concern.end(now)
        elif fits.usual is None and sum(fits.piece) >= _FEWEST_FOR_NONE and last - first >= _SECONDS_FOR_NONE:
            self.concern.warn(f"None of {sum(fits.piece):,} conversions fits a click: {self._causes()}", first, now)
        piece = np.array([found, others, max(last - first, 0.0)])
        usual = piece if fits.usual is None else np.array(fits.usual)
        if found + others < _FEWEST or (expected := _share(usual) * (found + others)) < _FEWEST_FOUND:
            return
        if found < expected * (_PURE_FALL if _share(usual) >= _PURE_SHARE else _MIXED_FALL):
            fits.fell_at = fits.fell_at if fits.bad_pieces else first
            fits.fallen, fits.bad_pieces, fits.calm_pieces = (piece + fits.fallen).tolist(), fits.bad_pieces + 1, 0
            self._judge_fall(usual, np.array(fits.fallen), now)
        elif self.concern.course == "raised" and fits.calm_pieces + 1 < _CALM_PIECES:
            fits.calm_pieces += 1
        else:
            self.concern.end(now)
            self._fits = _Fits(usual=(usual + _FADING * (piece - usual)).tolist())
        self._fits.first, self._fits.piece = last, [0] * len(fits.piece)

    def _judge_fall(self, usual: np.ndarray, fallen: np.ndarray, now: Moment) -> None:
        """Conversions that stop fitting add to the others. Where our clicks just bring fewer, those stay the same."""
        fits, is_pure, has_lasted = self._fits, _share(usual) >= _PURE_SHARE, fallen[2] >= self._patience
        found_before, others_before, _ = usual * fallen[2] / max(usual[2], 1e-9)
        have_moved = fallen[1] - others_before >= min(others_before, (found_before - fallen[0]) / 2)
        if have_moved and (is_pure or has_lasted):
            fits.since = fits.fell_at
            if fits.bad_pieces >= _SURE_PIECES:
                what = (
                    f"The share of conversions that fit a click fell from {_share(usual):.0%} to {_share(fallen):.0%}"
                )
                self.concern.warn(f"{what}. Of the latest, {self._causes()}", fits.fell_at, now)
        elif has_lasted and self.concern.course == "sound":
            self._fits = _Fits(usual=(fallen / fits.bad_pieces).tolist())

    def _causes(self) -> str:
        causes = {
            UNMATCHED: "name no known click",
            IMPOSSIBLE: "are dated too long before their click",
            LATE: "are dated after its window",
        }
        return " and ".join(f"{self._fits.piece[at]:,} {what}" for at, what in causes.items() if self._fits.piece[at])


def _share(counts: np.ndarray) -> float:
    return float(counts[0] / (counts[0] + counts[1]))
