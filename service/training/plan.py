"""Which of the files' events are learned, how often, and which are measured."""

import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from onnstream.model.errors import ConfigError, Failure
from onnstream.service.config import Config
from onnstream.service.progress import Progress
from onnstream.service.training.vowpal import VowpalScores
from onnstream.stream.files.names import MissingColumn
from onnstream.stream.files.opening import name_of, open_bytes, require_files
from onnstream.stream.files.source import FileSource
from onnstream.stream.history import History


@dataclass(frozen=True)
class RunPlan:
    config: Config
    paths: Sequence[Path]
    epochs: int = 1
    holdout_from: int | None = None  # the first event that is scored and never learned
    measured_from: int = 0
    events: int | None = None  # where they have been counted
    has_reported: bool = False  # its bad rows, as it counted
    history: History | None = None  # of a model in a store. The events above are those that it lacks
    keep: Sequence[str] = ()  # the columns to write beside the scores
    peer: VowpalScores | None = None  # measured in place of [features] logged_ctr

    def open(self, *, quiet: bool) -> FileSource:
        config = self.config
        config.require_times_for_history()
        return FileSource(
            self.paths,
            config.files,
            config.features,
            config.limits,
            carried=config.monitor.fields,
            keep=self.keep,
            converted_at=config.conversion_column(),
            history=self.history,
            logged=self.peer.ctr_of if self.peer else None,
            quiet=quiet,
        )

    def going_on_from(self, history: History, stopping: threading.Event) -> "RunPlan":
        """The holdout stays the last share of all the rows, so that a run that is resumed keeps the same ones out."""
        plan = replace(self, history=history)
        if self.holdout_from is None or self.events is None or not history.parts:
            return plan
        unlearned = _count(plan, stopping, quiet=True)
        start = max(0, unlearned - (self.events - self.holdout_from))
        return replace(plan, holdout_from=start, measured_from=start, events=unlearned)

    def require_events(self, events: int, rejected: int) -> None:
        if not events:
            cause = f"all {rejected:,} rows were rejected; see above" if rejected else "it has no rows"
            raise Failure(f"nothing to learn from in {', '.join(map(name_of, self.paths))}: {cause}")


@contextmanager
def planned(
    config: Config,
    paths: Sequence[Path],
    epochs: int,
    holdout: float | None,
    stopping: threading.Event,
    *,
    resume: bool,
    keep: Sequence[str] = (),
) -> Iterator[RunPlan]:
    """A plan that reads the files once if it can."""
    require_files(paths)
    with _naming_the_key(config):
        if epochs == 1 and holdout is None:
            yield RunPlan(config, paths, keep=keep)
        else:
            with counted(config, paths, epochs, holdout, None, stopping, quiet=resume, keep=keep) as plan:
                yield plan


@contextmanager
def counted(
    config: Config,
    paths: Sequence[Path],
    epochs: int,
    holdout: float | None,
    last: float | None,
    stopping: threading.Event,
    *,
    quiet: bool = False,  # leaves the bad rows to the run, which may pass over them
    keep: Sequence[str] = (),
) -> Iterator[RunPlan]:
    """A plan that can be run many times. It measures the holdout, or the `last` share of events, or else all."""
    with _naming_the_key(config), rereadable(paths) as files:
        plan = RunPlan(config, files, keep=keep)
        events = (quiet and _count(plan, stopping, quiet=True)) or _count(plan, stopping, quiet=False)
        start = events - round(events * (holdout or last or 1))
        if start == events or (holdout and not start):
            raise ConfigError(f"{holdout or last} of {events:,} events leaves none on one side. Give more rows")
        yield RunPlan(
            config, files, epochs, start if holdout else None, start, events, has_reported=not quiet, keep=keep
        )


def _count(plan: RunPlan, stopping: threading.Event, *, quiet: bool) -> int:
    events = 0
    with closing(plan.open(quiet=quiet)) as source, Progress("counting") as progress:
        while (batch := source.read(1 << 14)) is not None:
            if stopping.is_set():
                raise Failure("stopped before anything was learned")
            events += len(batch)
            progress.show(events, fraction=source.stats().fraction_read)
        if not quiet:
            plan.require_events(events, source.rejected)
    return events


@contextmanager
def rereadable(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Copies what can be read only once, such as standard input, to temporary files."""
    require_files(paths)
    with tempfile.TemporaryDirectory(prefix="onnstream-") as folder:
        files = [
            path if path.is_file() or path.is_dir() else Path(folder, f"input-{n}") for n, path in enumerate(paths, 1)
        ]
        for path, copy in zip(paths, files, strict=True):
            if copy != path:
                with open_bytes(path) as pipe, copy.open("wb") as output:
                    shutil.copyfileobj(pipe, output)
        yield files


@contextmanager
def _naming_the_key(config: Config) -> Iterator[None]:
    try:
        yield
    except MissingColumn as missing:
        places = [f"[features] {key} = " for key, value in config.features if value == missing.name]
        places += [f"[features] {key}: " for key, v in config.features if isinstance(v, tuple) and missing.name in v]
        if config.conversions and config.conversions.column == missing.name:
            places.append("[conversions] column = ")
        places += ["[monitor] fields: "] * (missing.name in config.monitor.fields)
        raise ConfigError(f"{config.path}: {places[0]}{missing}" if places else f"--keep: {missing}") from None
