import numpy as np
import pytest
import torch

from onnstream.model.table.copying import LARGEST_HALF, KeptMemory, copy_rows
from onnstream.model.table.rows import RowsForServers

WIDTHS = [1, 3, 8, 13, 157]


def hard_numbers():
    """Each float16, each point halfway to the next, the neighbours of both, and random bits."""
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    exact = np.r_[halves, (halves[1:] + halves[:-1]) / 2].view(np.uint32)
    random = np.random.default_rng(0).integers(0, 1 << 31, 50_000, np.uint32)
    bits = np.r_[exact, exact + 1, exact[1:] - 1, random, np.float32([np.inf, np.nan, 65520]).view(np.uint32)]
    return np.r_[bits, bits | 1 << 31].view(np.float32)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("width", WIDTHS)
def test_rows_are_copied_as_numpy_would(width, dtype):
    numbers = hard_numbers()
    table = np.resize(numbers, (len(numbers) // width + 1, width + 2))[:, :width]
    rows = np.random.default_rng(width).permutation(len(table)).astype(np.int32)
    copy = np.full((len(rows) + 1, width), 7, dtype)
    copy_rows(table, rows, copy[:-1])
    with np.errstate(invalid="ignore"):
        expected = (table.clip(-LARGEST_HALF, LARGEST_HALF) if dtype == "float16" else table)[rows].astype(dtype)
        np.testing.assert_array_equal(copy[:-1], expected)
    assert (np.signbit(copy[:-1]) == np.signbit(table[rows]))[expected == 0].all()
    assert (copy[-1] == 7).all()


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("width", WIDTHS)
def test_a_copy_finds_any_number_that_is_not_finite(width, dtype, fault):
    copy = np.empty((2, width), dtype)
    for column in range(width):
        table = np.full((3, width), 3e38, np.float32)
        table[1, column] = fault
        assert copy_rows(table, np.array([0, 2]), copy)
        assert not copy_rows(table, np.array([1, 2]), copy)


def test_kept_memory_is_lent_again_only_when_no_view_of_it_lives():
    memory = KeptMemory(96)
    first = memory.empty((4, 6), "float32")
    address, view = first.ctypes.data, first[1:].reshape(-1).view(np.uint8).data[2:]
    del first
    assert memory.empty((4, 6), "float32").ctypes.data != address
    del view
    assert memory.empty((2, 6), "float16").ctypes.data == address


@pytest.mark.parametrize("between", ["nothing", "a step", "other rows", "a restore"])
def test_checked_rows_are_read_as_they_stand_now(between):
    table, last_seen, rows = torch.rand(9, 11), np.ones(9, np.int64), np.array([2, 5])
    served = RowsForServers(table, "float32")
    assert served.are_finite(rows, last_seen)
    if between == "a step":
        table[5], last_seen[5] = 0, 2
    elif between == "other rows":
        rows = np.array([2, 6])
    elif between == "a restore":
        table[5] = 0
        served.drop_copy()
    copy, expected = served.read(rows, last_seen), table.numpy()[rows]
    table += 1
    assert served.are_finite(rows, last_seen)  # while a writer still has the copy
    np.testing.assert_array_equal(copy, expected)
