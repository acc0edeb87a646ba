"""Reads and writes the files of a store. It alone knows their names."""

import logging
import re
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from onnstream.model.errors import Failure
from onnstream.model.state import Arrays
from onnstream.model.validation.ledger import LedgerPage
from onnstream.stream.status import Status
from onnstream.stream.store.catalog import Catalog
from onnstream.stream.store.erasures import ERASURES_FOLDER, Erasures
from onnstream.stream.store.errors import Damaged, DamagedOrder, Undeletable, Unreachable
from onnstream.stream.store.manifest import Manifest, StoredFile
from onnstream.stream.store.orders import Accept, Order, Pin, Rewind
from onnstream.stream.store.settings import S3_SCHEME
from onnstream.stream.store.storage import open_storage
from onnstream.stream.store.tensors import encode_arrays, map_arrays
from onnstream.stream.store.upgrade.documents import upgrade_rewind, upgrade_status

logger = logging.getLogger(__name__)

SomeOrder = TypeVar("SomeOrder", bound=Order)
Note = TypeVar("Note", bound=msgspec.Struct)

_STATUS, _LEDGER = "status.json", "ledger.json"
_MANIFEST_NAME = re.compile(r"(\d{12})\.json")
_FOLDER_NAME = re.compile(r"(\d{12})-[0-9a-f]{16}")
_PART_NAME = re.compile(rf"{_FOLDER_NAME.pattern}/[^/]+\.safetensors")


