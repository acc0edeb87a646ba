"""Chooses the device, the precision and the kernels."""

import logging
import os
import re
import shutil
import subprocess
import sysconfig
from functools import cache

import torch

from onnstream.model.errors import ConfigError, Failure
from onnstream.model.network.layout import Layout
from onnstream.model.settings import StepSettings
from onnstream.model.step.backends.cpu import CpuBackend
from onnstream.model.step.backends.interface import Backend
from onnstream.model.step.backends.reference import ReferenceBackend

log = logging.getLogger(__name__)

_OLDEST_FOR_TRITON = 70
_JETSONS = (53, 62, 72, 87)  # before CUDA 13.2, these run only code that was built for them


def choose_device(settings: StepSettings) -> torch.device:
    if settings.device != "cpu" and torch.cuda.is_available():
        if not (lack := _lack_of_kernels(settings)):
            if settings.kernels == "fused":
                require_build_tools()
            return torch.device("cuda")
        if settings.device == "cuda":
            raise ConfigError(f'[learn] device = "cuda", but {lack}, or set device = "cpu"')
        _warn_once(f'Learning on the CPU, since {lack}, or set [learn] device = "cpu"')
    elif settings.device == "cuda":
        raise ConfigError('[learn] device = "cuda", but torch finds no GPU. Check the driver, or set it to "auto".')
    return torch.device("cpu")


@cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def _lack_of_kernels(settings: StepSettings) -> str | None:
    """torch calls a GPU available if its driver answers, and fails only at the first kernel."""
    if not (torch.version.cuda and (targets := torch.cuda.get_arch_list())):  # ROCm has no compute capabilities
        return None
    major, minor = torch.cuda.get_device_capability()
    gpu, capability = f"{torch.cuda.get_device_name()} (compute capability {major}.{minor})", 10 * major + minor
    if not any(_runs_on(capability, target) for target in targets):
        return f"torch {torch.__version__} has no kernels for the {gpu}. Install a build of torch that has"
    if settings.kernels == "fused" and capability < _OLDEST_FOR_TRITON:
        return f'Triton compiles no kernels for the {gpu}. Set [learn] kernels = "reference"'
    return None


def _runs_on(capability: int, target: str) -> bool:
    """Machine code (sm_86) runs on later GPUs of its generation, and the driver compiles PTX (compute_86) for any."""
    kind, number, suffix = re.split(r"_(\d+)", target)
    built_for = int(number)
    if suffix == "a":
        return capability == built_for
    if kind == "compute" and not suffix:
        return capability >= built_for
    if {capability, built_for} & {*_JETSONS} and tuple(map(int, str(torch.version.cuda).split("."))) < (13, 2):
        return capability == built_for
    return capability >= built_for and capability // 10 == built_for // 10


def require_build_tools() -> None:
    """Triton builds its launchers at run time, with the compiler and the headers that are looked for here."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"
    headers = sysconfig.get_path("include", "posix_prefix")
    if not shutil.which(compiler):
        lack = f"a C compiler, and {compiler} was not found"
    elif subprocess.run(
        [compiler, "-E", f"-I{headers}", "-"], input=b"#include <Python.h>", capture_output=True
    ).returncode:
        lack = f"the headers of Python and of the C library, and {compiler} cannot include {headers}/Python.h"
    else:
        return
    raise Failure(
        f"learning on the GPU needs {lack}. On Debian or Ubuntu, install gcc, libc6-dev and "
        f'python{sysconfig.get_python_version()}-dev; or set [learn] device = "cpu"'
    )


def name_of(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def choose_backend(layout: Layout, settings: StepSettings, device: torch.device) -> Backend:
    if settings.kernels == "reference":
        return ReferenceBackend(layout)
    if device.type == "cpu":
        return CpuBackend(layout)
    from onnstream.model.step.backends.cuda import CudaBackend  # builds of torch without CUDA bring no Triton

    return CudaBackend(layout, device)
