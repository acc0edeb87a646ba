"""Where log lines go, in the main process and in its workers."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_MOST_KEPT = 20


class _StderrHandler(logging.Handler):
    """Looks up sys.stderr for each line: a progress bar replaces it, to keep the lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


class _KeepingHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if len(self.lines) < _MOST_KEPT and (line := record.getMessage()) not in self.lines:
            self.lines.append(line)


@contextmanager
def warnings_logged_by(packages: Sequence[str]) -> Iterator[list[str]]:
    """A list that gets the first few different ones."""
    handler, loggers = _KeepingHandler(), [logging.getLogger(package) for package in packages]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield handler.lines
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


def log_to_stderr() -> None:
    """Our own lines from INFO up, and libraries' from WARNING up."""
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", handlers=[_StderrHandler()]
    )
    logging.getLogger("onnstream").setLevel(logging.INFO)
    # The client logs every failed attempt to connect; we report an outage ourselves, at a bounded rate.
    logging.getLogger("kafka").setLevel(logging.CRITICAL)
