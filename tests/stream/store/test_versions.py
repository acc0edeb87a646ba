"""Buckets with versioning, on a real S3 server: what pruning frees, and what can still be restored."""

import uuid
from collections import Counter

import pytest

from onnstream.stream.status import Status
from onnstream.stream.store import pruning
from onnstream.stream.store.lease import take_lease
from onnstream.stream.store.orders import Pin
from onnstream.stream.store.storage import open_storage
from onnstream.stream.store.store import Store
from tests.stream.store.history import History
from tests.support.commands import call, simulated_site
from tests.support.s3 import KEY_OF_FEW_RIGHTS, admin, deny
from tests.support.s3_meter import FORBIDDEN, metered


class Site:
    def __init__(self, endpoint):
        self.client, self.bucket = admin(endpoint), uuid.uuid4().hex
        self.url = f"s3://{self.bucket}/store"
        self.client.create_bucket(Bucket=self.bucket)

    def set_versioning(self, status):
        self.client.put_bucket_versioning(Bucket=self.bucket, VersioningConfiguration={"Status": status})

    def listed(self, kind):
        return self.client.list_object_versions(Bucket=self.bucket).get(kind, [])

    def stored(self):
        """How many versions and delete markers each name has."""
        entries = self.listed("Versions") + self.listed("DeleteMarkers")
        return Counter(entry["Key"].removeprefix("store/") for entry in entries)

    def visible(self):
        files = self.client.list_objects_v2(Bucket=self.bucket).get("Contents", [])
        return Counter(file["Key"].removeprefix("store/") for file in files)

    def version_ids(self):
        return {(entry["Key"], entry["VersionId"]) for entry in self.listed("Versions")}


@pytest.fixture
def plain_site(s3_server, s3_url, monkeypatch):
    monkeypatch.setattr(pruning, "_NEWEST_SNAPSHOTS", 2)
    site = Site(s3_server)
    yield site
    for entry in site.listed("Versions") + site.listed("DeleteMarkers"):
        site.client.delete_object(Bucket=site.bucket, Key=entry["Key"], VersionId=entry["VersionId"])
    site.client.delete_bucket(Bucket=site.bucket)  # the server has room for only so many


@pytest.fixture
def site(plain_site):
    plain_site.set_versioning("Enabled")
    return plain_site


def test_pruned_snapshots_take_no_space(site):
    history = History(site.url).write("full", "delta", "full", "full", "full")
    assert history.store.catalog().versions == [4, 5]
    assert site.stored() == site.visible()
    assert history.served_version() == 5


def test_so_do_those_from_before_versioning_was_turned_on(plain_site):
    history = History(plain_site.url).write("full", "full")
    plain_site.set_versioning("Enabled")
    history.write("full", "full")
    assert history.store.catalog().versions == [3, 4]
    assert plain_site.stored() == plain_site.visible()


def test_and_those_from_before_it_was_suspended(site):
    History(site.url).write("full", "full")
    site.set_versioning("Suspended")
    history = History(site.url).write("full", "full", "full")
    assert history.store.catalog().versions == [4, 5]
    assert site.stored() == site.visible()


def test_the_lease_and_the_status_keep_one_version_across_writers(site):
    for _ in range(2):
        store = Store(site.url)
        store.check_writable()
        with take_lease(site.url, wait=False) as lease:
            for time in range(3):
                lease.confirm()
                store.write_status(Status(time=time))
            assert site.stored() == {"writer.json": 1, "status.json": 1}
    assert site.stored() == {"status.json": 1}
    assert store.read_status().time == 2


def test_a_released_lease_brings_back_no_older_one(site):
    (bucket := open_storage(site.url)).write("writer.json", [b'{"holder": "long gone"}'])
    bucket.write("writer.json", [b'{"released": true}'])
    take_lease(site.url, wait=False).release()
    assert not site.visible()
    take_lease(site.url, wait=False).release()


@pytest.mark.parametrize("accident", ["emptied", "manifests deleted", "manifests overwritten", "model removed"])
def test_what_pruning_did_not_choose_to_remove_can_be_restored(site, accident):
    store, bucket = History(site.url).write("checkpoint", "checkpoint").store, open_storage(site.url)
    store.write_order(Pin(1))
    store.remove_order(Pin)
    precious = site.version_ids()
    if accident == "model removed":
        store.remove_everything()
    elif accident == "manifests overwritten":
        for name in bucket.names("manifests"):
            bucket.write(f"manifests/{name}", [b"{"])
    else:
        for folder in ("manifests", "data") if accident == "emptied" else ("manifests",):
            bucket.remove_folder(folder)
    successor = History(site.url).write(*["full"] * 4)
    assert len(successor.store.catalog().versions) == len(successor.store.folders()) == 2
    assert precious <= site.version_ids()
    hidden = {key for key, _ in site.version_ids() - precious if "/data/" in key} - {
        f"store/{name}" for name in site.visible()
    }
    assert not hidden


def test_a_folder_that_never_got_a_manifest_takes_no_space(site):
    history = History(site.url)
    history.store.write_part(history.store.new_folder(1), "rows", {})
    History(site.url).write("full")
    assert site.stored() == site.visible()
    assert list(history.store.folders().values()) == [2]


@pytest.fixture(params=["s3:DeleteObjectVersion", "s3:ListBucketVersions", "s3:ListBucketMultipartUploads"])
def right(request, site, s3_server, monkeypatch):
    """It is denied. SeaweedFS doesn't check the last two for a listing with a prefix, so the meter refuses those."""
    deny(site.client, site.bucket, KEY_OF_FEW_RIGHTS, request.param)
    query = {"s3:ListBucketVersions": b"?versions", "s3:ListBucketMultipartUploads": b"?uploads"}.get(request.param)
    with metered(s3_server) as meter:
        meter.intercept = lambda sent: FORBIDDEN if query and query in sent[:200] else None
        monkeypatch.setenv("AWS_ENDPOINT_URL", meter.endpoint)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_OF_FEW_RIGHTS)
        yield request.param


def test_a_missing_right_is_named_once_and_stops_nothing(site, tmp_path, caplog, right):
    clicks = simulated_site(tmp_path, 200, store={"url": site.url})
    (line,) = (line for line in call(tmp_path, "train", clicks, "--save").stderr.splitlines() if right in line)
    assert "lifecycle rule" in line
    caplog.clear()
    history = History(site.url).write(*["full"] * 4)
    assert history.store.catalog().versions == [1, 4, 5] == sorted(history.store.folders().values())
    assert "writer.json" not in site.visible()
    assert "Allow" not in caplog.text
