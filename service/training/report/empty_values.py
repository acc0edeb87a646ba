"""The section about how often each field has no value."""

from collections.abc import Sequence

import numpy as np

from onnstream.service.training.report import markup
from onnstream.service.training.report.charts import Chart, ChartMark, Strip
from onnstream.service.training.report.run import FinishedRun
from onnstream.service.training.tables import spell_rate

_POINTS, _EVENTS_IN_A_POINT = 64, 200
_MOST_SHOWN = 8


def render(run: FinishedRun, marks: Sequence[ChartMark]) -> str:
    fields, events = run.trial.learner.features.fields, run.places.events
    ends, counts = run.chronicle.empty_values.merged(min(max(events // _EVENTS_IN_A_POINT, 1), _POINTS))
    strips = [
        Strip(field, f"is empty in {spell_rate(own.sum() / events)}", ends, own / np.diff(ends, prepend=0))
        for field, own in zip(fields, counts, strict=True)
        if own.any()
    ]
    strips.sort(key=lambda strip: -np.ptp(strip.shares))
    if not strips:
        return markup.section("empty", "Empty values", markup.paragraph("Every field has a value in every event."))
    chart, rest = Chart(run.places, marks), strips[_MOST_SHOWN:]
    filled = [field for field, own in zip(fields, counts, strict=True) if not own.any()]
    return markup.section(
        "empty",
        "Empty values",
        markup.paragraph(
            "Each field's share of empty values along the stream, from none to all. "
            "The fields whose share moves most come first."
        ),
        chart.of_strips(strips[:_MOST_SHOWN]),
        markup.folded(f"{len(rest)} more, whose share moves less", chart.of_strips(rest)) if rest else "",
        markup.paragraph(f"Never empty: {', '.join(filled)}.") if filled else "",
    )
