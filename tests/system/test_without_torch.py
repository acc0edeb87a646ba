"""Scoring with the default model loads no torch, which would more than double a server's memory and start-up time."""

import subprocess
import sys

import psutil
import pytest

from tests.support.commands import call
from tests.support.processes import wait_for, write_config
from tests.support.servers import serving

FEATURES = {"label": "click", "categorical": ["site"], "scaled": ["size"], "multi_valued": ["tags"], "time": "ts"}
FEATURES["history"] = ["site"]
CONVERSIONS = {"column": "sold_at", "window_seconds": 60, "table_mb": 8}
REQUEST = {"features": {"tags": ["a", "b"]}, "candidates": [{"site": 1, "size": 2}, {"site": 2}]}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """`main` gives ctr, and `both` gives cvr too."""
    folder, start = tmp_path_factory.mktemp("site"), 1_700_000_000
    rows = [f"{start + n},{n % 2},{n % 5},{n % 3},a|b,{start + n + 5 if n % 6 == 1 else ''}" for n in range(3000)]
    (folder / "log.csv").write_text("\n".join(["ts,click,site,size,tags,sold_at", *rows]))
    (folder / "row.csv").write_text("site,size,tags\n1,2,a\n")
    for name, sections in (("main", {}), ("both", {"conversions": CONVERSIONS})):
        write_config(folder, features=FEATURES, table={"memory_mb": 8}, **sections)
        call(folder, "train", "log.csv", "--save", "--name", name)
    return folder


@pytest.mark.parametrize(
    ("command", "name", "start"), [("predict", "main", "ctr\n0."), ("explain", "both", "Row 1:")], ids=lambda x: x[:7]
)
def test_a_file_is_scored_without_torch(site, command, name, start):
    program = [sys.executable, "-X", "importtime", "-m", "onnstream", command, "row.csv", "--name", name]
    done = subprocess.run(program, cwd=site, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(start) and ("cvr" in done.stdout) == (name == "both")
    assert {"numba", "torch"} & {line.split()[-1] for line in done.stderr.splitlines()} == {"numba"}


IN_PYTHON = """
import gc, logging, os, sys, threading
import numba, pyarrow

def settings():
    return dict(os.environ), gc.get_freeze_count(), logging.root.handlers[:], sys.getswitchinterval(), sys.path[:]

before = settings()
import onnstream
scorer = onnstream.Scorer("snapshots", name="both")
for frame in ([{"site": 1}], pyarrow.table({"site": [1], "size": [2.5], "tags": [["a"]]})):
    assert all(scorer.predict(frame, output) > 0 for output in scorer.outputs)
assert settings() == before and threading.active_count() == 1
assert not numba.np.ufunc.parallel._is_initialized  # not every threading layer is safe to share, or to fork
print(*sys.modules)
"""


def test_a_scorer_loads_only_what_it_needs_and_changes_no_setting(site):
    for _ in range(2):  # the first may have to compile
        done = subprocess.run([sys.executable, "-c", IN_PYTHON], cwd=site, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert not {"torch", "matplotlib", "fastapi", "kafka", "scipy.linalg"} & set(done.stdout.split())


def test_no_process_of_a_server_loads_torch(site):
    with serving(site, {"workers": 2}) as server:
        for name in ("main", "both"):
            call(site, "promote", name)
            wait_for(lambda name=name: server.answers("/readyz") and server.predict()["name"] == name)
            for path in ("/predict", "/status/predict"):
                assert server.post(path, json=REQUEST).json()["ctr"]
            assert server.post("/predict/batch", json={"requests": [REQUEST]}).is_success
            assert wait_for(lambda: server.post("/explain", json=REQUEST).json().get("explanations"))[0]["shares"]
        assert wait_for(lambda: server.predict(**REQUEST).get("cvr"))
        assert all(map(server.answers, ("/model", "/metrics", "/status/summary", "/openapi.json")))
        main = psutil.Process(server.process.pid)
        mapped = " ".join(each.path for one in (main, *main.children(recursive=True)) for each in one.memory_maps())
    assert "libllvmlite" in mapped and "libtorch" not in mapped
