"""Runs the installed command as real processes."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ONNSTREAM = str(Path(sys.executable).with_name("onnstream"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def write_config(folder, **sections):
    """Writes onnstream.toml. Each keyword is a section, given as a dict of plain values and lists."""
    lines = []
    for section, keys in sections.items():
        lines += [f"[{section}]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
    path = Path(folder) / "onnstream.toml"
    path.write_text("\n".join(lines) + "\n")
    return path


def run(folder, *arguments, status=0, **options):
    done = subprocess.run([ONNSTREAM, *map(str, arguments)], cwd=folder, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextmanager
def running(folder, *arguments, **options):
    """A command in the background. What it prints is added to the file `process.log`."""
    log = Path(folder) / f"{arguments[0]}.log"
    with log.open("a") as output:
        process = subprocess.Popen(
            [ONNSTREAM, *map(str, arguments)], cwd=folder, stdout=output, stderr=output, **options
        )
    process.log = log
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def wait_for(condition, seconds=120):
    """The first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.05)
    return result
