"""Progress of a long command on standard error: a bar on a terminal, and a log line now and then elsewhere."""

import logging
import time
from typing import Self

import rich.console
import rich.progress

log = logging.getLogger(__name__)

_BAR_SECONDS = 0.25
_LINE_SECONDS = 5.0


class Progress:
    def __init__(self, title: str) -> None:
        console = rich.console.Console(stderr=True)
        self._title = title
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.fields[summary]}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
            auto_refresh=False,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task(title, total=None, summary="")
        self._interval = _BAR_SECONDS if console.is_terminal else _LINE_SECONDS
        self._shown_at = time.monotonic()
        self._first: tuple[float, int] | None = None

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def due(self) -> bool:
        """Whether `show` would show anything now. Ask first where the figures cost something to get."""
        return time.monotonic() - self._shown_at >= self._interval

    def show(self, events: int, logloss: float | None = None, fraction: float | None = None) -> None:
        if not self.due():
            return
        self._shown_at = time.monotonic()
        parts = [f"{events:,} events"]
        if self._first is None:
            self._first = (self._shown_at, events)
        else:
            parts.append(f"{(events - self._first[1]) / (self._shown_at - self._first[0]):,.0f} a second")
        if logloss is not None:
            parts.append(f"logloss {logloss:.4f}")
        if fraction is not None:
            parts.insert(0, f"{fraction:.0%}")
        summary = ", ".join(parts)
        if self._bar.disable:
            log.info("%s: %s", self._title, summary)
        else:
            total = None if fraction is None else 1
            self._bar.update(self._task, total=total, completed=fraction, summary=summary, refresh=True)
