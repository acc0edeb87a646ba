import errno
import json
import os
import shutil

import pytest

from onnstream.model.errors import Failure
from onnstream.stream.store.errors import SecondLearner, Unreachable
from onnstream.stream.store.loading import load_scorer
from onnstream.stream.store.manifest import FORMAT
from onnstream.stream.store.orders import Pin
from onnstream.stream.store.storage import folder as on_disk
from onnstream.stream.store.storage import open_storage
from onnstream.stream.store.store import Store
from tests.stream.store.history import History


@pytest.fixture(params=["folder", "s3"])
def url(request, tmp_path):
    return request.getfixturevalue("s3_url") if request.param == "s3" else str(tmp_path / "store [1]")


def test_a_chain_of_deltas_gives_the_learners_predictions(url):
    history = History(url)
    for version, kind in enumerate(["checkpoint", "delta", "delta", "full", "delta"], 1):
        assert history.write(kind).served_version() == version
    catalog = history.store.catalog()
    assert [link.version for link in catalog.chain(catalog.served())] == [4, 5]


def test_old_snapshots_go_with_their_data_but_a_pinned_chain_stays(url):
    history = History(url).write("full", "delta", "delta")
    history.store.write_order(Pin(2))
    history.write(*["full"] * 11)
    assert history.store.catalog().versions == [1, 2, *range(5, 15)] == sorted(history.store.folders().values())
    assert history.served_version() == 2
    history.store.remove_order(Pin)
    assert history.served_version() == 14


def test_a_manifest_is_never_overwritten(url):
    history = History(url).write("full")
    rival = History(url + "-rival").write("full").store.catalog().served()
    with pytest.raises(FileExistsError):
        history.store.create_manifest(rival)
    assert history.served_version() == 1


@pytest.mark.parametrize("lead", [1, 12], ids=["just behind", "so far behind that its version is pruned"])
def test_the_second_of_two_learners_stops_and_leaves_nothing(url, lead):
    first, second = History(url), History(url)
    first.write(*["full"] * lead)
    with pytest.raises(SecondLearner, match="another learner is writing"):
        second.write("full")
    assert first.served_version() == lead
    assert sorted(first.store.folders().values()) == first.store.catalog().versions


def test_a_kill_at_any_step_of_a_write_or_a_prune_leaves_only_whole_snapshots(tmp_path, monkeypatch):
    folder, frames = tmp_path / "store", []
    history = History(folder).write("full", "delta", "delta", *["full"] * 9)

    def then_copy(step):
        def wrapped(*arguments):
            step(*arguments)
            frames.append(shutil.copytree(folder, tmp_path / f"frame {len(frames)}", copy_function=os.link))

        return wrapped

    with monkeypatch.context() as patch:
        patch.setattr(on_disk, "_sync", then_copy(on_disk._sync))
        for step in ("_remove", "_remove_folder"):
            patch.setattr(on_disk.Folder, step, then_copy(getattr(on_disk.Folder, step)))
        history.write("checkpoint", "delta")

    served = [history.served_version(frame) for frame in frames]
    assert served == sorted(served)
    assert set(served) == {12, 13, 14}
    assert 1 not in history.store.catalog().versions
    for frame in frames:
        store = Store(str(frame))
        catalog = store.catalog()
        for manifest in catalog.manifests.values():
            store.verify(catalog.chain(manifest)[0], ["rows"])
            store.verify(manifest, manifest.files)
        successor = History(frame).write("full")
        store.remove_drafts()
        assert successor.served_version() > catalog.versions[-1]
        assert sorted(store.folders().values()) == store.catalog().versions
        assert not list(frame.rglob("*.draft"))


def test_after_a_full_disk_the_next_snapshot_stands_alone(tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    history = History(tmp_path).write("full")
    with monkeypatch.context() as patch, pytest.raises(Unreachable, match="No space left"):
        patch.setattr(os, "fsync", no_space)
        history.write("delta")
    assert list(history.store.folders().values()) == [history.served_version()] == [1]
    assert not history.writer.takes_delta
    assert history.write("full").served_version() == 3


def test_a_chain_is_of_bounded_length(tmp_path):
    history = History(tmp_path).write("full")
    deltas = 0
    while history.writer.takes_delta:
        history.write("delta")
        deltas += 1
    assert 1 <= deltas < 10  # a young table changes whole, so its deltas soon outweigh the base


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def alter(path):
    data = path.read_bytes()
    if path.suffix == ".json":  # still valid, so that only the checksum can tell
        path.write_bytes(data.replace(b'"events": ', b'"events": 1', 1))
    else:
        path.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])


def extend(path):
    path.write_bytes(path.read_bytes() + b" ")


@pytest.mark.parametrize("damage", [cut, alter, extend, os.remove])
@pytest.mark.parametrize("file", ["manifests/*{}.json", "data/*{}-*/dense.*", "data/*{}-*/rows.*"])
@pytest.mark.parametrize(("version", "fallback"), [(3, 2), (4, 3), (5, 4)], ids=["base", "middle", "newest"])
def test_a_damaged_snapshot_and_all_that_builds_on_it_are_passed_over(
    tmp_path, caplog, damage, file, version, fallback
):
    history = History(tmp_path).write("full", "delta", "full", "delta", "delta")
    (path,) = tmp_path.glob(file.format(f"0{version}"))
    damage(path)
    assert history.served_version() == fallback
    assert "damaged" in caplog.text or not (tmp_path / "manifests" / f"{5:012}.json").exists()
    assert History(tmp_path).write("full").served_version() == 6


def test_a_newer_format_is_named_and_never_pruned(tmp_path):
    history = History(tmp_path).write("full")
    path = next(tmp_path.glob("manifests/*"))
    path.write_text(json.dumps({"format": FORMAT + 1, "whatever": "it holds"}))
    with pytest.raises(Failure, match=f"has format {FORMAT + 1}, and this release reads format {FORMAT}"):
        load_scorer(history.store, 1)
    history.write(*["full"] * 12)
    assert path.exists()
    assert 1 in history.store.folders().values()


def test_a_file_of_several_parts_reaches_s3_and_comes_back(s3_url):
    bucket, piece = open_storage(s3_url), os.urandom(4 << 20)
    bucket.write("large", [memoryview(piece)] * 15)
    assert b"".join(bucket.stream("large")) == piece * 15


@pytest.mark.parametrize(("fault", "cause"), [("bucket", "bucket"), ("secret", "signature")])
def test_a_wrong_bucket_or_secret_is_not_taken_for_an_empty_store(s3_url, monkeypatch, fault, cause):
    if fault == "secret":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(Unreachable, match=cause) as raised:
        Store("s3://no-such-bucket/x" if fault == "bucket" else s3_url).catalog()
    assert "not-the-secret" not in str(raised.value)
