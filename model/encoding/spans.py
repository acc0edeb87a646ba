"""Where each cell's value lies in a buffer: what a format's scan finds, and the kernels turn into keys."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnstream.model.kernels.compiling import part

# The kinds of column.
CATEGORY, BUCKETED, SCALED, NUMBER, LABEL, TIME, BAG, CARRIED = range(8)

# The forms of a cell.
NOWHERE = 0  # the event lacks the name
TEXT = 1  # UTF-8, and empty for null
TOKEN = 2  # a JSON number, true or false, whose text is its spelling as a category
ODD_TOKEN = 3  # any other JSON number
FLOAT = 4  # its first bound holds the bits of a float64
LIST = 5  # its bounds are the places in `members` of its first and last member
OTHER = 6  # only the format can give the value

END = -1  # in place of a member


class Spans(NamedTuple):
    """Cells run row by row."""

    data: np.ndarray  # uint8
    forms: np.ndarray  # uint8 [cells]
    bounds: np.ndarray  # int64 [cells, 2]: the start and end in data
    members: np.ndarray  # int64 [members, 3]: the start and end of a member's text, and the next member's place

    @staticmethod
    def empty(data: np.ndarray, cells: int, members: int) -> "Spans":
        return Spans(data, np.zeros(cells, np.uint8), np.empty((cells, 2), np.int64), np.empty((members, 3), np.int64))

    def set_lists(self, cells: slice, offsets: np.ndarray, lists: np.ndarray, used: int) -> int:
        """From a TextColumn's arrays, with its offsets into `data`. Returns how many of `members` are used now."""
        count, is_filled = len(offsets) - 1, lists[1:] > lists[:-1]
        members = self.members[used : used + count]
        members[:, 0], members[:, 1], members[:, 2] = offsets[:-1], offsets[1:], np.arange(used + 1, used + count + 1)
        members[lists[1:][is_filled] - 1, 2] = END
        self.forms[cells] = LIST
        self.bounds[cells] = np.where(is_filled[:, None], used + np.column_stack([lists[:-1], lists[1:] - 1]), END)
        return used + count

    def members_from(self, member: int) -> Iterator[str]:
        while member != END:
            start, end, member = self.members[member].tolist()
            yield str(self.data.data[start:end], "utf-8")


@part
def open_list(forms: np.ndarray, bounds: np.ndarray, cell: int) -> None:
    if forms[cell] == NOWHERE:
        forms[cell], bounds[cell, 0], bounds[cell, 1] = LIST, END, END


@part
def add_member(
    forms: np.ndarray, bounds: np.ndarray, members: np.ndarray, used: int, cell: int, start: int, end: int
) -> int:
    """Returns how many of `members` are used now. A list that finds no room there becomes OTHER."""
    open_list(forms, bounds, cell)
    if forms[cell] != LIST or used == len(members):
        forms[cell] = OTHER
        return used
    members[used, 0], members[used, 1], members[used, 2] = start, end, END
    if bounds[cell, 0] == END:
        bounds[cell, 0] = used
    else:
        members[bounds[cell, 1], 2] = used
    bounds[cell, 1] = used
    return used + 1
