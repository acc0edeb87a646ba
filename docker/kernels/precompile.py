"""Fills the image's folder of compiled kernels: python -m docker.kernels.precompile FOLDER

A rehearsal of the real commands compiles what they need, for the processor that builds. The same kernels are then
compiled for each level of its architecture. Those are never run here, so the builder needs none of their instructions.
"""

import importlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from numba.core.registry import cpu_target

from onnstream.model.kernels.caching import PRECOMPILED_VARIABLE
from onnstream.model.kernels.processors import Processor

_COMPILE_AGAIN = "import sys; from docker.kernels.precompile import compile_again; compile_again(*sys.argv[1:])"


def precompile(folder: Path, rehearsal: list[str]) -> None:
    """`rehearsal` is Python's arguments for a program that uses the kernels."""
    levels = Processor(*cpu_target.target_context.codegen().magic_tuple()).levels()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:

        def run(name: str, *arguments: str, **settings: str) -> None:
            settings |= {"NUMBA_CACHE_DIR": f"{scratch}/{name}", PRECOMPILED_VARIABLE: ""}
            subprocess.run([sys.executable, *arguments], env=os.environ | settings, check=True)

        def compile_for(level: Processor) -> None:
            processor = {"NUMBA_CPU_NAME": level.name, "NUMBA_CPU_FEATURES": level.features}
            run(level.name, "-c", _COMPILE_AGAIN, f"{scratch}/own", **processor)

        run("own", *rehearsal)
        list(pool.map(compile_for, levels))
        folder.mkdir(parents=True, exist_ok=True)
        for file in Path(scratch).rglob("*.nbc"):
            shutil.copyfile(file, folder / file.name)


def compile_again(cache: str) -> None:
    """Compiles each kernel that is saved there, for the same types of arguments."""
    for file in sorted(Path(cache).rglob("*.nbc")):
        _, function, _, signature, *_ = pickle.loads(file.read_bytes())
        getattr(importlib.import_module(function.modname), function.qualname).compile(signature.args)


if __name__ == "__main__":
    precompile(Path(sys.argv[1]), ["-m", "docker.kernels.rehearsal"])
