"""Warnings, holds, the breaker and the gate. They describe the model, so they outlast the learner that raised them."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Literal, NamedTuple

from onnstream.model.state import Output
from onnstream.service.http.status_page.notices.notice import CHECK, FAULT, NEXT, REAL, NextStep, Notice
from onnstream.service.http.status_page.notices.repair import Repair, restart_step
from onnstream.service.http.status_page.situation import Situation
from onnstream.stream.status import DataWarning, Status, WarningKind, WarningSpan


class _Advice(NamedTuple):
    meaning: str
    check: str
    command: str | None  # that helps to check, where there is a topic
    mend: str
    real: str  # when the change is real
    undo: Literal["skip", "read again", "nothing"] = "skip"


_BILLING = "billing shows the same"
_ADVICE: dict[tuple[Output, WarningKind], _Advice] = {
    ("ctr", "rate_shift"): _Advice(
        "The same traffic suddenly clicks much more or much less.",
        "Look for a release of the ad server or the tracker at that time, or a change of upstream sampling.",
        None,
        "Mend click tracking, or set `[sampling] upstream_negatives`.",
        _BILLING,
    ),
    ("ctr", "segment_shift"): _Advice(
        "One large value of a field suddenly clicks much more or much less.",
        "Look at that value's click tracking, and for click fraud.",
        None,
        "Mend its tracking, or block that traffic.",
        _BILLING,
    ),
    ("ctr", "field_missing"): _Advice(
        "A field is empty.",
        "Compare the field's name under `[features]` with that in the latest events.",
        "check",
        "Mend the producer, or the name under `[features]`. A new name needs a restart of the learner.",
        "the field is gone for good",
    ),
    ("ctr", "field_unknown"): _Advice(
        "A field's values have turned into ones never seen before.",
        "Compare how the producer and the bidders spell the field's values, letter case too.",
        None,
        "Mend the producer.",
        "the new spelling is meant and the bidders use it too",
    ),
    ("ctr", "time_reversed"): _Advice(
        "Event time has run far backwards, as in a replay.",
        "Find out whether old events are being sent again, or a file is not sorted by time.",
        None,
        "Stop the replay, or sort the file.",
        "the events are new and only a producer's clock has moved",
    ),
    ("ctr", "rejected"): _Advice(
        "A large share of the events is rejected.",
        "See which events are rejected, and why.",
        "rejected list",
        "Mend the producer, or `[features]`.",
        "the stream always holds such messages",
        "read again",
    ),
    ("ctr", "feedback_unmatched"): _Advice(
        "Many clicks name no known impression, or come after its window.",
        "See what share of the clicks match, and whether the two producers' clocks differ.",
        "check",
        "Mend the IDs or the clock of that producer, or raise `[join] window_seconds`.",
        "the topic now carries others' clicks too",
    ),
    ("ctr", "id_reused"): _Advice(
        "One ID stands on many impressions or clicks, so they cannot be matched.",
        "See whether the ID is a macro that was not filled in, a default, or a user's or a campaign's.",
        "check",
        "Mend the producer, or name a field that is unique to an impression as `[join] id`.",
        "you want to go on without that traffic",
        "nothing",
    ),
    ("cvr", "feedback_unmatched"): _Advice(
        "Many conversions cannot be matched to a click.",
        "See what share of the conversions match, and whether the two producers' clocks differ.",
        "check",
        "Mend the IDs or the clock of that producer.",
        "the topic now carries other channels' conversions too",
    ),
    ("cvr", "id_reused"): _Advice(
        "One ID stands on many clicks, so their conversions cannot be told apart.",
        "See whether the ID is a macro that was not filled in, a default, or a user's or a campaign's.",
        "check",
        "Mend the producer, or name a field that is unique to a click as `[conversions] id`.",
        "you want to go on without that traffic",
    ),
    ("cvr", "conversion_shift"): _Advice(
        "The same clicks suddenly convert much more or much less, or not at all.",
        "Look for a feed that has stopped, or a release of a site, an app or a tracker at that time.",
        "check",
        "Mend the feed, and have it send the missing conversions with their own times.",
        "the advertiser's own figures show it too",
    ),
}


def guard_notices(situation: Situation, status: Status) -> Iterator[Notice]:
    if "breaker" in status.holds:
        yield _of_the_breaker(situation, status)
    for warning, span in zip_longest(status.warnings, status.warning_spans):
        advice = _ADVICE[warning.output, warning.kind]
        steps = [*_steps_for(situation, status, warning, span)]
        yield Notice(warning.kind, "bad", f"Warning `{warning.kind}`: {advice.meaning}", steps, warning.message)
    if "warning" in status.holds and "breaker" not in status.holds:
        yield _of_the_hold(situation, status)
    if "doubt" in status.holds:
        text = "The click rate seems to have leapt. The served model stays until there are enough clicks to be sure."
        wait = NextStep(NEXT, "Wait: within 260 expected clicks it ends, or becomes a warning. Look at click tracking.")
        yield Notice("doubt", "caution", text, [wait, _accept(situation, status, _BILLING)])
    if "gate" in status.holds:
        objection = status.gate_objection and f"Its objection to the model: {status.gate_objection}."
        steps = [*_steps_for_the_gate(situation, status)]
        yield Notice("gate", "bad", "The gate is holding new snapshots back.", steps, objection)
    if status.conversions and status.conversions.held_by:
        text = "A warning holds `cvr` alone as it was before the change, until the conversions recover."
        yield Notice("cvr_hold", "bad", text, [_follow_the_warning(situation, "The faulty spell is never learned.")])


def _steps_for(
    situation: Situation, status: Status, warning: DataWarning, span: WarningSpan | None
) -> Iterator[NextStep]:
    advice, is_from_files = _ADVICE[warning.output, warning.kind], situation.learner == "trained"
    if warning.kind == "rate_shift" and "breaker" in status.holds:
        yield NextStep(NEXT, "This is the change that opened the breaker, so follow its steps.")
        return
    repair, has_ended = Repair(situation, warning, span), bool(span and span.has_ended)
    if has_ended:
        yield NextStep(CHECK, "The data has recovered, and this warning clears by itself.")
    else:
        command = situation.command(*advice.command.split()) if advice.command and not is_from_files else None
        yield NextStep(CHECK, advice.check, command)
    is_kept_out = warning.output == "cvr" and status.conversions and warning.kind in status.conversions.held_by
    was_always_so = warning.kind == "field_missing" and warning.since is None and span and not span.holds
    if not (is_kept_out or was_always_so or has_ended):
        yield from repair.pin()
    if not has_ended:
        yield NextStep(FAULT, "Export the files again without the fault." if is_from_files else advice.mend)
    if warning.output == "ctr" and advice.undo != "nothing" and not was_always_so:
        yield from repair.rewind(skips=advice.undo == "skip")
    if not has_ended:
        yield _accept(situation, status, advice.real)


def _accept(situation: Situation, status: Status, reason: str, outcome: str = "take it as the new normal") -> NextStep:
    of_all = " That accepts every warning that stands." * (len(status.warnings) > 1)
    return NextStep(REAL, f"If {reason}, {outcome}.{of_all}", situation.command("accept"))


def _follow_the_warning(situation: Situation, more: str) -> NextStep:
    ending = "" if situation.learner == "trained" else " The hold ends by itself once the cause is mended."
    return NextStep(NEXT, f"Follow the warning's steps above.{ending} {more}")


def _of_the_breaker(situation: Situation, status: Status) -> Notice:
    text = "The breaker is open: the click rate changed abruptly, so this traffic is not being learned."
    mend = (
        "Export the files again without the fault, and give them to `train --resume --save`."
        if situation.learner == "trained"
        else "Mend the feed of clicks, and wait. The breaker closes by itself when clicks come as before."
    )
    steps = [
        NextStep(
            CHECK,
            "Compare with billing. The usual causes are an outage of click tracking and new upstream sampling.",
        ),
        NextStep(FAULT, f"{mend} The model has not learned the outage, so nothing needs undoing."),
        NextStep(FAULT, "Do not run `accept`: the model would learn the outage, and every price would follow."),
        _accept(situation, status, _BILLING, "have the skipped events learned"),
    ]
    return Notice("breaker", "bad", text, steps)


def _of_the_hold(situation: Situation, status: Status) -> Notice:
    version = status.snapshots.held_version
    model = "the served model" + ("" if version is None else f" at version {version}")
    if status.suspicions.shedding_since is None:
        step = _follow_the_warning(situation, "Until then, servers know no ad that has come since the change.")
        return Notice("warning_hold", "bad", f"A warning holds {model} until the data recovers.", [step])
    text = f"The data has recovered. A warning holds {model} until the learner has shed the fault."
    steps = [
        NextStep(NEXT, "Wait for about 100 clicks, and the hold ends by itself."),
        NextStep(
            NEXT, "Or serve the learner's model now, with what it has left of the fault.", situation.command("accept")
        ),
    ]
    return Notice("warning_hold", "caution", text, steps)


def _steps_for_the_gate(situation: Situation, status: Status) -> Iterator[NextStep]:
    objection, is_from_files = status.gate_objection or "", situation.learner == "trained"
    yield NextStep(
        CHECK, "See what is served, and where the figures went wrong.", situation.command("snapshots", "list")
    )
    if "not finite" in objection:
        if version := next((each.version for each in situation.milestones or () if each.checkpoint), None):
            yield NextStep(
                FAULT, f"Go back to checkpoint {version}, which passed.", situation.command("rewind", version)
            )
            yield restart_step(situation)
        else:
            yield NextStep(FAULT, "No checkpoint has passed, so start a new model in another store.")
        return
    if not objection.startswith(("it predicted", "its recent logloss")):  # so it is about what the events hold
        check = None if is_from_files else situation.command("check")
        yield NextStep(CHECK, "Compare the events' label, fields and clicks with the configuration.", check)
        yield NextStep(FAULT, "Mend the producer or the configuration. A young model with rare clicks only needs time.")
        return
    yield NextStep(FAULT, "Mend the labels or the fields. The gate opens by itself once the recent events score well.")
    if is_from_files and (newest := status.snapshots.version):
        yield NextStep(REAL, "Serve the held snapshot all the same.", situation.command("snapshots", "pin", newest))
    else:
        bounds = "`[guard] max_miscalibration` or `max_normalized_entropy`"
        yield NextStep(REAL, f"Wait until the model has followed it, or raise {bounds} and restart the learner.")
