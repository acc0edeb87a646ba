"""Ties a learner to its store: resumes it, and saves its snapshots and its status as they fall due."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import Self

import msgspec
from msgspec.structs import replace

from onnstream.model.errors import ConfigError, Failure
from onnstream.model.state import ExportKind, State, Stateful, gather
from onnstream.stream.publishing.alarms import Alarm, Alarms
from onnstream.stream.publishing.forgetting import Forgetting
from onnstream.stream.publishing.holds import Holds
from onnstream.stream.publishing.reporter import Reporter
from onnstream.stream.publishing.resuming import Tip, follow_rewind, resume
from onnstream.stream.publishing.schedule import Headway, Schedule
from onnstream.stream.publishing.writes import Write, Writes
from onnstream.stream.source import Source
from onnstream.stream.status import Hold, Status, Suspicions
from onnstream.stream.store.catalog import Catalog
from onnstream.stream.store.errors import Unreachable
from onnstream.stream.store.holding import is_grown
from onnstream.stream.store.lease import take_lease
from onnstream.stream.store.manifest import HeldBy, Manifest, Traffic
from onnstream.stream.store.orders import Accept, Rewind
from onnstream.stream.store.pruning import remove_provisional
from onnstream.stream.store.settings import StoreSettings
from onnstream.stream.store.store import Store
from onnstream.stream.store.writer import Draft, Writer
from onnstream.stream.trainer import Trainer

logger = logging.getLogger(__name__)


class Publisher:
    """The learning thread only copies what is to be saved. Another writes it, one snapshot at a time."""

    def __init__(
        self,
        settings: StoreSettings,
        trainer: Trainer,
        *,
        periodic: bool = True,
        may_resume: bool = True,
        ahead_of: Sequence[Tip] | None = None,
        config_file: str | None = None,
    ) -> None:
        """Takes the model's lease, and restores the trainer. Unless `periodic`, only the last checkpoint is written.

        A trainer that has learned with no lease is not restored. It gives `ahead_of`, the tips that it was loaded from
        or has saved, and is refused by a store that stands anywhere else.

        `Loop.run` gives the lease back. Use `with` wherever something can fail before that.
        """
        self._settings, self._trainer, self._periodic = settings, trainer, periodic
        self._store, self._config_file = Store(settings.url), config_file
        with ExitStack() as held:
            self._lease = held.enter_context(take_lease(settings.url))
            catalog = self._store.catalog()
            if not may_resume and catalog.checkpoints():
                raise ConfigError(
                    f"{settings.url} already holds a checkpoint. Go on from it with --resume, or change [store] url"
                )
            tip, self._is_ahead = Tip.of(self._store, catalog), ahead_of is not None
            if ahead_of is not None and tip.folder and tip not in ahead_of:
                raise ConfigError(
                    f"{settings.url} holds another model, or has changed since this one was loaded or saved. "
                    "Save to another store or under another name, or go on from that model with Learner.load"
                )
            self._rewind = tip.rewind
            self._store.check_writable(must_delete=self._rewind is not None)  # or every start would rewind again
            self._writer = Writer(self._store, settings.keep_days, self._lease)
            self._reporter = held.enter_context(closing(Reporter(self._store, settings.every_seconds, self._lease)))
            self._holds = Holds(trainer)
            self._parts: dict[str, Stateful] = {"trainer": trainer, "holds": self._holds, "undone": self._reporter}
            self.last: Manifest | None = None  # the checkpoint that the run ended with
            self._provisional: list[Manifest] = []  # what a run that is not periodic wrote before its end
            self.position = self._resume(catalog)  # where the source is to go on
            # Where the source had come to, if `accept` now sends it back.
            self.read_before = catalog.checkpoints()[0].position if self._rewind and self._rewind.accepted else {}
            held.callback(self._remove_provisional)
            held.callback(self._writes.close)
            self._held = held.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def start(self, source: Source, status: Status) -> None:
        self._source = source
        self._store.remove_drafts()
        self._progress = Headway.of(status)
        self._schedule = Schedule(self._settings, status.events, self._progress, has_checkpoint=bool(self.position))
        if (served := self._writes.fallback) and served.unfit != self._trainer.unfit():
            self._schedule.now(checkpoint=False)  # so that the servers get the new verdict, also on a quiet topic
        if self._rewind:
            self._carry_out(self._rewind, status)
        elif self._trainer.fields_changed or (self._has_forgotten_at_start and self._periodic):
            self._checkpoint_now()  # servers get the change without waiting for traffic
        self._alarms, self._provisional = Alarms(self._trainer.guard), []
        self.follow_orders()

    @property
    def must_start_again(self) -> bool:
        """Whether `accept` has sent the learner back, to read again what the breaker skipped."""
        return self._periodic and bool((rewind := self._reporter.rewind) and rewind.accepted)

    def follow_orders(self) -> None:
        order = self._reporter.accepted
        if order and self._trainer.guard.accept(msgspec.convert(order, Suspicions, from_attributes=True)):
            self._schedule.again(checkpoint=True)  # also on a quiet topic, and so that no crash undoes it
        if self._forgetting.follow(self._reporter.erasures):
            self._schedule.now(checkpoint=True)
            self._reporter.hurry()  # the status may name a value

    def save_before_doubt(self) -> None:
        """Before events are learned. A young model may have no snapshot yet that the servers could go back to."""
        trainer = self._trainer
        if not self._alarms.has_begun_to_doubt() or self._holds.catching_up:
            return
        self._wait_for_write()
        if (fallback := self._writes.fallback) and is_grown(fallback, trainer.events):
            return
        trainer.settle()
        if not trainer.guard.objection(changes_are_finite=trainer.learner.is_finite(), rejected={}):
            # What `train` has learned so far is served only if its run ends under a hold.
            self._write("full", None if self._periodic else "doubt", is_held=False)
            self._wait_for_write()

    def save_if_due(self) -> None:
        if self._lease.lost:
            self._lease.confirm()  # which says why this learner stops
        if (write := self._writes.under_way) and write.outcome.done():
            self._wait_for_write()
        alarms = set[Alarm]() if self._holds.catching_up else self._alarms.take()
        if "trip" in alarms:  # only now does the breaker still have all that it has skipped
            self._wait_for_write()
            self._save("checkpoint")
        elif alarms:  # the list of rejected messages is in checkpoints
            self._schedule.now(checkpoint="rejected" in alarms)
        if self._periodic and self._schedule.has_doubled(self._trainer.events):
            self._wait_for_write()
            self._schedule.now(checkpoint=not self._schedule.has_checkpoint)
        if self._writes.under_way or not self._periodic:
            return
        if self._schedule.checkpoint_due(self._trainer.events, self._progress):
            self._save("checkpoint")
        elif self._schedule.snapshot_due(self._trainer.events, self._progress) and not self._is_waiting():
            self._save("delta" if self._writer.takes_delta else "full")

    def save_last(self, *, at_end: bool) -> None:
        self._wait_for_write()
        if at_end and self._holds.catching_up:  # and there is nothing left to catch up with
            self._holds.forget_served()
        with suppress(Unreachable):  # the write will say so
            self._forgetting.follow(self._reporter.latest_erasures())
        self.last = self._checkpoint_now()

    def status_due(self) -> bool:
        return self._periodic and self._reporter.due()

    def complete(self, status: Status) -> Status:
        """Adds the store's side to the loop's status."""
        self._progress = Headway.of(status)
        pin: list[Hold] = ["pin"] if self._reporter.is_pinned else []
        return replace(
            status,
            every_seconds=self._settings.every_seconds,
            config_file=self._config_file,
            scored_time=status.scored_time or self._scored_before,
            totals=self._reporter.monotonic(status.totals),
            pricing=self._reporter.value_counters.monotonic(status),
            gate_objection=self._holds.objection,
            holds=(*status.holds, *pin, *self._holds.standing()),
            snapshots=replace(self._writes.status, pinned_version=self._reporter.pinned),
        )

    def send_if_due(self, status: Status) -> None:
        if self.status_due():
            self._send(status)

    def close(self, status: Status) -> None:
        self._send(replace(status, phase="stopped" if self._periodic else "trained", events_per_second=0.0))
        self.release()

    def release(self) -> None:
        """Waits for the writes under way, and then gives the lease back. It may be called again."""
        self._held.close()

    def _send(self, status: Status) -> None:
        trainer = self._trainer
        self._reporter.send(replace(status, suggested=trainer.suggestions.by_field()), trainer.ledger_page())

    def _resume(self, catalog: Catalog) -> State | None:
        learner = None if self._is_ahead else self._trainer.learner
        checkpoint, parts = resume(self._store, catalog, self._rewind, learner) or (None, {})
        self._undone = checkpoint.undone if checkpoint else []
        for name, part in self._parts.items() if checkpoint else ():
            if learner or part is not self._trainer:
                part.restore(parts[name])
        standing = self._reporter.erasures
        self._forgetting = Forgetting.from_checkpoint(self._trainer, checkpoint, catalog, standing)
        self._has_forgotten_at_start = self._forgetting.follow(standing) and checkpoint is not None
        self._scored_before = checkpoint.created if checkpoint else None  # the figures that it resumes with
        if checkpoint and (previous := self._reporter.previous):
            self._scored_before = min(checkpoint.created, previous.scored_time or previous.time)
            self._trainer.inherit(previous.suggested)
        may_build = self._periodic and not self._has_forgotten_at_start
        # After this export the learner's changes count from the checkpoint, so a restart costs no new base.
        if checkpoint and may_build and self._trainer.learner.export("full").definition == checkpoint.definition:
            self._writer.build_on(checkpoint)
        published = next(iter(catalog.published()), None)
        if self._rewind and not self._rewind.accepted:
            self._holds.forget_served()
        elif published and published.version >= (checkpoint.version if checkpoint else 0):
            self._holds.note_published(published)
        if self._holds.catching_up:
            logger.info("Servers keep their model until this learner has caught up with it")
        self._writes = Writes(self._writer, catalog, checkpoint)
        return parts.get("source")

    def _carry_out(self, rewind: Rewind, status: Status) -> None:
        """A kill before the order is removed only makes the next start rewind again."""
        if not self._is_ahead:
            follow_rewind(self._trainer, rewind)
        self._undone = [*self._undone, [rewind.version + 1, self._writes.status.version or 0]]
        # The same events raise the same doubts again, and an order that accepted them is undone with all else.
        self._store.remove_order(Accept)
        self._reporter.accepted = None
        totals = status.totals
        if rewind.accepted:
            totals = replace(totals, skipped_events=self._trainer.guard.skipped_events)
        self._reporter.count_on_from(totals, only_skipped=bool(rewind.accepted))
        if not rewind.accepted:
            self._reporter.value_counters.hand_to(self._trainer.slices())
        self._checkpoint_now()
        self._store.remove_order(Rewind)
        self._reporter.rewind = None

    def _checkpoint_now(self) -> Manifest:
        manifest = self._collect(self._save("checkpoint"))
        logger.info("Wrote checkpoint %d, which has learned %s events", manifest.version, f"{manifest.events:,}")
        return manifest

    def _is_waiting(self) -> bool:
        """For the model to catch up, or for a doubt to end. A snapshot that could not be served is no use till then."""
        return self._holds.catching_up or "doubt" in self._holds.standing()

    def _save(self, kind: ExportKind) -> Write:
        self._trainer.settle()
        return self._write(kind, self._holds.decide(self._source.stats().rejected), is_held=True)

    def _write(self, kind: ExportKind, held_by: HeldBy | None, *, is_held: bool) -> Write:
        """Unless `is_held`, the model is from before whatever the guard has just found."""
        trainer, stream = self._trainer, None
        position = self._source.position() if kind == "checkpoint" else None
        if position:
            parts = {name: part.state() for name, part in self._parts.items()}
            stream = gather({"source": position, "lineage": State({"undone": self._undone}), **parts})
        fault_from = self._holds.fault_from if is_held else None
        spare = fallback.version if (fallback := self._writes.fallback) else None
        why = self._holds.reason(held_by) if is_held or not held_by else "it was taken at the first sign of a fault"
        model, forgotten = trainer.export(kind), self._forgetting.carried_out
        draft = Draft(kind, model, stream, trainer.events, held_by, why, self._traffic(), fault_from, spare, forgotten)
        self._schedule.saved(trainer.events, self._progress, checkpoint=kind == "checkpoint")
        return self._writes.begin(draft, position, is_spare=not is_held)

    def _traffic(self) -> Traffic:
        guard, recent = self._trainer.guard, self._trainer.validation.quality().recent
        kinds = tuple(dict.fromkeys(warning.kind for warning in guard.warnings()))
        return Traffic(guard.watch.event_time(), recent.observed_ctr, recent.logloss, kinds, guard.events_read)

    def _wait_for_write(self) -> None:
        if write := self._writes.under_way:
            try:
                self._collect(write)
            except Unreachable as error:
                logger.error("A snapshot was not written. Learning goes on, and the write is tried again: %s", error)
                self._schedule.again(checkpoint=bool(write.position))

    def _collect(self, write: Write) -> Manifest:
        next_version = (self._writes.status.version or 0) + 1
        manifest = self._writes.finish(write)
        if manifest.version != next_version:
            self._reporter.hurry()  # after a gap in the versions, servers on S3 learn of the new one from the status
        if manifest.published:
            self._holds.note_published(manifest)
        if not self._periodic:
            self._provisional.append(manifest)
        if write.position:
            self._source.checkpointed(write.position)
        return manifest

    def _remove_provisional(self) -> None:
        if not self._periodic:
            with suppress(Failure):  # the run's own outcome matters more
                self._wait_for_write()
                if self._provisional:
                    remove_provisional(self._store, self._provisional, self.last)


class NoPublisher:
    """Stands in for a publisher where nothing is to be saved."""

    position = last = None
    must_start_again = False

    def start(self, source: Source, status: Status) -> None: ...

    def follow_orders(self) -> None: ...

    def save_before_doubt(self) -> None: ...

    def save_if_due(self) -> None: ...

    def save_last(self, *, at_end: bool) -> None: ...

    def status_due(self) -> bool:
        return False

    def complete(self, status: Status) -> Status:
        return status

    def send_if_due(self, status: Status) -> None: ...

    def close(self, status: Status) -> None: ...

    def release(self) -> None: ...


Publishing = Publisher | NoPublisher
