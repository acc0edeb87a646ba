"""The image's folder of compiled kernels, with one small kernel. `make image-test` has the real ones."""

import json
import os
import subprocess
import sys

import pytest
from numba.core.registry import cpu_target

from docker.kernels import rehearsal
from docker.kernels.precompile import precompile
from onnstream.model.kernels.caching import PRECOMPILED_VARIABLE
from onnstream.model.kernels.processors import Processor
from onnstream.service.config import load_config
from tests.support.shipping import DOCKER, ROOT

OWN = Processor(*cpu_target.target_context.codegen().magic_tuple())
LEVELS = {level.name: level for level in OWN.levels()}
# Its answer says for which processor it was compiled.
KERNEL = """
import os
from onnstream.model.kernels.compiling import kernel
MADE_FOR = {"x86-64-v3": 3, "x86-64-v4": 4}.get(os.environ.get("NUMBA_CPU_NAME"), 0)
@kernel
def made_for(offset):
    return MADE_FOR + offset
"""
needs_avx2 = pytest.mark.skipif(not any(map(OWN.runs, OWN.levels())), reason="needs a processor with AVX2")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """A folder with the kernel's module, and in it `kernels`. As in the image, nothing can be saved beside it."""
    folder = tmp_path_factory.mktemp("image")
    (folder / "own.py").write_text(KERNEL)
    (folder / "__pycache__").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{folder}:{ROOT}")
        precompile(folder / "kernels", ["-c", "from own import made_for; made_for(0)"])
    return folder


def start(image, home, call="made_for(0)", **environment):
    """The kernel's answer, how often it was compiled, and the log."""
    environment |= {"PYTHONPATH": f"{image}:{ROOT}", "HOME": home, PRECOMPILED_VARIABLE: image / "kernels"}
    program = f"from own import made_for; print([{call}, len(made_for.stats.cache_misses)])"
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return *json.loads(done.stdout), done.stderr


@pytest.mark.slow
def test_the_processor_that_built_the_image_gets_its_own_kernel_with_no_folder_to_write(image):
    assert len(list((image / "kernels").iterdir())) == 1 + len(LEVELS)
    assert start(image, os.devnull) == (0, 0, "")


@pytest.mark.slow
@needs_avx2
def test_another_processor_gets_the_widest_level_that_it_runs_and_never_a_wider_one(image):
    def on_one_with(features):
        return start(image, os.devnull, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features)[:2]

    # Adding two integers takes no vector instruction, so this processor can stand in for a wider one.
    widest = LEVELS["x86-64-v4"].features
    assert on_one_with(f"{widest},+adx") == (4, 0)
    assert on_one_with(widest.replace("+avx512vl", "-avx512vl")) == (3, 0)
    assert on_one_with(LEVELS["x86-64-v3"].features.replace("+fma", "-fma")) == (0, 1)


@pytest.mark.slow
def test_a_kernel_that_the_image_lacks_is_compiled_once_and_saved_in_the_home(image, tmp_path):
    before = set(image.rglob("*"))
    assert [start(image, tmp_path, "made_for(0.5)") for _ in range(2)] == [(0.5, 1, ""), (0.5, 0, "")]
    assert set(image.rglob("*")) == before


def test_an_arm_processor_is_offered_no_level_of_x86():
    assert Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon").levels() == []


@pytest.mark.parametrize("sections", [rehearsal.EVERY_KIND, rehearsal.ONE_FIELD])
def test_the_rehearsals_configurations_load_and_are_of_the_default_model(sections, tmp_path):
    folder = rehearsal.configure(tmp_path / "run", sections, bootstrap_servers="127.0.0.1:9092")
    assert not load_config(folder / "onnstream.toml").model.model_fields_set


def test_the_image_reads_its_kernels_from_where_it_puts_them():
    dockerfile = (DOCKER / "Dockerfile").read_text()
    folder = dockerfile.partition("COPY --from=kernels ")[2].split()[1]
    assert f"{PRECOMPILED_VARIABLE}={folder} " in dockerfile
