"""The right to write a model, which one process has at a time.

In a folder it is a lock, which the system drops when its holder dies. On S3 it is a file that its holder keeps
rewriting. Another takes that over once it has watched it stand still, so no two clocks are ever compared.
"""

import fcntl
import logging
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self
from weakref import WeakSet

import msgspec

from onnstream.stream.store.errors import SecondLearner, Undeletable, Unreachable
from onnstream.stream.store.settings import S3_SCHEME
from onnstream.stream.store.storage.bucket import Bucket
from onnstream.stream.store.storage.folder import Folder

logger = logging.getLogger(__name__)

_LOCK_FILE, _LEASE_FILE = "writer.lock", "writer.json"
_RENEW_SECONDS, _EXPIRY_SECONDS, _LOOK_SECONDS = 5.0, 20.0, 0.25


class Lease:
    """Any thread may use it."""

    lost = False  # known to have passed to another, which may not be known before `confirm`

    def confirm(self) -> None:
        """Asks the store. Raises SecondLearner if the lease has passed to another, and Unreachable if in doubt."""
        raise NotImplementedError

    def release(self) -> None:
        """Never fails, and may be called again. The next writer need not wait."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def take_lease(url: str, *, wait: bool = True) -> Lease:
    """Raises SecondLearner, with the store unchanged, if another has it.

    On S3 only waiting tells a live holder from a killed one. Without `wait`, both count as live.
    """
    return _BucketLease(url, wait) if url.startswith(S3_SCHEME) else _FolderLease(url)


class _FolderLease(Lease):
    def __init__(self, url: str) -> None:
        self._url, self._folder, self._path = url, Folder(url), Path(url, _LOCK_FILE).absolute()
        self._descriptor: int | None = None
        self._lock()
        _folder_leases.add(self)

    def confirm(self) -> None:
        if not self._holds_the_file():  # someone has deleted or moved it
            try:
                self._lock()
            except SecondLearner:
                self.lost = True
                raise

    def release(self) -> None:
        with suppress(OSError):
            if self._holds_the_file():
                self._path.unlink()
        self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    def _lock(self) -> None:
        try:
            while not self._holds_the_file():  # its last holder may unlink it between our open and our lock
                self.close()
                self._descriptor = descriptor = self._folder.open_lock(_LOCK_FILE)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with suppress(OSError):  # the name only helps a person
                    os.ftruncate(descriptor, 0)
                    os.write(descriptor, _this_process().encode())
        except BlockingIOError:
            holder = os.pread(descriptor, 200, 0).decode(errors="replace")
            self.close()
            raise _refusal(self._url, holder) from None
        except OSError as error:
            self.close()
            raise Unreachable(
                f"cannot lock {self._path}: {error.strerror}. Put the store on a file system that has locks"
            ) from error

    def _holds_the_file(self) -> bool:
        with suppress(OSError):
            return self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        return False


_folder_leases: WeakSet[_FolderLease] = WeakSet()


def _close_inherited_locks() -> None:
    """Or a forked child that outlived a killed writer would keep its lock. A spawned one inherits none."""
    for lease in _folder_leases:
        lease.close()


os.register_at_fork(after_in_child=_close_inherited_locks)


class _Claim(msgspec.Struct, frozen=True):
    holder: str = ""
    token: str = ""
    renewals: int = 0  # so that each renewal changes the ETag
    released: bool = False  # only where the file cannot be deleted


class _BucketLease(Lease):
    def __init__(self, url: str, wait: bool) -> None:
        self._url, self._bucket = url, Bucket(url)
        self._claim = _Claim(_this_process(), secrets.token_hex(16))
        self._mutex, self._released = threading.RLock(), threading.Event()
        self._stamp = self._wait_for_turn(wait)
        if not self._write():
            raise _refusal(url, self._read().holder)
        threading.Thread(target=self._keep, name="lease", daemon=True).start()

    def confirm(self) -> None:
        with self._mutex:
            if self.lost or self._released.is_set() or not self._write():
                self.lost = True
                raise SecondLearner(
                    f"another learner has taken the store {self._url} over, or {_LEASE_FILE} was deleted from it. "
                    "A model has one writer, so this one stops. Start it again if no other runs"
                )

    def release(self) -> None:
        with self._mutex:
            if self._released.is_set():
                return
            try:
                self.confirm()  # so that it is still ours when the delete arrives
                try:
                    self._bucket.erase(_LEASE_FILE, self._stamp)
                except Undeletable:
                    self._write(released=True)
            except SecondLearner:
                pass
            except Unreachable as error:
                logger.warning("The next writer will wait %g seconds for this one's lease: %s", _EXPIRY_SECONDS, error)
            finally:
                self._released.set()

    def _wait_for_turn(self, wait: bool) -> object | None:
        """The stamp of a file that is nobody's, or None where there is no file."""
        first = stamp = self._bucket.stamp(_LEASE_FILE)
        since, has_said_so = time.monotonic(), False
        while stamp is not None and not (claim := self._read()).released:
            if stamp != first or not wait:
                raise _refusal(self._url, claim.holder)
            while stamp == first:
                waited = time.monotonic() - since
                if waited >= _EXPIRY_SECONDS:
                    return stamp
                if waited > 2 * _RENEW_SECONDS and not has_said_so:
                    has_said_so = True
                    logger.info("The last writer of %s gives no sign. Taking over once its lease runs out", self._url)
                time.sleep(_LOOK_SECONDS)
                stamp = self._bucket.stamp(_LEASE_FILE)
        return stamp

    def _keep(self) -> None:
        while not self.lost and not self._released.wait(self._written_at + _RENEW_SECONDS - time.monotonic()):
            if time.monotonic() - self._written_at >= _RENEW_SECONDS:
                with suppress(Unreachable, SecondLearner):  # the writer meets either at its next commit
                    self.confirm()

    def _write(self, *, released: bool = False) -> bool:
        """False if the file is no longer as this process left or found it."""
        self._written_at = time.monotonic()
        self._claim = msgspec.structs.replace(self._claim, renewals=self._claim.renewals + 1, released=released)
        while (stamp := self._bucket.swap(_LEASE_FILE, msgspec.json.encode(self._claim), self._stamp)) is None:
            # A write of our own may have arrived, and its answer been lost.
            found = self._bucket.stamp(_LEASE_FILE)
            if found in (None, self._stamp) or self._read().token != self._claim.token:
                return False
            self._stamp = found
        self._stamp = stamp
        return True

    def _read(self) -> _Claim:
        """A damaged file is someone's until it has stood still."""
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(self._bucket.read(_LEASE_FILE), type=_Claim)
        return _Claim()


def _this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _refusal(url: str, holder: str) -> SecondLearner:
    who = f" ({holder})" if holder and holder.isprintable() else ""
    return SecondLearner(
        f"another learner is writing to the store {url}{who}, and a model has one writer. "
        "Stop it first, or wait until it has finished"
    )
