import shutil
import sysconfig
from pathlib import Path

import pytest
import torch

from onnstream.model.errors import Failure
from onnstream.model.settings import StepSettings
from onnstream.model.step.devices import choose_device

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


@pytest.fixture(autouse=True)
def a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.delenv("CC", raising=False)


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
