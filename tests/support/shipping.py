"""What is shipped under docker/, and the outside programs that check it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.support.requirements import require

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"


def program(name):
    return require(shutil.which(name), f"`{name}` on the path")


def output_of(*command, given=None, **environment):
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose_services(*overlays, **environment):
    files = [f"--file={name}" for name in ("compose.yaml", *overlays)]
    return json.loads(output_of(program("docker-compose"), *files, "config", "--format=json", **environment))[
        "services"
    ]


def mounts(service):
    return {mount["target"]: Path(mount["source"]) for mount in service["volumes"] if mount["type"] == "bind"}
