import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from onnstream.model.step.backends.cpu import CpuBackend
from tests.model.step.twins import CASES, WIDE, assert_matches_reference


@pytest.mark.parametrize("case", [*CASES.values(), WIDE], ids=[*CASES, "wide"])
def test_numba_kernels_match_the_reference(case):
    assert_matches_reference(CpuBackend, *case, torch.device("cpu"))


def run_twins(mode, case):
    """In a process of its own, since Triton reads TRITON_INTERPRET once, on import."""
    pytest.importorskip("triton")
    done = subprocess.run(
        [sys.executable, "-m", "tests.model.step.twins", mode, case],
        env=os.environ | {"TRITON_INTERPRET": str(int(mode == "interpret"))},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_triton_kernels_match_the_reference_in_the_interpreter(case):
    run_twins("interpret", case)


@pytest.mark.parametrize("case", ["online", "paper", "long_rows"])
@pytest.mark.slow
def test_triton_kernels_compile_for_sm_90(case):
    sizes = dict(line.split() for line in run_twins("compile", case).splitlines())
    assert set(sizes) == {"gather", "extract", "group_gradients", "update_rows", "update_dense"}
    assert all(int(size) > 1000 for size in sizes.values())
