"""What following a store on S3 costs, and how many looks a change takes to show. The test makes each look."""

from contextlib import suppress
from pathlib import Path

import pytest

from onnstream.stream.following.cache import Cache
from onnstream.stream.following.mirror import SnapshotMirror, StatusMirror
from onnstream.stream.status import SnapshotStatus, Status
from onnstream.stream.store.errors import Unreachable
from onnstream.stream.store.orders import Pin
from onnstream.stream.store.storage import open_storage
from onnstream.stream.store.store import Store
from onnstream.stream.store.watch import Watch
from tests.support.s3_meter import dollars_a_month, metered
from tests.support.servers import Author

RELEASED = Path(__file__).parents[2] / "fixtures" / "store_format_1"


class Rig:
    """A server's main process, and a bucket that gets the files which the first release wrote, and no others."""

    def __init__(self, url, cache, meter, monkeypatch):
        self.bucket, self.store, self.cache, self.requests = open_storage(url), Store(url), cache, meter.requests
        self.bucket.stamp("any"), self.store.read_pin()  # they connect now, past the meter
        monkeypatch.setenv("AWS_ENDPOINT_URL", meter.endpoint)
        self.watch = Watch(Store(url))
        snapshots = SnapshotMirror(self.watch, cache)
        self._mirrors = StatusMirror(url, cache, self.watch, snapshots), snapshots

    def write(self, *versions):
        for version in versions:
            for path in (*RELEASED.glob(f"data/{version:012}-*/*"), RELEASED / f"manifests/{version:012}.json"):
                self.bucket.write(str(path.relative_to(RELEASED)), [path.read_bytes()])

    def report(self, version):
        self.store.write_status(Status(time=0, snapshots=SnapshotStatus(version=version)))

    def look(self, times=1):
        """The version on offer afterwards."""
        for _ in range(times):
            for mirror in self._mirrors:
                with suppress(Unreachable):
                    mirror.refresh()
        chain = self.cache.read_offer().chain
        return self.cache.open(chain[-1])[0].version if chain else None


@pytest.fixture
def rig(s3_server, s3_url, tmp_path, monkeypatch):
    with metered(s3_server) as meter:
        yield Rig(s3_url, Cache(tmp_path), meter, monkeypatch)


def test_an_idle_server_costs_under_five_dollars_a_month(rig):
    rig.write(1)
    rig.report(1)
    assert rig.look() == 1
    rig.requests.clear()
    rig.look(120)
    assert rig.requests["LIST"] == 1
    assert 3 < dollars_a_month(rig.requests, 120 * rig.watch.default_seconds) < 4.5


@pytest.mark.parametrize("state", ["empty", "emptied but for its status", "pinned", "a file is missing"])
def test_a_store_that_stands_still_is_not_listed(rig, monkeypatch, state):
    monkeypatch.setattr("onnstream.stream.following.mirror._RETRY_SECONDS", 0)
    monkeypatch.setattr("onnstream.stream.following.mirror._RETRY_SHARE", 1e9)
    if state != "empty":
        rig.write(1, 2)
        rig.report(2)
    if state == "pinned":
        rig.store.write_order(Pin(1))
    if state == "a file is missing":
        rig.store.remove_folder(rig.store.catalog().manifest(2).folder)
    rig.look()
    if state == "emptied but for its status":
        rig.bucket.remove_folder("manifests")
    rig.look(3)
    rig.requests.clear()
    rig.look(4)
    assert set(rig.requests) == {"GET", "HEAD"}


def test_a_manifest_alone_brings_its_snapshot_into_service_at_the_next_look(rig):
    assert rig.look(2) is None
    for version in (1, 2, 3):
        rig.write(version)
        assert rig.look() == version


def test_a_snapshot_after_a_gap_is_found_by_the_status_or_else_by_the_rare_listing(rig, monkeypatch):
    rig.write(1)
    rig.look()
    rig.write(3)
    rig.report(3)
    rig.look()
    assert rig.watch.catalog().versions == [1, 3]
    rig.write(5)
    monkeypatch.setattr("onnstream.stream.store.watch._LOOKS_BETWEEN_LISTINGS", 5)
    rig.look(4)
    assert rig.watch.catalog().versions == [1, 3, 5]


def test_a_pin_and_its_removal_show_at_the_next_look_with_no_learner(rig):
    rig.write(1, 2)
    assert rig.look() == 2
    rig.bucket.write("pin.json", [b'{"version": 1}'])
    assert (rig.look(), rig.cache.read_offer().pinned) == (1, 1)
    rig.bucket.remove("pin.json")
    assert (rig.look(), rig.cache.read_offer().pinned) == (2, None)


def test_a_store_that_goes_and_comes_back_shows_within_three_looks(rig):
    rig.write(1, 2)
    assert (rig.look(), rig.cache.read_offer().store_up) == (2, True)
    rig.bucket.remove_folder("manifests")
    rig.look(3)
    assert rig.cache.read_offer().store_up is False
    rig.write(2)  # not the first, which an empty store is asked for at each look
    rig.look(3)
    assert rig.cache.read_offer().store_up


def test_a_new_model_that_has_reached_the_old_ones_version_is_taken_up(rig):
    rig.write(1)
    rig.look()
    rig.bucket.remove_folder("manifests")
    rig.bucket.remove_folder("data")
    manifest = Author(rig.store.url).publish()
    assert (rig.look(3), rig.cache.read_offer().chain) == (1, (manifest.folder,))
