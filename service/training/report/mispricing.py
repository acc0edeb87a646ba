"""The section about the monitored values that are mispriced."""

from onnstream.service.mispricing import pricing_table
from onnstream.service.training.report import markup
from onnstream.service.training.report.run import FinishedRun

_HOW_TO_MONITOR = "Name fields such as the advertiser in `[monitor] fields`, to have their values judged."
_HEADINGS = {"ctr": "Clicks", "cvr": "Conversions"}


def render(run: FinishedRun) -> str:
    blocks = []
    for output, pricing in run.pricing.items():
        table = pricing_table(output, pricing)
        listed = markup.cards([table.headings, *table.rows]) if table.rows else ""
        bodies = markup.verdict(table.verdict), listed, *map(markup.paragraph, table.limits)
        blocks.append(markup.block(f"mispriced-{output}", _HEADINGS[output], *bodies))
    return markup.section("mispriced", "Who is mispriced", *blocks or [markup.paragraph(_HOW_TO_MONITOR)])


def render_pointer(run: FinishedRun) -> str:
    """For the top of the page."""
    if not (count := sum(each.count for each in run.pricing.values())):
        return ""
    values = "1 monitored value is" if count == 1 else f"{count:,} monitored values are"
    return f'<p>{values} surely mispriced. <a href="#mispriced">See which.</a></p>'
