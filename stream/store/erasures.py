"""The orders of `forget`. Each is a file of its own, which holds keys and never changes.

An order stands while a kept snapshot knows its values, or a learner that went on from one could meet them again.
"""

import logging
import math
import re
import secrets
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import xxhash

from onnstream.model.state import Erasure
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.storage.interface import Storage

logger = logging.getLogger(__name__)

ERASURES_FOLDER = "forget"
_FILE_NAME = re.compile(r"(\d{1,16}-[0-9a-f]{8})\.keys")  # it begins with `until`, in milliseconds
_CHECKSUM_BYTES = 16


class StandingErasures(NamedTuple):
    """Both by the order's name."""

    whole: dict[str, Erasure]
    damage: dict[str, str]

    @property
    def names(self) -> set[str]:
        return {*self.whole, *self.damage}


class Erasures:
    """Any call may raise Unreachable."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._seen: dict[str, tuple[object, Erasure | None]] = {}  # with the file's stamp; None for a damaged one

    def add(self, erasure: Erasure) -> str:
        """Gives its name. The file has a checksum of the rest, the field's name, a zero byte and the keys."""
        name = f"{math.ceil(1000 * erasure.until)}-{secrets.token_hex(4)}"
        body = erasure.field.encode() + b"\0" + erasure.keys.astype("<u8").tobytes()
        self._storage.write(_file_of(name), [xxhash.xxh3_128_digest(body), body])
        return name

    def names(self) -> set[str]:
        return set(self._stamps())

    def read(self) -> StandingErasures:
        seen = {}
        for name, stamp in self._stamps().items():
            known = self._seen.get(name)
            try:
                seen[name] = known if known and known[0] == stamp else (stamp, self._read(name))
            except FileNotFoundError:  # pruned since it was listed
                continue
        self._seen = seen
        return StandingErasures(
            {name: erasure for name, (_, erasure) in seen.items() if erasure},
            {
                name: f"{_file_of(name)} in {self._storage.url} is damaged, so its values may not be forgotten. "
                "Run `onnstream forget` with them again, and then delete the file"
                for name, (_, erasure) in seen.items()
                if not erasure
            },
        )

    def remove_spent(self, kept: Collection[Manifest]) -> None:
        """For good. `kept` are all the store's snapshots."""
        if not (checkpoints := [manifest for manifest in kept if manifest.checkpoint]):
            return
        carried_out = set.intersection(*(set(manifest.forgotten) for manifest in kept))
        times = [each.traffic.event_time for each in checkpoints if each.traffic.event_time is not None]
        for name, stamp in self._stamps().items() if carried_out else ():
            if name in carried_out and _until_of(name) < min(times, default=math.inf):
                self._storage.erase(_file_of(name), stamp)
                logger.info("Removed %s, since no snapshot is left that knew its values", _file_of(name))

    def _stamps(self) -> dict[str, object]:
        files = self._storage.names(ERASURES_FOLDER)
        return {match[1]: files[file] for file in sorted(files) if (match := _FILE_NAME.fullmatch(file))}

    def _read(self, name: str) -> Erasure | None:
        data = self._storage.read(_file_of(name))
        checksum, body = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if checksum != xxhash.xxh3_128_digest(body):
            return None
        field, _, keys = body.partition(b"\0")
        return Erasure(field.decode(), _until_of(name), np.frombuffer(keys, "<u8"))


def _file_of(name: str) -> str:
    return f"{ERASURES_FOLDER}/{name}.keys"


def _until_of(name: str) -> float:
    return int(name.partition("-")[0]) / 1000
