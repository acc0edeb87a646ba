"""`onnstream.Scorer` on real stores, in this process."""

import copy
import gc
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from onnstream import Scorer
from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.store.orders import Pin
from onnstream.stream.store.roster import Roster
from tests.support.commands import call
from tests.support.processes import wait_for, write_config
from tests.support.servers import ADS, PROBE, Author, named_author, serving_here


@pytest.fixture
def author(tmp_path):
    (author := Author(tmp_path / "store")).publish()
    return author


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


def proven_version(scorer, author):
    held = scorer.current()
    assert held.predict([PROBE]) == pytest.approx([author.expected[held.version]], abs=1e-6)
    return held.version


def train_with_conversions(folder, rows):
    lines = [f"{1_700_000_000 + n},{n % 2},{n % 5},{n % 3},a|b,{1_700_000_005 + n if n % 6 == 1 else ''}" for n in rows]
    (folder / "log.csv").write_text("\n".join(["ts,click,site,size,tags,sold_at", *lines]))
    features = {"label": "click", "categorical": ["site"], "scaled": ["size"], "multi_valued": ["tags"], "time": "ts"}
    conversions = {"column": "sold_at", "window_seconds": 60, "table_mb": 8}
    write_config(folder, features=features | {"history": ["site"]}, table={"memory_mb": 8}, conversions=conversions)
    call(folder, "train", "log.csv", "--save")
    return folder / "snapshots"


@pytest.mark.slow
def test_every_output_is_the_servers(tmp_path):
    store = train_with_conversions(tmp_path, range(3000))
    rows = [{"site": 1, "size": 2, "tags": ["a", "b"]}, {"site": 99, "size": 0.5, "tags": ["z"]}, {"site": 2}]
    with serving_here(store) as server, Scorer(store) as scorer:
        answer = server.predict(candidates=rows, spread=True)
        assert (scorer.version, scorer.unfit) == (answer["version"], {})
        assert scorer.outputs == ("ctr", "cvr", "spread", "cvr_spread")
        for output in scorer.outputs:
            for frame in (rows, pd.DataFrame(rows)):
                assert scorer.predict(frame, output) == pytest.approx(answer[output], abs=1e-6)


@pytest.mark.slow
def test_a_cvr_that_is_not_fit_to_bid_on_is_nan(tmp_path):
    scorer = Scorer(train_with_conversions(tmp_path, range(10)))
    assert list(scorer.unfit) == ["cvr"]
    is_nan = {output: np.isnan(scorer.predict([{"site": 1}], output)).item() for output in scorer.outputs}
    assert is_nan == {"ctr": False, "cvr": True, "spread": False, "cvr_spread": True}


def test_a_long_frame_keeps_its_order_and_an_empty_one_has_no_scores(author):
    scorer, rows = Scorer(author.store.url), [PROBE | {"ad": ad} for ad in ADS[:3]]
    scores = scorer.predict(rows * 6000)
    assert scores.dtype == np.float32 and np.allclose(scores, author.score(rows) * 6000, atol=1e-6)
    assert scorer.predict([]).shape == (0,)


def test_misuse_is_refused_in_plain_words(author):
    with Scorer(author.store.url) as scorer:
        with pytest.raises(Failure, match="gives ctr and spread, and no cvr"):
            scorer.predict([], "cvr")
        with pytest.raises(ValueError, match="one of ctr, cvr, spread, cvr_spread, not 'click'"):
            scorer.predict([], "click")
        with pytest.raises(TypeError, match="cannot be pickled or copied"):
            copy.deepcopy(scorer)
    with pytest.raises(Failure, match="closed"):
        scorer.predict([PROBE])


@pytest.mark.parametrize("follow", [False, True])
def test_a_store_with_nothing_to_serve_is_an_error_that_leaves_nothing_behind(tmp_path, temporary, follow):
    with pytest.raises(Failure, match="has no snapshot yet"):
        Scorer(tmp_path / "store", follow=follow)
    assert not (tmp_path / "store").exists()
    Author(tmp_path / "store").publish(held_by="a test")
    with pytest.raises(Failure, match="is both published and whole"):
        Scorer(tmp_path / "store", follow=follow)
    with pytest.raises(Failure, match=r'has no model "wide"\. It has: main'):
        Scorer(tmp_path / "store", follow=follow, name="wide")
    with pytest.raises(ConfigError, match="give credentials in the AWS_ variables") as raised:
        Scorer("s3://key:hunter2@bucket/clicks", follow=follow)
    assert "hunter2" not in str(raised.value) and not list(temporary.iterdir())


