"""Which models a store holds, and which of them is in service.

`main` lies at the top of the store, and every other model in `models/NAME`, which is a store of its own. The truth
is in small files that have one writer each. `roster.json` repeats it, so that a server needs one request to follow it.
"""

from contextlib import suppress

import msgspec
from msgspec import Struct

from model.errors import Failure
from stream.store.settings import MAIN, MODEL_NAME, url_of_model
from stream.store.storage import open_storage
from stream.store.store import Store

_SUMMARY, _NAMES, _IN_SERVICE = "roster.json", "names", "in_service.txt"


class Models(Struct, frozen=True):
    serving: str = MAIN
    others: tuple[str, ...] = ()  # all but `main`, in order

    @property
    def names(self) -> tuple[str, ...]:
        return MAIN, *self.others


class Roster:
    """Any call may raise Unreachable."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._storage = open_storage(url)

    def read(self) -> Models:
        try:
            models = msgspec.json.decode(self._storage.read(_SUMMARY), type=Models)
        except FileNotFoundError:
            return Models()
        except (msgspec.DecodeError, UnicodeDecodeError):
            return self._work_out()
        return (
            models
            if models.serving in models.names and all(map(MODEL_NAME.fullmatch, models.names))
            else self._work_out()
        )

    def store_of(self, name: str) -> Store:
        return Store(url_of_model(self.url, name))

    def require(self, name: str) -> Store:
        if name not in (names := self.read().names):
            raise Failure(f'the store {self.url} has no model "{name}". It has: {", ".join(names)}')
        return self.store_of(name)

    def add(self, name: str) -> None:
        if name not in self.read().names:
            self._storage.write(f"{_NAMES}/{name}", [name.encode()])
            self._summarise()

    def put_in_service(self, name: str) -> None:
        self._storage.write(_IN_SERVICE, [name.encode()])
        if self._summarise().serving != name:
            raise Failure(
                f'the model "{name}" was removed, or another was promoted, just now. See `onnstream models list`'
            )

    def remove(self, name: str) -> None:
        """The name goes last, so that a removal which is cut short can be run again."""
        self.store_of(name).remove_everything()
        if name != MAIN:
            self._storage.remove(f"{_NAMES}/{name}")
            self._summarise()

    def _summarise(self) -> Models:
        """Of two who write at once, the later may have read too early. So each looks again after its write."""
        written = None
        while (models := self._work_out()) != written:
            self._storage.write(_SUMMARY, [msgspec.json.encode(written := models)])
        return models

    def _work_out(self) -> Models:
        others, serving = tuple(sorted(filter(MODEL_NAME.fullmatch, self._storage.names(_NAMES)))), MAIN
        with suppress(FileNotFoundError):
            serving = self._storage.read(_IN_SERVICE).decode(errors="replace").strip()
        return Models(serving if serving in others else MAIN, others)
