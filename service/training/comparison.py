"""Several models on the same rows, ranked by logloss."""

import logging
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnstream.model.errors import Failure
from onnstream.model.settings import ModelSettings
from onnstream.model.validation.metrics import Metrics
from onnstream.model.validation.stretches import Interval
from onnstream.service.training.curve import Curve
from onnstream.service.training.outcome import conversions_as_json
from onnstream.service.training.plan import RunPlan
from onnstream.service.training.scorecard import headline
from onnstream.service.training.tables import LOGGED, METRIC_HEADINGS, metric_cells
from onnstream.service.training.trial import Trial
from onnstream.service.training.variants import Variant

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    name: str
    metrics: Metrics
    curve: Curve
    measured: Curve
    settings: ModelSettings | None = None  # this and the rest are unknown for the logged score
    events_per_second: float | None = None
    size_bytes: int | None = None
    conversions: dict[str, Any] | None = None

    @property
    def logloss(self) -> float:
        return math.inf if self.metrics.logloss is None else self.metrics.logloss


class Comparison:
    """Runs the models one after another, so that each has the whole machine and only one is in memory."""

    def __init__(self, plan: RunPlan, variants: Sequence[Variant], stopping: threading.Event) -> None:
        self._entries: dict[str, Entry] = {}
        self._base, self._variants = plan.config, {variant.name: variant for variant in variants}
        self._tries_guards = any(variant.config.guard != plan.config.guard for variant in variants)
        for number, variant in enumerate(variants, 1):
            self._run(plan, variant, f"{variant.name} ({number} of {len(variants)})", stopping)
            if stopping.is_set():
                log.warning("stopped; only the models that had finished are shown")
                break
        if not self._entries:
            raise Failure("stopped before any model had finished")
        # A logged score that some events lack is measured on other rows, and cannot be ranked.
        self.entries = sorted(self._entries.values(), key=lambda entry: (-entry.metrics.events, entry.logloss))
        self.best = self.entries[0]

    def _run(self, plan: RunPlan, variant: Variant, title: str, stopping: threading.Event) -> None:
        # With the breaker, each model would skip rows of its own.
        trial = Trial(replace(plan, config=variant.config), breaker=self._tries_guards)
        trial.run(title, stopping)
        if stopping.is_set():
            return
        card, quality, self.rejected = trial.card, trial.card.quality(), trial.rejected
        if not quality.lifetime.events:
            raise Failure(
                "no click's window closes within these rows. Give more, or a shorter [conversions] window_seconds"
            )
        log.info("%s: logloss %.5f", title, quality.lifetime.logloss)
        costs = (
            trial.events_per_second,
            trial.learner.size_bytes,
            conversions_as_json(trial) if trial.conversions else None,
        )
        self._entries[variant.name] = Entry(
            variant.name, quality.lifetime, card.curve, card.measured, variant.config.model, *costs
        )
        if quality.logged_lifetime.events:
            name = plan.peer.name if plan.peer else LOGGED
            self._entries[LOGGED] = Entry(name, quality.logged_lifetime, card.logged_curve, card.logged_measured)

    def _interval(self, entry: Entry) -> Interval | None:
        return None if entry is self.best else entry.measured.excess_over(self.best.measured)

    def _verdict(self, entry: Entry) -> str:
        if entry is self.best:
            return "best"
        if entry.metrics.events != self.best.metrics.events:
            return f"on {entry.metrics.events:,.0f} of the events"
        if (interval := self._interval(entry)) is None:
            return "too few events"
        return f"{interval.low:+.5f} to {interval.high:+.5f}, {'worse' if interval.low > 0 else 'a tie'}"

    def lines_to_paste(self) -> str:
        best = next(entry for entry in self.entries if entry.name in self._variants)
        return self._variants[best.name].lines_to_paste(self._base)

    def rows(self) -> list[list[str]]:
        has_both = bool(self._base.conversions and self._base.features.label)
        return [
            [
                "model",
                *METRIC_HEADINGS,
                *["logloss of cvr"] * has_both,
                "events/s",
                "MB",
                "logloss over the best (95 %)",
            ],
            *(
                [
                    entry.name,
                    *metric_cells(entry.metrics),
                    *["-" if (loss := (entry.conversions or {}).get("logloss")) is None else f"{loss:.5f}"] * has_both,
                    "-" if entry.events_per_second is None else f"{entry.events_per_second:,.0f}",
                    "-" if entry.size_bytes is None else f"{entry.size_bytes / 2**20:,.2f}",
                    self._verdict(entry),
                ]
                for entry in self.entries
            ),
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "events": self.best.curve.events,
            "rejected": self.rejected,
            "best": self.best.name,
            "lines_to_paste": self.lines_to_paste(),
            "models": [self._entry_as_json(entry) for entry in self.entries],
        }

    def _entry_as_json(self, entry: Entry) -> dict[str, Any]:
        course = entry.curve.losses()
        events, logloss = course.ends, course.logloss
        return {
            "name": entry.name,
            "measured_events": round(entry.metrics.events),
            **headline(entry.metrics),
            "events_per_second": entry.events_per_second,
            "size_bytes": entry.size_bytes,
            "logloss_over_best": self._interval(entry),
            "settings": entry.settings and entry.settings.model_dump(mode="json"),
            "curve": {"events": events.tolist(), "logloss": [None if math.isnan(x) else x for x in logloss.tolist()]},
        } | ({"conversions": entry.conversions} if entry.conversions else {})
