"""What GET /model says of the model in service."""

from pydantic import BaseModel, Field

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.settings import ModelSettings


class ModelInfo(BaseModel):
    version: int = Field(description="The snapshot's version, as /predict names it.")
    created: float = Field(description="When the snapshot was written, in seconds since 1970.")
    age_seconds: float = Field(description="The time since then.")
    events: int = Field(description="Events that the model has learned in all.")
    ids: int = Field(description="IDs that have a row of their own.")
    pinned: bool = Field(description="Whether `snapshots pin` holds the servers at this version.")
    features: FeatureSettings
    model: ModelSettings
    name: str | None = Field(None, description="The model's name, where the store has several.")
    conversion_window_seconds: float | None = Field(
        None, description="Where the model gives `cvr`: how long after a click a conversion counts."
    )
    cvr_unfit_because: str | None = Field(None, description="While `cvr` is null: why it is not fit to bid on.")
