"""What `evaluate` prints: the estimates, and what can be told from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from onnstream.service.evaluation.estimators import MOST_UNTRIED, Estimates, RateInterval
from onnstream.service.evaluation.log import ChoiceLog
from onnstream.service.evaluation.policies import Policies
from onnstream.service.training.tables import aligned

Conclusion = Literal["untried", "wrong_propensities", "too_thin", "better", "worse", "unclear"]

_ENOUGH_CLICKS = 30  # effective ones, which give a rate to within about a third
_FEWEST_CLICKS = 10  # with fewer, not even a wide gap is believed
_MOST_EXCESS, _FEWEST_EVENTS = 0.1, 30  # of a mean weight over 1, and to go by
_NOTABLE = 0.01  # a share of rejected rows, or of untried choices


class Judged(NamedTuple):
    """Which model."""

    name: str | None = None
    version: int | None = None  # of the snapshot that it is, or starts from
    learns: bool = True
    is_unchecked: bool = False  # it may have learned the events
    instead_of: str = ""  # why it is not the stored one

    def __str__(self) -> str:
        stored = f"snapshot {self.version}" + f" of {self.name}" * bool(self.name)
        if not self.learns:
            return f"The model is {stored}."
        which = "a new one" if self.version is None else stored
        start = f"{self.instead_of}. So the" if self.instead_of else "The"
        return f"{start} model is {which}, which learns each event after it has chosen."


@dataclass(frozen=True)
class Findings:
    judged: Judged
    log: ChoiceLog
    policies: Policies
    skipped: int = 0  # by the breaker

    @cached_property
    def _estimates(self) -> dict[float, Estimates]:
        """By exploration."""
        return {exploration: sums.estimates() for exploration, sums in self.policies.sums.items()}

    @cached_property
    def _logged(self) -> tuple[float, RateInterval]:
        return self.policies.sums[0.0].logged()

    @property
    def is_thin(self) -> bool:
        return self._clicks_to_go_by(self._estimates[self.policies.exploration]) < _ENOUGH_CLICKS

    def _clicks_to_go_by(self, own: Estimates) -> float:
        """A policy that gets none where the logged one would have had many is well known too."""
        return max(own.effective_clicks, own.plain_events * self._logged[0])

    def _conclude(self, own: Estimates) -> tuple[Conclusion, str]:
        weight = f"The mean weight is {own.mean_weight:.2f}, and should be 1"
        if own.untried > MOST_UNTRIED or own.self_normalised is None:
            cause = "Log choices that explore, and give propensities as shares, not per cent"
            if self.policies.is_deterministic:
                cause = "Every propensity is 1, so the logged policy never explored. Log choices that do"
            return "untried", f"The log cannot tell: it never or hardly tried the model's choices. {weight}. {cause}."
        if own.excess > _MOST_EXCESS and own.effective_sample_size >= _FEWEST_EVENTS:
            cause = "Either they are too small, or events were dropped by what was chosen, as lost auctions are"
            return "wrong_propensities", f"The log cannot tell: its propensities do not fit it. {weight}. {cause}."
        low, high = min(
            filter(None, (own.self_normalised.difference_interval, own.doubly_robust.difference_interval)),
            key=lambda interval: interval.high - interval.low,
        )
        clicks, rate = self._clicks_to_go_by(own), self._logged[0]
        if clicks < (_ENOUGH_CLICKS if low <= 0 <= high else _FEWEST_CLICKS):
            count = f"it has {own.effective_clicks:.1f} effective clicks, and needs about {_ENOUGH_CLICKS}"
            return "too_thin", f"The log is too thin to tell: {count}."
        least, most = (_share(each / rate) for each in sorted((abs(low), abs(high))))
        if low > 0:
            return "better", f"Better than the logged policy, by {least} to {most} of its clicks."
        if high < 0:
            return "worse", f"Worse than the logged policy, by {least} to {most} of its clicks."
        gap = f"between {_share(-low / rate)} fewer clicks and {_share(high / rate)} more"
        return "unclear", f"The log does not tell it apart from the logged policy: it gets {gap}."

    def _notes(self) -> list[str]:
        log, own, notes = self.log, self._estimates[self.policies.exploration], []
        if (share := log.rejected.total() / (log.rejected.total() + log.events + log.already_learned)) >= _NOTABLE:
            notes.append(
                f"{_share(share)} of the rows were rejected. If that went by what was shown, it tilts the estimates."
            )
        if _NOTABLE <= own.untried <= MOST_UNTRIED:
            notes.append(
                f"The log hardly tried {_share(own.untried)} of the model's choices. The intervals allow for that."
            )
        if self.judged.is_unchecked:
            notes.append("Any events that the model has learned are included, and flatter it.")
        if log.unchecked:
            notes.append(
                "With no times to go by, only the very files that the model has read are known as learned. If it has "
                "learned these events in another way, they flatter it: set [features] time, or give --learn alone."
            )
        if self.policies.has_values:
            notes.append("Candidates differ in value, so a policy may rightly give up clicks for dearer ones.")
        if self.skipped:
            notes.append(
                f"The breaker kept {self.skipped:,} events from the learner, since their clicks looked broken."
            )
        return notes

    def as_text(self) -> str:
        log, (rate, interval) = self.log, self._logged
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in log.rejected.most_common())
        counts = (
            f"{log.events:,} events with {self.policies.sums[0.0].clicks:,} clicks, {log.rejected.total():,} rejected"
        )
        counts += f" ({reasons})." if reasons else "."
        counts += f" Passed over {log.already_learned:,} that the model has learned." * bool(log.already_learned)
        counts += f" Passed over {log.repeated:,} that an earlier file held." * bool(log.repeated)
        decimals = 2 if rate >= 0.01 else 3 if rate >= 0.001 else 4
        rates = [["", "click rate, %", "95 % interval", "less the logged", "95 % interval"]]
        rates.append(["logged", *_cells(rate, interval, f".{decimals}f"), "", ""])
        evidence, conclusions = [["", "effective sample size", "effective clicks", "mean weight"]], []
        for exploration, own in self._estimates.items():
            policy = f"exploration {exploration:g}" if exploration else "top score"
            for estimator, each in (("self-normalised", own.self_normalised), ("doubly robust", own.doubly_robust)):
                cells = ["-"] * 4
                if each:
                    cells = [*_cells(*each[:2], f".{decimals}f"), *_cells(*each[2:], f"+.{decimals}f")]
                rates.append([f"{policy}, {estimator}", *cells])
            sizes = f"{own.effective_sample_size:,.0f}", f"{own.effective_clicks:,.1f}", f"{own.mean_weight:.2f}"
            evidence.append([policy, *sizes])
            conclusions.append(f"{policy.capitalize()}: {self._conclude(own)[1]}")
        parts = [f"{counts}\n{self.judged}", aligned(rates), aligned(evidence), "\n".join(conclusions)]
        return "\n\n".join(filter(None, [*parts, "\n".join(self._notes())]))

    def as_json(self) -> dict[str, Any]:
        judged, log = self.judged, self.log
        return {
            "events": log.events,
            "clicks": self.policies.sums[0.0].clicks,
            "rejected": log.rejected.total(),
            "rejected_by_reason": dict(log.rejected),
            "already_learned": log.already_learned,
            "repeated": log.repeated,
            "model": {"name": judged.name, "version": judged.version, "learns": judged.learns},
            "logged": {"rate": self._logged[0], "interval": self._logged[1]},
            **self._policy_as_json(self.policies.exploration),
            "top_score": self._policy_as_json(0.0),
            "notes": [str(judged)] * bool(judged.instead_of) + self._notes(),
        }

    def _policy_as_json(self, exploration: float) -> dict[str, Any]:
        own = self._estimates[exploration]
        conclusion, message = self._conclude(own)
        return {
            "exploration": exploration,
            "self_normalised": own.self_normalised and own.self_normalised._asdict(),
            "doubly_robust": own.doubly_robust._asdict(),
            "effective_sample_size": own.effective_sample_size,
            "effective_clicks": own.effective_clicks,
            "mean_weight": own.mean_weight,
            "conclusion": conclusion,
            "message": message,
        }


def _share(share: float) -> str:
    return f"{100 * share:,.{0 if share >= 0.1 else 1}f} %"


def _cells(rate: Any, interval: Any, form: str) -> list[str]:
    return [f"{100 * rate:{form}}", f"{100 * interval.low:{form}} to {100 * interval.high:{form}}" if interval else "-"]
