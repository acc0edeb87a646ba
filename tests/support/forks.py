"""Runs a command as a fork of one process that has loaded torch, which would otherwise take seconds at each start."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

from onnstream.service.cli import main

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.preloaded"])


class Fork:
    """A real process, with as much of `Popen` as tests need. What it prints is added to the file `log`."""

    def __init__(self, folder, arguments, environment, within):
        self.log = Path(folder) / f"{arguments[0]}.log"
        self.log.touch()
        self._process = FORKS.Process(target=_run_command, args=(folder, arguments, environment, self.log, within))
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, seconds=None):
        self._process.join(seconds)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.log.stem, seconds)
        return self.returncode


def _run_command(folder, arguments, environment, log, within):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    with log.open("a") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    sys.argv = ["onnstream", *map(str, arguments)]
    with within():
        main()


@contextmanager
def forked(folder, *arguments, within=nullcontext, **variables):
    """A command in the background, in a process group of its own. Other keywords are added to its environment."""
    process = Fork(folder, arguments, os.environ | variables, within)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def run_forked(folder, *arguments, status=0, **variables):
    """What the command printed."""
    (Path(folder) / f"{arguments[0]}.log").unlink(missing_ok=True)
    with forked(folder, *arguments, **variables) as process:
        assert process.wait() == status, process.log.read_text()
    printed = process.log.read_text()
    assert "Traceback" not in printed, printed
    return printed
