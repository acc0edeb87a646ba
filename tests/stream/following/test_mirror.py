"""Which snapshot is served, whatever happens to the store. A mirror and its follower take turns in this process."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.serving.query import parse_query
from onnstream.stream.following import follower, mirror
from onnstream.stream.following.cache import Cache
from onnstream.stream.following.follower import Follower
from onnstream.stream.store.errors import Unreachable
from onnstream.stream.store.orders import Pin
from onnstream.stream.store.store import Store
from onnstream.stream.store.watch import Watch
from tests.support.processes import wait_for
from tests.support.servers import PROBE, Author

DAMAGES = {
    "missing": Path.unlink,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "altered": lambda path: path.write_bytes(path.read_bytes()[:-20] + b"1" * 20),
}


class Replica:
    def __init__(self, author, root):
        root.mkdir()
        self.author, self.cache = author, Cache(root)
        self.mirror = mirror.SnapshotMirror(Watch(Store(author.store.url)), self.cache)
        self.follower = Follower(self.cache, LimitSettings(), "float32")

    def follow(self):
        self.mirror.refresh()
        self.follower.refresh()
        return self.version()

    def version(self):
        """The one that is loaded, once its score has proved to be that version's."""
        if not (model := self.follower.model):
            return None
        query = parse_query(msgspec.json.encode({"features": PROBE}), model.encoder.reader, LimitSettings())
        (ctr,) = model.scorer.score(*query.candidates(model.encoder, now=0)).ctr
        assert ctr == pytest.approx(self.author.expected[model.manifest.version], abs=1e-5)
        return model.manifest.version


@pytest.fixture
def author(tmp_path):
    return Author(tmp_path / "store")


@pytest.fixture
def replica(author, tmp_path):
    return Replica(author, tmp_path / "cache")


def file_of(author, manifest, part):
    name = f"manifests/{manifest.version:012}.json" if part == "manifest" else f"data/{manifest.folder}/{part}.*"
    return next(Path(author.store.url).glob(name))


def test_each_kind_of_snapshot_is_taken_up_unless_it_was_held_back(author, replica):
    assert replica.follow() is None
    for kind in ("full", "delta", "checkpoint", "delta"):
        assert author.publish(kind).version == replica.follow()
    author.publish("delta", held_by="gate")
    assert replica.follow() == 4
    assert author.publish("delta").version == replica.follow()


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("part", ["manifest", "dense", "rows"])
def test_a_damaged_snapshot_and_the_deltas_on_it_are_never_served(author, replica, caplog, part, damage):
    author.publish("full")
    second = author.publish("delta")
    author.publish("delta")
    DAMAGES[damage](file_of(author, second, part))
    assert replica.follow() == replica.follow() == 1
    assert replica.cache.read_offer().damaged >= 1
    assert caplog.text.count("Falling back to snapshot 1") == 1
    assert author.publish("full").version == replica.follow()
    assert replica.cache.read_offer().damaged == 0


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("part", ["manifest", "rows"])
def test_damage_to_the_files_of_the_model_in_service_changes_nothing(author, replica, part, pinned):
    author.publish("checkpoint")
    second = author.publish("checkpoint")
    if pinned:
        author.store.write_order(Pin(2))
    assert replica.follow() == 2
    file_of(author, second, part).write_bytes(b"")
    assert replica.follow() == 2


def test_a_file_that_is_put_right_is_read_again(author, replica, monkeypatch):
    monkeypatch.setattr(mirror, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(mirror, "_RETRY_SHARE", 1e9)
    rows = file_of(author, author.publish("full"), "rows")
    whole = rows.read_bytes()
    rows.unlink()
    assert replica.follow() is None
    rows.write_bytes(whole)
    assert replica.follow() == 1


def test_a_pin_moves_the_server_either_way_and_unpinning_leaves_a_held_back_snapshot(author, replica):
    for kind, held_by in (("full", None), ("delta", None), ("delta", None), ("delta", "gate")):
        author.publish(kind, held_by)
    assert replica.follow() == 3
    for version in (1, 2, 4):
        author.store.write_order(Pin(version))
        assert replica.follow() == version
        assert replica.cache.read_offer().pinned == version
    author.store.remove_order(Pin)
    assert replica.follow() == 3
    assert replica.cache.read_offer().pinned is None


def test_the_model_outlives_its_store_and_gives_way_to_a_new_one(author, replica):
    author.publish("full")
    author.publish("delta")
    assert replica.follow() == 2
    shutil.rmtree(author.store.url)
    with pytest.raises(Unreachable):
        replica.follow()
    assert (replica.version(), replica.cache.read_offer().store_up) == (2, False)
    replica.author = Author(author.store.url)
    replica.author.publish("full")
    assert (replica.follow(), replica.cache.read_offer().store_up) == (1, True)


def test_a_store_that_hangs_counts_as_down_until_it_answers(author, replica, monkeypatch):
    author.publish("full")
    replica.follow()
    monkeypatch.setattr(mirror, "_PATIENCE_SECONDS", 0.01)
    os.mkfifo(pin := Path(author.store.url) / "pin.json")  # opening it blocks, as on a lost network mount
    with ThreadPoolExecutor() as thread:
        thread.submit(replica.mirror.refresh)
        try:
            wait_for(lambda: replica.cache.read_offer().store_up is False, seconds=20)
        finally:
            pin.write_bytes(b"")
    pin.unlink()
    assert (replica.follow(), replica.cache.read_offer().store_up) == (1, True)


def test_a_delta_reads_no_file_but_its_own(author, replica):
    base = author.publish("full")
    replica.follow()
    author.publish("delta")
    file_of(author, base, "rows").unlink()
    replica.mirror.refresh()
    next(replica.cache.root.glob(f"*/{base.folder}/rows")).unlink()
    assert replica.follow() == 2


def test_reloads_leave_no_files_or_maps_behind(author, replica):
    for number in range(60):
        author.publish("delta" if number % 3 else "full")
        replica.follow()
    root = str(replica.cache.root)
    assert len(list(replica.cache.root.glob("*/*/rows"))) == 3
    assert sum(root in region.path for region in psutil.Process().memory_maps()) <= 2 * 3


@pytest.mark.parametrize("disk", ["has room", "is full", "fails"])
def test_followers_map_one_index_of_a_base_if_the_disk_can_hold_it(tmp_path, monkeypatch, disk):
    def mapped():
        return [region.path for region in psutil.Process().memory_maps(grouped=False) if str(indexes) in region.path]

    monkeypatch.setattr(follower, "_FEW_IDS", 0)
    author, indexes = Author(tmp_path / "store"), tmp_path / "cache" / "indexes"
    replica = Replica(author, tmp_path / "cache")
    followers = replica.follower, Follower(replica.cache, LimitSettings(), "float32")
    if disk == "fails":
        indexes.touch()
    for kind in ("full", "delta", "full"):
        manifest = author.publish(kind)
        replica.mirror.refresh()
        with monkeypatch.context() as patch:
            if disk == "is full":
                patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
            for replica.follower in followers:
                replica.follower.refresh()
                assert replica.version() == manifest.version
    wanted = [str(indexes / f"{manifest.folder}.rows.npy")] * (disk == "has room")
    assert [*map(str, indexes.glob("*"))] == wanted
    assert mapped() == wanted * 2
