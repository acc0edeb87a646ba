"""Typed settings of the learning loop."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from onnstream.model.settings import Name, Settings

WarningKind = Literal[
    "rate_shift",
    "segment_shift",
    "field_missing",
    "field_unknown",
    "time_reversed",
    "rejected",
    "feedback_unmatched",
    "id_reused",
    "conversion_shift",
]

MOST_MONITORED_VALUES = 10_000


class SamplingSettings(Settings):
    keep_negatives: float = Field(
        1.0, gt=0, le=1, description="The share of non-clicks that the learner trains on. Every event is still scored."
    )
    upstream_negatives: float = Field(
        1.0, gt=0, le=1, description="The share of non-clicks that reached the topic or file."
    )


class GuardSettings(Settings):
    breaker: bool = Field(True, description="Whether the breaker keeps the learner away from broken click tracking.")
    max_fall: float = Field(
        6.0, ge=2, le=1000, description="The breaker trips when the odds of a click fall by this ratio."
    )
    max_rise: float = Field(
        40.0, ge=2, le=1000, description="The breaker trips when the odds of a click rise by this ratio."
    )
    expected_clicks: int = Field(
        200, ge=10, description="How many clicks the model must have expected of a change before the breaker trips."
    )
    max_normalized_entropy: float = Field(
        1.2,
        gt=0,
        description="The gate holds a snapshot back when recent logloss is over this many times a constant's.",
    )
    max_miscalibration: float = Field(
        2.0,
        gt=1,
        description="The gate holds a snapshot back when recent predicted and observed clicks differ by this ratio.",
    )
    hold_on: tuple[WarningKind, ...] = Field(
        ("rate_shift", "field_missing", "rejected", "feedback_unmatched", "id_reused", "conversion_shift"),
        description="The kinds of warning that hold the served model, until the data recovers or `accept` is run.",
    )
    max_time_reversal_seconds: float = Field(
        600.0, gt=0, description="How far event time may run backwards before `time_reversed` is raised."
    )


class TrackingSettings(Settings):
    """The share of `[conversions]` that is about the clicks that wait."""

    memory_mb: int = Field(4096, ge=1, description="MiB for the clicks that wait. Past this, they are sampled.")
    silence_seconds: float = Field(
        3600, gt=0, description="The shortest spell of event time with no conversion that can count as an outage."
    )


class MonitorSettings(Settings):
    recent_events: int = Field(
        20_000, ge=100, le=1_000_000, description="How many of the latest events the recent metrics and the gate cover."
    )
    recent_clicks: int | None = Field(
        None,
        ge=0,
        le=1_000_000,
        description="They reach back until they hold so many clicks. Unset: 500, or 0 if `recent_events` is set.",
    )
    fields: tuple[Name, ...] = Field(
        (), max_length=8, description="Names in the events whose values get counters, and are listed where mispriced."
    )
    max_values: int = Field(
        500,
        ge=1,
        le=MOST_MONITORED_VALUES,
        description="How many values of each of those do. Past this, the commonest.",
    )

    @property
    def least_clicks(self) -> int:
        if self.recent_clicks is not None:
            return self.recent_clicks
        return 0 if "recent_events" in self.model_fields_set else 500


class SimulatedFault(StrEnum):
    """What can go wrong upstream, for trying the guard and the runbook."""

    CLICKS_LOST = "clicks-lost"
    HALF_CLICKS_LOST = "half-clicks-lost"
    CLICKS_DOUBLED = "clicks-doubled"
    SITE_CLICKS_LOST = "site-clicks-lost"  # those of the largest site, which has a ninth of the traffic
    FIELD_EMPTIED = "field-emptied"
    FIELD_RESPELT = "field-respelt"
    REPLAY = "replay"  # the sender dates the events back
