"""The package as users get it. Only its dependencies are borrowed from the environment that runs the tests."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.system.test_serving import assert_events_reach_a_served_score

CHECKOUT = Path(__file__).parents[2]
FOLDERS = "model", "stream", "service"


def check_output(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A copy of the working tree's package, so that the build leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("repository")
    for package in ("onnstream", *FOLDERS):
        shutil.copytree(CHECKOUT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, folder)
    check_output("git", "init", cwd=folder)
    check_output("git", "add", ".", cwd=folder)
    check_output("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Copy", cwd=folder)
    return folder


def install(repository, origin, environment):
    """Returns the new environment's site-packages."""
    venv.create(environment, symlinks=True)
    [packages] = environment.glob("lib/*/site-packages")
    # A plain path: the .pth files that point at the checkout are not run.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    requirement = f"git+{repository.as_uri()}"
    if origin == "wheel":
        check_output(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", environment, repository)
        [requirement] = environment.glob("*.whl")
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check")
    check_output(environment / "bin/python", "-m", "pip", "install", "--ignore-installed", *offline, requirement)
    return packages


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if path.parent.name != "__pycache__"}


def lend_kernels(installed):
    """Compiling them takes a minute. A kernel's file is named by a hash of its source, so no stale one is used."""
    for folder in FOLDERS:
        for kernel in (CHECKOUT / folder).rglob("*.nbc"):
            if (cache := installed / kernel.parent.relative_to(CHECKOUT)).exists():
                shutil.copy(kernel, cache)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_adds_one_name_and_takes_events_through_kafka_to_a_served_score(
    repository, kafka_broker, tmp_path, monkeypatch, origin
):
    environment, site = tmp_path / "environment", tmp_path / "site"
    packages = install(repository, origin, environment)
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"onnstream", "dependencies.pth"}
    for folder in FOLDERS:
        assert files_in(packages / "onnstream" / folder) == files_in(repository / folder)
    lend_kernels(packages / "onnstream")

    site.mkdir()
    for name in FOLDERS:
        (site / f"{name}.py").write_text("raise SystemExit('a module of the user was imported')")
    where = check_output(environment / "bin/python", "-c", "from onnstream import model; print(model)", cwd=site)
    assert str(packages) in where

    monkeypatch.setattr("tests.support.processes.ONNSTREAM", str(environment / "bin/onnstream"))
    assert_events_reach_a_served_score(site, kafka_broker)
