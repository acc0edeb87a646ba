"""The numbers of the table, on the device."""

from typing import NamedTuple

from torch import Tensor


class Rows(NamedTuple):
    """The table's numbers. The first rows are the fields' shared ones."""

    weights: Tensor  # [capacity, width]
    optimizer: Tensor  # [capacity, optimizer width]
    noise: Tensor  # [kinds, width]: a new row starts as its field's shared row plus one of these
