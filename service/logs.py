"""Where log lines go, in the main process and in its workers."""

import logging
import sys


class _StderrHandler(logging.Handler):
    """Looks up sys.stderr for each line: a progress bar replaces it, to keep the lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def log_to_stderr() -> None:
    """Our own lines from INFO up, and libraries' from WARNING up."""
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", handlers=[_StderrHandler()]
    )
    logging.getLogger("onnstream").setLevel(logging.INFO)
    # The client logs every failed attempt to connect; we report an outage ourselves, at a bounded rate.
    logging.getLogger("kafka").setLevel(logging.CRITICAL)
