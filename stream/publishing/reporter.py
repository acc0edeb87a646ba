"""Keeps the status file fresh, and brings the operator's orders back, without making the learner wait."""

import logging
import operator
import time
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from model.state import State
from model.validation.ledger import LedgerPage
from stream.status import Status, Totals
from stream.store.errors import Unreachable
from stream.store.orders import Accept
from stream.store.store import Store

logger = logging.getLogger(__name__)


class Reporter:
    def __init__(self, store: Store, every_seconds: float) -> None:
        self._store, self._every_seconds = store, every_seconds
        self._thread = ThreadPoolExecutor(1, "status")  # its own, so that a long checkpoint doesn't age the status
        self._writing: Future[None] | None = None
        self._due_at = 0.0
        self._failing = False
        self._written_ledger: LedgerPage | None = None
        previous = store.read_status()
        self._reported = previous.totals if previous else Totals()
        self._undone = Totals()  # by rewinds, and still counted
        self._read_orders()

    def monotonic(self, totals: Totals) -> Totals:
        """The model's own totals, as counters that go on from what the store has shown."""
        self._reported = self._reported.combine(totals.combine(self._undone, operator.add), max)
        return self._reported

    def count_on_from(self, totals: Totals) -> None:
        """Says that a rewind has set the model's own totals back to these."""
        self._undone = self.monotonic(totals).combine(totals, operator.sub)

    def due(self) -> bool:
        return time.monotonic() >= self._due_at and (self._writing is None or self._writing.done())

    def hurry(self) -> None:
        self._due_at = 0.0

    def send(self, status: Status, ledger: LedgerPage) -> None:
        if self._writing:
            self._writing.result()
        self._due_at = time.monotonic() + self._every_seconds
        self._writing = self._thread.submit(self._exchange, status, ledger)

    def close(self, status: Status, ledger: LedgerPage) -> None:
        self.send(status, ledger)
        self._thread.shutdown()

    def state(self) -> State:
        return State(msgspec.to_builtins(self._undone, str_keys=True))

    def restore(self, state: State) -> None:
        self._undone = msgspec.convert(state.values, Totals, str_keys=True)

    def _exchange(self, status: Status, ledger: LedgerPage) -> None:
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
        self.pinned, self.accepted = self._store.pinned(), self._store.read_order(Accept)
