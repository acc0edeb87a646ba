import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.sharing", "tests.support.brokers", "tests.support.browser", "tests.support.s3"]

_SERVERS = {"kafka_broker", "apache_broker", "s3_server", "browser"}

# Tests run side by side, and the processes that they start inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime reports to Microsoft

# A socket's path has room for about 100 bytes, and Chromium and fork servers put theirs in the temporary folder.
if len(tempfile.gettempdir()) > 40:
    os.environ["TMPDIR"] = tempfile.tempdir = "/tmp"

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes over two seconds, so `make quick` leaves it out")
    config.addinivalue_line("markers", "quick: `make quick` runs it, though it is a system test or needs a server")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # A file stays with one worker. The long ones go first, so that no worker ends up alone with one.
    heavy = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path not in heavy, not _is_of_the_system(item)))
    for item in items:
        if (_is_of_the_system(item) or _SERVERS & set(item.fixturenames)) and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or a seventh of the time would go to looking for garbage among the modules and the tests
    gc.set_threshold(20_000)


def _is_of_the_system(item):
    return item.path.is_relative_to(Path(__file__).with_name("system"))
