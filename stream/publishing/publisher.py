"""Ties a learner to its store: resumes it, and saves its snapshots and its status as they fall due."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Self

from msgspec.structs import replace

from model.errors import ConfigError
from model.state import ExportKind, State, Stateful, gather, scatter
from stream.publishing.holds import Holds
from stream.publishing.reporter import Reporter
from stream.publishing.resuming import resume
from stream.publishing.schedule import Schedule
from stream.source import Source
from stream.status import Hold, SnapshotStatus, Status, Suspicions
from stream.store.catalog import Catalog
from stream.store.errors import Unreachable
from stream.store.lease import take_lease
from stream.store.manifest import Manifest, Traffic
from stream.store.orders import Accept, Rewind
from stream.store.settings import StoreSettings
from stream.store.store import Store
from stream.store.writer import Draft, Writer
from stream.trainer import Trainer

logger = logging.getLogger(__name__)


class Publisher:
    """The learning thread only copies what is to be saved. Another writes it, one snapshot at a time."""

    def __init__(
        self, settings: StoreSettings, trainer: Trainer, *, periodic: bool = True, may_resume: bool = True
    ) -> None:
        """Takes the model's lease, and restores the trainer. Unless `periodic`, only the last checkpoint is written.

        `Loop.run` gives the lease back. Use `with` wherever something can fail before that.
        """
        self._settings, self._trainer, self._periodic = settings, trainer, periodic
        self._store = Store(settings.url)
        with ExitStack() as held:
            self._lease = held.enter_context(take_lease(settings.url))
            catalog = self._store.catalog()
            if not may_resume and catalog.checkpoints():
                raise ConfigError(
                    f"{settings.url} already holds a checkpoint. Go on from it with --resume, or change [store] url"
                )
            self._rewind = self._store.read_rewind(catalog)
            self._store.check_writable(must_delete=self._rewind is not None)  # or every start would rewind again
            self._writer = Writer(self._store, settings.keep_days, self._lease)
            self._reporter = held.enter_context(closing(Reporter(self._store, settings.every_seconds, self._lease)))
            self._holds = Holds(trainer)
            self._parts: dict[str, Stateful] = {"trainer": trainer, "holds": self._holds, "undone": self._reporter}
            self._thread = held.enter_context(ThreadPoolExecutor(1, "snapshots"))
            self._writing: Future[Manifest] | None = None
            self._writing_position: State | None = None  # where the snapshot being written is a checkpoint
            self.position = self._resume(catalog)  # where the source is to go on
            self._held = held.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def start(self, source: Source, status: Status) -> None:
        self._source = source
        self._store.remove_drafts()
        self._progress = status.totals
        self._schedule = Schedule(self._settings, status.events, status.totals, has_checkpoint=bool(self.position))
        if self._rewind:
            self._carry_out(self._rewind, status)
        elif self._trainer.fields_changed:
            self._checkpoint_now()  # servers get the new fields without waiting for traffic

    def follow_orders(self) -> None:
        if accepted := self._reporter.accepted:
            suspicions = Suspicions(accepted.opened_at, accepted.gate_shut_at, accepted.warnings)
            if self._trainer.guard.accept(suspicions):
                self._schedule.again(checkpoint=True)  # also on a quiet topic, and so that no crash undoes it

    def save_if_due(self) -> None:
        if self._lease.lost:
            self._lease.confirm()  # which says why this learner stops
        if self._writing and self._writing.done():
            self._collect_or_retry(self._writing)
        if self._writing or not self._periodic:
            return
        if self._schedule.checkpoint_due(self._trainer.events, self._progress):
            self._save("checkpoint")
        elif self._schedule.snapshot_due(self._trainer.events) and not self._holds.catching_up:
            self._save("delta" if self._writer.takes_delta else "full")

    def save_last(self, *, at_end: bool) -> None:
        if self._writing:
            self._collect_or_retry(self._writing)
        if at_end and self._holds.catching_up:  # and there is nothing left to catch up with
            self._holds.forget_served()
        self._checkpoint_now()

    def status_due(self) -> bool:
        return self._periodic and self._reporter.due()

    def complete(self, status: Status) -> Status:
        """Adds the store's side to the loop's status."""
        self._progress = status.totals
        causes: dict[Hold, object] = {
            "pin": self._reporter.is_pinned,
            "gate": self._holds.objection,
            "catch_up": self._holds.catching_up,
            "warning": self._trainer.guard.holding_warning(),
        }
        return replace(
            status,
            every_seconds=self._settings.every_seconds,
            totals=self._reporter.monotonic(status.totals),
            gate_objection=self._holds.objection,
            holds=(*status.holds, *(hold for hold, cause in causes.items() if cause)),
            snapshots=replace(self._snapshots, pinned_version=self._reporter.pinned),
        )

    def send_if_due(self, status: Status) -> None:
        if self.status_due():
            self._reporter.send(status, self._trainer.ledger.page())

    def close(self, status: Status) -> None:
        last = replace(status, phase="stopped" if self._periodic else "trained", events_per_second=0.0)
        self._reporter.send(last, self._trainer.ledger.page())
        self.release()

    def release(self) -> None:
        """Waits for the writes under way, and then gives the lease back. It may be called again."""
        self._held.close()

    def _resume(self, catalog: Catalog) -> State | None:
        checkpoint, saved = resume(self._store, catalog, self._rewind, self._trainer.learner) or (None, State())
        parts = scatter(saved)
        self._undone = checkpoint.undone if checkpoint else []
        if checkpoint:
            for name, part in self._parts.items():
                part.restore(parts[name])
            # After this export the learner's changes count from the checkpoint, so a restart costs no new base.
            if self._periodic and self._trainer.learner.export("full").definition == checkpoint.definition:
                self._writer.build_on(checkpoint)
        published = next(iter(catalog.published()), None)
        if self._rewind:
            self._holds.forget_served()
        elif published and published.version >= (checkpoint.version if checkpoint else 0):
            self._holds.note_published(published)
        if self._holds.catching_up:
            logger.info("Servers keep their model until this learner has caught up with it")
        self._snapshots = SnapshotStatus(
            version=max(catalog.versions, default=None),
            published_version=published.version if published else None,
            checkpoint_time=checkpoint.created if checkpoint else None,
        )
        return parts.get("source")

    def _carry_out(self, rewind: Rewind, status: Status) -> None:
        """A kill before the order is removed only makes the next start rewind again."""
        self._reporter.count_on_from(status.totals)
        self._trainer.guard.bad_spans += rewind.spans
        self._undone = [*self._undone, [rewind.version + 1, self._snapshots.version or 0]]
        # The same events raise the same doubts again, and an order that accepted them is undone with all else.
        self._store.remove_order(Accept)
        self._reporter.accepted = None
        self._checkpoint_now()
        self._store.remove_order(Rewind)

    def _checkpoint_now(self) -> None:
        manifest = self._collect(self._save("checkpoint"))
        logger.info("Wrote checkpoint %d, which has learned %s events", manifest.version, f"{manifest.events:,}")

    def _save(self, kind: ExportKind) -> Future[Manifest]:
        trainer = self._trainer
        trainer.settle()
        held_by, stream = self._holds.decide(self._source.stats().rejected), None
        self._writing_position = self._source.position() if kind == "checkpoint" else None
        if self._writing_position:
            parts = {name: part.state() for name, part in self._parts.items()}
            stream = gather({"source": self._writing_position, "lineage": State({"undone": self._undone}), **parts})
        draft = Draft(
            kind, trainer.learner.export(kind), stream, trainer.events, held_by, self._holds.reason, self._traffic()
        )
        self._schedule.saved(trainer.events, self._progress, checkpoint=kind == "checkpoint")
        self._writing = self._thread.submit(self._writer.write, draft)
        return self._writing

    def _traffic(self) -> Traffic:
        guard, recent = self._trainer.guard, self._trainer.validation.quality().recent
        kinds = tuple(dict.fromkeys(warning.kind for warning in guard.warnings()))
        return Traffic(guard.watch.event_time(), recent.observed_ctr, recent.logloss, kinds)

    def _collect_or_retry(self, writing: Future[Manifest]) -> None:
        try:
            self._collect(writing)
        except Unreachable as error:
            logger.error("A snapshot was not written. Learning goes on, and the write is tried again: %s", error)
            self._snapshots = replace(self._snapshots, failures=self._snapshots.failures + 1)
            self._schedule.again(checkpoint=bool(self._writing_position))

    def _collect(self, writing: Future[Manifest]) -> Manifest:
        self._writing = None
        manifest = writing.result()
        if manifest.version != (self._snapshots.version or 0) + 1:
            self._reporter.hurry()  # after a gap in the versions, servers on S3 learn of the new one from the status
        self._snapshots = _counting(self._snapshots, manifest)
        if manifest.published:
            self._holds.note_published(manifest)
        if self._writing_position:
            self._source.checkpointed(self._writing_position)
        return manifest


class NoPublisher:
    """Stands in for a publisher where nothing is to be saved."""

    position = None

    def start(self, source: Source, status: Status) -> None: ...

    def follow_orders(self) -> None: ...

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


def _counting(status: SnapshotStatus, manifest: Manifest) -> SnapshotStatus:
    return replace(
        status,
        version=manifest.version,
        published_version=manifest.version if manifest.published else status.published_version,
        checkpoint_time=manifest.created if manifest.checkpoint else status.checkpoint_time,
        written=status.written | {manifest.kind: status.written.get(manifest.kind, 0) + 1},
        written_bytes=status.written_bytes + manifest.size,
        held_back=status.held_back + (manifest.held_by == "gate"),
    )
