import os

from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.brokers", "tests.support.browser", "tests.support.s3"]

# Tests run side by side, and the processes that they start inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest files first, so that no worker ends up alone with one."""
    items.sort(key=lambda item: "system" not in item.path.parts)
