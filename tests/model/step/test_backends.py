from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from onnstream.model.step.backends.cpu import CpuBackend
from tests.model.step import twins
from tests.model.step.twins import CASES, WIDE, assert_matches_reference
from tests.support.forks import FORKS


@pytest.mark.parametrize("case", [*CASES.values(), WIDE], ids=[*CASES, "wide"])
def test_numba_kernels_match_the_reference(case):
    assert_matches_reference(CpuBackend, *case, torch.device("cpu"))


def in_own_process(function, case):
    """Triton reads TRITON_INTERPRET once, on import."""
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, FORKS) as process:
        return process.submit(function, case).result()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_triton_kernels_match_the_reference_in_the_interpreter(case):
    in_own_process(twins.interpret, case)


@pytest.mark.parametrize("case", ["online", "paper", "long_rows"])
@pytest.mark.slow
def test_triton_kernels_compile_for_sm_90(case):
    sizes = in_own_process(twins.compile_for_hopper, case)
    updates = {"update_rows", "update_dense", "weigh_evidence", "sum_by_field"}
    assert set(sizes) == {"gather", "extract", "group_gradients", *updates}
    assert all(size > 1000 for size in sizes.values())
