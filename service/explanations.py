"""Explained scores, as the command and the route give them."""

import math
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel, Field

from model.batch import Batch, SharedBags

if TYPE_CHECKING:
    from model.scorer import Scorer

NO_CLICK_SCORE = "only `ctr` can be explained, and this model gives `cvr` alone"


class Explanation(BaseModel):
    ctr: float = Field(description="The score, as /predict gives it.")
    logit: float = Field(description="Its log odds: the baseline plus all the shares.")
    baseline: float = Field(description="The logit of a row in which every field is average.")
    shares: dict[str, float] = Field(description="How far each field moves the logit, the largest move first.")
    missing: list[str] = Field(description="The fields that have no value.")
    unknown: list[str] = Field(description="The fields with a value that the model does not know.")


class ExplainedChange(BaseModel):
    """From one version to another. The change of the baseline and the shares add up to that of the logit."""

    logit_change: float
    baseline_change: float
    shares: dict[str, float]
    before: Explanation
    after: Explanation


def explanations(scorer: "Scorer", batch: Batch, shared: SharedBags | None = None) -> list[Explanation]:
    if not len(batch):
        return []
    fields, (baseline, shares) = np.array(scorer.features.fields), scorer.shares(batch, shared)
    marks = zip(scorer.missing_cells(batch, shared), scorer.unknown_cells(batch, shared), strict=True)
    scores = scorer.score(batch, shared).ctr
    assert scores is not None
    return [
        Explanation(
            ctr=ctr,
            logit=baseline + math.fsum(row),
            baseline=baseline,
            shares=largest_first(dict(zip(scorer.features.fields, row, strict=True))),
            missing=fields[is_missing].tolist(),
            unknown=fields[is_unknown].tolist(),
        )
        for ctr, row, (is_missing, is_unknown) in zip(scores.tolist(), shares.tolist(), marks, strict=True)
    ]


def change_between(before: Explanation, after: Explanation) -> ExplainedChange:
    """A field that only one version has counts for nothing in the other."""
    shares = {field: after.shares.get(field, 0) - before.shares.get(field, 0) for field in before.shares | after.shares}
    return ExplainedChange(
        logit_change=after.logit - before.logit,
        baseline_change=after.baseline - before.baseline,
        shares=largest_first(shares),
        before=before,
        after=after,
    )


def largest_first(shares: dict[str, float]) -> dict[str, float]:
    return dict(sorted(shares.items(), key=lambda item: -abs(item[1])))
