import os

import pytest


def require(found, what):
    """Skips a test on a machine that lacks an outside program, except in CI, which must have them all."""
    if not found:
        give_up = pytest.fail if os.environ.get("ONNSTREAM_TEST_REQUIRE_ALL") else pytest.skip
        give_up(f"needs {what}")
    return found
