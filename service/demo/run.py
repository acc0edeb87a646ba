"""Starts the demo's parts."""

import socket
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

from onnstream.model.errors import Failure
from onnstream.service.demo.parts import GREEDY, HOST, config_of, running
from onnstream.stream.kafka.embedded import embedded_broker
from onnstream.stream.store.settings import MAIN


def run_demo(port: int, stopping: threading.Event, *, market: bool = False) -> None:
    _require_free(port)
    with ExitStack() as stack:
        broker = stack.enter_context(embedded_broker())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnstream-demo-")))
        models, learners = ((MAIN, GREEDY), "two learners") if market else ((MAIN,), "a learner")
        print(f"Starting a broker, {learners} and a server. Ctrl-C stops them all.", file=sys.stderr)
        print("The first start compiles the kernels, which can take half a minute.", file=sys.stderr)
        commands = [*(("learn", "--name", name, "--config", config_of(name)) for name in models), ("serve",)]
        parts = [stack.enter_context(running(folder, *command)) for command in commands]
        from onnstream.service.demo.feeding import feed  # while they load too

        feed(folder, broker, port, models, parts, stopping)


def _require_free(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        raise Failure(f"cannot listen on {HOST}:{port}: the port is taken or reserved. Give another --port") from None
