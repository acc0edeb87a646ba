import shutil
import sysconfig
from pathlib import Path

import pytest
import torch

from onnstream.model.errors import ConfigError, Failure
from onnstream.model.settings import StepSettings
from onnstream.model.step import devices
from onnstream.model.step.devices import choose_device

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


def pretend(monkeypatch, capability, targets=CUDA_13, cuda="13.0"):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: divmod(capability, 10))
    monkeypatch.setattr(torch.cuda, "get_arch_list", targets.split)
    monkeypatch.setattr(torch.version, "cuda", cuda)


@pytest.fixture(autouse=True)
def a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Pretend")
    monkeypatch.delenv("CC", raising=False)
    pretend(monkeypatch, 90)
    devices._warn_once.cache_clear()


@pytest.mark.parametrize(
    ("capability", "targets", "cuda", "chosen"),
    [
        (70, CUDA_13, "13.0", "cpu"),
        (75, CUDA_13, "13.0", "cuda"),
        (89, CUDA_13, "13.0", "cuda"),
        (130, CUDA_13, "13.0", "cuda"),
        (120, "sm_50 sm_70 sm_90", "12.6", "cpu"),
        (80, "sm_86 compute_86", "12.6", "cpu"),
        (103, "sm_100a compute_100a", "13.0", "cpu"),
        (103, "sm_100f", "13.0", "cuda"),
        (87, CUDA_13, "13.0", "cpu"),
        (87, CUDA_13, "13.2", "cuda"),
        (94, "gfx942", None, "cuda"),
    ],
)
def test_auto_takes_only_a_gpu_that_torch_has_kernels_for(monkeypatch, capability, targets, cuda, chosen):
    pretend(monkeypatch, capability, targets, cuda)
    assert choose_device(StepSettings(kernels="reference")).type == chosen


def test_a_gpu_with_no_kernels_is_warned_of_once_or_refused_where_it_was_asked_for(monkeypatch, caplog):
    pretend(monkeypatch, 70)
    assert {choose_device(StepSettings()).type for _ in range(2)} == {"cpu"}
    [warning] = caplog.messages
    assert "no kernels for the Pretend (compute capability 7.0)" in warning
    with pytest.raises(ConfigError, match=r"^[^\n]*no kernels for the Pretend[^\n]*$"):
        choose_device(StepSettings(device="cuda"))


def test_a_gpu_that_is_too_old_for_triton_runs_only_the_reference_kernels(monkeypatch):
    pretend(monkeypatch, 61, "sm_50 sm_60 sm_70", "12.6")
    assert choose_device(StepSettings()).type == "cpu"
    assert choose_device(StepSettings(kernels="reference")).type == "cuda"


def test_a_gpu_with_no_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Failure, match=r"^[^\n]*needs a C compiler[^\n]*install gcc, libc6-dev and python3\.\d+-dev"):
        choose_device(StepSettings())
    assert choose_device(StepSettings(device="cpu")).type == "cpu"
    assert choose_device(StepSettings(kernels="reference")).type == "cuda"


@needs_gcc
def test_a_gpu_needs_pythons_headers(monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(Failure, match="needs the headers of Python"):
        choose_device(StepSettings())
    assert capfd.readouterr().err == ""
    Path(tmp_path, "Python.h").touch()
    assert choose_device(StepSettings()).type == "cuda"
