"""The model's parts."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnstream.model.conversions import weights
from onnstream.model.snapshot.definition import read_definition
from onnstream.model.state import CVR, CVR_LEARNER, LEVEL_OFFSET, Arrays, ModelSnapshot
from onnstream.model.table import evidence
from onnstream.model.table.priors import priors_of

_OF_CONVERSIONS = "conversion:"  # format 2 has that model's arrays among the click model's
_FIRST_CLICK_SHARE = 40.0, 10.0  # events and clicks, as a new model has them
_ID_BYTES = 116  # by which `table_mb` was divided
_ALL_PRIORS, _USUAL_IDS = 1.5, 20
_USUAL_INFORMATION, _USUAL_SETTLED = 30.0, 0.7
_SERVED_EVIDENCE = np.array([_USUAL_INFORMATION, 0, 0], np.float32)


def upgrade_model(old: ModelSnapshot) -> ModelSnapshot:
    """It had no verdict on `cvr`, so that is served unless it has learned nothing at all."""
    has_cvr = "conversions" in old.definition
    is_untaught = has_cvr and not _of_conversions(old.parts["dense"])["common"][1].any()
    parts = _UpgradedParts(old.parts, has_cvr, old.definition)
    return ModelSnapshot(old.definition, parts, {"cvr": "it has learned no conversions"} if is_untaught else {})


class _UpgradedParts(Mapping[str, Arrays]):
    """A part is opened only when it is asked for, and shares the stored one's tables, which may be of gigabytes."""

    def __init__(self, old: Mapping[str, Arrays], has_cvr: bool, definition: dict[str, Any]) -> None:
        self._old, self._definition, self._fields = old, definition, len(definition["layout"]["row"])
        self._names = [*old, *[CVR] * has_cvr, *[CVR_LEARNER] * (has_cvr and "learner" in old)]

    def __getitem__(self, part: str) -> Arrays:
        old = self._old
        if part not in self:
            raise KeyError(part)
        if part == "dense":
            dense = {LEVEL_OFFSET: np.zeros(1, np.float32)} | _usual_priors(self._fields) | old["dense"]
            return dense if "average_rows" in dense else dense | {"average_rows": old["rows"]["shared"]}
        if part.partition("-")[0] == "rows":
            return {"evidence": np.broadcast_to(_SERVED_EVIDENCE, (len(old[part]["keys"]), 3))} | old[part]
        if part.partition("-")[0] == "learner":
            own = {"click_share": np.array(_FIRST_CLICK_SHARE), "evidence": _evidence(old[part], self._definition)}
            own["field_evidence"] = _field_evidence(old["learner"], self._fields)
            return own | _never_waited(old[part]) | old[part]
        if part == CVR:
            return _of_conversions(old["rows"]) | _served_state(_of_conversions(old["dense"]), self._fields)
        if part == CVR_LEARNER:
            return _filter_state(_of_conversions(old["dense"]), _of_conversions(old["learner"]), self._fields)
        return old[part]

    def __contains__(self, part: object) -> bool:
        return part in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _never_waited(learner: Arrays) -> Arrays:
    return {"first_seen": np.zeros(len(learner["sightings"]), np.uint32)}


def _usual_priors(fields: int) -> Arrays:
    """Served rows have no evidence, and are not copied to gain any. So all count alike, and none as long unseen."""
    return priors_of(np.zeros((fields, evidence.FIELD_WIDTH)), rarity=0, events=0).arrays()


def _evidence(learner: Arrays, definition: dict[str, Any]) -> np.ndarray:
    """Adagrad's sum for a linear weight is a rough count. No stored ID is a newcomer, so none takes a quick step."""
    layout, fields = read_definition(definition)[1], len(definition["layout"]["row"])
    known = np.zeros((len(learner["last_seen"]), evidence.WIDTH), np.float32)
    has_sums = layout.has_linear and layout.settings.optimizer == "adagrad"
    sums = learner["optimizer"][:, layout.vectors] if has_sums else _USUAL_INFORMATION
    known[:, evidence.INFORMATION] = np.nan_to_num(sums).clip(max=evidence.MEMORY)
    known[:, evidence.STRETCH] = learner["last_seen"]  # as if each had been there from the start
    known[:fields] = 0  # the shared rows have none
    return known


def _field_evidence(learner: Arrays, fields: int) -> np.ndarray:
    """The bias's precision is the least that the model has seen. The rest is learned within a few hundred clicks."""
    known = np.zeros((fields, evidence.FIELD_WIDTH), np.float32)
    known[:, evidence.TOTAL], known[:, evidence.SETTLED] = learner["level_precision"], _USUAL_SETTLED
    return known


def _of_conversions(part: Arrays) -> Arrays:
    return {name.removeprefix(_OF_CONVERSIONS): part[name] for name in part if name.startswith(_OF_CONVERSIONS)}


def _served_state(dense: Arrays, fields: int) -> Arrays:
    """Its served rows have no evidence, and are not copied to gain any. So each counts as a usual ID of its field."""
    return {
        "common": _common(dense),
        "priors": np.full(fields, min(_ALL_PRIORS / fields, weights.FIRST_PRIOR), np.float32),
        "counts": np.array([0, _closed_windows(dense)]),
        "assumed_evidence": np.array([1 + dense["common"][1, weights.BIAS] / _USUAL_IDS]),
    }


def _closed_windows(dense: Arrays) -> int:
    """Reckoned from the conversions, once the last span has been taught at all."""
    sums = np.nan_to_num(dense["common"][1], posinf=0)
    return int(sums[weights.BIAS] / weights.FIRST_CVR) if sums[-1] else 0


def _common(dense: Arrays) -> np.ndarray:
    """Adagrad kept each weight's sum of squared slopes. That is about its information, and its conversions too."""
    (means, sums), covariance = dense["common"], weights.first_common()[1:]
    return np.vstack([means, np.linalg.inv(np.linalg.inv(covariance) + np.diag(sums.clip(max=weights.MEMORY)))])


def _filter_state(dense: Arrays, learner: Arrays, fields: int) -> Arrays:
    table, level = np.zeros((len(learner["rest"]), weights.WIDTH), np.float32), np.zeros(weights.WIDTH)
    table[:, [weights.SPEED, weights.FACTOR_SUM]] = learner["rest"][:, :2]
    counted = [weights.ON_LINEAR, weights.ON_SPEED, weights.EVIDENCE]
    table[:, counted] = learner["rest"][:, [2, 3, 2]].clip(max=weights.MEMORY)
    table[:, weights.LESSONS] = table[:, weights.EVIDENCE] * weights.SPANS / weights.FIRST_CVR
    table[:, [weights.EXPECTED_LINEAR, weights.EXPECTED_SPEED]] = table[:, [weights.ON_LINEAR, weights.ON_SPEED]]
    table[:, weights.STRETCH] = learner["last_seen"][1:]  # as if each had been there from the start
    of_bias = min(dense["common"][1, weights.BIAS], weights.MEMORY)
    level[counted] = np.maximum(table[:, counted].sum(axis=0) / fields, of_bias)
    own = {"level": level, "field_squares": np.zeros(fields), "usual_importance": np.zeros(2)}
    own |= {"fields": np.full(len(table), weights.NO_FIELD, np.int32), "id_bytes": np.array([_ID_BYTES])}
    own["counts"] = np.array([learner["lessons"][0], _closed_windows(dense)])
    return learner | own | _never_waited(learner) | {"rest": table[:, weights.SCORING_WIDTH :]}
