"""A server that cannot take up a snapshot for a reason of its own machine says so, and recovers by itself."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.errors import Failure
from onnstream.stream.following import follower
from onnstream.stream.following.cache import private_cache
from onnstream.stream.following.follower import Follower
from onnstream.stream.store.loading import load_scorer
from onnstream.stream.store.store import Store
from tests.stream.following.test_mirror import Replica
from tests.support.processes import wait_for
from tests.support.servers import PROBE, Author, serving


@pytest.fixture
def disk(tmp_path):
    """A small file system, which `serving` takes as its TMPDIR."""
    (folder := tmp_path / "tmp").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def author(tmp_path):
    return Author(tmp_path / "store")


def fill(disk, leave=0):
    ballast = disk / "ballast"
    with suppress(OSError), ballast.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))
    os.truncate(ballast, ballast.stat().st_size - leave)
    return ballast


def remount(disk, options):
    subprocess.run(["mount", "-o", f"remount,{options}", disk], check=True)


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


@pytest.mark.slow
def test_a_server_with_a_full_tmpdir_says_so_goes_on_answering_and_catches_up(tmp_path, disk, author):
    author.publish("full")
    with serving(tmp_path, {"workers": 2}, store={"url": author.store.url}) as server:
        server.wait_for_version(1)
        workers, ballast = server.workers(), fill(disk)
        author.publish("full")
        wait_for(lambda: server.metric("model_local_fault"))
        for number in range(60):  # each name is a new series, in a file on that disk
            assert server.predict(features=PROBE | {f"{number}".rjust(60, "x"): 1})["version"] == 1
            assert server.metric("store_up") == 0
        assert server.metric("model_behind_seconds") > 0
        assert server.workers() == workers
        (line,) = (line for line in server.process.log.read_text().splitlines() if "Cannot follow" in line)
        assert next(disk.glob("onnstream-serve-*")).name in line and "TMPDIR" in line

        ballast.unlink()
        server.wait_for_version(2)
        wait_for(lambda: server.metric("store_up") and server.metric("model_behind_seconds") == 0)
        assert server.metric("model_local_fault") == 0
    assert not list(disk.glob("onnstream-serve-*"))


@pytest.mark.parametrize("fault", ["full", "nearly full", "out of inodes", "read-only"])
def test_a_copy_that_fails_shows_leaves_nothing_and_is_made_later(disk, author, fault):
    replica = Replica(author, disk / "cache")
    author.publish("full")
    replica.follow()
    before, health = files_in(replica.cache.root), replica.cache.health
    author.publish("full")
    if fault == "read-only":
        remount(disk, "ro")
    elif fault == "out of inodes":  # enough for the snapshot's folder and one of its files
        remount(disk, f"nr_inodes={os.statvfs(disk).f_files - os.statvfs(disk).f_ffree + 2}")
    else:
        fill(disk, leave=0 if fault == "full" else 500_000)
    with pytest.raises(Failure, match=f"{replica.cache.root}.*TMPDIR") as raised:
        replica.follow()
    assert replica.cache.read_offer().fault == str(raised.value)
    assert health.behind_seconds > 0
    assert (replica.version(), files_in(replica.cache.root)) == (1, before)

    remount(disk, "rw,nr_inodes=1000,size=16m")
    assert (replica.follow(), health.fault, health.behind_seconds) == (2, None, 0)


def test_a_lost_store_shows_though_the_disk_has_no_room_to_say_so(disk, author):
    replica = Replica(author, disk / "cache")
    author.publish("full")
    replica.follow()
    fill(disk)
    shutil.rmtree(author.store.url)
    with pytest.raises(Failure):
        replica.follow()
    assert replica.cache.read_offer().fault


@pytest.mark.parametrize("cleaned", ["*", "*/offer", "*/snapshots/*/rows", "*/snapshots/*/manifest"])
def test_what_a_cleaner_of_tmpdir_removes_is_copied_again(tmp_path, author, cleaned):
    (temporary := tmp_path / "tmp").mkdir()
    replica = Replica(author, temporary / "cache")
    author.publish("full")
    author.publish("delta")
    replica.follow()
    before = files_in(temporary)
    for path in list(temporary.glob(cleaned)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert replica.follow() == 2
    assert files_in(temporary) == before
    replica.follower = Follower(replica.cache, LimitSettings(), "float32")  # as a worker that replaces another
    assert replica.follow() == 2


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (MemoryError(), "more memory"),
        (FileNotFoundError(2, "gone"), "cleans TMPDIR"),
        (Failure("needs torch"), "torch"),
    ],
)
def test_one_worker_that_cannot_load_shows_while_the_others_go_on(tmp_path, author, monkeypatch, error, words):
    def fail(*_):
        raise error

    replica = Replica(author, tmp_path / "cache")
    other, health = Follower(replica.cache, LimitSettings(), "float32", 1), replica.cache.health
    author.publish("full")
    with monkeypatch.context() as patch, pytest.raises(Failure, match=words):
        patch.setattr(follower, "ModelScorer", fail)
        replica.follow()
    other.refresh()
    replica.mirror.refresh()
    assert words in health.fault and health.behind_seconds > 0
    assert (replica.follow(), health.fault, health.behind_seconds) == (1, None, 0)


def test_a_killed_servers_files_are_removed_also_where_they_have_filled_tmpdir(disk, monkeypatch):
    (left := disk / "onnstream-serve-killed" / "metrics").mkdir(parents=True)
    fill(left)
    monkeypatch.setenv("TMPDIR", str(disk))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with private_cache() as cache:
        assert list(disk.iterdir()) == [cache.root]
    with pytest.raises(FileNotFoundError):  # as a thread that is still at work
        cache.write_standings([])
    assert not list(disk.iterdir())


def test_a_command_with_no_room_for_a_file_from_s3_names_the_folder(disk, s3_url, monkeypatch):
    Author(s3_url).publish("full")
    ballast = fill(disk)
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    with pytest.raises(Failure, match=f"{disk}: No space left.*TMPDIR"):
        load_scorer(Store(s3_url))
    assert list(Path(disk).iterdir()) == [ballast]
