"""Sets the scores that `vw -p` wrote beside the lines of its log, as their `logged_ctr`."""

import logging
import math
import re
import tempfile
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from onnstream.model.errors import ConfigError, Failure
from onnstream.service.config import Config
from onnstream.stream.files.folders import files_in
from onnstream.stream.files.opening import Lines, OpenFile, name_of
from onnstream.stream.files.reading import BLOCK_CHARACTERS
from onnstream.stream.files.vowpal import is_vowpal, tag_of

log = logging.getLogger(__name__)

_IS_SAVE_COMMAND = re.compile(r"'?save\S*+\s*+\|?\s*+").fullmatch
_ONE_PASS = "Give what `vw -p` wrote in one pass over exactly these lines"


@dataclass(frozen=True)
class VowpalScores:
    name: str
    scores: np.ndarray  # float32, on disk: one for each line of all the files
    starts: list[int]  # of each file
    are_log_odds: bool

    def ctr_of(self, file: int, lines: np.ndarray) -> np.ndarray:
        scores = np.asarray(self.scores[self.starts[file] + lines - 1])
        return np.exp(-np.logaddexp(0, -scores)) if self.are_log_odds else scores


def require_like_terms(configs: Sequence[Config], holdout: float | None) -> None:
    if holdout:
        raise ConfigError("Vowpal Wabbit went on learning through the rows of --holdout. Give --last in its place")
    if any(config.sampling.upstream_negatives < 1 for config in configs):
        raise ConfigError(
            "[sampling] upstream_negatives would correct our scores, but not those of --vw-predictions. Leave it out "
            "for this comparison, or give the non-clicks an importance in its place"
        )


@contextmanager
def vowpal_scores(
    path: Path, logs: Sequence[Path], config: Config, stopping: threading.Event
) -> Iterator[VowpalScores]:
    """Reads both to their ends, so that a mismatch is found before any model runs."""
    with tempfile.TemporaryFile(prefix="onnstream-") as copy, (file := OpenFile(path)):
        pairing, starts = _Pairing(file, config, copy), []
        for each in files_in(logs):
            starts.append(pairing.lines)
            with (log_file := OpenFile(each)):
                for run in _runs(log_file, config):
                    if stopping.is_set():
                        raise Failure("stopped before anything was learned")
                    pairing.add(run, log_file.name)
        pairing.finish()
        scores = np.memmap(copy, np.float32, "r")
        yield VowpalScores(name_of(path), scores, starts, _are_log_odds(scores, file.name))


def _runs(file: OpenFile, config: Config) -> Iterator[Lines]:
    return file.lines(config.files.encoding, BLOCK_CHARACTERS, config.limits.event_bytes)


def _numbered(run: Lines) -> Iterator[tuple[int, str]]:
    return enumerate(run.text.split("\n")[:-1], run.first)


class _Pairing:
    """Vowpal Wabbit answers every line but an empty one and a command to save: comments and bad rows too."""

    def __init__(self, file: OpenFile, config: Config, copy: IO[bytes]) -> None:
        self._name, self._copy, self.lines = file.name, copy, 0
        self._predictions = (line for run in _runs(file, config) for line in _numbered(run) if line[1])

    def add(self, run: Lines, name: str) -> None:
        if run.first == 1 and not is_vowpal(run.text):
            raise ConfigError(
                f"--vw-predictions needs the log that Vowpal Wabbit read, and {name} is in another format"
            )
        scores = array("f")
        for number, line in _numbered(run):
            is_answered = line and not _IS_SAVE_COMMAND(line)
            scores.append(self._score_for(line, name, number) if is_answered else math.nan)
        scores.tofile(self._copy)
        self.lines += len(scores)

    def _score_for(self, line: str, name: str, number: int) -> float:
        if not (found := next(self._predictions, None)):
            raise Failure(f"{self._name} ends before {name}, line {number}. {_ONE_PASS}")
        place, (text, _, tag) = found[0], found[1].partition(" ")
        try:
            score = float(text)
        except ValueError:
            score = math.nan
        if not math.isfinite(score):
            raise Failure(f"{self._name}, line {place}, does not start with a score. {_ONE_PASS}")
        if tag and tag != tag_of(line):
            raise Failure(f"{self._name}, line {place}, has another tag than {name}, line {number}. {_ONE_PASS}")
        return score

    def finish(self) -> None:
        if found := next(self._predictions, None):
            raise Failure(f"{self._name} goes on at line {found[0]}, after the log has ended. {_ONE_PASS}")
        self._copy.flush()


def _are_log_odds(scores: np.ndarray, name: str) -> bool:
    """Other losses and links stay between -1 and 1, and --binary may give only 1. The log odds of a click go lower."""
    least, most = np.nanmin(scores), np.nanmax(scores)
    if 0 <= least < 1 and most <= 1:
        return False
    if least < -1:
        log.info("%s has scores from %.3g to %.3g, which are read as log odds", name, least, most)
        return True
    raise Failure(
        f"{name} has scores from {least:.3g} to {most:.3g}, which are no probabilities and may be no log odds. Run vw "
        "with --loss_function logistic --link logistic"
    )
