"""Typed settings of the model, the ID table and the learning step."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

Name = Annotated[str, Field(min_length=1)]
Architecture = Literal["onn", "fm", "ffm", "dnn", "pnn", "deepfm", "ipnn", "opnn", "linear"]
Operation = Literal["inner", "outer", "subnetwork"]


class Settings(BaseModel):
    """One section of the configuration file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


_ONLINE = {
    "embedding_dim": 10,
    "hidden": (400, 400, 400),
    "bias_drift": 0.003,
    "learning_rate": 3e-4,
    "embedding_rate": 0.03,
    "linear_rate": 1.0,
    "adaptation": 0.0,
    "embedding_damping": 0.01,
    "linear_damping": 0.5,
    "fields_power": 0.0,
    "product_share": 0.5,
    "inherit_embeddings": True,
}
_PRESETS: dict[str, dict[str, Any]] = {
    "online": _ONLINE,
    "small": _ONLINE | {"embedding_dim": 4, "hidden": (128, 64)},
    "paper": _ONLINE
    | {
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
    """The defaults are those of `stream`; another preset replaces those that the user has not set."""

    preset: Literal["stream", "online", "paper", "small"] = Field(
        "stream", description="Sets the keys that you leave out."
    )
    architecture: Architecture = Field("onn", description="Which model to learn.")
    operations: tuple[Operation, ...] = Field(("inner",), description="What onn and pnn do with each pair of fields.")
    embedding_dim: Dim = Field(4, description="The size of an embedding.")
    field_dims: dict[str, Dim] = Field(
        {}, description="Sizes by field, for onn, ffm and dnn. A pair takes the smaller."
    )
    pair_dims: tuple[tuple[Name, Name, Dim], ...] = Field(
        (), description='Sizes by pair, for onn and ffm, as [["user", "ad", 16]].'
    )
    hidden: tuple[PositiveInt, ...] = Field((64, 32), min_length=1, description="The hidden layers' sizes.")
    norm: Literal["none", "batch"] = Field("none", description="How the layers' inputs are normalised.")
    dropout: float = Field(0.0, ge=0, lt=1, description="The share of hidden units dropped in training.")
    linear_term: bool = Field(True, description="Adds a weight for each ID to the logit.")
    product_term: bool = Field(True, description="For onn and pnn: adds the sum of the products to the logit.")
    product_share: float = Field(
        0.25, gt=0, le=1, description="The weight of that sum in a new model, at most 200 over the number of pairs."
    )
    bias_drift: float = Field(0.003, ge=0, le=1, description="How far the bias moves for each unexpected click.")
    optimizer: Literal["adagrad", "adam"] = Field("adagrad", description="The embeddings' optimizer. Layers use Adam.")
    learning_rate: PositiveFloat = Field(2.5e-3, description="Adam's rate.")
    embedding_rate: PositiveFloat = Field(0.065, description="Adagrad's rate for the embeddings, with 20 fields.")
    fields_power: float = Field(
        1.4,
        ge=0,
        le=2,
        description="That rate and its damping are multiplied by (20 / fields, at most 2) to this power.",
    )
    linear_rate: PositiveFloat = Field(0.5, description="Adagrad's rate for the linear term, shared among the fields.")
    embedding_damping: PositiveFloat = Field(
        0.04, description="Added to the root of Adagrad's sum, so that a faint first gradient takes no full step."
    )
    linear_damping: PositiveFloat = Field(0.2, description="The same for the linear term.")
    adaptation: float = Field(
        0.4, ge=0, le=2, description="How fast each ID's Adagrad rates follow a drift in its errors. 0 is not at all."
    )
    newcomer_variance: float = Field(
        0.35, ge=0, le=2, description="The prior by which a new ID's linear weight takes quick steps. 0 takes none."
    )
    inherit_embeddings: bool = Field(
        False, description="Whether a new row starts with the shared row's embeddings, or with its linear weight alone."
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the first weights and dropout, but not `[sampling]`.")

    @model_validator(mode="wrap")
    @classmethod
    def _lay_over_preset(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        settings = validate(_PRESETS.get(str(given.get("preset")), {}) | given)
        settings.model_fields_set.intersection_update(given)  # a stored model keeps what the user has not set
        return settings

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
    history_mb: PositiveInt = Field(1024, description="MiB for the counts of `[features] history`.")
    served_rows: Literal["float16", "float32"] = Field(
        "float16", description="How snapshots hold the rows for servers. The learner always works in float32."
    )
    admit_after: int = Field(2, ge=1, le=255, description="The sighting at which an ID gets a row of its own.")


class StepSettings(Settings):
    """How a learning step runs. None of it is part of a snapshot."""

    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes a GPU where there is one.")
    batch_size: int | None = Field(
        None, ge=1, le=1 << 16, description="Events in a step. Unset, it grows with the model's age."
    )
    max_batch_size: int | None = Field(
        None,
        ge=1,
        le=1 << 16,
        description="How far it grows. Unset: 256, but with the preset `stream` on a GPU or on several ranks 8,192.",
    )
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="Of the hidden layers. auto takes bfloat16 where the hardware has it and it pays."
    )
    kernels: Literal["fused", "reference"] = Field("fused", description="reference is plain torch, for checking.")
    threads: PositiveInt | None = Field(
        None,
        description="Unset, it follows the container's CPU limit, up to 8. The default model uses two on a CPU.",
    )


class ConversionModelSettings(Settings):
    window_seconds: float = Field(604_800, gt=0, le=1e8, description="How long after a click a conversion counts.")
    table_mb: PositiveInt = Field(256, description="MiB for the conversion model's own rows, at 140 bytes an ID.")
