"""One self-contained page about a run of `train`."""

import io
from collections.abc import Mapping, Sequence
from html import escape
from importlib.resources import files
from string import Template

from matplotlib.figure import Figure

from service.training import plots
from service.training.tables import LOGGED, quality_rows
from service.training.trial import Trial

_MOST_BARS = 20


def render_report(trial: Trial, title: str, summary: str) -> str:
    card, quality, holdout_from = trial.card, trial.card.quality(), trial.plan.holdout_from
    assert card.latest_events is not None
    curves = {"onnstream": card.curve} | ({LOGGED: card.logged_curve} if quality.logged_lifetime.events else {})
    importance = trial.learner.importance(card.latest_events)
    return Template((files(__package__) / "report.html").read_text(encoding="utf-8")).substitute(
        title=escape(title),
        summary=escape(summary),
        metrics=_table(quality_rows(quality, is_holdout=holdout_from is not None)),
        curves=_svg(plots.learning_curves(curves, holdout_from)),
        recent_events=f"{quality.recent.events:,.0f}",
        calibration=_svg(plots.calibration(quality.calibration_curve)),
        fields=_bars(importance.fields),
        pairs=_bars({" \N{MULTIPLICATION SIGN} ".join(pair): value for pair, value in importance.pairs.items()}),
    )


def _table(rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line(rows[0], 'th')}{''.join(line(row, 'td') for row in rows[1:])}</table>"


def _bars(values: Mapping[str, float]) -> str:
    ranked = sorted(values.items(), key=lambda item: -item[1])
    if not ranked or ranked[0][1] <= 0:
        return "<p>This model has none that matter.</p>"
    rows = (
        f'<tr><td>{escape(name)}</td><td><div style="width:{max(0, value) / ranked[0][1]:.1%}"></div></td>'
        f"<td>{value:.4f}</td></tr>"
        for name, value in ranked[:_MOST_BARS]
    )
    return f'<table class="bars">{"".join(rows)}</table>'


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
