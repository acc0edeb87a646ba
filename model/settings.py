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
    label: Name = Field(description="The outcome to predict: 1/0, 1/-1, true/false or yes/no.")
    categorical: tuple[Name, ...] = Field((), description="IDs and codes. A dotted name is a flat key or a JSON path.")
    numeric: tuple[Name, ...] = Field((), description="Amounts, bucketed as floor(2 ln x).")
    scaled: tuple[Name, ...] = Field((), description="Numbers: one embedding times the value.")
    multi_valued: tuple[Name, ...] = Field((), description="Lists of categories (a|b in a CSV), averaged.")
    edges: dict[str, tuple[float, ...]] = Field({}, description="Bucket edges of your own, by numeric field.")
    time: Name | None = Field(None, description="The event's time. Without it, the Kafka timestamp is used.")
    weight: Name | None = Field(None, description="How many events of the real traffic each event stands for.")
    logged_ctr: Name | None = Field(None, description="The score that was served: measured, never learned from.")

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
    event_bytes: PositiveInt = Field(1 << 20, description="The largest Kafka message or file row.")
    request_bytes: PositiveInt = Field(4 << 20, description="The largest body of a request.")
    candidates: PositiveInt = Field(10_000, description="The most candidates in a request.")
    nesting: int = Field(16, ge=1, le=200, description="The most levels of JSON in an event or a request.")
    fields: PositiveInt = Field(256, description="The most fields in a model.")


_PRESETS: dict[str, dict[str, Any]] = {
    "online": {},
    "small": {"embedding_dim": 4, "hidden": (128, 64)},
    "paper": {
        "norm": "batch",
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "linear_term": False,
        "product_term": False,
        "bias_drift": 0.0,
    },
}
Dim = Annotated[int, Field(ge=1, le=256)]


class ModelSettings(Settings):
    """The defaults are those of `online`; another preset replaces those that the user has not set."""

    preset: Literal["online", "paper", "small"] = Field("online", description="Sets the keys that you leave out.")
    architecture: Architecture = Field("onn", description="Which model to learn.")
    operations: tuple[Operation, ...] = Field(("inner",), description="What onn and pnn do with each pair of fields.")
    embedding_dim: Dim = Field(10, description="The size of an embedding.")
    field_dims: dict[str, Dim] = Field(
        {}, description="Sizes by field, for onn, ffm and dnn. A pair takes the smaller."
    )
    pair_dims: tuple[tuple[Name, Name, Dim], ...] = Field(
        (), description='Sizes by pair, for onn and ffm, as [["user", "ad", 16]].'
    )
    hidden: tuple[PositiveInt, ...] = Field((400, 400, 400), min_length=1, description="The hidden layers' sizes.")
    norm: Literal["none", "batch"] = Field("none", description="How the layers' inputs are normalised.")
    dropout: float = Field(0.0, ge=0, lt=1, description="The share of hidden units dropped in training.")
    linear_term: bool = Field(True, description="Adds a weight for each ID to the logit.")
    product_term: bool = Field(True, description="For onn and pnn: adds the sum of the products to the logit.")
    bias_drift: float = Field(0.003, ge=0, le=1, description="How far the bias moves for each unexpected click.")
    optimizer: Literal["adagrad", "adam"] = Field("adagrad", description="The embeddings' optimizer. Layers use Adam.")
    learning_rate: PositiveFloat = Field(3e-4, description="Adam's rate.")
    embedding_rate: PositiveFloat = Field(0.03, description="Adagrad's rate for the embeddings.")
    linear_rate: PositiveFloat = Field(1.0, description="Adagrad's rate for the linear term, shared among the fields.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the first weights, dropout and sampling.")

    @model_validator(mode="before")
    @classmethod
    def _lay_over_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return _PRESETS.get(str(given.get("preset")), {}) | given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.operations not in (("inner",), ("outer",), ("subnetwork",), ("inner", "outer"), ("outer", "inner")):
            raise ValueError('operations is ["inner"], ["outer"], ["subnetwork"] or ["inner", "outer"]')
        for key, is_set, architectures in (
            ("operations", self.operations != ("inner",), ("onn", "pnn")),
            ("field_dims", self.field_dims, ("onn", "ffm", "dnn")),
            ("pair_dims", self.pair_dims, ("onn", "ffm")),
        ):
            if is_set and self.architecture not in architectures:
                raise ValueError(f"{key} applies to {', '.join(architectures)}, and not to {self.architecture}")
        return self


class TableSettings(Settings):
    memory_mb: PositiveInt = Field(2048, description="MiB for the embeddings and their optimizer state.")
    admit_after: int = Field(2, ge=1, le=255, description="The sighting at which an ID gets a row of its own.")


class StepSettings(Settings):
    """How a learning step runs. None of it is part of a snapshot."""

    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes a GPU where there is one.")
    batch_size: int | None = Field(
        None, ge=1, le=1 << 16, description="Events in a step. Unset, it grows with the model's age to 256."
    )
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="Of the hidden layers. auto takes bfloat16 where the hardware has it."
    )
    kernels: Literal["fused", "reference"] = Field("fused", description="reference is plain torch, for checking.")
    threads: PositiveInt | None = Field(None, description="Unset, it follows the container's CPU limit, up to 8.")
