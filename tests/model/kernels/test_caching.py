import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def python(*arguments, cache, cwd=ROOT):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], env=environment, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_kernels_that_separate_processes_cached_for_four_sizes_work_together_in_any_order(tmp_path):
    alone, together = python("-m", "tests.model.kernels.sizes", cache=tmp_path)
    expected = {str(size): list(range(0, 12 * size, 2)) for size in (4, 5, 8, 10)}
    assert alone == [{"results": {size: numbers}, "compiled": 1} for size, numbers in expected.items()]
    assert together == [{"results": expected, "compiled": 0}] * 2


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
