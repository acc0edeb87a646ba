"""The bidders of docs/java and docs/go, built outside the repository and run as processes."""

import fcntl
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import wait_for
from tests.support.registries import _cache
from tests.support.requirements import require

DOCS = Path(__file__).parents[2] / "docs"
LANGUAGES = ("java", "go")
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}
_BUILDS = {"java": "mvn -q -B compile dependency:copy-dependencies", "go": "go build"}


def _copy_sources(language, folder):
    sources = shutil.ignore_patterns("target", "README.md", *["bidder"] * (language == "go"))
    shutil.copytree(DOCS / language, folder, ignore=sources, dirs_exist_ok=True)


def built(language):
    """A folder in which the README's command has been run. It is kept until the sources change."""
    build = _BUILDS[language].split()
    require(shutil.which(build[0]), build[0])
    with tempfile.TemporaryDirectory(dir=_cache()) as scratch, (_cache() / f"{language}-bidder.lock").open("w") as lock:
        _copy_sources(language, copy := Path(scratch, language))
        sources = b"".join(path.read_bytes() for path in sorted(copy.rglob("*")) if path.is_file())
        home = _cache() / f"{language}-bidder-{hashlib.sha256(sources).hexdigest()[:16]}"
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not home.exists():
            subprocess.run(build, cwd=copy, check=True, stdout=sys.__stderr__)
            copy.rename(home)
    return home


def class_path():
    return f"{built('java')}/target/classes:{built('java')}/target/dependency/*"


def runtime_library():
    """The Python wheel has ONNX Runtime's own."""
    return next(Path(importlib.util.find_spec("onnxruntime").origin).parent.glob("capi/libonnxruntime.so.*"))


def command_of(language, changed_in=None):
    """It still needs the model's path."""
    if language == "go":
        return [(changed_in or built("go")) / "bidder", runtime_library()]
    classes = f"{changed_in}:{class_path()}" if changed_in else class_path()
    return ["java", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", classes, "bidder.Main"]


def changed_command(language, folder, file, old, new):
    """Of a bidder with one change to its source."""
    built(language)
    _copy_sources(language, folder)
    path = next(folder.rglob(file))
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))
    build = ["go", "build"] if language == "go" else ["javac", "-cp", class_path(), "-d", ".", path]
    subprocess.run(build, cwd=folder, check=True)
    return command_of(language, folder)


class Port:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def answers(self, auctions):
        """In the auctions' order, though the bidder has several in hand at once."""
        lines = "".join(json.dumps(auction | {"id": number}) + "\n" for number, auction in enumerate(auctions))
        with ThreadPoolExecutor(1) as writer:
            writer.submit(print, lines, end="", file=self.process.stdin, flush=True)
            lines = [self.process.stdout.readline() for _ in auctions]
        assert all(line.startswith("{") for line in lines), self.log.read_text() + "".join(lines)
        answers = {answer.pop("id"): answer for answer in map(json.loads, lines)}
        return [answers[number] for number in range(len(auctions))]

    def snapshot(self):
        return self.answers([{"features": {}, "candidates": [{}]}])[0]["snapshot"]

    def wait_for(self, created):
        def has_it():
            assert "The old model stays" not in (log := self.log.read_text()), log
            return self.snapshot()["created"] == created

        wait_for(has_it)


@contextmanager
def port_of(language, model):
    log, pipe = model.with_name(f"{language}.log"), subprocess.PIPE
    with (
        log.open("a") as errors,
        subprocess.Popen(
            [*command_of(language), model],
            cwd=model.parent,
            env=os.environ | NO_TELEMETRY,
            stdin=pipe,
            stdout=pipe,
            stderr=errors,
            encoding="utf-8",
        ) as process,
    ):
        try:
            yield Port(process, log)
            process.stdin.close()  # it then ends by itself, and a JVM removes the libraries that it unpacked
            assert process.wait(60) == 0, log.read_text()
        finally:
            process.kill()
