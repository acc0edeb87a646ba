"""Large files on their way to and from a real S3 server. Parts are as small as S3 allows, and fewer go at once."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

from onnstream.stream.store.errors import Damaged, Unreachable
from onnstream.stream.store.storage import open_storage, transfers
from onnstream.stream.store.store import Store
from onnstream.stream.store.writer import Draft
from tests.stream.store.history import History
from tests.support.s3 import BUCKET, admin
from tests.support.s3_meter import FORBIDDEN, metered

PART = 5 << 20


@pytest.fixture
def meter(s3_server, s3_url, monkeypatch):
    monkeypatch.setattr(transfers, "PART_BYTES", PART)
    with metered(s3_server) as meter:
        monkeypatch.setenv("AWS_ENDPOINT_URL", meter.endpoint)
        yield meter


def hold_until(meter, count, mark):
    """The first requests with the mark go on only once so many are under way together. Alone, one is refused."""
    arrived, all_here = [], threading.Event()

    def intercept(request):
        if mark in request:
            arrived.append(request)
            if len(arrived) >= count:
                all_here.set()
            return None if all_here.wait(10) else FORBIDDEN
        return None

    meter.intercept = intercept
    return arrived


def unfinished(s3_server, url):
    prefix = f"{url.removeprefix(f's3://{BUCKET}/')}/"
    uploads = admin(s3_server).list_multipart_uploads(Bucket=BUCKET, Prefix=prefix).get("Uploads", [])
    return {upload["Key"].removeprefix(prefix) for upload in uploads}


def write_large(history):
    model = history.learner.export("full")
    model.parts["dense"]["ballast"] = np.zeros(PART + 1, np.uint8)
    return history.writer.write(Draft("full", model, None, 0))


def test_parts_go_up_together_and_no_more_are_copied_than_are_under_way(s3_url, meter, monkeypatch):
    monkeypatch.setattr(transfers, "CONNECTIONS", 3)
    data, parts, ahead = os.urandom(4 * PART + 7), transfers._parts, []
    arrived = hold_until(meter, 3, b"partNumber=")

    def watched(*arguments):
        for number, part in enumerate(parts(*arguments), 1):
            ahead.append(number - len(arrived))
            assert number <= 3 or len(arrived) >= 3
            yield part

    monkeypatch.setattr(transfers, "_parts", watched)
    bucket = open_storage(s3_url)
    bucket.write("large", [data[:11], memoryview(data)[11 : 3 * PART], b"", data[3 * PART :]])
    assert len(arrived) == len(ahead) == 5
    assert b"".join(bucket.stream("large")) == data


def test_ranges_come_down_together_and_no_further_ahead_than_the_connections(s3_url, meter, monkeypatch):
    monkeypatch.setattr(transfers, "RANGE_BYTES", 1000)
    bucket, data = open_storage(s3_url), os.urandom(40_001)
    bucket.write("large", [data])
    arrived = hold_until(meter, transfers.CONNECTIONS, b"bytes=")
    pieces = bucket.stream("large")
    first = next(pieces)
    bucket.stamp("large")  # the client has had time to ask for more
    assert len(arrived) == transfers.CONNECTIONS > 10
    assert first + b"".join(pieces) == data


@pytest.mark.parametrize("size", [0, 9, 10, 11, 20, 35])
def test_parts_are_of_one_size_whatever_the_pieces(size):
    data = bytes(range(size))
    for step in (1, 7, 10, 50):
        parts = list(transfers._parts([data[at : at + step] for at in range(0, size, step)], 10))
        assert parts == [data[at : at + 10] for at in range(0, size, 10)]


def test_a_file_that_would_have_too_many_parts_gets_larger_ones(s3_url, meter, monkeypatch):
    monkeypatch.setattr(transfers, "_MAX_PARTS", 2)
    open_storage(s3_url).write("large", [bytes(2 * PART + 1)])
    assert meter.requests["PUT"] == 2


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data + b" ", lambda data: data[::-1]])
def test_damage_is_found_across_ranges(s3_url, tmp_path, monkeypatch, damage):
    monkeypatch.setattr(transfers, "RANGE_BYTES", 5000)
    store, bucket = History(s3_url).write("full").store, open_storage(s3_url)
    manifest = store.catalog().served()
    name = f"data/{manifest.folder}/dense.safetensors"
    store.copy_part(manifest, "dense", tmp_path / "copy")
    data = Path(tmp_path, "copy").read_bytes()
    assert len(data) > 10_000
    bucket.write(name, [damage(data)])
    with pytest.raises(Damaged, match="checksum"):
        store.verify(manifest, ["dense"])


@pytest.mark.parametrize("refused", [(b"partNumber=2",), (b"partNumber=2", b"DELETE ")], ids=["a part", "an outage"])
def test_a_failed_upload_commits_nothing_and_leaves_no_parts(s3_server, s3_url, meter, refused):
    history = History(s3_url)
    meter.intercept = lambda request: FORBIDDEN if any(mark in request[:1000] for mark in refused) else None
    with pytest.raises(Unreachable):
        write_large(history)
    assert not history.store.catalog().versions
    assert len(unfinished(s3_server, s3_url)) == len(refused) - 1
    meter.intercept = lambda request: None
    history.store.verify(write_large(history), ["dense"])
    assert not unfinished(s3_server, s3_url)


def test_a_service_that_cannot_list_uploads_does_not_keep_a_learner_from_starting(s3_url, meter, caplog):
    meter.intercept = lambda request: FORBIDDEN.replace(b"403 Forbidden", b"404 Not Found")
    Store(s3_url).remove_drafts()
    assert "Unfinished uploads may stay" in caplog.text


def test_a_learner_aborts_the_uploads_of_a_killed_one_and_nobody_elses(s3_server, s3_url):
    ours = f"data/{1:012}-{'a' * 16}/rows.safetensors"
    others = {f"models/wide/{ours}", "data/export.csv", f"data/nested/{ours}"}
    for name in (ours, *others):
        admin(s3_server).create_multipart_upload(**transfers.address(f"{s3_url.removeprefix('s3://')}/{name}"))
    Store(s3_url).remove_drafts()
    assert unfinished(s3_server, s3_url) == others
