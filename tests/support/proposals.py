"""What `init` drafts for a log."""

import tempfile
import tomllib
from pathlib import Path

from tests.support.commands import call
from tests.support.logs import GUARD_LOGS


def drafted_features(path):
    with tempfile.TemporaryDirectory() as folder:
        call(folder, "init", path)
        return tomllib.loads(Path(folder, "onnstream.toml").read_text())["features"]


def proposed_history(name):
    """The entries of `[features] history` for a public log."""
    return drafted_features(GUARD_LOGS[name].path).get("history", [])
