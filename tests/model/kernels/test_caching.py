import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import write_config

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]


def python(*arguments, cache, cwd=ROOT):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], env=environment, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_kernels_that_separate_processes_cached_for_four_sizes_work_together_in_any_order(tmp_path):
    alone, together = python("-m", "tests.model.kernels.sizes", cache=tmp_path)
    expected = {str(size): [2] * size + [1] * (16 - size) for size in (4, 5, 8, 10)}
    assert alone == [{"results": {size: numbers}, "compiled": 1} for size, numbers in expected.items()]
    assert together == [{"results": expected, "compiled": 0}] * 2


def test_processes_that_start_together_compile_a_kernel_once_even_after_one_has_failed_at_it(tmp_path):
    (tmp_path / "own.py").write_text(
        "from onnstream.model.kernels.compiling import kernel\n@kernel\ndef after(number):\n    return number + 1\n"
    )
    (tmp_path / "main.py").write_text(
        "import contextlib, json, multiprocessing, numba\nfrom own import after\n"
        "def call(number):\n    together.wait()\n    return after(number), len(after.stats.cache_hits)\n"
        "with contextlib.suppress(numba.TypingError):\n    after(None)\n"
        "fork = multiprocessing.get_context('fork')\ntogether = fork.Barrier(3)\nwith fork.Pool(3) as pool:\n"
        "    print(json.dumps(sorted(pool.map_async(call, [1] * 3, chunksize=1).get(timeout=200))))"
    )
    assert python("main.py", cache=tmp_path / "cache", cwd=tmp_path) == [[2, 0], [2, 1], [2, 1]]


def test_a_cached_kernel_is_compiled_again_only_when_a_module_that_it_reads_has_changed(tmp_path):
    (package := tmp_path / "package").mkdir()
    (package / "near.py").write_text("from package.far import FAR\nNEAR = FAR + 1\n")
    (package / "own.py").write_text(
        "from package import near\nfrom onnstream.model.kernels.compiling import kernel\n"
        "@kernel\ndef answer():\n    return near.NEAR\n"
    )

    def answer_and_compilations(far, unrelated):
        (package / "far.py").write_text(f"FAR = {far}\n")
        (package / "unrelated.py").write_text(f"OTHER = {unrelated}\n")
        program = "from package.own import answer; print([answer(), len(answer.stats.cache_misses)])"
        return python("-B", "-c", program, cache=tmp_path / "cache", cwd=tmp_path)

    assert answer_and_compilations(far=1, unrelated=1) == [2, 1]
    assert answer_and_compilations(far=1, unrelated=2) == [2, 0]
    assert answer_and_compilations(far=41, unrelated=2) == [42, 1]


def test_a_cached_kernel_is_loaded_without_the_compiler_and_behaves_as_it_did(tmp_path):
    (tmp_path / "own.py").write_text(
        "import numpy as np\nfrom onnstream.model.kernels.compiling import kernel\n"
        "@kernel\ndef total(size):\n    row = np.zeros(2)\n    row[:] = np.ones(size)\n    return np.sum(row)\n"
        "@kernel\ndef doubled(size):\n    return np.sum(np.zeros(2) + total(size))\n"
    )
    (tmp_path / "main.py").write_text(
        "import json, sys, own\ntry:\n    own.total(3)\nexcept ValueError as error:\n"
        "    found = [str(error), own.total(2), 'numba.np.arraymath' in sys.modules]\n"
        "print(json.dumps(found + [own.doubled(2) for _ in sys.argv[1:]]))"
    )
    error, *compiled = python("main.py", cache=tmp_path / "cache", cwd=tmp_path)
    assert compiled == [2, True]
    assert python("main.py", "then compile", cache=tmp_path / "cache", cwd=tmp_path) == [error, 2, False, 4]


def test_a_command_runs_where_neither_the_install_nor_the_home_can_be_written(tmp_path):
    """Permissions don't bind root, so a file stands wherever a cache's folder would go."""
    install, home, temporary = tmp_path / "install", tmp_path / "home", tmp_path / "tmp"
    for source, place in (("onnstream", ""), ("model", "model"), ("stream", "stream"), ("service", "service")):
        shutil.copytree(ROOT / source, install / "onnstream" / place, ignore=shutil.ignore_patterns("__pycache__"))
    for package in list(install.rglob("__init__.py")):
        package.with_name("__pycache__").touch()
    home.touch()
    temporary.mkdir()
    write_config(tmp_path, features={"label": "click", "categorical": ["ad"]})
    (tmp_path / "log.csv").write_text("click,ad\n1,a\n0,b\n")
    environment = {"PYTHONPATH": install, "HOME": home, "TMPDIR": temporary}
    command = [sys.executable, "-m", "onnstream", "check", "log.csv"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "the first 2 in log.csv all fit" in done.stdout
    assert done.stderr.count("Set NUMBA_CACHE_DIR") == 1
    assert not list(tmp_path.rglob("*.nbc"))


def test_a_kernel_that_cannot_be_saved_still_runs(tmp_path):
    (tmp_path / "own.py").write_text(
        "from onnstream.model.kernels.compiling import kernel\n@kernel\ndef answer():\n    return 42\n"
    )
    spoil = "shutil.rmtree('cache'); open('cache', 'w')"
    program = f"import shutil; from own import answer; {spoil}; print(answer())"
    assert python("-c", program, cache=tmp_path / "cache", cwd=tmp_path) == 42