def test_one_that_does_not_follow_starts_no_thread_and_needs_no_file(author, temporary, monkeypatch):
    author.publish("delta")
    author.publish("delta", held_by="a test")
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", lambda thread: pytest.fail(f"{thread} was started"))
        scorer = Scorer(author.store.url)
    for path in filter(Path.is_file, Path(author.store.url).rglob("*")):
        path.write_bytes(b"")  # which a map of the file would not survive
    shutil.rmtree(author.store.url)
    assert proven_version(scorer, author) == 2 and not list(temporary.iterdir())


@pytest.mark.slow
def test_one_that_follows_obeys_pins_and_promotions(author, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        scorer = Scorer("store", follow=True)
    first = scorer.current()
    author.publish("delta")
    wait_for(lambda: proven_version(scorer, author) == 2)
    assert proven_version(first, author) == 1
    author.store.write_order(Pin(1))
    wait_for(lambda: proven_version(scorer, author) == 1)

    (wide := named_author(author.store.url, "wide")).publish()
    wide.add_field("slot")
    wide.publish()
    with scorer, Scorer(author.store.url, follow=True, name="main") as named:
        Roster(author.store.url).put_in_service("wide")
        wait_for(lambda: scorer.name == "wide")
        assert proven_version(scorer, wide) == proven_version(Scorer(author.store.url), wide) == 2
        assert (named.name, proven_version(named, author)) == ("main", 1)

        Roster(author.store.url).remove("main")
        with pytest.raises(Failure, match="was removed from the store"):
            wait_for(lambda: not named.version)


@pytest.mark.slow
def test_the_model_stays_while_the_store_is_gone_or_damaged(author, tmp_path, caplog):
    store = Path(author.store.url)
    with Scorer(store, follow=True) as scorer:
        store.rename(tmp_path / "away")
        wait_for(lambda: "is gone or empty" in caplog.text)
        assert proven_version(scorer, author) == 1

        Author(tmp_path / "away").publish()
        next((tmp_path / "away" / "data").glob("*2-*/rows.*")).write_bytes(b"cut")
        (tmp_path / "away").rename(store)
        wait_for(lambda: "Falling back to snapshot 1" in caplog.text)
        assert proven_version(scorer, author) == 1

        (other := Author(store)).publish()
        wait_for(lambda: scorer.version == 3)
        assert proven_version(scorer, other) == 3


@pytest.mark.slow
def test_threads_get_their_own_rows_from_one_version_during_swaps(author):
    frames = [[PROBE | {"ad": ad, "tags": ["x"] * size} for ad in ADS[: size % 3 + 1]] * size for size in range(1, 7)]
    done = threading.Event()

    def keep_scoring(frame):
        seen = set()
        while not done.is_set():
            held = scorer.current()
            seen |= {(held.version, held.predict(frame).tobytes()), (None, scorer.predict(frame).tobytes())}
        return seen

    with Scorer(author.store.url, follow=True) as scorer, ThreadPoolExecutor(len(frames)) as threads:
        expected = {1: [author.score(frame) for frame in frames]}
        running = threads.map(keep_scoring, frames)
        try:
            for kind in ("delta", "full", "delta"):
                if kind == "full":
                    author.add_field("slot")
                version = author.publish(kind).version
                expected[version] = [author.score(frame) for frame in frames]
                wait_for(lambda version=version: scorer.version == version)
        finally:
            done.set()
        for number, seen in enumerate(running):
            assert len({version for version, _ in seen}) > 2
            for version, scores in seen:
                versions = [version] if version else expected
                assert any(np.allclose(np.frombuffer(scores, "f4"), expected[v][number], atol=1e-6) for v in versions)


@pytest.mark.parametrize("ending", ["closed", "collected"])
def test_its_thread_and_its_cache_end_with_it(author, temporary, ending):
    before = set(threading.enumerate())
    scorer = Scorer(author.store.url, follow=True)
    (thread,), held = set(threading.enumerate()) - before, scorer.current()
    assert list(temporary.iterdir())
    if ending == "closed":
        scorer.close()
    else:
        del scorer
        gc.collect()
    wait_for(lambda: not thread.is_alive())
    assert not list(temporary.iterdir()) and proven_version(held, author) == 1
