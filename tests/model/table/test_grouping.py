import numba
import numpy as np
import pytest
import torch

from onnstream.model.kernels.threads import borrowed_threads
from onnstream.model.settings import ModelSettings
from tests.model.events import MIXED
from tests.model.step.twins import planned_steps


@pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="needs two cores")
@pytest.mark.slow
def test_several_threads_write_the_plans_that_one_does():
    def plans(threads):
        with borrowed_threads(threads):
            steps = planned_steps(MIXED, ModelSettings(), torch.device("cpu"), (1, 300, 40, 1000))
            return [[array.numpy() for array in plan] for _, plan in steps]

    np.testing.assert_equal(plans(2), plans(1))
