"""Explained scores, as the command and the route give them."""

import math
from itertools import zip_longest

import numpy as np
from pydantic import BaseModel, Field

from onnstream.model.batch import Batch, SharedBags
from onnstream.model.scorer import ModelScorer
from onnstream.model.state import Output


class Explanation(BaseModel):
    """Of `ctr`, or of `cvr` where there is no `ctr`."""

    ctr: float = Field(default_factory=float, description="The score, as /predict gives it, if the model has it.")
    cvr: float | None = Field(None, description="The same for conversions. It is null while not fit to bid on.")
    logit: float = Field(description="The log odds of the first of those two: the baseline plus all the shares.")
    baseline: float = Field(description="The logit of a row in which every field is average.")
    shares: dict[str, float] = Field(
        description="How far each field and entry of `history` moves the logit, the largest move first."
    )
    missing: list[str] = Field(description="The fields that have no value, and the entries of `history` that need one.")
    unknown: list[str] = Field(description="The fields with a value that the model does not know.")
    cvr_explanation: "Explanation | None" = Field(None, description="Beside `ctr`: that of `cvr`, or null as it is.")

    @property
    def output(self) -> Output:
        return "ctr" if "ctr" in self.model_fields_set else "cvr"


class ExplainedChange(BaseModel):
    """From one version to another. The change of the baseline and the shares add up to that of the logit."""

    logit_change: float
    baseline_change: float
    shares: dict[str, float]
    before: Explanation
    after: Explanation
    cvr_explanation: "ExplainedChange | None" = None  # beside `ctr`, where both versions give a `cvr`

    @property
    def output(self) -> Output:
        return self.after.output


def nothing_to_explain(scorer: ModelScorer) -> str | None:
    why = scorer.unfit.get(first := scorer.outputs[0])
    return why and f"there is no score to explain, since {first} is not fit to bid on: {why}"


def explanations(scorer: ModelScorer, batch: Batch, shared: SharedBags | None = None) -> list[Explanation]:
    if not len(batch):
        return []
    first, *second = (
        [] if scores is None else _explain(scorer, batch, shared, output, scores)
        for output, scores in scorer.score(batch, shared).scores.items()
    )
    for row, of_cvr in zip_longest(first, second[0]) if second else ():
        row.cvr, row.cvr_explanation = of_cvr and of_cvr.cvr, of_cvr
    return first


def _explain(
    scorer: ModelScorer, batch: Batch, shared: SharedBags | None, output: Output, scores: np.ndarray
) -> list[Explanation]:
    fields, (baseline, shares) = np.array(scorer.features.fields), scorer.shares(batch, shared, output)
    marks = zip(scorer.missing_cells(batch, shared), scorer.unknown_cells(batch, shared, output), strict=True)
    entries = scorer.features.history_entries if output == "ctr" else {}

    def with_entries(missing: list[str]) -> list[str]:
        return missing + [name for name, own in entries.items() if not set(own).isdisjoint(missing)]

    return [
        Explanation(
            **{str(output): score},
            logit=baseline + math.fsum(row),
            baseline=baseline,
            shares=largest_first(dict(zip(scorer.inputs_of(output), row, strict=True))),
            missing=with_entries(fields[is_missing].tolist()),
            unknown=fields[is_unknown].tolist(),
        )
        for score, row, (is_missing, is_unknown) in zip(scores.tolist(), shares.tolist(), marks, strict=True)
    ]


def change_between(before: Explanation, after: Explanation) -> ExplainedChange:
    """A field that only one version has counts for nothing in the other."""
    shares = {field: after.shares.get(field, 0) - before.shares.get(field, 0) for field in before.shares | after.shares}
    change = ExplainedChange(
        logit_change=after.logit - before.logit,
        baseline_change=after.baseline - before.baseline,
        shares=largest_first(shares),
        before=before,
        after=after,
    )
    if before.cvr_explanation and after.cvr_explanation:
        change.cvr_explanation = change_between(before.cvr_explanation, after.cvr_explanation)
    return change


def largest_first(shares: dict[str, float]) -> dict[str, float]:
    return dict(sorted(shares.items(), key=lambda item: -abs(item[1])))
