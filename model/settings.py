"""Typed settings of the features, the model, the ID table and the learning step."""

from collections import Counter
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

Name = Annotated[str, Field(min_length=1)]
Architecture = Literal["onn", "fm", "ffm", "dnn", "pnn", "deepfm", "ipnn", "opnn", "linear"]
Operation = Literal["inner", "outer", "subnetwork"]


class Settings(BaseModel):
    """One section of the configuration file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class FeatureSettings(Settings):
    label: Name
    categorical: tuple[Name, ...] = ()
    numeric: tuple[Name, ...] = ()
    scaled: tuple[Name, ...] = ()
    multi_valued: tuple[Name, ...] = ()
    edges: dict[str, tuple[float, ...]] = {}
    time: Name | None = None
    weight: Name | None = None
    logged_ctr: Name | None = None

    @property
    def fields(self) -> tuple[str, ...]:
        """The model's fields, in the order of a batch's columns."""
        return self.categorical + self.numeric + self.scaled + self.multi_valued

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.fields:
            raise ValueError("name at least one field under categorical, numeric, scaled or multi_valued")
        for name, count in Counter(self.fields).items():
            if count > 1:
                raise ValueError(f'"{name}" is listed {count} times; a field has one kind')
        for key in ("label", "logged_ctr"):
            if getattr(self, key) in self.fields:
                raise ValueError(f'{key} = "{getattr(self, key)}" is also listed as a field; it is never learned from')
        for name, edges in self.edges.items():
            if name not in self.numeric:
                raise ValueError(f'edges names "{name}", which is not listed under numeric')
            if not edges or any(low >= high for low, high in pairwise(edges)):
                raise ValueError(f'the edges of "{name}" must be one or more rising numbers')
        return self


class LimitSettings(Settings):
    event_bytes: PositiveInt = 1 << 20
    request_bytes: PositiveInt = 4 << 20
    candidates: PositiveInt = 10_000
    nesting: int = Field(16, ge=1, le=200)
    fields: PositiveInt = 256


_PRESETS: dict[str, dict[str, Any]] = {
    "online": {},
    "small": {"embedding_dim": 4, "hidden": (128, 64)},
    "paper": {"norm": "batch", "optimizer": "adam", "learning_rate": 1e-3, "linear_term": False},
}


class ModelSettings(Settings):
    """The defaults are those of `online`; another preset replaces those that the user has not set."""

    preset: Literal["online", "paper", "small"] = "online"
    architecture: Architecture = "onn"
    operations: tuple[Operation, ...] = ("inner",)
    embedding_dim: int = Field(10, ge=1, le=256)
    hidden: tuple[PositiveInt, ...] = (400, 400, 400)
    norm: Literal["layer", "batch", "none"] = "layer"
    dropout: float = Field(0.0, ge=0, lt=1)
    linear_term: bool = True
    optimizer: Literal["adagrad", "adam"] = "adagrad"
    learning_rate: PositiveFloat = 3e-4
    seed: int = Field(0, ge=0, lt=2**63)

    @model_validator(mode="before")
    @classmethod
    def _lay_over_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return _PRESETS.get(str(given.get("preset")), {}) | given


class TableSettings(Settings):
    memory_mb: PositiveInt = 2048
    admit_after: int = Field(2, ge=1, le=255)


class StepSettings(Settings):
    """How a learning step runs. None of it is part of a snapshot."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    batch_size: int | None = Field(None, ge=1, le=1 << 16)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    kernels: Literal["fused", "reference"] = "fused"
    threads: PositiveInt | None = None
