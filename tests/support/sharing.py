"""Servers that a whole run shares. pytest's main process starts each when first asked, by itself or by a worker."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import Client, Listener

import pytest

_SOCKET = pytest.StashKey[str]()


def shared(config, start):
    """What the context manager `start()` yields. It is left when the run ends."""
    with Client(config.stash[_SOCKET]) as main_process:
        main_process.send(start)
        result, error = main_process.recv()
    assert not error, error
    return result


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        config.stash[_SOCKET] = config.workerinput["sharing"]
        return
    servers = ExitStack()
    config.add_cleanup(servers.close)
    listener = servers.enter_context(Listener(family="AF_UNIX"))
    config.stash[_SOCKET] = listener.address
    threading.Thread(target=_take_requests, args=(listener, servers), daemon=True).start()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["sharing"] = node.config.stash[_SOCKET]


def _take_requests(listener, servers):
    starts, threads = {}, ThreadPoolExecutor()
    while True:
        asking = listener.accept()
        if (start := asking.recv()) not in starts:
            starts[start] = threads.submit(servers.enter_context, start())
        starts[start].add_done_callback(lambda started, asking=asking: _answer(asking, started))


def _answer(asking, started):
    with asking:
        asking.send((None, repr(error)) if (error := started.exception()) else (started.result(), None))
