"""What the fork server of forks.py loads, once, for all its children."""

import gc

import tests.support.forks  # noqa: F401
from tests.support.streams import simulated

simulated(1)  # Numba loads its compiler at the first call of any kernel
gc.freeze()  # or each child's first collection would copy all these pages