class Store:
    """Any call may raise Unreachable."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._storage = open_storage(url)
        self.erasures = Erasures(self._storage)
        self._seen: dict[int, tuple[object, Manifest | Damaged]] = {}  # by version, with the file's stamp
        # A definition is thousands of objects. Decoded for each new snapshot, they set off Python's full collections.
        self._created: dict[tuple[int, bytes], Manifest] = {}  # the last, by its version and its file's bytes
        self._damaged_notes: set[str] = set()

    def catalog(self) -> Catalog:
        pinned, unreadable_pin = self.read_pin()  # first, so that the listing holds what it names
        seen = {}
        for name, stamp in sorted(self._storage.names("manifests").items()):
            if match := _MANIFEST_NAME.fullmatch(name):
                version = int(match[1])
                known = self._seen.get(version)
                if entry := known[1] if known and known[0] == stamp else self._read_manifest(version):
                    seen[version] = stamp, entry
        self._seen = seen
        return Catalog(
            manifests={version: entry for version, (_, entry) in seen.items() if isinstance(entry, Manifest)},
            unreadable={version: entry for version, (_, entry) in seen.items() if isinstance(entry, Damaged)},
            pinned=pinned,
            unreadable_pin=unreadable_pin,
        )

    def manifest_changed(self, version: int) -> bool:
        """Whether it has come, gone or been replaced since the last catalog. On S3 this is one HEAD request."""
        stamp, _ = self._seen.get(version, (None, None))
        return self._storage.stamp(_manifest_name(version)) != stamp

    def read_pin(self) -> tuple[int | None, str | None]:
        """The pinned version, or else what is wrong with the pin's file. Neither where there is no pin."""
        try:
            pin = self.read_order(Pin)
        except DamagedOrder as damage:
            return None, str(damage)
        return pin.version if pin else None, None

    def map_part(self, manifest: Manifest, part: str) -> Arrays:
        """It takes memory only where it is read. A file from S3 lies under TMPDIR for as long as its arrays live."""
        if not self.url.startswith(S3_SCHEME):
            self.verify(manifest, [part])
            with suppress(FileNotFoundError):  # pruned just now, as the copy will say
                return map_arrays(Path(self.url, _part_name(manifest.folder, part)), "c")
        try:
            with tempfile.TemporaryDirectory(prefix="onnstream-") as folder:
                self.copy_part(manifest, part, Path(folder, part))
                return map_arrays(Path(folder, part), "c")
        except OSError as error:
            raise Failure(
                f"cannot copy snapshot {manifest.version} to {tempfile.tempdir or 'a temporary folder'}: "
                f"{error.strerror}. Set TMPDIR to a folder with room for {manifest.size / 1e6:,.1f} MB"
            ) from error

    def copy_part(self, manifest: Manifest, part: str, path: Path) -> None:
        try:
            with path.open("wb") as file:
                file.writelines(self._verified_pieces(manifest, part))
        except BaseException:
            path.unlink(missing_ok=True)
            raise

    def verify(self, manifest: Manifest, parts: Iterable[str]) -> None:
        for part in parts:
            for _ in self._verified_pieces(manifest, part):
                pass

    def new_folder(self, version: int) -> str:
        """Its random half keeps a second learner's files apart from ours until one of the two loses."""
        return f"{version:012}-{secrets.token_hex(8)}"

    def folders(self) -> dict[str, int]:
        """Each data folder and its version, whether or not it got a manifest."""
        return {name: int(match[1]) for name in self._storage.names("data") if (match := _FOLDER_NAME.fullmatch(name))}

    def write_part(self, folder: str, part: str, arrays: Arrays) -> StoredFile:
        pieces, checksum = list(encode_arrays(arrays)), xxhash.xxh3_128()

        def in_turn() -> Iterator[bytes | memoryview]:
            for piece in pieces:
                checksum.update(piece)  # which brings it into the processor's cache for the write
                yield piece

        self._storage.write(_part_name(folder, part), in_turn())
        return StoredFile(sum(map(len, pieces)), checksum.hexdigest())

    def create_manifest(self, manifest: Manifest) -> None:
        """FileExistsError if its version is taken."""
        self._storage.create(_manifest_name(manifest.version), data := manifest.encode())
        if not manifest.checkpoint:  # whose state would not come back from JSON in the same types
            self._created = {(manifest.version, data): manifest}

    def remove_manifest(self, version: int) -> None:
        """For good, as the last catalog read it. A bucket with versioning can still restore one that was damaged."""
        stamp, entry = self._seen.get(version, (None, None))
        if isinstance(entry, Manifest):
            self._storage.erase(_manifest_name(version), stamp)
        else:
            self._storage.remove(_manifest_name(version))

    def remove_folder(self, folder: str) -> None:
        """For good."""
        self._storage.erase_folder(f"data/{folder}")

    def remove_stray_folder(self, folder: str, version: int) -> None:
        """One that no manifest names. If its manifest can be restored, so can the folder."""
        if self._storage.may_be_restored(_manifest_name(version)):
            self._storage.remove_folder(f"data/{folder}")
        else:
            self.remove_folder(folder)

    def abort_uploads(self) -> bool:
        """Those that a kill or an outage has left, if S3 answers. Only for the lease's holder, between its writes."""
        try:
            self._storage.abort_uploads("data", _PART_NAME)
        except Unreachable as error:  # no reason not to learn, or not to prune
            logger.warning("Unfinished uploads may stay for now: %s", error)
            return False
        return True

    def read_status(self) -> Status | None:
        return self._read_note(_STATUS, Status)

    def write_status(self, status: Status) -> None:
        self._storage.rewrite(_STATUS, msgspec.json.encode(status))

    def read_ledger(self) -> LedgerPage | None:
        return self._read_note(_LEDGER, LedgerPage)

    def write_ledger(self, page: LedgerPage) -> None:
        self._storage.rewrite(_LEDGER, msgspec.json.encode(page))

    def remove_everything(self) -> None:
        """Of this model, and none of those that lie under it. A bucket with versioning can still restore it."""
        self.abort_uploads()
        for folder in ("manifests", "data", ERASURES_FOLDER):
            if self._storage.names(folder):
                self._storage.remove_folder(folder)
        for name in (Pin.file, Rewind.file, Accept.file, _LEDGER, _STATUS):
            if self._storage.stamp(name) is not None:
                self._storage.remove(name)

    def read_order(self, kind: type[SomeOrder]) -> SomeOrder | None:
        """None only where there is none. Raises DamagedOrder."""
        try:
            data = self._storage.read(kind.file)
            return msgspec.json.decode(upgrade_rewind(data) if kind is Rewind else data, type=kind)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            cause = " ".join(str(error).split())  # it may quote a key with a line break
            raise DamagedOrder(f"{kind.file} in {self.url} is damaged: {cause}. {kind.remedy}") from error

    def order_stamp(self, kind: type[Order]) -> object | None:
        """It changes when the order's file does."""
        return self._storage.stamp(kind.file)

    def read_rewind(self, catalog: Catalog) -> Rewind | None:
        """Raises DamagedOrder also for one whose snapshot is not there."""
        rewind = self.read_order(Rewind)
        if rewind and rewind.version not in catalog.versions:
            raise DamagedOrder(Rewind.naming_nothing(rewind.version))
        return rewind

    def order_damage(self, catalog: Catalog) -> list[str]:
        """What is wrong with each order that is damaged."""
        found = [catalog.pin_damage] if catalog.pin_damage else []
        try:
            self.read_rewind(catalog)
        except DamagedOrder as damage:
            found.append(str(damage))
        try:
            self.read_order(Accept)
        except DamagedOrder as damage:
            found.append(str(damage))
        return [*found, *self.erasures.read().damage.values()]

    def write_order(self, order: Order) -> None:
        self._storage.write(order.file, [msgspec.json.encode(order)])

    def remove_order(self, kind: type[Order]) -> None:
        if self._storage.stamp(kind.file) is not None:
            self._storage.remove(kind.file)

    def remove_drafts(self) -> None:
        """The half-written files that a kill has left outside the data folders."""
        self.abort_uploads()
        self._storage.remove_drafts("manifests/*.json")
        self._storage.remove_drafts(_STATUS)
        self._storage.remove_drafts(_LEDGER)

    def check_writable(self, *, must_delete: bool = True) -> None:
        """Unless `must_delete`, a store that refuses deletes gets only a warning."""
        name = f"probe-{secrets.token_hex(4)}"
        self._storage.create(name, b"probe")
        try:
            self._storage.erase(name, self._storage.stamp(name))
        except Undeletable as error:
            if must_delete:
                raise
            logger.warning("Old snapshots will pile up: %s", error)

    def _read_manifest(self, version: int) -> Manifest | Damaged | None:
        try:
            data = self._storage.read(_manifest_name(version))
            return self._created.get((version, data)) or Manifest.decode(data, version)
        except FileNotFoundError:  # pruned since it was listed
            return None
        except Damaged as damage:
            logger.warning("Passing over a snapshot in %s: %s", self.url, damage)
            return damage

    def _read_note(self, name: str, kind: type[Note]) -> Note | None:
        """None where the file is absent or damaged."""
        try:
            data = self._storage.read(name)
            note = msgspec.json.decode(upgrade_status(data) if kind is Status else data, type=kind)
        except FileNotFoundError:
            note = None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if name not in self._damaged_notes:
                logger.warning("Ignoring %s in %s, which is damaged: %s", name, self.url, error)
            self._damaged_notes.add(name)
            return None
        self._damaged_notes.discard(name)
        return note

    def _verified_pieces(self, manifest: Manifest, part: str) -> Iterator[bytes]:
        """Raises Damaged, at the latest after the last piece."""
        name, expected = _part_name(manifest.folder, part), manifest.files[part]
        checksum, size = xxhash.xxh3_128(), 0
        try:
            for piece in self._storage.stream(name):
                size += len(piece)
                if size > expected.bytes:
                    break
                checksum.update(piece)
                yield piece
        except FileNotFoundError as error:
            raise Damaged(f"snapshot {manifest.version} is damaged: {name} is missing") from error
        if StoredFile(size, checksum.hexdigest()) != expected:
            raise Damaged(f"snapshot {manifest.version} is damaged: {name} does not match its checksum")


def _manifest_name(version: int) -> str:
    return f"manifests/{version:012}.json"


def _part_name(folder: str, part: str) -> str:
    return f"data/{folder}/{part}.safetensors"
