"""Results as rows of text, for the terminal and the report."""

from collections.abc import Sequence

import numpy as np

from onnstream.model.validation.metrics import Metrics, Quality
from onnstream.service.training.scorecard import headline
from onnstream.stream.status import ConversionStatus, ConversionTotals, Status

METRIC_HEADINGS = ("logloss", "AUC", "Pearson's R", "RMSE", "calibration")
OURS, LOGGED = "onnstream", "logged_ctr"


def metric_cells(metrics: Metrics) -> list[str]:
    decimals = (5, 4, 4, 4, 3)
    values = headline(metrics).values()
    return ["-" if value is None else f"{value:.{places}f}" for value, places in zip(values, decimals, strict=True)]


def measured(quality: Quality, *, is_holdout: bool) -> dict[str, dict[str, Metrics]]:
    """By scope, which is all that was measured and then its end: our model, and any logged score."""
    scopes = {"holdout" if is_holdout else "all": (quality.lifetime, quality.logged_lifetime)}
    if not is_holdout and quality.recent.events < quality.lifetime.events:
        scopes["latest"] = (quality.recent, quality.logged_recent)
    return {
        scope: {name: metrics for name, metrics in zip((OURS, LOGGED), pair, strict=True) if metrics.events}
        for scope, pair in scopes.items()
    }


def quality_rows(quality: Quality, *, is_holdout: bool) -> list[list[str]]:
    """A row of headings, and then one for each scope and score."""
    return [
        ["", "events", *METRIC_HEADINGS, "logloss of a constant"],
        *(
            [f"{name}, {scope}", f"{metrics.events:,.0f}", *metric_cells(metrics), f"{metrics.constant_logloss:.5f}"]
            for scope, scores in measured(quality, is_holdout=is_holdout).items()
            for name, metrics in scores.items()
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


def conversion_lines(status: ConversionStatus, totals: ConversionTotals) -> list[str]:
    counts = ", ".join(f"{count:,} {outcome.replace('_', ' ')}" for outcome, count in totals.outcomes.items() if count)
    lines = [f"Conversions within {spell_duration(status.window_seconds)}: {counts or 'none'}."]
    if status.calibration_so_far is not None:
        lines.append(f"Predicted over observed conversions so far: {status.calibration_so_far:.2f}.")
    if status.sampled_share < 1:
        lines.append(
            f"Only {status.sampled_share:.1%} of the clicks were kept, to stay within [conversions] memory_mb."
        )
    waits = "wait while cvr is held, or may still convert" if status.held_by else "may still convert"
    lines.append(f"{status.waiting_clicks:,} clicks {waits}, so the figures of cvr leave them out.")
    return lines


def cvr_notices(status: ConversionStatus) -> list[str]:
    notices = []
    if status.unfit_because:
        notices.append(f"cvr is not fit to bid on, and is served as null: {status.unfit_because}.")
    if status.held_by:
        notices.append(f"cvr is held by {' and '.join(status.held_by)}, so it has learned nothing since the change.")
    return notices


def causes_of_cvr_hold(status: Status) -> str:
    """Empty where there is none."""
    kinds = status.conversions.held_by if status.conversions else ()
    holding = (each for each in status.warnings if each.output == "cvr" and each.kind in kinds)
    return " ".join(f"{warning.kind}: {warning.message}." for warning in holding)


def delay_rows(status: ConversionStatus) -> list[list[str]]:
    shares = dict(status.shares_by_delay)
    return [
        ["within", "clicks that convert", "share of the conversions"],
        *(
            [spell_duration(delay), f"{rate:.3%}", f"{shares[delay]:.0%}" if shares else "not known yet"]
            for delay, rate in status.rates_by_delay
        ),
    ]


def delay_note(status: ConversionStatus, matured: Metrics) -> str:
    text = (
        "The rates by delay follow the latest few thousand conversions that were learned, "
        "and count a click for as much of its window as has passed."
    )
    if not status.shares_by_delay or matured.observed_ctr is None:
        return text
    return (
        f"{text} So their {spell_rate(status.rates_by_delay[-1][1])} can differ from the overall "
        f"{spell_rate(matured.observed_ctr)}, which is of all the clicks whose window has closed, however old."
    )


def spell_rate(rate: float) -> str:
    return f"{np.format_float_positional(100 * rate, 3, fractional=False, trim='-')}%"


def spell_duration(seconds: float) -> str:
    units = ((86400, "days"), (3600, "hours"), (60, "minutes"))
    size, unit = next(((size, unit) for size, unit in units if seconds >= 2 * size), (1, "seconds"))
    return f"{seconds / size:.3g} {unit}"
