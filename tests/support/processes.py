"""Runs the installed command as real processes."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

ONNSTREAM = str(Path(sys.executable).with_name("onnstream"))


def free_port():
    """A closed connection lingers on it for a minute, in which the system gives it to no other test."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return probe.getsockname()[1]


@contextmanager
def short_link_to(folder):
    """A test's own folder has too long a path for a socket."""
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as short:
        (link := Path(short, "t")).symlink_to(folder.absolute())
        yield str(link)


def write_config(folder, **sections):
    """Writes onnstream.toml. Each keyword is a section, given as a dict of plain values and lists."""
    lines = []
    for section, keys in sections.items():
        lines += [f"[{section}]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
    path = Path(folder) / "onnstream.toml"
    path.write_text("\n".join(lines) + "\n")
    return path


def write_events(path, events):
    path.write_text("".join(json.dumps(event) + "\n" for event in events))


def add_users_modules(folder):
    """Each ends a process that imports it. multiprocessing asks for `signal` before it has its parent's path."""
    for name in ("model.py", "signal.py"):
        (Path(folder) / name).write_text(f"raise SystemExit('the {name} of the user was imported')")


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


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
