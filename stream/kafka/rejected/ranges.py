"""Places of rejected events as rows of one array, and the two ways to make those rows fewer."""

import numpy as np

# `origin` and `cause` are indexes into a RejectedList's own. `milliseconds` is the latest of the Kafka timestamps.
# An exact range holds nothing else between its ends. In a coarse one, only decoding finds the `count` events again.
_COLUMNS = ("origin", "cause", "offset", "item", "last_offset", "last_item", "count", "milliseconds", "is_exact")
RANGE = np.dtype([(name, np.int64) for name in _COLUMNS])


def no_ranges() -> np.ndarray:
    return np.empty(0, RANGE)


def as_table(ranges: np.ndarray) -> np.ndarray:
    """A copy that a checkpoint can hold."""
    return ranges.copy().view(np.int64).reshape(-1, len(_COLUMNS))


def from_table(table: np.ndarray) -> np.ndarray:
    return table.copy().reshape(-1).view(RANGE)


def oldest_first(ranges: np.ndarray) -> np.ndarray:
    return ranges[np.lexsort([ranges[name] for name in ("item", "offset", "origin", "milliseconds")])]


def joined(ranges: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Makes one range of messages that follow each other with one cause, within a group. Nothing is lost."""
    ranges, are_alike = _side_by_side(ranges, groups)
    is_plain = (ranges["is_exact"] == 1) & (ranges["item"] == 0)
    follows = ranges["offset"][1:] == ranges["last_offset"][:-1] + 1
    return _merged(ranges, are_alike & follows & is_plain[1:] & is_plain[:-1], is_exact=True)


def coarsened(ranges: np.ndarray, groups: np.ndarray, most: int) -> np.ndarray:
    """At most so many, or else one for each group and cause. The nearest go together, which leaves least to decode."""
    ranges, are_alike = _side_by_side(ranges, groups)
    pairs = np.flatnonzero(are_alike)
    distances = ranges["offset"][pairs + 1] - ranges["last_offset"][pairs]
    merges = np.zeros_like(are_alike)
    merges[pairs[np.argsort(distances, kind="stable")[: max(0, len(ranges) - most)]]] = True
    return _merged(ranges, merges, is_exact=False)


def _side_by_side(ranges: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By group, cause and place, and whether each but the last has the group and the cause of the next."""
    order = np.lexsort((ranges["item"], ranges["offset"], ranges["cause"], groups))
    ranges = ranges[order]
    return ranges, (np.diff(groups[order]) == 0) & (np.diff(ranges["cause"]) == 0)


def _merged(ranges: np.ndarray, with_next: np.ndarray, *, is_exact: bool) -> np.ndarray:
    if not with_next.any():
        return ranges
    firsts, lasts = np.flatnonzero(np.append(True, ~with_next)), np.flatnonzero(np.append(~with_next, True))
    merged = ranges[firsts]
    # Ranges overlap where a broker has lost messages, and others have taken their offsets.
    merged["last_offset"] = np.maximum.reduceat(ranges["last_offset"], firsts)
    merged["last_item"] = ranges["last_item"][lasts]
    merged["count"] = np.add.reduceat(ranges["count"], firsts)
    merged["milliseconds"] = np.maximum.reduceat(ranges["milliseconds"], firsts)
    merged["is_exact"][firsts != lasts] = is_exact
    return merged
