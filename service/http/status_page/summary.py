"""The figures and the verdict that the page shows. The page needs no token, so these name no field and no ID."""

import time
from typing import Literal

from msgspec import Struct

from model.validation.metrics import CurvePoint, Sums
from service.http.model_info import ModelInfo
from stream.status import Hold, Status

# These bounds are those of the alert rules.
_STALE_SECONDS = 300
_MISCALIBRATION = 1.25
_CLICKS_TO_JUDGE = 300  # fewer leave too much to chance

_QUIET_SECONDS = 60
_EVENTS_IN_A_BIN = 100
_HOLDS: dict[Hold, str] = {
    "pin": "A pin holds the servers at one version. `onnstream snapshots unpin` lifts it.",
    "gate": "The gate is holding new snapshots back.",
    "breaker": "The breaker is open: the click rate changed abruptly, so this traffic is not being learned.",
    "warning": "A warning is holding new snapshots back.",
    "catch_up": "The learner is catching up with the model in service.",
}


class ModelSummary(Struct):
    version: int
    age_seconds: float


class LearnerSummary(Struct):
    age_seconds: float
    events: int
    events_per_second: float
    lag_messages: int | None
    logloss: float | None
    constant_logloss: float | None
    logged_logloss: float | None
    auc: float | None
    calibration: float | None
    predicted_ctr: float | None
    observed_ctr: float | None
    history: tuple[CurvePoint, ...]
    calibration_curve: list[tuple[float | None, float | None]]  # predicted, observed


class Summary(Struct):
    verdict: str
    tone: Literal["waiting", "good", "bad"]
    warnings: list[str]
    model: ModelSummary | None
    learner: LearnerSummary | None


def summarise(status: Status | None, info: ModelInfo | None) -> Summary:
    model = ModelSummary(info.version, info.age_seconds) if info else None
    learner = _learner_summary(status) if status else None
    if warnings := _warnings(status, info):
        return Summary("Needs attention", "bad", warnings, model, learner)
    if model is None:
        verdict = f"No model yet: waiting for {'the first snapshot' if learner else 'a learner to write to this store'}"
        return Summary(verdict, "waiting", [], model, learner)
    if status is None or not status.events_per_second or time.time() - status.time > _QUIET_SECONDS:
        return Summary("Serving, but not learning just now", "waiting", [], model, learner)
    return Summary("Learning and serving", "good", [], model, learner)


def _learner_summary(status: Status) -> LearnerSummary:
    quality, recent = status.quality, status.quality.recent
    bins = [each.sums for each in quality.calibration_curve if each.sums.events >= _EVENTS_IN_A_BIN]
    return LearnerSummary(
        age_seconds=max(0, time.time() - status.time),
        events=round(quality.lifetime.events),
        events_per_second=status.events_per_second,
        lag_messages=status.source.lag_messages,
        logloss=recent.logloss,
        constant_logloss=recent.constant_logloss,
        logged_logloss=quality.logged_recent.logloss,
        auc=recent.auc,
        calibration=recent.calibration,
        predicted_ctr=recent.predicted_ctr,
        observed_ctr=recent.observed_ctr,
        history=quality.history,
        calibration_curve=[(sums.predicted_ctr, sums.observed_ctr) for sums in bins],
    )


def _warnings(status: Status | None, info: ModelInfo | None) -> list[str]:
    warnings = []
    if info and info.age_seconds > _STALE_SECONDS and not info.pinned:
        warnings.append("The model in service is more than five minutes old.")
    if status is None:
        return warnings
    if time.time() - status.time > _STALE_SECONDS:
        return [*warnings, "The learner has not reported for five minutes, so the figures below are old."]
    if status.source.broker_up is False:
        warnings.append("The learner cannot reach the broker.")
    if status.source.join and status.source.join.clicks_silent:
        warnings.append("The click topic is silent.")
    return warnings + [_HOLDS[hold] for hold in status.holds] + _quality_warnings(status.quality.recent)


def _quality_warnings(recent: Sums) -> list[str]:
    clicks, predicted = recent.clicks, recent.predicted_clicks
    if max(clicks, predicted) < _CLICKS_TO_JUDGE:
        return []
    if max(clicks, predicted) > _MISCALIBRATION * min(clicks, predicted):
        return [f"The model predicted {predicted:,.0f} recent clicks, and {clicks:,.0f} came."]
    return ["The model is doing worse than a constant prediction."] if (recent.normalized_entropy or 0) > 1 else []
