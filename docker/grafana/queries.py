"""Pieces of PromQL. Metric names are given without `onnstream_`."""


def reported(gauge: str, by: str = "") -> str:
    """Every server repeats the one learner's figures, so they are averaged and never added up."""
    return f"avg{_grouping(by)}(onnstream_progressive_{gauge})"


def reported_rate(counter: str, by: str = "") -> str:
    return f"avg{_grouping(by)}(rate(onnstream_progressive_{counter}[$__rate_interval]))"


def highest(gauge: str, by: str = "") -> str:
    return f"max{_grouping(by)}(onnstream_{gauge})"


def rate(counter: str, by: str = "") -> str:
    """For what each process counts by itself."""
    return f"sum{_grouping(by)}(rate(onnstream_{counter}[$__rate_interval]))"


def quantiles(buckets: str) -> dict[str, str]:
    return {f"p{percent}": f"histogram_quantile({percent / 100}, {buckets})" for percent in (50, 90, 99)}


def _grouping(labels: str) -> str:
    return f" by ({labels}) " if labels else ""
