"""The demo's learner and server: the real commands, in processes of their own."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from onnstream.model.errors import Failure
from onnstream.stream.store.settings import MAIN

HOST = "127.0.0.1"
GREEDY = "greedy"  # the second model of a market
_STOP_SECONDS = 3  # nothing of a demo is worth waiting longer for


def config_of(name: str) -> str:
    return "onnstream.toml" if name == MAIN else f"{name}.toml"


class Part:
    def __init__(self, command: str, process: subprocess.Popen[str]) -> None:
        self._command, self._process = command, process

    def release(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def require_running(self) -> None:
        if (status := self._process.poll()) is not None:
            raise Failure(f"the demo's `onnstream {self._command}` ended with status {status}")


@contextmanager
def running(folder: Path, command: str, *options: str) -> Iterator[Part]:
    """The command begins once it is released. Until then it loads, which for a learner takes seconds."""
    # The user's overrides could point the demo at a real topic or store.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ONNSTREAM_")}
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "onnstream.service.demo.waiting", command, *options],
        cwd=folder,
        env=environment | {"TMPDIR": str(folder)},
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    threading.Thread(target=_pass_on_trouble, args=(process.stderr,), daemon=True).start()
    try:
        yield Part(command, process)
    finally:
        process.terminate()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _pass_on_trouble(lines: Iterable[str]) -> None:
    for line in lines:
        if " INFO " not in line:
            sys.stderr.write(line)
