"""A process that answers one request at a time, with large arrays.

A process pool reads an answer 64 KiB at a time, takes the GIL for each, and copies all twice. Here a thread receives
the arrays in one call, into the memory where they stay.
"""

import logging
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from multiprocessing.util import Finalize
from typing import Any, Generic, TypeVar

import numpy as np

from onnstream.model.errors import Failure
from onnstream.stream.spawning import restore_environment, spawning

Request = TypeVar("Request")
Answer = TypeVar("Answer")

_SIZE_BYTES, _ALIGNMENT = 8, 64


class WorkerProcess(Generic[Request, Answer]):
    def __init__(self, answer: Callable[[Request], Answer]) -> None:
        """`answer` is pickled, and called in the process."""
        pickled = pickle.dumps(answer)
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)
        self._process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,))
        with theirs, spawning():
            self._process.start()
        # Also at exit, before multiprocessing waits for the process.
        self._hang_up = Finalize(self, _hang_up, (self._socket,), exitpriority=0)
        self._thread = ThreadPoolExecutor(1, "kafka-worker")
        self._thread.submit(_send, self._socket, pickled)  # if that fails, so does the first request

    def submit(self, request: Request) -> Future[Answer]:
        return self._thread.submit(self._ask, request)

    def close(self) -> None:
        self._hang_up()
        self._thread.shutdown()
        self._process.join()
        self._socket.close()

    def _ask(self, request: Request) -> Answer:
        try:
            _send(self._socket, request)
            answer, error = _receive(self._socket)
        except (EOFError, OSError):
            raise Failure("A Kafka worker process died. If memory ran out, lower [kafka] workers") from None
        if error:
            raise error
        return answer


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _serve(connection: socket.socket) -> None:
    restore_environment()
    logging.getLogger("kafka").setLevel(logging.CRITICAL)  # the learner reports outages
    # A signal to the whole process group is for the learner, which stops its workers when it has finished.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection.setblocking(True)
    with connection, suppress(EOFError, ConnectionError):
        answer = pickle.loads(_receive(connection))
        while True:
            _send(connection, _outcome(answer, _receive(connection)))


def _outcome(answer: Callable[[Request], Answer], request: Request) -> tuple[Answer | None, Exception | None]:
    try:
        return answer(request), None
    except Exception as error:
        if not isinstance(error, Failure):
            error.add_note(f"In a Kafka worker:\n{traceback.format_exc()}")
        return None, error


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _send(connection: socket.socket, message: object) -> None:
    """The size of a head, the head, and then the memory of the message's arrays."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    arrays = [buffer.raw() for buffer in buffers]
    head = pickle.dumps((pickled, list(map(len, arrays))))
    connection.sendall(len(head).to_bytes(_SIZE_BYTES) + head)
    connection.sendall(b"".join(piece for array in arrays for piece in (array, bytes(-len(array) % _ALIGNMENT))))


def _receive(connection: socket.socket) -> Any:
    pickled, sizes = pickle.loads(_exactly(connection, int.from_bytes(_exactly(connection, _SIZE_BYTES))))
    *starts, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    memory = _exactly(connection, total)
    return pickle.loads(pickled, buffers=[memory[at : at + size] for at, size in zip(starts, sizes, strict=True)])


def _exactly(connection: socket.socket, size: int) -> memoryview:
    missing = whole = np.empty(size, np.uint8).data
    while missing:
        if not (count := connection.recv_into(missing, 0, socket.MSG_WAITALL)):
            raise EOFError
        missing = missing[count:]
    return whole
