"""Typed settings of the features, and the limits on input."""

from collections import Counter
from itertools import pairwise
from typing import Self

from pydantic import Field, PositiveInt, model_validator

from model.settings import Name, Settings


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
