"""The steps that take a fault out of what is served and learned, with the versions and the times that fit it."""

from collections.abc import Iterator

from onnstream.service.http.status_page.notices.notice import FAULT, NextStep
from onnstream.service.http.status_page.situation import Situation
from onnstream.stream.status import DataWarning, WarningSpan, spell_time
from onnstream.stream.store.catalog import Milestone


def restart_step(situation: Situation) -> NextStep:
    if situation.learner == "trained":
        return NextStep(FAULT, "Give the mended files to `train --resume --save`.")
    verb = "Start the learner" if situation.learner == "stopped" else "Stop the learner, and start it again"
    return NextStep(FAULT, f"{verb}.", situation.command("learn"))


class Repair:
    def __init__(self, situation: Situation, warning: DataWarning, span: WarningSpan | None) -> None:
        """The status of an older release has no `span`."""
        self._situation, self._warning, self._span = situation, warning, span
        self._sound = [each for each in situation.milestones or () if self._is_before_the_change(each)]

    def pin(self) -> Iterator[NextStep]:
        situation, sound = self._situation, self._sound
        if situation.milestones is None:
            return
        held = situation.status.snapshots.held_version if situation.status else None
        kept = held if situation.offer.pinned is None else situation.offer.pinned
        is_held_for_it = kept == held and bool(self._span and self._span.holds)
        if kept is not None and (is_held_for_it or any(each.version == kept for each in sound)):
            yield NextStep(FAULT, f"Servers stay on version {kept}, so no other pin is needed.")
        elif not sound:
            yield NextStep(FAULT, "The store has no version from before the change to pin.")
        else:
            # A checkpoint is pruned later than the snapshots around it, so its command stays good for longer.
            lasting = (each for each in sound if each.checkpoint and 2 * each.events_read >= sound[0].events_read)
            version = next(lasting, sound[0]).version
            text = f"Serve version {version}, from before the change, until the learner is sound again."
            yield NextStep(FAULT, text, situation.command("snapshots", "pin", version))

    def rewind(self, *, skips: bool = True) -> Iterator[NextStep]:
        situation = self._situation
        if situation.milestones is None:
            return
        if not (checkpoint := next((each for each in self._sound if each.checkpoint), None)):
            way_out = (
                "Train a new model on the mended files, in another store or under another `--name`."
                if situation.learner == "trained"
                else "The model unlearns the fault as sound events come."
            )
            yield NextStep(FAULT, f"The store has no checkpoint from before the change to rewind to. {way_out}")
            return
        text, skip = f"To undo what was learned, go back to checkpoint {checkpoint.version}", []
        if not skips:
            text = f"If `[features]` was at fault, go back to checkpoint {checkpoint.version}, to read the events again"
        elif situation.learner != "trained" and (span := self._span_to_skip(checkpoint)):
            skip = ["--skip", *span]
            text += ", and skip the faulty events"
            if span[1] == "now":
                text += (
                    ". Copy this, and run it once sound events reach the learner: `now` is the latest that it has read"
                )
        yield NextStep(FAULT, f"{text}.", situation.command("rewind", checkpoint.version, *skip))
        yield restart_step(situation)

    def _span_to_skip(self, checkpoint: Milestone) -> tuple[str, str] | None:
        if self._warning.kind == "time_reversed":  # whatever is dated before the checkpoint has been learned once
            return None if checkpoint.event_time is None else (spell_time(0), spell_time(checkpoint.event_time))
        if self._warning.since is None:
            return None
        until = self._span and self._span.until
        return spell_time(self._warning.since), spell_time(until + 1) if until else "now"

    def _is_before_the_change(self, milestone: Milestone) -> bool:
        since, time = self._warning.since, milestone.event_time
        is_earlier = None if since is None or time is None else time <= since
        return milestone.events_read <= self._span.began and is_earlier is not False if self._span else bool(is_earlier)
