"""Results as rows of text, for the terminal and the report."""

from collections.abc import Sequence

from model.validation.metrics import Metrics, Quality
from service.training.scorecard import headline

METRIC_HEADINGS = ("logloss", "AUC", "Pearson's R", "RMSE", "calibration")
LOGGED = "logged_ctr"


def metric_cells(metrics: Metrics) -> list[str]:
    decimals = (5, 4, 4, 4, 3)
    values = headline(metrics).values()
    return ["-" if value is None else f"{value:.{places}f}" for value, places in zip(values, decimals, strict=True)]


def quality_rows(quality: Quality, *, is_holdout: bool) -> list[list[str]]:
    """A row of headings, then our model and any logged score: over all that was measured, and over its end."""
    scope = "holdout" if is_holdout else "all"
    rows = [(f"onnstream, {scope}", quality.lifetime), (f"{LOGGED}, {scope}", quality.logged_lifetime)]
    if not is_holdout and quality.recent.events < quality.lifetime.events:
        rows += [("onnstream, latest", quality.recent), (f"{LOGGED}, latest", quality.logged_recent)]
    return [
        ["", "events", *METRIC_HEADINGS, "logloss of a constant"],
        *(
            [name, f"{metrics.events:,.0f}", *metric_cells(metrics), f"{metrics.constant_logloss:.5f}"]
            for name, metrics in rows
            if metrics.events
        ),
    ]


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table, which also reads well as it is."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(
        "| " + " | ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) + " |"
        for row in (rows[0], rule, *rows[1:])
    )
