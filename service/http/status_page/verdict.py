"""The page's words: one verdict, and a notice for each thing that an operator should know."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from onnstream.model.validation.metrics import Sums
from onnstream.service.http.status_page.situation import LearnerState, Situation
from onnstream.stream.status import Status, WarningKind

Tone = Literal["waiting", "good", "caution", "bad"]

# These bounds are those of the alert rules.
_STALE_SECONDS = 300
_MISCALIBRATION = 1.25
_CLICKS_TO_JUDGE = 300  # fewer leave too much to chance

_WITH_A_MODEL: dict[LearnerState, tuple[str, Tone]] = {
    "absent": ("Serving, with no learner", "waiting"),
    "trained": ("Serving a model trained from files, with no learner", "waiting"),
    "stopped": ("Serving, but the learner has stopped", "caution"),
    "silent": ("Serving, but the learner is not reporting", "caution"),
    "idle": ("Serving, but not learning just now", "waiting"),
    "learning": ("Learning and serving", "good"),
}
_WARNINGS: dict[WarningKind, str] = {
    "rate_shift": "The same traffic suddenly clicks much more or much less.",
    "segment_shift": "One large value of a field suddenly clicks much more or much less.",
    "field_missing": "A field is empty.",
    "field_unknown": "A field's values have turned into ones never seen before.",
    "time_reversed": "Event time has run far backwards, as in a replay.",
    "rejected": "A large share of the events is rejected. `onnstream rejected list` shows which.",
    "feedback_unmatched": "Many clicks name no known impression, or come after its window.",
    "id_reused": "One ID stands on many impressions or clicks, so they cannot be matched.",
}
_WARNINGS_OF_CVR: dict[WarningKind, str] = {
    "feedback_unmatched": "Many conversions cannot be matched to a click.",
    "id_reused": "One ID stands on many clicks, so their conversions cannot be told apart.",
    "conversion_shift": "The same clicks suddenly convert much more or much less, or not at all.",
}


class Notice(Struct, frozen=True):
    """In its words, `backticks` mark a command or a setting."""

    kind: str
    tone: Tone
    text: str  # it holds no figure that changes, so that a reader can select it
    detail: str | None = None  # what may change while the notice stands, such as fields and values


def verdict_on(situation: Situation, notices: list[Notice]) -> tuple[str, Tone]:
    if any(notice.tone == "bad" for notice in notices):
        return "Needs attention", "bad"
    model, learner = situation.model, situation.learner
    if model is None:
        if situation.offer.chain:
            return "No model yet: loading a snapshot", "waiting"
        awaited = "the first snapshot" if situation.learner_runs else "a learner to write to this store"
        return f"No model yet: waiting for {awaited}", "caution" if notices else "waiting"
    if learner == "learning" and situation.offer.pinned is not None:
        return "Learning, while a pin holds the served model", "caution"
    text, tone = _WITH_A_MODEL[learner]
    return text, "caution" if notices else tone


def notices_of(situation: Situation) -> list[Notice]:
    """The gravest first."""
    notices = [*_of_the_server(situation), *_of_the_learner(situation)]
    if status := situation.status:
        notices += [*_of_the_guard(status), *_of_conversions(status)]
        if situation.learner_runs:
            notices += _of_the_source(status)
        notices += _of_quality(status.quality.recent, "bad" if situation.learner_runs else "caution")
    return sorted(notices, key=lambda notice: notice.tone != "bad")


def _of_the_server(situation: Situation) -> Iterator[Notice]:
    offer, model, status = situation.offer, situation.model, situation.status
    if situation.store_lost:
        text = "This server cannot read its store, so no new model or figure reaches it. `onnstream check` says why."
        yield Notice("store", "bad", text)
    if offer.fault:
        text = "This server cannot follow its store, for a reason on its own machine."
        yield Notice("local_fault", "bad", text, offer.fault)
    if offer.damaged:
        text = "This server has passed over damaged snapshots in the store. Its log names them."
        yield Notice("damaged", "bad", text)
    for cause in offer.damaged_orders:
        outcome = "keeps the model that it has" if model else "serves nothing"
        yield Notice("damaged_order", "bad", f"This server {outcome}, since {cause}.")
    for name, why in situation.listed.items():
        if isinstance(why, str):
            yield Notice("listed_model", "caution", f"Requests that name `{name}` get a 503: {why}.")
    if offer.pinned is not None:
        text = f"Version {offer.pinned} is pinned"
        if model and model.version != offer.pinned:
            text += f", but this server still serves version {model.version}"
        yield Notice("pin", "caution", f"{text}. `onnstream snapshots unpin` lifts the pin.")
    elif model and status and situation.learner_runs and model.age_seconds > _STALE_SECONDS + status.every_seconds:
        yield Notice("stale_model", "bad", "The model in service is more than five minutes old.")


def _of_the_learner(situation: Situation) -> Iterator[Notice]:
    if situation.learner == "stopped":
        text = "The learner has stopped, so the model no longer follows the traffic. `onnstream learn` resumes it."
        yield Notice("stopped", "caution", text)
    elif situation.learner == "silent":
        text = "The learner has not reported on time. It may have been killed, be stuck, or have lost the store."
        yield Notice("silent", "bad" if situation.status_age > _STALE_SECONDS else "caution", text)
    elif situation.learner_runs and situation.status and "catch_up" in situation.status.holds:
        text = "The learner is catching up after a restart. The served model stays until it has."
        yield Notice("catch_up", "caution", text)


def _of_the_guard(status: Status) -> Iterator[Notice]:
    """These describe the model, so they outlast the learner that raised them."""
    for warning in status.warnings:
        words = (_WARNINGS_OF_CVR if warning.output == "cvr" else _WARNINGS)[warning.kind]
        yield Notice(warning.kind, "bad", f"Warning `{warning.kind}`: {words}", warning.message)
    if "warning" in status.holds:
        yield _of_the_hold(status)
    if "doubt" in status.holds:
        text = "The click rate seems to have leapt. The served model stays until there are enough clicks to be sure."
        yield Notice("doubt", "caution", text)
    if "breaker" in status.holds:
        text = "The breaker is open: the click rate changed abruptly, so this traffic is not being learned."
        yield Notice("breaker", "bad", f"{text} If the change is real, run `onnstream accept`.")
    if "gate" in status.holds:
        text = "The gate is holding new snapshots back. `onnstream snapshots list` shows them."
        objection = status.gate_objection and f"Its objection to the model: {status.gate_objection}."
        yield Notice("gate", "bad", text, objection)


def _of_the_hold(status: Status) -> Notice:
    version = status.snapshots.held_version
    model = "the served model" + ("" if version is None else f" at version {version}")
    if status.suspicions.shedding_since is not None:
        text = f"The data has recovered. A warning holds {model} until the learner has shed the fault."
        return Notice("warning_hold", "caution", text)
    text = f"A warning holds {model} until the data recovers. If the change is real, run `onnstream accept`."
    return Notice("warning_hold", "bad", text)


def _of_conversions(status: Status) -> Iterator[Notice]:
    if not (conversions := status.conversions):
        return
    if conversions.held_by:
        text = "A warning holds `cvr` alone as it was before the change, until the conversions recover."
        yield Notice("cvr_hold", "bad", f"{text} If the change is real, run `onnstream accept`.")
    if conversions.unfit_because:
        text = "`cvr` is not fit to bid on, so it is served as null."
        yield Notice("cvr_unfit", "caution", text, f"The reason: {conversions.unfit_because}.")
    if conversions.is_silent and all(warning.kind != "conversion_shift" for warning in status.warnings):
        yield Notice("conversions_silent", "caution", "Clicks arrive, but no conversions do.")
    if conversions.sampled_share < 1:
        text = "Waiting clicks have filled `[conversions] memory_mb`, so conversions are learned from a random sample."
        yield Notice("conversions_sampled", "caution", text)


def _of_the_source(status: Status) -> Iterator[Notice]:
    source = status.source
    if source.broker_up is False:
        yield Notice("broker", "bad", "The learner cannot reach the broker. `onnstream check` says why.")
    if source.registry_up is False:
        text = "The learner cannot reach the schema registry, or gets no schema from it. Its log says why."
        yield Notice("registry", "bad", text)
    if source.dead_letters_up is False:
        text = "The dead-letter topic takes no letters. Learning goes on, and the learner's log says why."
        yield Notice("dead_letters", "caution", text)
    if source.blocked_partitions:
        text = "A producer's open transaction blocks a partition. The learner waits until it is committed or aborted."
        yield Notice("blocked_partition", "bad", text)
    if source.join and source.join.clicks_silent:
        text = "The click topic is silent. The join waits for it, so no impression is learned until clicks come again."
        yield Notice("clicks_silent", "bad", text)
    if source.conversions_fault and source.broker_up is not False:
        text = "The learner cannot read the topic of conversions, so `cvr` stays as it is. Clicks are still learned."
        yield Notice("conversions_topic", "bad", text, source.conversions_fault)


def _of_quality(recent: Sums, tone: Tone) -> Iterator[Notice]:
    clicks, predicted = recent.clicks, recent.predicted_clicks
    if max(clicks, predicted) < _CLICKS_TO_JUDGE:
        return
    if max(clicks, predicted) > _MISCALIBRATION * min(clicks, predicted):
        direction = "more" if predicted > clicks else "fewer"
        yield Notice(
            "calibration", tone, f"On the latest events, the model predicted far {direction} clicks than came."
        )
    elif (recent.normalized_entropy or 0) > 1:
        yield Notice(
            "worse_than_constant", tone, "On the latest events, the model is worse than a constant prediction."
        )
