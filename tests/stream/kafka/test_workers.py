import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from onnstream.stream.kafka.workers import WorkerProcess

pytestmark = pytest.mark.slow


def test_arrays_and_errors_come_back_from_a_worker():
    arrays = [np.arange(3, dtype=np.uint8), np.arange(1e6).reshape(-1, 4), np.empty((5, 0)), np.array([None, b"a"])]
    with closing(WorkerProcess(list)) as worker:
        with pytest.raises(TypeError, match="not iterable"):
            worker.submit(1).result()
        returned = worker.submit(tuple(arrays)).result()

    np.testing.assert_equal(returned, arrays)
    assert all(array.flags.writeable and array.flags.aligned for array in returned)


def test_a_worker_that_was_never_closed_lets_its_parent_exit():
    script = (
        "from onnstream.stream.kafka.workers import WorkerProcess; w = WorkerProcess(abs); print(w.submit(-7).result())"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", script], timeout=120) == b"7\n"
