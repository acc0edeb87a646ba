"""Progress of long work: a bar on a terminal or in a notebook, and a log line now and then elsewhere."""

import logging
import time
from html import escape
from typing import Any, Self

import rich.console
import rich.progress

log = logging.getLogger(__name__)

_BAR_SECONDS = 0.25
_LINE_SECONDS = 5.0


class Progress:
    """Work that ends at once shows nothing."""

    def __init__(self, title: str) -> None:
        self._title, self._console = title, rich.console.Console(stderr=True)
        self._has_bar = self._console.is_jupyter or self._console.is_terminal
        self._bar: _TerminalBar | _NotebookBar | None = None
        self._shown_at = time.monotonic()
        self._first: tuple[float, int] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.close()

    def due(self) -> bool:
        """Whether `show` would show anything now. Ask first where the figures cost something to get."""
        return time.monotonic() - self._shown_at >= (_BAR_SECONDS if self._has_bar else _LINE_SECONDS)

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
        if not self._has_bar:
            log.info("%s: %s", self._title, summary)
            return
        self._bar = self._bar or (_NotebookBar() if self._console.is_jupyter else _TerminalBar(self._console))
        self._bar.update(self._title, fraction, summary)


class _TerminalBar:
    def __init__(self, console: rich.console.Console) -> None:
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.fields[summary]}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
            auto_refresh=False,
        )
        self._task = self._bar.add_task("", total=None, summary="")
        self._bar.start()

    def update(self, title: str, fraction: float | None, summary: str) -> None:
        total = None if fraction is None else 1
        self._bar.update(self._task, description=title, total=total, completed=fraction, summary=summary, refresh=True)

    def close(self) -> None:
        self._bar.stop()


class _NotebookBar:
    """Plain HTML, since rich's own bar would need ipywidgets."""

    def __init__(self) -> None:
        from IPython.display import display

        self._output: Any = display({"text/plain": ""}, raw=True, display_id=True)

    def update(self, title: str, fraction: float | None, summary: str) -> None:
        value = "" if fraction is None else f' value="{fraction:.3f}"'
        html = f"{escape(title)} <progress{value}></progress> {escape(summary)}"
        self._output.update({"text/html": html, "text/plain": f"{title}: {summary}"}, raw=True)

    def close(self) -> None:
        self._output.update({"text/plain": ""}, raw=True)
