"""Users who stay for a while, are followed by one ad, and tire of any that they see again."""

import math
from collections import Counter

import numpy as np

# The seat of rank r has a share of the traffic like 1 / r. At 1,000 events a second, a user's lie 1 to 100 s apart.
_BUSIEST_SEAT, _SEATS = 200, 20_000
_MEAN_SHOWINGS = 20  # in a session
_FOLLOWED_SHARE = 0.6  # of a session's showings, which have the ad that follows its user
_FRESH_LOG_ODDS, _TIRED_LOG_ODDS = 1.0, -1.0  # at a first showing, and for each unit of ln(1 + earlier showings)


class Sessions:
    """Each seat has one user at a time, and then a new one."""

    def __init__(self, random: np.random.Generator) -> None:
        self._random, self._users, self._last_slot = random, 0, 0
        self._seats: dict[int, tuple[int, int, Counter[int]]] = {}  # the user, its ad's slot, and showings by slot

    def draw(self, offered_slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each event: its user, its ad's slot, and what the user's earlier showings of that add to the log odds."""
        drawn = np.empty((len(offered_slots), 3), np.int64)
        lucks = self._random.random((len(offered_slots), 3)).tolist()
        for event, (slot, (place, staying, following)) in enumerate(zip(offered_slots.tolist(), lucks, strict=True)):
            seat = int(_BUSIEST_SEAT * (_SEATS / _BUSIEST_SEAT) ** place)
            if (is_first := seat not in self._seats) or staying * _MEAN_SHOWINGS < 1:
                # A seat's first user is in the midst of a session, or the click rate would begin high and then fall.
                before = int(-math.log1p(-staying) * _MEAN_SHOWINGS * _FOLLOWED_SHARE) if is_first else 0
                self._seats[seat] = self._users, self._last_slot, Counter({self._last_slot: before})
                self._users += 1
            self._last_slot = slot  # any will do for the next user's own ad, as long as it is not that event's
            user, own_slot, shown = self._seats[seat]
            shown_slot = own_slot if following < _FOLLOWED_SHARE else slot
            drawn[event] = user, shown_slot, shown[shown_slot]
            shown[shown_slot] += 1
        users, slots, earlier = np.ascontiguousarray(drawn.T)
        return users, slots, _FRESH_LOG_ODDS + _TIRED_LOG_ODDS * np.log1p(earlier)
