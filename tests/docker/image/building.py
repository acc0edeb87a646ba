"""Builds docker/Dockerfile with no engine and no registry: buildah, on a base that debootstrap makes."""

import ast
import os
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.shipping import ROOT

# In place of python:3.11-slim-bookworm, which is Debian 12 with a Python 3.11 too.
BASE = "localhost/onnstream-test-base:bookworm"
IMAGE = "localhost/onnstream-test"
_BASE_PACKAGES = "ca-certificates,python3,python3-venv,python-is-python3"
_BASE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
_PIP_KEYS = ("index-url", "extra-index-url", "trusted-host", "proxy", "timeout", "default-timeout")


def build_image():
    """Layers stay in the machine's container storage, so a second build installs no dependencies."""
    if subprocess.run(["buildah", "inspect", "--type=image", BASE], capture_output=True).returncode:
        _build_base()
    with tempfile.NamedTemporaryFile("w") as pip_settings:
        print(*_pip_settings(), sep="\n", file=pip_settings, flush=True)
        # Mounted, so that no layer keeps them.
        mounts = {pip_settings.name: "/etc/pip.conf", _hosts_certificates(): _CERTIFICATES}
        options = ["--layers", "--isolation=chroot", "--pull-never", f"--from={BASE}", f"--tag={IMAGE}"]
        options += ["--file=docker/Dockerfile", "--ignorefile=docker/Dockerfile.dockerignore"]
        options += ["--build-arg=VARIANT=cpu", f"--build-arg=TORCH_INDEX={os.environ.get('TORCH_INDEX', '')}"]
        options += [f"--volume={source}:{target}:ro" for source, target in mounts.items()]
        subprocess.run(["buildah", "build", *options, "."], cwd=ROOT, check=True)


def _build_base():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp often forbids device files
        root, mirror = Path(folder, "root"), os.environ.get("DEBIAN_MIRROR", "").split()
        options = ["--variant=minbase", f"--include={_BASE_PACKAGES}"]
        subprocess.run(["debootstrap", *options, "bookworm", root, *mirror], check=True)
        container = _buildah("from", "scratch")
        try:
            _buildah("add", container, root, "/")
            _buildah("config", f"--env=PATH={_BASE_PATH}", "--env=LANG=C.UTF-8", container)
            _buildah("commit", container, BASE)
        finally:
            _buildah("rm", container)


def _buildah(*arguments):
    return subprocess.run(["buildah", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _pip_settings():
    """How this machine's pip reaches its index, by its files and by its environment, which comes last and wins."""
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    settings = {"cert": _CERTIFICATES}
    for line in sorted(listed.splitlines(), key=lambda line: line.startswith(":env:")):
        name, _, value = line.partition("=")
        if (key := name.rpartition(".")[2]) in _PIP_KEYS:
            settings[key] = " ".join(ast.literal_eval(value).split())
    return ["[global]", *(f"{key} = {value}" for key, value in settings.items())]


def _hosts_certificates():
    return os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile or _CERTIFICATES
