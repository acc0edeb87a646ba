"""With no Grafana server, its npm packages check the dashboards: their shape, and the names that they use."""

import copy
import fcntl
import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from docker.grafana.dashboards import FOLDER
from tests.support.shipping import ROOT, program

CHECKER = Path(__file__).with_name("grafana")
LOCK = CHECKER / "package-lock.json"
# A place in a dashboard, by its keys or by the type of a panel, and a wrong value for it.
MISTAKES = [
    (("templating", "list", 0, "auto"), False),
    (("graphTooltip",), 7),
    (("refresh",), "10 seconds"),
    (("time", "from"), "now-30x"),
    (("panels", "row", "colapsed"), True),
    (("panels", "stat", "options", "colorMode"), "valeu"),
    (("panels", "stat", "options", "reduceOptions", "calcs"), ["latest"]),
    (("panels", "stat", "fieldConfig", "defaults", "unit"), "events"),
    (("panels", "stat", "fieldConfig", "defaults", "thresholds", "steps", 0, "color"), "gren"),
    (("panels", "timeseries", "options", "legend", "placement"), "below"),
    (("panels", "timeseries", "fieldConfig", "defaults", "custom"), {"lineWidth": "thin"}),
    (("panels", "timeseries", "type"), "graph"),
    (("panels", "barchart", "transformations", 0, "id"), "blend"),
    (("panels", "barchart", "fieldConfig", "overrides", 0, "matcher", "id"), "named"),
    (("panels", "barchart", "fieldConfig", "overrides", 0, "properties", 0, "id"), "shownName"),
]


def installed_packages():
    version = hashlib.sha256(LOCK.read_bytes()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnstream" / f"grafana-{version}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (cache / "installed").exists():
            for file in (CHECKER / "package.json", LOCK):
                shutil.copy(file, cache)
            options = ["--ignore-scripts", "--legacy-peer-deps", "--no-audit", "--no-fund", "--no-update-notifier"]
            subprocess.run([program("npm"), "ci", *options], cwd=cache, check=True)
            subprocess.run([program("npm"), "run", "--no-update-notifier", "bundle"], cwd=cache, check=True)
            (cache / "installed").touch()
    return cache


def with_mistake(board, path, value):
    part = board = copy.deepcopy(board)
    board["panels"] = list({panel["type"]: panel for panel in board["panels"]}.values())
    for key in path[:-1]:
        part = next(panel for panel in part if panel["type"] == key) if part is board["panels"] else part[key]
    part[path[-1]] = value
    return board


@pytest.fixture(scope="module")
def faults():
    """By dashboard: the committed ones, and a spoilt copy for each mistake."""
    boards = {path.name: json.loads(path.read_text()) for path in FOLDER.iterdir()}
    boards |= {str(path): with_mistake(boards["quality.json"], path, value) for path, value in MISTAKES}
    command = [program("node"), CHECKER / "check.cjs"]
    found = json.loads(subprocess.check_output(command, cwd=installed_packages(), input=json.dumps(boards), text=True))
    assert not [fault for fault in found if fault.startswith("the checker")]
    return {name: [fault for fault in found if fault.startswith(f"{name}: ")] for name in boards}


@pytest.mark.slow
def test_grafanas_packages_find_nothing_wrong_with_the_dashboards(faults):
    assert [fault for path in FOLDER.iterdir() for fault in faults[path.name]] == []


@pytest.mark.slow
def test_grafanas_packages_find_each_kind_of_mistake(faults):
    assert [path for path, _ in MISTAKES if not faults[str(path)]] == []


def test_the_packages_are_those_of_the_grafana_that_compose_runs_and_name_no_registry():
    image = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["grafana"]["image"]
    packages = json.loads(LOCK.read_text())["packages"]
    for name in ("schema", "data"):
        assert packages[f"node_modules/@grafana/{name}"]["version"] == image.partition(":")[2]
    assert not [name for name, package in packages.items() if "resolved" in package]
