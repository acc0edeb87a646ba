"""Keeps the status file fresh, and brings the operator's orders back, without making the learner wait."""

import logging
import operator
import time
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec
from msgspec.structs import replace

from onnstream.model.state import State
from onnstream.model.validation.ledger import LedgerPage
from onnstream.stream.publishing.value_counters import ValueCounters
from onnstream.stream.status import Status, Totals
from onnstream.stream.store.erasures import StandingErasures
from onnstream.stream.store.errors import DamagedOrder, Unreachable
from onnstream.stream.store.lease import Lease
from onnstream.stream.store.orders import Accept, Rewind
from onnstream.stream.store.store import Store

logger = logging.getLogger(__name__)


class Reporter:
    def __init__(self, store: Store, every_seconds: float, lease: Lease) -> None:
        self._store, self._every_seconds, self._lease = store, every_seconds, lease
        self._thread = ThreadPoolExecutor(1, "status")  # its own, so that a long checkpoint doesn't age the status
        self._writing: Future[None] | None = None
        self._due_at = 0.0
        self._failing = False
        self._written_ledger: LedgerPage | None = None
        self.previous = previous = store.read_status()  # the last learner's
        self._reported = previous.totals if previous else Totals()
        self.value_counters = ValueCounters(previous)
        self._undone = Totals()  # by rewinds, and still counted
        self._damage: set[str] = set()  # to orders, as it has been logged
        self.rewind: Rewind | None = None
        self._read_orders()

    def monotonic(self, totals: Totals) -> Totals:
        """The model's own totals, as counters that go on from what the store has shown."""
        self._reported = self._reported.combine(totals.combine(self._undone, operator.add), max)
        return self._reported

    def count_on_from(self, totals: Totals, *, only_skipped: bool) -> None:
        """Says that a rewind has set the model's own totals back to these. A counter that is left out stands still."""
        undone = self.monotonic(totals).combine(totals, operator.sub)
        self._undone = replace(self._undone, skipped_events=undone.skipped_events) if only_skipped else undone

    def due(self) -> bool:
        return time.monotonic() >= self._due_at and (self._writing is None or self._writing.done())

    def hurry(self) -> None:
        self._due_at = 0.0

    def send(self, status: Status, ledger: LedgerPage) -> None:
        if self._writing:
            self._writing.result()
        self._due_at = time.monotonic() + self._every_seconds
        self._writing = self._thread.submit(self._exchange, status, ledger)

    def latest_erasures(self) -> StandingErasures:
        """Asks the store now."""
        return self._thread.submit(self._store.erasures.read).result()

    def close(self) -> None:
        """Waits for the status that is being written."""
        self._thread.shutdown()

    def state(self) -> State:
        return State(msgspec.to_builtins(self._undone, str_keys=True))

    def restore(self, state: State) -> None:
        self._undone = msgspec.convert(state.values, Totals, str_keys=True)

    def _exchange(self, status: Status, ledger: LedgerPage) -> None:
        if self._lease.lost:
            return
        try:
            self._store.write_status(status)
            self._read_orders()
            if ledger != self._written_ledger:
                self._store.write_ledger(ledger)
                self._written_ledger = ledger
        except Unreachable as error:
            if not self._failing:
                logger.warning("The status is not written until the store is back: %s", error)
            self._failing = True
        else:
            self._failing = False

    def _read_orders(self) -> None:
        self.pinned, unreadable_pin = self._store.read_pin()
        self.is_pinned = self.pinned is not None or unreadable_pin is not None
        self.erasures = self._store.erasures.read()
        damage = {*self.erasures.damage.values(), *filter(None, [unreadable_pin])}
        try:
            self.accepted = self._store.read_order(Accept)
        except DamagedOrder as error:
            self.accepted = None
            damage.add(str(error))
        try:
            self.rewind = self._store.read_order(Rewind)  # damage is said now, since the next start would be refused
        except DamagedOrder as error:
            damage.add(str(error))
        for cause in sorted(damage - self._damage):
            logger.warning("%s", cause)
        self._damage = damage
