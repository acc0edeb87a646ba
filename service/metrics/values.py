"""The metrics of the values of `[monitor] fields`."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import Metric

from onnstream.model.state import Output
from onnstream.model.validation.metrics import Slice
from onnstream.model.validation.pricing import Pricing
from onnstream.service.metrics.families import Families

_LABELS = "field", "value"
# In the order of a value's counters. The weight of `cvr` counts parts of windows, which nobody needs.
_COUNTERS: dict[Output, tuple[tuple[str, str] | None, ...]] = {
    "ctr": (
        ("weight", "Weighted events"),
        ("predicted_clicks", "Weighted sum of the scores"),
        ("clicks", "Weighted clicks"),
    ),
    "cvr": (
        None,
        ("predicted_conversions", "Conversions expected in the parts of windows that have passed"),
        ("conversions", "Conversions that came in those parts"),
    ),
}


def value_metrics(families: Families, slices: tuple[Slice, ...], pricing: Mapping[Output, Pricing]) -> Iterator[Metric]:
    yield from _commonest(families, slices)
    for output, each in pricing.items():
        yield from _counters(families, output, each)
    if pricing:
        yield from _mispriced(families, pricing)


def _commonest(families: Families, slices: tuple[Slice, ...]) -> Iterator[Metric]:
    for name, meaning in (
        ("logloss", "Logloss"),
        ("calibration", "Predicted over observed clicks"),
        ("weight", "Weight"),
    ):
        values = {(each.field, each.value): getattr(each.sums, name) for each in slices}
        meaning = f"{meaning} of recent events, for the commonest values of the [monitor] fields."
        yield families.gauge(f"slice_{name}", meaning, values, _LABELS)


def _counters(families: Families, output: Output, pricing: Pricing) -> Iterator[Metric]:
    rows = {(field, value): counts for field, values in pricing.counters.items() for value, counts in values.items()}
    for column, counter in enumerate(_COUNTERS[output]):
        if counter:
            name, meaning = counter
            values = {labels: counts[column] for labels, counts in rows.items()}
            yield families.counter(f"value_{name}", f"{meaning}, by value of the [monitor] fields.", values, _LABELS)


def _mispriced(families: Families, pricing: Mapping[Output, Pricing]) -> Iterator[Metric]:
    counts = {output: each.count for output, each in pricing.items()}
    yield families.gauge("mispriced_values", "Monitored values that are surely mispriced.", counts, ("output",))
    shares = {(each.field, output): each.uncounted_share for output in pricing for each in pricing[output].coverage}
    meaning = "The share of recent traffic whose value of this field has no counters."
    yield families.gauge("uncounted_share", meaning, shares, ("field", "output"))

    listed = [
        ((each.field, each.value, output), rank, each)
        for output in pricing
        for rank, each in enumerate(pricing[output].mispriced, 1)
    ]
    labels, ranks = (*_LABELS, "output"), {key: rank for key, rank, _ in listed}
    yield families.gauge("mispriced_rank", "1 for the value that is most surely mispriced, and so on.", ranks, labels)
    for name, meaning in (
        ("ratio", "Predicted over observed clicks or conversions"),
        ("low", "The low end of that ratio's interval"),
        ("high", "The high end of that ratio's interval"),
        ("excess", "Predicted less observed clicks or conversions"),
        ("among", "The clicks or conversions of all values, in the span that was judged"),
    ):
        values = {key: getattr(each, name) for key, _, each in listed}
        yield families.gauge(f"mispriced_{name}", f"{meaning}, for each listed value.", values, labels)
