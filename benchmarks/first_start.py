"""A first start in a fresh clone, with no compiled kernels and no bytecode, beside the start after it."""

import argparse
import http.client
import os
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from benchmarks.measuring import hardware, print_table
from tests.support.processes import free_port, wait_for, write_config

ROOT = Path(__file__).parents[1]
# Each of these would have a start find kernels or bytecode elsewhere, or behave otherwise than a user's.
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("NUMBA", "OMP", "ONNSTREAM", "PYTHON"))
}
FEATURES = {"label": "click", "categorical": ["user", "site", "ad"], "numeric": ["price"]}


class Clone:
    """A copy of the working tree, installed as `make demo` installs it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._work, self._port = folder, folder / "work", free_port()
        for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
        subprocess.run(["make", ".venv/demo.installed"], cwd=folder, env=ENVIRONMENT, capture_output=True, check=True)
        self._onnstream = str(folder / ".venv" / "bin" / "onnstream")
        self._work.mkdir(exist_ok=True)
        kafka = {"bootstrap_servers": "127.0.0.1:9092"}
        write_config(self._work, features=FEATURES, kafka=kafka, serve={"host": "127.0.0.1", "port": self._port})
        (self._work / "events.csv").write_text(
            "click,user,site,ad,price\n"
            + "".join(f"{n % 9 // 8},u{n % 500},s{n % 7},a{n % 31},0.5\n" for n in range(5000))
        )

    def forget(self) -> None:
        """Kernels are saved among the bytecode."""
        for folder in list(self._folder.rglob("__pycache__")):
            shutil.rmtree(folder)

    def demo(self) -> float:
        return self._seconds_to_answer(["make", "--directory", str(self._folder), "demo", f"PORT={self._port}"])

    def train(self) -> float:
        shutil.rmtree(self._work / "snapshots", ignore_errors=True)
        start, command = time.perf_counter(), [self._onnstream, "train", "events.csv", "--save"]
        subprocess.run(command, cwd=self._work, env=ENVIRONMENT, capture_output=True, check=True)
        return time.perf_counter() - start

    def serve(self) -> float:
        return self._seconds_to_answer([self._onnstream, "serve"])

    def _seconds_to_answer(self, command: list[str]) -> float:
        log, start = self._work / "log", time.perf_counter()
        with log.open("w") as output:
            options = {"cwd": self._work, "env": ENVIRONMENT, "stdout": output, "stderr": output}
            with subprocess.Popen(command, start_new_session=True, **options) as process:
                try:
                    wait_for(lambda: process.poll() is not None or self._predicts(), seconds=600)
                    if process.returncode is not None:
                        raise SystemExit(log.read_text())
                    return time.perf_counter() - start
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGINT)

    def _predicts(self) -> bool:
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", self._port)) as server:
            server.request("POST", "/predict", '{"candidates": [{"ad": 1}, {"ad": 2}]}')
            return server.getresponse().status == http.HTTPStatus.OK
        return False


STARTS = {
    "demo": ("`make demo`, to the first answer of `/predict`", Clone.demo),
    "train": ("`train --save` on 5,000 rows of CSV, to its end", Clone.train),
    "serve": ("`serve` of that model, to its first answer", Clone.serve),
}


def row_of(clone: Clone, name: str, start: Callable[[Clone], float], repeats: int) -> list[str]:
    turns = []
    for _ in range(repeats):
        clone.forget()
        turns.append((start(clone), start(clone)))
    return [name, *map(described, zip(*turns, strict=True))]


def described(seconds: tuple[float, ...]) -> str:
    return f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", nargs="*", choices=STARTS, default=list(STARTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="Keep the clone here, which spares the next run its install.")
    options = parser.parse_args()
    if "serve" in options.starts and "train" not in options.starts:
        parser.error("serve needs the model of train")
    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        clone = Clone((options.folder or Path(scratch)).absolute())
        rows = (row_of(clone, *STARTS[name], options.repeats) for name in STARTS if name in options.starts)
        print_table(["", "first start, in seconds (range)", "next start"], rows)


if __name__ == "__main__":
    main()
