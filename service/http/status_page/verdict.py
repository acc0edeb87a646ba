"""The page's one verdict, and the notices that it rests on."""

from onnstream.service.http.status_page.notices.guard import guard_notices
from onnstream.service.http.status_page.notices.notice import Notice, Tone
from onnstream.service.http.status_page.notices.running import learner_notices, server_notices
from onnstream.service.http.status_page.notices.scores import ctr_notices, cvr_notices
from onnstream.service.http.status_page.situation import LearnerState, Situation

_WITH_A_MODEL: dict[LearnerState, tuple[str, Tone]] = {
    "absent": ("Serving, with no learner", "waiting"),
    "trained": ("Serving a model trained from files, with no learner", "waiting"),
    "stopped": ("Serving, but the learner has stopped", "caution"),
    "silent": ("Serving, but the learner is not reporting", "caution"),
    "idle": ("Serving, but not learning just now", "waiting"),
    "learning": ("Learning and serving", "good"),
}


def verdict_on(situation: Situation, notices: list[Notice]) -> tuple[str, Tone]:
    if any(notice.tone == "bad" for notice in notices):
        return "Needs attention", "bad"
    model, learner = situation.model, situation.learner
    if model is None:
        if situation.offer.chain:
            return "No model yet: loading a snapshot", "waiting"
        if situation.unpromoted:
            return "No model is in service: promote one", "caution"
        awaited = "the first snapshot" if situation.learner_runs else "a learner to write to this store"
        return f"No model yet: waiting for {awaited}", "caution" if notices else "waiting"
    if learner == "learning" and situation.offer.pinned is not None:
        return "Learning, while a pin holds the served model", "caution"
    text, tone = _WITH_A_MODEL[learner]
    return text, "caution" if notices else tone


def notices_of(situation: Situation) -> list[Notice]:
    """The gravest first."""
    notices = [*server_notices(situation)]
    if status := situation.status:
        for find in (learner_notices, guard_notices, cvr_notices, ctr_notices):
            notices += find(situation, status)
    return sorted(notices, key=lambda notice: notice.tone != "bad")
