"""Runs the image under podman, confined as the Kubernetes manifests confine it."""

import subprocess
import uuid
from contextlib import contextmanager

from tests.docker.image.building import IMAGE

PODMAN = ["podman", "--runtime=runc", "--cgroup-manager=cgroupfs"]  # needs no systemd
_CONFINED = ["--read-only", "--read-only-tmpfs=false", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
_LIMITS = ["--ulimit=nofile=16384", "--ulimit=nproc=4096"]  # podman's own are more than some machines may grant


class Container:
    def __init__(self, name, process):
        self._name, self._process = name, process

    def require_running(self):
        assert self._process.poll() is None, f"{self._name} ended with status {self._process.returncode}"

    def output_of(self, *command):
        return subprocess.check_output([*PODMAN, "exec", self._name, *command], text=True).strip()

    def wait(self):
        assert self._process.wait() == 0, f"{self._name} ended with status {self._process.returncode}"

    def stop(self):
        subprocess.run([*PODMAN, "kill", "--signal=TERM", self._name], check=True, stdout=subprocess.DEVNULL)
        self.wait()


@contextmanager
def container(arguments, mounts, environment):
    """On the machine's own network, so that it reaches a broker on loopback. `mounts` is {place inside: source}."""
    name = f"onnstream-test-{arguments[0]}-{uuid.uuid4().hex[:8]}"
    options = ["--rm", f"--name={name}", "--pull=never", "--network=host", *_CONFINED, *_LIMITS]
    options += [f"--volume={source}:{place}" for place, source in mounts.items()]
    options += [f"--env={variable}={value}" for variable, value in environment.items()]
    with subprocess.Popen([*PODMAN, "run", *options, IMAGE, *arguments]) as process:
        try:
            yield Container(name, process)
        finally:
            subprocess.run([*PODMAN, "rm", "--force", "--ignore", "--time=0", name], stdout=subprocess.DEVNULL)
