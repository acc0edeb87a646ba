"""`onnstream.Scorer`: a server's scores, in the caller's own process."""

import os
import weakref
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.errors import ConfigError, Failure
from onnstream.model.state import Output
from onnstream.service.library.frames import Frame, FrameReader
from onnstream.service.library.predicting import OutputName, output_names, predict
from onnstream.stream.following.follower import LoadedModel
from onnstream.stream.following.subscription import Subscription
from onnstream.stream.store.settings import MAIN, StoreSettings

_LIMITS = LimitSettings(fields=1 << 20)  # the learner has had its say on how many a model may have


class _ModelAndReader(NamedTuple):
    model: LoadedModel
    reader: FrameReader


class Scorer:
    """Scores frames with the snapshot that `serve` would use. Threads may share one.

    `store` is a folder or `s3://bucket/prefix`. `name` asks for another of its models than the one in service.
    With `follow`, a thread takes up each new snapshot, and keeps the last one while the store is down or damaged.
    """

    _is_closed = False

    def __init__(self, store: str | os.PathLike[str], *, follow: bool = False, name: str | None = None) -> None:
        subscription = Subscription(_url_of(store), name, _LIMITS)
        self._release = weakref.finalize(self, subscription.close)
        self._subscription: Subscription | None = subscription
        self._held: _ModelAndReader | None = None
        self._take()
        if follow:
            subscription.follow()
        else:
            self._release()
            self._subscription = None

    def predict(self, frame: Frame, output: OutputName = "ctr") -> NDArray[np.float32]:
        """One number for each row, all from one snapshot. They are NaN for an output that is `unfit`."""
        model, reader = self._take()
        return predict(model.scorer, reader, frame, output)

    def current(self) -> "Scorer":
        """A scorer that stays with the present snapshot, for calls that must agree. Nothing is copied."""
        fixed = Scorer.__new__(Scorer)
        fixed._held, fixed._subscription = self._take(), None
        return fixed

    @property
    def version(self) -> int:
        """Of the snapshot. Each model of a store counts its own."""
        return self._take().model.manifest.version

    @property
    def name(self) -> str:
        return self._take().model.name or MAIN

    @property
    def created(self) -> float:
        """When the snapshot was written, in seconds since 1970."""
        return self._take().model.manifest.created

    @property
    def outputs(self) -> tuple[str, ...]:
        return output_names(self._take().model.scorer)

    @property
    def unfit(self) -> dict[Output, str]:
        """The outputs that are not fit to bid on, and why."""
        return dict(self._take().model.scorer.unfit)

    def close(self) -> None:
        """Stops following, and lets go of the model."""
        if self._subscription:
            self._release()
        self._is_closed, self._subscription, self._held = True, None, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        """Its model holds addresses, which mean nothing in a copy."""
        raise TypeError("a Scorer cannot be pickled or copied. Make one in each process, or fork")

    def _take(self) -> _ModelAndReader:
        subscription, held = self._subscription, self._held
        if subscription:
            if not (model := subscription.model):
                raise Failure("this scorer's model was removed from the store. See `onnstream models list`")
            if not held or held.model is not model:
                known = held.reader if held and held.model.encoder is model.encoder else None
                held = self._held = _ModelAndReader(
                    model, known or FrameReader.for_scoring(model.scorer.features, _LIMITS)
                )
        if not held or self._is_closed:
            raise Failure("this scorer is closed")
        return held


def _url_of(store: str | os.PathLike[str]) -> str:
    """A folder's is absolute, since the caller may change its own."""
    try:
        return StoreSettings(url=os.fspath(store)).relative_to(Path.cwd()).url
    except ValidationError as error:  # whose own text would quote a secret in the URL
        raise ConfigError(f"store: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
