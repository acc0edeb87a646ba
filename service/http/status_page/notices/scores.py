"""Scores that are poor or missing, though no warning says why."""

from collections.abc import Iterator

from onnstream.service.http.status_page.notices.notice import CHECK, FAULT, NEXT, REAL, NextStep, Notice, Tone
from onnstream.service.http.status_page.situation import Situation
from onnstream.stream.status import Status

# These bounds are those of the alert rules.
_MISCALIBRATION = 1.25
_CLICKS_TO_JUDGE = 300  # fewer leave too much to chance


def cvr_notices(situation: Situation, status: Status) -> Iterator[Notice]:
    if not (conversions := status.conversions):
        return
    is_from_files = situation.learner == "trained"
    check = None if is_from_files else situation.command("check")
    if conversions.unfit_because:
        text = "`cvr` is not fit to bid on, so it is served as null."
        wait = "A young model needs more clicks whose conversions are known."
        steps = [
            NextStep(NEXT, f"{wait} If it is not young, see whether conversions come and find their clicks.", check)
        ]
        yield Notice("cvr_unfit", "caution", text, steps, f"The reason: {conversions.unfit_because}.")
    if conversions.is_silent and all(warning.kind != "conversion_shift" for warning in status.warnings):
        step = NextStep(NEXT, "Mend the feed, and have it send the missing ones. A silence is never learned.", check)
        yield Notice("conversions_silent", "caution", "Clicks arrive, but no conversions do.", [step])
    if conversions.sampled_share < 1:
        text = "Waiting clicks have filled `[conversions] memory_mb`, so conversions are learned from a random sample."
        step = NextStep(NEXT, "The scores stay unbiased. To learn from every click, raise it and restart the learner.")
        yield Notice("conversions_sampled", "caution", text, [step])


def ctr_notices(situation: Situation, status: Status) -> Iterator[Notice]:
    recent = status.quality.recent
    clicks, predicted = recent.clicks, recent.predicted_clicks
    if max(clicks, predicted) < _CLICKS_TO_JUDGE:
        return
    if max(clicks, predicted) > _MISCALIBRATION * min(clicks, predicted):
        direction = "more" if predicted > clicks else "fewer"
        kind, text = "calibration", f"On the latest events, the model predicted far {direction} clicks than came."
        cause = "Clicks may be lost or doubled, or upstream sampling may have changed."
    elif (recent.normalized_entropy or 0) > 1:
        kind, text = "worse_than_constant", "On the latest events, the model is worse than a constant prediction."
        cause = "Fields may have been renamed, or labels may belong to other events."
    else:
        return
    steps = [
        NextStep(CHECK, "Find the last version with the usual figures.", situation.command("snapshots", "list")),
        NextStep(FAULT, f"{cause} Mend that, and pin that version meanwhile."),
        NextStep(REAL, "Do nothing: the model follows the traffic as it learns."),
    ]
    if "breaker" in status.holds or any(warning.output == "ctr" for warning in status.warnings):
        steps = [NextStep(NEXT, "Follow the steps above, since the same change is the likely cause.")]
    tone: Tone = "bad" if situation.learner_runs else "caution"
    yield Notice(kind, tone, text, steps)
