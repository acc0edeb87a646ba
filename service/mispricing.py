"""The list of mispriced values in words, for the report, the terminal and the status page."""

from msgspec import Struct

from onnstream.model.state import Output
from onnstream.model.validation.pricing import Coverage, Mispricing, Pricing
from onnstream.stream.settings import MOST_MONITORED_VALUES

_OUTCOMES: dict[Output, str] = {"ctr": "clicks", "cvr": "conversions"}
_WORTH_SAYING = 0.005  # as a share of the traffic that has no counters


class PricingTable(Struct):
    output: Output
    verdict: str
    headings: list[str]
    rows: list[list[str]]
    limits: list[str]  # what the list cannot show


def pricing_table(output: Output, pricing: Pricing) -> PricingTable:
    outcomes = _OUTCOMES[output]
    return PricingTable(
        output,
        _verdict(pricing, outcomes),
        ["value", "predicted / observed", "at stake", "predicted", "observed", "span judged"],
        [_row(each, outcomes) for each in pricing.mispriced],
        [limit for each in pricing.coverage for limit in _limits(each, len(pricing.counters[each.field]), outcomes)],
    )


def _verdict(pricing: Pricing, outcomes: str) -> str:
    values, found = sum(each.values for each in pricing.coverage), pricing.count
    if not values:
        return f"No value's {outcomes} have been counted yet."
    *others, last = (each.field for each in pricing.coverage)
    fields = f"{', '.join(others)} and {last}" if others else last
    judged = f"{values:,} {'value' if values == 1 else 'values'} of {fields}"
    if not found:
        return f"Of {judged}, none surely gets more or fewer {outcomes} than predicted."
    order = f" These are the surest {len(pricing.mispriced)}." if pricing.unlisted else " The surest is first."
    verb = "gets" if found == 1 else "get"
    return f"Of {judged}, {found:,} surely {verb} more or fewer {outcomes} than predicted.{order * (found > 1)}"


def _row(each: Mispricing, outcomes: str) -> list[str]:
    interval = f"at least {_ratio(each.low)}" if each.high is None else f"{_ratio(each.low)} to {_ratio(each.high)}"
    return [
        f"{each.field} = {_printable(each.value) or '(empty)'}",
        f"{'none came' if each.ratio is None else _ratio(each.ratio)} ({interval})",
        f"{'overbid' if each.excess > 0 else 'underbid'} by {_count(abs(each.excess))} {outcomes}",
        *map(_count, (each.predicted, each.observed)),
        f"{_count(each.among)} {outcomes} in all",
    ]


def _limits(coverage: Coverage, counted: int, outcomes: str) -> list[str]:
    limits = []
    if coverage.too_small:
        share = "all" if coverage.too_small == coverage.values else f"{coverage.too_small:,} of"
        limits.append(
            f"In {coverage.field}, {share} {coverage.values:,} values have too few {outcomes} to judge: "
            "one could get half of what was predicted, and not be listed."
        )
    if coverage.uncounted_share >= _WORTH_SAYING:
        limits.append(
            f"In {coverage.field}, {coverage.uncounted_share:.0%} of the traffic has values that are not counted, "
            f"or no longer.{' Raise [monitor] max_values to count more.' * (counted < MOST_MONITORED_VALUES)}"
        )
    return limits


def _printable(value: str) -> str:
    """A value is from the events, and must not steer a terminal."""
    return value if value.isprintable() else repr(value)


def _ratio(ratio: float) -> str:
    return f"{ratio:.2g}" if ratio < 0.1 else f"{ratio:.2f}" if ratio < 10 else f"{ratio:,.0f}"


def _count(count: float) -> str:
    return f"{count:,.0f}" if count >= 10 else f"{count:.2g}"
