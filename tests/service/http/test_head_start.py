"""A server that starts before its store has a snapshot."""

import re

import pytest

from tests.support.processes import wait_for
from tests.support.servers import FEATURES, PROBE, Author, serving

pytestmark = pytest.mark.slow


def kernels_of(server):
    """Those that it has compiled or loaded, by files whose names hold their arguments' types too."""
    return set(re.findall(r"[^/]+\.nbc", server.process.log.read_text()))


def test_a_server_that_waits_for_a_snapshot_gets_just_the_kernels_that_the_default_model_will_need(
    tmp_path, monkeypatch
):
    author = Author(tmp_path / "snapshots", FEATURES.model_copy(update={"scaled": (), "multi_valued": ()}))
    monkeypatch.setenv("NUMBA_DEBUG_CACHE", "1")
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    with serving(tmp_path) as early:
        wait_for(lambda: any(name.startswith("choosing._choose") for name in kernels_of(early)))
        ahead = kernels_of(early)
        assert early.post("/predict", json={}).status_code == 503
        author.publish()
        early.wait_for_version(author.publish("delta").version)
        early.choose(features=PROBE, candidates=[{"ad": 1}, {"ad": "new"}])
        assert kernels_of(early) == ahead
    early.process.log.unlink()
    with serving(tmp_path) as late:
        wait_for(lambda: late.answers("/readyz"))
        assert kernels_of(late) == ahead
