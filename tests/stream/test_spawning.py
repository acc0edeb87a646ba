import os
import subprocess
import sys

import pytest

from onnstream.stream.spawning import spawning

_WORKER = """
import os, sys
from onnstream.stream.spawning import restore_environment
restore_environment()
print(sys.flags.safe_path, os.environ.get("PYTHONSAFEPATH"))
"""


@pytest.mark.parametrize("users", [None, "1"])
def test_a_worker_starts_on_a_safe_path_and_both_processes_end_with_the_users_setting(monkeypatch, users):
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    if users:
        monkeypatch.setenv("PYTHONSAFEPATH", users)
    with spawning():
        printed = subprocess.check_output([sys.executable, "-c", _WORKER], text=True)
    assert printed.split() == ["True", str(users)]
    assert os.environ.get("PYTHONSAFEPATH") == users
