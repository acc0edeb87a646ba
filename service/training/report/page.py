"""One self-contained page about a run of `train`."""

from collections.abc import Sequence
from html import escape
from importlib.resources import files
from string import Template

from onnstream.service.training import outcome
from onnstream.service.training.report import (
    checks,
    clicks,
    conversions,
    empty_values,
    fields,
    markup,
    mispricing,
    notices,
)
from onnstream.service.training.report.run import FinishedRun
from onnstream.service.training.trial import Trial


def render_report(
    trial: Trial, title: str, option: str, logged: Sequence[str] = (), cut: Exception | None = None
) -> str:
    """Of a trial with a chronicle. `option` names its model in a command, and `logged` are warnings to repeat."""
    run = FinishedRun(trial)
    changes = notices.changes_of(run)
    of_clicks = notices.marks_of(changes, "ctr")
    return _page(
        title,
        markup.paragraph(f"{outcome.summary(trial)} Each event was scored before its label was seen."),
        notices.render(run, changes, list(notices.about_the_run(run, option, logged, cut))),
        mispricing.render_pointer(run),
        checks.render_pointer(run),
        clicks.render(run, of_clicks),
        conversions.render(run, notices.marks_of(changes, "cvr") + ([] if trial.has_clicks else of_clicks)),
        mispricing.render(run),
        empty_values.render(run, of_clicks),
        fields.render(run),
        checks.render(run),
    )


def render_failure(title: str, cut: Exception | None) -> str:
    return _page(title, notices.render_alone(f"{cut}. Nothing was learned or saved."))


def _page(title: str, *sections: str) -> str:
    page, style = ((files(__package__) / name).read_text(encoding="utf-8") for name in ("page.html", "page.css"))
    return Template(page).substitute(title=escape(title), style=style, sections="\n".join(sections))
