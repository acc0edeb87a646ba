"""Decides what is exported and when: which fields are the candidates', and which of the store's changes can't wait."""

import logging
import threading
import time
from contextlib import closing
from difflib import get_close_matches
from typing import NamedTuple

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.errors import ConfigError, Failure
from onnstream.model.export.exporter import export_model
from onnstream.model.scorer import ModelScorer
from onnstream.service.exporting.files import ExportFiles
from onnstream.stream.following.subscription import Subscription
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.settings import MAIN

logger = logging.getLogger(__name__)

_LOOK_SECONDS, _RETRY_SECONDS = 0.1, 10.0


class _Written(NamedTuple):
    model: str
    manifest: Manifest
    at: float


class Exports:
    """Successive exports to one file. With no `candidate_fields`, every field is the candidates'."""

    def __init__(self, files: ExportFiles, candidate_fields: list[str], most_ids: int | None) -> None:
        self._files, self._named, self._most_ids = files, candidate_fields, most_ids
        self._context: set[str] | None = None
        self.last: _Written | None = None

    def write(self, scorer: ModelScorer, manifest: Manifest, model: str) -> None:
        started, fields = time.monotonic(), scorer.features.fields
        if self._context is None:
            self._context = set(fields) - _fields_named(self._named, fields) if self._named else set()
        # A field that a later model adds goes with the candidates, which is right whichever side it comes from.
        candidate_fields = set(fields) - self._context or set(fields)
        facts = {"model": model, "version": manifest.version, "created": manifest.created}
        data_name = self._files.new_data_name()
        export = export_model(scorer, candidate_fields, self._most_ids, facts, data_name)
        size = self._files.replace(export, data_name)
        logger.info(
            'Exported snapshot %d of the model "%s" to %s: %s IDs, %s MB',
            *(manifest.version, model, self._files.path, f"{export.ids:,}", f"{size / 1e6:,.1f}"),
        )
        if not self.last or self.last.manifest.unfit != manifest.unfit:
            for output, why in scorer.unfit.items():
                logger.warning("%s is NaN, since it is not fit to bid on: %s", output, why)
        self.last = _Written(model, manifest, started)

    def is_due(self, manifest: Manifest, model: str, every: float) -> bool:
        """Only further learning waits. A step back, as by a pin or a hold, must reach the bidders at once."""
        if not self.last or self.last.model != model:
            return True
        last = self.last.manifest
        goes_back = manifest.version < last.version or manifest.events < last.events
        if goes_back or manifest.unfit.keys() != last.unfit.keys() or last.is_from_before(manifest.forgotten):
            return True
        return manifest.folder != last.folder and time.monotonic() >= self.last.at + every


def _fields_named(given: list[str], fields: tuple[str, ...]) -> set[str]:
    names = [name.strip() for each in given for name in ([each] if each in fields else each.split(","))]
    for name in names:
        if name and name not in fields:
            guess = get_close_matches(name.casefold(), {field.casefold() for field in fields}, n=1)
            close = [field for field in fields if [field.casefold()] == guess]
            advice = f'Did you mean "{close[0]}"?' if close else f"Its fields are {', '.join(fields)}"
            raise ConfigError(f'--candidate-fields names "{name}", which the model does not have. {advice}')
    return set(names)


def follow(
    exports: Exports, url: str, name: str | None, limits: LimitSettings, every: float, stopping: threading.Event
) -> None:
    """Once a file has been written, no failure ends this: the bidders keep that file meanwhile."""
    logger.info("Following the store %s", url)
    if not (subscription := _wait_for_snapshot(url, name, limits, stopping)):
        return
    with closing(subscription):
        subscription.follow()
        while not stopping.wait(_LOOK_SECONDS):
            try:
                if (own := subscription.model) and exports.is_due(own.manifest, model := own.name or MAIN, every):
                    exports.write(own.scorer, own.manifest, model)
            except (Failure, OSError) as error:
                if not exports.last:
                    raise
                logger.error("The file still has snapshot %d: %s", exports.last.manifest.version, error)
                stopping.wait(_RETRY_SECONDS)


def _wait_for_snapshot(
    url: str, name: str | None, limits: LimitSettings, stopping: threading.Event
) -> Subscription | None:
    """It may be started before the learner, as a server may."""
    said = None
    while not stopping.is_set():
        started = time.monotonic()
        try:
            return Subscription(url, name, limits)
        except ConfigError:
            raise
        except Failure as why:
            if str(why) != said:
                logger.warning("Waiting for a snapshot: %s", said := str(why))
            stopping.wait(1 + 10 * (time.monotonic() - started))  # a damaged one is fetched anew each time
    return None
