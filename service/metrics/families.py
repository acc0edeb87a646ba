"""Builds metric families under one prefix. A value of None is undefined, and leaves its series out."""

from collections.abc import Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

# One value, or one for each label value or tuple of them.
Values = float | None | Mapping[str, float | None] | Mapping[tuple[str, str], float | None]


@dataclass(frozen=True)
class Families:
    prefix: str

    def gauge(self, name: str, meaning: str, values: Values, labels: tuple[str, ...] = ()) -> Metric:
        return _fill(GaugeMetricFamily(f"{self.prefix}_{name}", meaning, labels=labels), values)

    def counter(self, name: str, meaning: str, values: Values, labels: tuple[str, ...] = ()) -> Metric:
        return _fill(CounterMetricFamily(f"{self.prefix}_{name}", meaning, labels=labels), values)


def _fill(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        if value is not None:
            family.add_metric((key,) if isinstance(key, str) else key, value)
    return family
