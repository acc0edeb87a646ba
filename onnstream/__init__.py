"""An online click-through-rate learner. `Learner` learns from frames, and `Scorer` scores them from a store."""

from importlib import import_module
from typing import TYPE_CHECKING

from onnstream.model.errors import ConfigError, Failure, FrameError

if TYPE_CHECKING:
    from onnstream.service.library.learner import Learner
    from onnstream.service.library.scorer import Scorer

__all__ = ["ConfigError", "Failure", "FrameError", "Learner", "Scorer"]

# Imported at first use, so that whoever only scores never loads torch.
_HOMES = {"Learner": "onnstream.service.library.learner", "Scorer": "onnstream.service.library.scorer"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'onnstream' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
