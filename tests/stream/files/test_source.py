import os
import queue
import threading
from contextlib import suppress

import numpy as np
import pytest

from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.errors import ConfigError
from onnstream.stream.files.read_ahead import ReadAhead
from onnstream.stream.files.settings import FileSettings
from onnstream.stream.files.source import FileSource
from onnstream.stream.source import Cause

FEATURES = FeatureSettings(label="click", scaled=["n"])


def open_source(*paths):
    return FileSource(paths, FileSettings(), FEATURES, LimitSettings())


def full_batches(source, count):
    return [batch for batch in iter(lambda: source.read(count), None) if len(batch)]


def test_batches_run_across_blocks_and_files_in_order(tmp_path, caplog):
    first, second = tmp_path / "a.csv", tmp_path / "b.jsonl"
    first.write_text("click,n,note\n" + "".join(f"0,{n},{'x' * 100}\n" for n in range(30_000)) + "0,oops,\n")
    second.write_text('{"click": 1, "n": 30000}\n')
    source = open_source(first, second)
    batches = full_batches(source, 7000)
    assert [len(batch) for batch in batches] == [7000] * 4 + [2001]
    assert np.concatenate([batch.scales[:, 0] for batch in batches]).tolist() == list(range(30_001))
    assert (source.stats().rejected, source.stats().fraction_read) == ({"bad_value": 1}, 1.0)
    assert "a.csv, line 30002" in caplog.text


def test_silent_pipe_gives_empty_batches_and_no_short_ones(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    source = open_source(pipe)
    with pipe.open("w") as writer:
        print("click,n\n1,1", file=writer, flush=True)
        assert len(source.read(2)) == 0
        print("0,2", file=writer)
    assert [len(batch) for batch in full_batches(source, 2)] == [2]


def test_missing_file_is_found_before_any_is_read(tmp_path):
    (tmp_path / "a.csv").write_text("click,n\n")
    with pytest.raises(ConfigError, match=r"b\.csv does not exist"):
        open_source(tmp_path / "a.csv", tmp_path / "b.csv")


def test_reading_stays_a_bounded_way_ahead_and_stops_when_closed():
    drawn = []
    threads = threading.active_count()
    ahead = ReadAhead((drawn.append(n) or n for n in range(1, 10**9)), lambda n: -n, workers=3)
    results = []
    while len(results) < 50:
        with suppress(queue.Empty):
            results.append(ahead.next())
    assert results == [-n for n in range(1, 51)]
    assert len(drawn) <= 55
    ahead.close()
    assert threading.active_count() <= threads


def reads_with_news(source, count):
    reads = [(len(batch), source.news().rejected.total()) for batch in iter(lambda: source.read(count), None)]
    return [read for read in reads if any(read)]


def test_rejected_rows_come_with_the_batch_that_reaches_the_next_good_event(saved):
    source = open_source(saved("click,n\n?,0\n1,1\n1,2\n?,0\n?,0\n1,3\n1\n1,4\n1,5\n?,0\n"))
    assert reads_with_news(source, 2) == [(2, 3), (2, 1), (1, 1)]
    assert source.stats().rejected == {"bad_label": 4, "bad_row": 1}


def test_a_long_stretch_of_rejected_rows_is_told_as_it_passes(saved):
    source = open_source(saved("click,n\n1,1\n" + "?,0\n" * 25_000 + "1,2\n"))
    assert reads_with_news(source, 100) == [(1, 10_000), (0, 10_000), (1, 5000)]


def test_a_rejected_row_is_told_with_its_reason_and_field(saved):
    features = FeatureSettings(label="click", categorical=["user.id"])
    source = FileSource([saved("click,user\n1,{}\n1,{cut\n")], FileSettings(), features, LimitSettings())
    full_batches(source, 10)
    assert source.news().rejected == {Cause("bad_value", "user"): 1}
