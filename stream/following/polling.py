"""Background work that outlives its failures."""

import logging
import threading
import time
from collections.abc import Callable

from onnstream.model.errors import Failure

logger = logging.getLogger(__name__)

_RETRY_SECONDS, _REMINDER_SECONDS = 1, 60


def poll(
    task: str,
    step: Callable[[], None],
    seconds: float,
    stopping: threading.Event,
    hurry: threading.Event | None = None,
) -> None:
    """Repeats the step in a daemon thread, since a store that hangs must not keep the process from ending.

    Setting `hurry` cuts a pause short. The step must clear it.
    """

    def repeat() -> None:
        reported: float | None = None
        while not stopping.is_set():
            try:
                step()
            except Exception as error:
                if not stopping.is_set() and (reported is None or time.monotonic() - reported > _REMINDER_SECONDS):
                    reported = time.monotonic()
                    is_bug = not isinstance(error, Failure | OSError)
                    logger.warning("Cannot %s, and will keep trying: %s", task, error, exc_info=is_bug)
                stopping.wait(max(seconds, _RETRY_SECONDS))
            else:
                if reported is not None:
                    logger.info("Can %s again", task)
                reported = None
                (hurry or stopping).wait(seconds)

    threading.Thread(target=repeat, name=task, daemon=True).start()
