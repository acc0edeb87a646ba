"""Which models a store holds, and which of them is in service.

`main` lies at the top of the store, and every other model in `models/NAME`, which is a store of its own. The truth
is in small files that have one writer each. `roster.json` repeats it, so that a server needs one request to see a
change, and so that either file can stand in for the other when that is damaged.
"""

import logging
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from onnstream.model.errors import Failure
from onnstream.stream.store.errors import DamagedOrder
from onnstream.stream.store.lease import take_lease
from onnstream.stream.store.settings import MAIN, MODEL_NAME, url_of_model
from onnstream.stream.store.storage import open_storage
from onnstream.stream.store.store import Store

logger = logging.getLogger(__name__)

_SUMMARY, _NAMES, _IN_SERVICE = "roster.json", "names", "in_service.txt"


class Models(Struct, frozen=True):
    serving: str
    others: tuple[str, ...]  # all but `main`, in order

    @property
    def names(self) -> tuple[str, ...]:
        return MAIN, *self.others


ONLY_MAIN = Models(MAIN, ())


class _Reading(NamedTuple):
    summary: bytes | None  # as the file was
    models: Models
    damage: str | None  # to one file, for which the other stood in


class Roster:
    """Any call may raise Unreachable."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._storage = open_storage(url)
        self._last: _Reading | None = None

    def read(self) -> Models:
        """Raises DamagedOrder where neither file says which model is in service."""
        summary = self._read_file(_SUMMARY)
        if self._last is None or summary != self._last.summary or self._last.damage:
            before, self._last = self._last, self._work_out(summary)
            if self._last.damage and self._last != before:
                logger.warning("%s", self._last.damage)
        return self._last.models

    def damage(self) -> str | None:
        """What is wrong with the files, whether or not `read` gets past it."""
        try:
            return self._work_out(self._read_file(_SUMMARY)).damage
        except DamagedOrder as damage:
            return str(damage)

    def names(self) -> tuple[str, ...]:
        return MAIN, *sorted(filter(MODEL_NAME.fullmatch, self._storage.names(_NAMES)))

    def has_removed(self, name: str) -> bool:
        """Of a model that has no snapshots left. It is False where the whole store has gone, as a lost mount does."""
        if name == MAIN:
            return self.read().serving != MAIN
        return name not in self.names() and self._read_file(_SUMMARY) is not None

    def store_of(self, name: str) -> Store:
        return Store(url_of_model(self.url, name))

    def require(self, name: str) -> Store:
        if name not in (names := self.names()):
            raise Failure(f'the store {self.url} has no model "{name}". It has: {", ".join(names)}')
        return self.store_of(name)

    def add(self, name: str) -> None:
        summary = _decode(self._read_file(_SUMMARY))
        if name not in self.names() or summary is None or name not in summary.names:
            self._storage.write(f"{_NAMES}/{name}", [name.encode()])
            with suppress(DamagedOrder):  # that is for `promote` to mend, and no reason not to learn
                self._summarise()

    def put_in_service(self, name: str) -> None:
        self._storage.write(_IN_SERVICE, [f"{name}\n".encode()])
        if self._summarise().serving != name:
            raise Failure(
                f'the model "{name}" was removed, or another was promoted, just now. See `onnstream models list`'
            )

    def remove(self, name: str) -> None:
        """The name goes last, so that a removal which is cut short can be run again."""
        store = self.require(name)
        self._refuse_if_in_service(name)
        with take_lease(store.url):
            self._refuse_if_in_service(name)  # the lease may have been long in coming
            store.remove_everything()
            if name != MAIN:
                self._storage.remove(f"{_NAMES}/{name}")
                self._summarise()

    def _refuse_if_in_service(self, name: str) -> None:
        if self.read().serving == name:
            raise Failure(f'"{name}" is in service. Promote another model first')

    def _summarise(self) -> Models:
        """Of two who write at once, the later may have read too early. So each looks again after its write."""
        written = None
        while (models := self._work_out(self._read_file(_SUMMARY)).models) != written:
            self._storage.write(_SUMMARY, [msgspec.json.encode(written := models)])
        return models

    def _work_out(self, summary: bytes | None) -> _Reading:
        order, names, repeated = self._read_file(_IN_SERVICE), self.names(), _decode(summary)
        second_copy = repeated.serving if repeated and repeated.serving in names else None
        if order is None:  # as it is until the first promotion
            named = None if repeated and repeated.serving != MAIN else MAIN
        else:
            named = _name_in(order, names, second_copy)
        if (serving := named or second_copy) is None:
            raise DamagedOrder(
                f"{_IN_SERVICE} in {self.url} is damaged or names no model, and {_SUMMARY} cannot stand in for it. "
                f"Say which model is in service with `onnstream promote NAME`. The store has: {', '.join(names)}"
            )
        never_promoted = summary is None and order is None
        faulty = _IN_SERVICE if named is None else None if never_promoted or second_copy == named else _SUMMARY
        damage = faulty and (
            f'{faulty} in {self.url} is damaged or out of date, so "{serving}" is in service by the other record. '
            f"Mend it with `onnstream promote {serving}`"
        )
        return _Reading(summary, Models(serving, names[1:]), damage)

    def _read_file(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._storage.read(name)
        return None


def _decode(summary: bytes | None) -> Models | None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(summary or b"", type=Models)
    return None


def _name_in(order: bytes, names: tuple[str, ...], second_copy: str | None) -> str | None:
    """Without the end of its line, `wide` may be what is left of `wide-2`."""
    name = order.decode(errors="replace").strip()
    may_be_cut = not order.endswith(b"\n") and any(other != name and other.startswith(name) for other in names)
    return name if name in names and (name == second_copy or not may_be_cut) else None
