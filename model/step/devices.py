"""Chooses the device, the precision and the kernels."""

import os
import shutil
import subprocess
import sysconfig

import torch

from onnstream.model.errors import ConfigError, Failure
from onnstream.model.network.layout import Layout
from onnstream.model.settings import StepSettings
from onnstream.model.step.backends.cpu import CpuBackend
from onnstream.model.step.backends.interface import Backend
from onnstream.model.step.backends.reference import ReferenceBackend


def choose_device(settings: StepSettings) -> torch.device:
    if settings.device != "cpu" and torch.cuda.is_available():
        if settings.kernels == "fused":
            require_build_tools()
        return torch.device("cuda")
    if settings.device == "cuda":
        raise ConfigError('[learn] device = "cuda", but torch finds no GPU. Check the driver, or set it to "auto".')
    return torch.device("cpu")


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
