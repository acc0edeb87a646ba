"""`onnstream.Learner`: what `train` does with files, for frames."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from onnstream.model.batch import Batch
from onnstream.model.conversions.slots import slots_of
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.errors import ConfigError, Failure
from onnstream.service.config import Config
from onnstream.service.library.frames import Frame, FrameReader
from onnstream.service.library.predicting import OutputName, predict
from onnstream.service.library.sections import Location, Sections, config_of, sections_of
from onnstream.service.library.source import FrameSource
from onnstream.service.library.surroundings import as_in_a_command
from onnstream.service.progress import Progress
from onnstream.service.stopping import put_off_interrupt
from onnstream.service.stored import existing_store, with_stored_settings
from onnstream.service.training import outcome
from onnstream.service.training.assembly import publisher_for
from onnstream.service.training.plan import RunPlan
from onnstream.service.training.trial import Trial
from onnstream.stream.files.selection import Selection
from onnstream.stream.history import History
from onnstream.stream.publishing.preview import Preview
from onnstream.stream.publishing.resuming import Tip, definition_to_resume, follow_rewind
from onnstream.stream.source import StillSource
from onnstream.stream.status import DataWarning
from onnstream.stream.store.settings import MAIN, MODEL_NAME

log = logging.getLogger(__name__)


class Learner:
    """A model that learns from pandas, Polars or Arrow tables, or from lists of dicts.

    Each section of the configuration is a keyword, as in `Learner(features={"label": "click", "categorical": ["ad"]})`.
    `file` names a TOML file to lay them over. No other file is read, and no ONNSTREAM_ variable.
    """

    def __init__(self, file: Location | None = None, /, **sections: Unpack[Sections]) -> None:
        self._start(config_of(sections_of(file, sections)))

    @classmethod
    def load(
        cls, store: Location, file: Location | None = None, /, *, name: str = MAIN, **sections: Unpack[Sections]
    ) -> Self:
        """Goes on from a store's latest checkpoint, with its features and its model wherever no others are given."""
        given = sections_of(file, sections)
        place = existing_store(_at(store, name), name)
        tip, stored = Tip.of(place, place.catalog()), definition_to_resume(place)
        if not stored:
            raise Failure(f"the store {place.url} has no checkpoint to go on from")
        if "conversions" in stored and "conversions" not in given:
            raise ConfigError(
                f'the model in {place.url} learns conversions. Give conversions={{"column": ...}} to go on with them, '
                "or conversions=None to drop cvr"
            )
        config = with_stored_settings(config_of({"features": stored["features"]} | given), stored)
        self = cls.__new__(cls)
        self._start(_at(store, name, config))
        with self._working(), ExitStack() as stack:
            self._trial.use_store(stack, name, resume=True, save=False)
            if tip.rewind:
                follow_rewind(self._trial.loop.trainer, tip.rewind)
        self._history, self._tips = self._trial.history or self._history, [tip]
        return self

    def _start(self, config: Config) -> None:
        if not (features := config.declared_features):
            raise ConfigError('Learner: name the columns, as in features={"label": "click", "categorical": ["ad"]}')
        config.require_times_for_history()
        carried, column, dates = config.monitor.fields, config.conversion_column(), config.files.dates
        self._config, self._lock = config, threading.Lock()
        self._history, self._tips = History.of(None, features.fields), list[Tip]()
        with self._working():
            encoder = Encoder(features, config.limits, carried=carried, converted_at=column)
            self._for_learning = FrameReader(
                encoder, Selection.for_learning(features, carried, converted_at=column), dates
            )
            self._for_scoring = FrameReader.for_scoring(features, config.limits, dates)
            self._trial = Trial(RunPlan(config, ()), breaker=True)
            self._trial.keep_chronicle(tries_fields=False)  # which would slow down those who want no report
        self._name_option = ""  # of the last save
        self._preview = Preview(self._trial.loop.trainer)

    def learn(self, frame: Frame, output: Literal["ctr", "cvr"] = "ctr") -> NDArray[np.float32]:
        """Learns the rows in their order, and gives each one's score from before it was learned.

        A frame with any bad row raises FrameError, and nothing of it is learned.
        """
        trial, of_cvr = self._trial, self._trial.learner.conversions
        if output != "ctr" and not (output == "cvr" and of_cvr):
            raise ConfigError(f'learn gives "ctr", or "cvr" where conversions are configured, and not {output!r}')
        scores, done = [np.empty(0, np.float32)], 0

        def on_read(batch: Batch, rows: int) -> None:
            nonlocal done
            if of_cvr and output == "cvr":
                scores.append(of_cvr.score(slots_of(batch)))
            if progress.due():
                progress.show(done, trial.loop.status().quality.recent.logloss, done / rows)
            done += len(batch)

        def on_scored(_: Batch, ctr: np.ndarray) -> None:
            if output == "ctr":
                scores.append(ctr)

        with self._working(), Progress("learn") as progress:
            source = FrameSource(frame, self._for_learning, self._config, self._history, on_read)
            if source.is_new.any():
                with put_off_interrupt() as stopping:
                    self._preview.note_change()
                    trial.go_on(source, stopping, on_scored)
                    self._history = source.history()
            self._note_overlap(source)
        by_row = np.full(len(source.is_new), np.nan, np.float32)
        by_row[source.is_new] = np.concatenate(scores)
        return by_row

    def predict(self, frame: Frame, output: OutputName = "ctr") -> NDArray[np.float32]:
        """What a server would give each row, from a save made now. It changes nothing."""
        with self._working():
            return predict(self._preview.scorer(), self._for_scoring, frame, output)

    def save(self, store: Location, *, name: str = MAIN) -> int:
        """Writes a checkpoint to a folder or an s3:// URL, and gives its version.

        It refuses a store whose latest checkpoint this learner has neither saved nor been loaded from.
        """
        trial, config = self._trial, _at(store, name, self._config)
        if not trial.loop.trainer.events:
            raise Failure("nothing has been learned yet, so there is nothing to save")
        with self._working():
            self._preview = Preview(trial.loop.trainer)  # a checkpoint ends its chain of deltas
            with publisher_for(config, name, trial.loop.trainer, periodic=False, ahead_of=self._tips) as publisher:
                try:
                    trial.save(StillSource(self._history.position()), publisher)
                finally:  # an interruption may come after the checkpoint
                    self._tips += [Tip(publisher.last.folder, None)] if publisher.last else []
        self._name_option = outcome.name_option(trial, config, name)
        outcome.require_served(trial, self._name_option)
        assert publisher.last
        return publisher.last.version

    @property
    def metrics(self) -> dict[str, Any]:
        """What `train --json` prints, of all the frames that this object has learned."""
        with self._working():
            return json.loads(json.dumps(outcome.as_json(self._trial)))

    @property
    def warnings(self) -> list[DataWarning]:
        """All that the guard has raised, whether or not they have cleared."""
        return list(self._trial.warnings)

    def report(self, path: Location, title: str = "Frames") -> None:
        """Writes the page of `train --report`."""
        from onnstream.service.training.report.page import render_report

        if not self._trial.events:
            raise Failure("no frame has been learned yet, so there is nothing to report")
        with self._working():
            page = render_report(self._trial, title, self._name_option)
        Path(path).write_text(page, encoding="utf-8", errors="replace")

    def __str__(self) -> str:
        """What `train` prints."""
        with self._working():
            return outcome.as_text(self._trial)

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock, as_in_a_command(self._config.learn.threads):
            yield

    def _note_overlap(self, source: FrameSource) -> None:
        trial = self._trial
        if passed_over := int(np.count_nonzero(~source.is_new)):
            trial.taught_by_topic += passed_over
            log.warning("Passed over %d rows from times that the topic has taught. Their scores are NaN", passed_over)
        if (again := source.overlap.from_taught_times) and not trial.from_taught_times:
            log.warning("%d rows are from times that were learned before. Any that are the same now count twice", again)
        trial.from_taught_times += again


def _at(store: Location, name: str, config: Config | None = None) -> Config:
    """With that store in place of its own."""
    if not MODEL_NAME.fullmatch(name):
        raise ConfigError(f"a name is up to 64 small letters, digits, dots, dashes and underscores, and not {name!r}")
    bare = config_of(sections_of(None, {"store": {"url": store}}))
    return (
        config.model_copy(update={"store": config.store.model_copy(update={"url": bare.store.url})}) if config else bare
    )
