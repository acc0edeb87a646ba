"""Warns when a large share of the events is rejected. What is left of them may be nothing like the whole."""

import json
from collections import Counter
from collections.abc import Mapping

from onnstream.model.state import State
from onnstream.stream.source import Cause
from onnstream.stream.warnings import Moment, Warnings

_BLOCK = 1000  # events, good and bad. Two blocks are judged together
_LARGE_SHARE, _RECOVERED_SHARE = 0.25, 0.1
_FEWEST = 100  # rejected events; fewer make no warning, however short the stream
_OVER_ACCEPTED = 2.0
_GOOD = Cause("")


class RejectedWatch:
    def __init__(self, warnings: Warnings) -> None:
        self._warnings = warnings
        self._last: Counter[Cause] = Counter()
        self._in_hand: Counter[Cause] = Counter()
        self._bounds = [Moment()] * 3  # where the block before the last began, and the last, and the one in hand
        self._accepted: dict[Cause, float] = {}  # rejected events for each good one
        # The rejected events beyond a harmless share, summed since the last moment at which there were none.
        self._surplus, self._calm_at = 0.0, Moment()

    def add(self, good: int, rejected: Mapping[Cause, int], now: Moment) -> None:
        self._in_hand[_GOOD] += good
        if rejected or self._surplus:
            unusual = sum(max(0.0, count - good * self._accepted.get(cause, 0.0)) for cause, count in rejected.items())
            self._surplus = max(0.0, self._surplus + unusual - good * _RECOVERED_SHARE)
            self._in_hand.update(rejected)
        self._calm_at = self._calm_at if self._surplus else now

    @property
    def is_due(self) -> bool:
        return self._in_hand.total() >= _BLOCK

    @property
    def is_flooded(self) -> bool:
        return self._in_hand.total() - self._in_hand[_GOOD] >= 10 * _BLOCK

    def look(self, now: Moment, *, is_last: bool) -> None:
        """When it is due, and where this `is_last` for now, since the stream is quiet or has ended."""
        has_rejected = any(cause != _GOOD for cause in (*self._last, *self._in_hand))
        share = self._judge(now, is_last=is_last) if has_rejected else 0.0
        if self.is_due:
            for standing in self._warnings.of("rejected"):
                if recovered := share < _RECOVERED_SHARE:
                    standing.began, self._surplus = self._bounds[1].events, 0.0
                if recovered or not standing.calm:  # a relapse is a new warning
                    self._warnings.note(standing, now, recovered=recovered, calm_looks=2)
            self._last, self._in_hand, self._bounds = self._in_hand, Counter(), [*self._bounds[1:], now]

    def accept(self) -> None:
        """The present share of each cause becomes its usual one."""
        for counts in (self._last, self._in_hand + self._last):
            for cause, count in counts.items():
                self._accepted[cause] = max(self._accepted.get(cause, 0.0), count / (counts[_GOOD] + 1))

    def state(self) -> State:
        tables: dict[str, Mapping[Cause, float]] = {
            "last": self._last,
            "in_hand": self._in_hand,
            "accepted": self._accepted,
        }
        values = {name: [[*cause, table[cause]] for cause in sorted(table)] for name, table in tables.items()}
        moments = [[each.events, each.time] for each in (*self._bounds, self._calm_at)]
        return State(values | {"moments": moments, "surplus": self._surplus})

    def restore(self, state: State) -> None:
        last, in_hand, self._accepted = (
            {Cause(reason, field): number for reason, field, number in state.values[name]}
            for name in ("last", "in_hand", "accepted")
        )
        self._last, self._in_hand = Counter(last), Counter(in_hand)
        *self._bounds, self._calm_at = (Moment(*each) for each in state.values["moments"])
        self._surplus = state.values["surplus"]

    def _judge(self, now: Moment, *, is_last: bool) -> float:
        """Gives the share that is rejected beyond what was accepted."""
        counts = self._last + self._in_hand
        excess, good = self._excess(counts), counts[_GOOD]
        share = excess.total() / max(excess.total() + good, 1)
        # A source reports rejections a little ahead of the good events, which only the first block would show.
        is_early = self.is_due and counts.total() < 2 * _BLOCK and not is_last
        if share >= _LARGE_SHARE and excess.total() >= _FEWEST and not is_early:
            self._warn(max(sorted(excess), key=excess.__getitem__), 1 - good / counts.total(), now)
        return share

    def _excess(self, counts: Counter[Cause]) -> Counter[Cause]:
        usual = {cause: round(_OVER_ACCEPTED * odds * (counts[_GOOD] + 1)) for cause, odds in self._accepted.items()}
        return counts - Counter(usual | {_GOOD: counts[_GOOD]})

    def _warn(self, cause: Cause, share: float, now: Moment) -> None:
        of_field = f" in {json.dumps(cause.field)}" if cause.field else ""
        what = (
            f"{share:.0%} of the latest events were rejected, most often as {cause.reason}{of_field}. "
            "The log gives examples"
        )
        began = max(self._bounds[0], self._calm_at, key=lambda moment: moment.events)
        self._warnings.add("rejected", what, began, now, share, field=cause.field or None)
