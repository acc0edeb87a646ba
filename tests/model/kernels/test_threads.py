import os
import subprocess
import sys
from pathlib import Path

import pytest

from onnstream.model.kernels.threads import available_cpus, use_threads


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "350000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_threads_follow_a_containers_limit_on_a_large_host(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert available_cpus(tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only there do the two share a pool")
@pytest.mark.slow
def test_a_second_pool_of_threads_is_reported_with_the_package_that_avoids_it(caplog):
    without_libgomp = "import sys; sys.modules['numba.np.ufunc.omppool'] = None"  # its import fails, as it does then
    program = f"{without_libgomp}; from onnstream.model.kernels.threads import use_threads; use_threads(2)"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    assert "libgomp1" in done.stderr
    use_threads(2)
    use_threads(1)
    assert not caplog.records
