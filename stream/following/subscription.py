"""Follows a store inside one process, which may be someone else's, and may fork."""

import os
import threading
from contextlib import ExitStack

from onnstream.model.encoding.settings import LimitSettings
from onnstream.stream.following.cache import private_cache
from onnstream.stream.following.follower import Follower, LoadedModel
from onnstream.stream.following.mirror import ListedMirror, SnapshotMirror, StatusMirror
from onnstream.stream.following.polling import poll
from onnstream.stream.store.loading import why_nothing_is_served
from onnstream.stream.store.roster import Roster
from onnstream.stream.store.store import Store
from onnstream.stream.store.watch import Watch

_CATCH_UP_SECONDS = 2.0  # the longest that a forked process's first reader waits for the newest model

# A fork waits for a load, or the child could inherit a lock of Numba's that no thread of its own will release.
_loading = threading.RLock()
os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


class Subscription:
    """To the model of this name, or with None to the one in service. It is loaded at once, or that raises a Failure.

    A forked process takes its snapshots from its parent's cache, so that they are in memory once. When the parent has
    ended or closed, the child reads the store itself.
    """

    def __init__(self, url: str, name: str | None, limits: LimitSettings) -> None:
        self._url, self._name, self._limits = url, name, limits
        self._stopping, self._caught_up = threading.Event(), threading.Event()
        self._resources = ExitStack()
        self._process = os.getpid()  # the one whose thread follows
        self._model: LoadedModel | None = None
        roster = Roster(url)
        store = roster.require(name or roster.read().serving)
        try:
            self._open_mirror()
            self._refresh()
            if not self._model:
                raise why_nothing_is_served(store, store.catalog())
        except BaseException:
            self.close()
            raise

    @property
    def model(self) -> LoadedModel | None:
        """None while the named model is removed from the store."""
        if self._process != os.getpid():
            self._follow_after_fork()
        if not self._caught_up.is_set():
            self._caught_up.wait(_CATCH_UP_SECONDS)
            self._caught_up.set()
        return self._model

    def follow(self) -> None:
        poll("follow the store", self._refresh, self._watch.default_seconds, self._stopping)

    def close(self) -> None:
        """Removes the cache. A model that was loaded from it goes on working."""
        if self._process == os.getpid():  # an inherited event may be locked for good
            self._stopping.set()
        self._resources.close()

    def _open_mirror(self) -> None:
        self._resources.close()
        root = self._resources.enter_context(private_cache())
        cache = root.for_listed(self._name) if self._name else root
        self._watch = watch = Watch(Store(self._url))
        self._mirror = ListedMirror(self._url, cache) if self._name else SnapshotMirror(watch, cache)
        self._status = None if self._name else StatusMirror(self._url, cache, watch, self._mirror)
        self._cache, self._follower = cache, Follower(cache, self._limits, "float32")
        self._follower.model, self._mirroring_process = self._model, os.getpid()

    def _follow_after_fork(self) -> None:
        with _loading:
            if self._process != os.getpid():
                self._stopping, self._caught_up = threading.Event(), threading.Event()
                self._process = os.getpid()
                self.follow()

    def _refresh(self) -> None:
        try:
            if self._mirroring_process != os.getpid():
                if self._mirroring_process == os.getppid() and self._cache.root.exists():
                    self._load()
                    return
                self._open_mirror()
            self._mirror.refresh(may_be_slow=True)
            self._load()
            if self._status:
                self._status.refresh()
        finally:
            self._caught_up.set()
            if self._stopping.is_set():  # closed meanwhile, perhaps before the cache was made
                self.close()

    def _load(self) -> None:
        with _loading:
            self._follower.refresh()
            self._model = self._follower.model
