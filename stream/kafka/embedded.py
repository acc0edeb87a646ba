"""The stand-in broker of `demo`, which needs no Java."""

import importlib.util
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from onnstream.model.errors import Failure

_HOST = "127.0.0.1"
_START_SECONDS = 30
# The pipe closes however this process ends, so not even SIGKILL leaves a broker behind.
_UNTIL_INPUT_CLOSES = '"$@" & read -r _; kill -KILL $!; wait'


@contextmanager
def embedded_broker() -> Iterator[str]:
    """Runs an empty broker on a free loopback port, and yields its address."""
    package = importlib.util.find_spec("noida_db")
    if package is None or package.origin is None:
        raise Failure('The embedded broker is not installed. In the repository, run: pip install ".[demo]"')
    with socket.create_server((_HOST, 0)) as placeholder:
        port = placeholder.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="onnstream-broker-") as folder:
        # The binary itself, not its Python launcher, so that signals reach it.
        command = [str(Path(package.origin).with_name("noida-db")), "start", "--only", "kafka"]
        command += ["--host", _HOST, "--kafka-port", str(port), "--data-dir", folder]
        with start_tied(command) as broker:
            wait_until_listening(broker, port, _START_SECONDS)
            yield f"{_HOST}:{port}"


def start_tied(command: list[str], output: IO[str] | int = subprocess.DEVNULL) -> subprocess.Popen[bytes]:
    """Starts a broker that is killed when the returned process's `stdin` is closed."""
    return subprocess.Popen(
        ["sh", "-c", _UNTIL_INPUT_CLOSES, "sh", *command],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,  # so that it outlives a Ctrl-C for as long as its clients need to stop
    )


def wait_until_listening(broker: subprocess.Popen[bytes], port: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while broker.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((_HOST, port)) == 0:
                return
        time.sleep(0.05)
    raise Failure(f"The broker did not start listening on {_HOST}:{port} (exit status: {broker.returncode}).")
