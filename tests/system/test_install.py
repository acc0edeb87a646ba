"""The package as users get it. Only its dependencies are borrowed from the environment that runs the tests."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.commands import simulated_site

CHECKOUT = Path(__file__).parents[2]


def check_output(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A copy of the working tree's package, so that the build leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("repository")
    for package in ("onnstream", "model", "stream", "service"):
        shutil.copytree(CHECKOUT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, folder)
    check_output("git", "init", cwd=folder)
    check_output("git", "add", ".", cwd=folder)
    check_output("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Copy", cwd=folder)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_command_trains_in_a_folder_with_its_own_model_py(repository, tmp_path, origin):
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    # A plain path: the .pth files that point at the checkout are not run.
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    requirement = f"git+{repository.as_uri()}"
    if origin == "wheel":
        check_output(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, repository)
        [requirement] = tmp_path.glob("*.whl")
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check")
    check_output(python, "-m", "pip", "install", "--ignore-installed", *offline, requirement)

    site = tmp_path / "site"
    site.mkdir()
    simulated_site(site, 500, learn={"kernels": "reference"})  # a fresh install would first compile the fused ones
    for name in ("model", "stream", "service"):
        (site / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    result = check_output(
        python.with_name("onnstream"), "train", "clicks.csv", "--json", "--report", "r.html", cwd=site
    )
    assert json.loads(result)["events"] == 500
    assert str(environment) in check_output(python, "-P", "-c", "from onnstream import model; print(model)", cwd=site)
    gained = {path.name.partition("-")[0] for path in packages.iterdir()}
    assert gained == {"onnstream", "dependencies.pth"}
