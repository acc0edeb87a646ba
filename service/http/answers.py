"""The answers of /predict and /choose as the schema describes them. served.py makes them."""

from typing import Literal

from pydantic import BaseModel, Field

from onnstream.service.http.refusal import Problem


class Prediction(BaseModel):
    ctr: list[float] = Field(
        default_factory=list,
        description="The probability of a click for each candidate, in order. Absent if every event is a click.",
    )
    cvr: list[float] | None = Field(
        default_factory=list,
        description="With conversions: the probability that a click converts within the window. "
        "It is null while it is not fit to bid on, and /model then says why.",
    )
    spread: list[float] = Field(
        default_factory=list,
        description="The standard deviation of each `ctr`'s log odds. /predict gives it only where it is asked for.",
    )
    cvr_spread: list[float] | None = Field(default_factory=list, description="The same for `cvr`, and null when it is.")
    version: int = Field(description="The snapshot that gave all of them.")
    name: str = Field(default_factory=str, description="Its model, if the store has several or the request names it.")


class Choice(Prediction):
    choice: int = Field(description="The candidate to show, counted from 0.")
    propensities: list[float] = Field(description="The chance that each had of being the choice. They add up to 1.")


class RequestProblem(Problem):
    status: Literal[400, 413, 422, 503] = Field(description="What the request would have got alone.")


class FailedRequest(BaseModel):
    """Only in the answer to a partial batch."""

    error: RequestProblem


class Predictions(BaseModel):
    responses: list[Prediction | FailedRequest] = Field(description="One for each request, in order.")


class BatchOfChoices(BaseModel):
    responses: list[Choice | FailedRequest] = Field(description="One for each request, in order.")
