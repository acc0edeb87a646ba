"""Builds metric families under one prefix. A value of None is undefined, and leaves its series out."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from onnstream.stream.store.settings import MAIN

# One value, or one for each label value or tuple of them.
Values = float | None | Mapping[Any, float | None]


@dataclass(frozen=True)
class Families:
    prefix: str

    def gauge(self, name: str, meaning: str, values: Values, labels: tuple[str, ...] = ()) -> Metric:
        return _fill(GaugeMetricFamily(f"{self.prefix}_{name}", meaning, labels=labels), values)

    def counter(self, name: str, meaning: str, values: Values, labels: tuple[str, ...] = ()) -> Metric:
        return _fill(CounterMetricFamily(f"{self.prefix}_{name}", meaning, labels=labels), values)

    def histogram(self, name: str, meaning: str, counts: dict[float, int], total: float) -> Metric:
        """`counts` are cumulative, by upper bound."""
        counts = {math.inf: max(counts.values(), default=0)} | counts
        buckets = [(floatToGoString(bound), count) for bound, count in sorted(counts.items())]
        return HistogramMetricFamily(f"{self.prefix}_{name}", meaning, buckets=buckets, sum_value=total)


def of_model(name: str, families: Iterable[Metric]) -> Iterator[Metric]:
    """A named model's series get the label `name`. Those of `main` have none."""
    for family in families:
        if name != MAIN:
            family.samples = [sample._replace(labels=sample.labels | {"name": name}) for sample in family.samples]
        yield family


def _fill(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        if value is not None:
            family.add_metric((key,) if isinstance(key, str) else key, value)
    return family
