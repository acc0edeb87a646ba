"""What the parts of a learner hand to the store, and get back from it."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Arrays = dict[str, np.ndarray]
ExportKind = Literal["delta", "full", "checkpoint"]


@dataclass(frozen=True)
class State:
    """One part's share of a checkpoint: JSON values, and numeric arrays for whatever is bulky."""

    values: dict[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class ModelSnapshot:
    """A model as it is stored: its definition goes in the manifest, and each part in a safetensors file.

    The parts are `dense` and `rows`, which a server needs, and in a checkpoint `learner` too.
    """

    definition: dict[str, Any]
    parts: dict[str, Arrays]
