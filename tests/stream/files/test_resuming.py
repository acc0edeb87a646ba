"""A source goes on from a position with exactly the rows that the last one had not handed on."""

import gzip
import json
import os
import random
import threading
from collections import Counter
from contextlib import closing
from itertools import pairwise
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet
import pytest

from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.state import State
from onnstream.stream.files import source as file_source
from onnstream.stream.files.settings import FileSettings
from onnstream.stream.files.source import FileSource
from onnstream.stream.history import History
from tests.stream.files.test_cuts import as_avro, as_parquet
from tests.stream.files.test_nested import TYPED

FEATURES = FeatureSettings(label="click", scaled=["n"])


def rows(numbers, bad=()):
    return [{"click": "maybe" if n in bad else str(n % 2), "n": n, "note": f"row {n}"} for n in numbers]


def as_csv(events):
    return ("click,n,note\n" + "".join("{click},{n},{note}\n".format(**event) for event in events)).encode()


def as_arrays(events):
    return "".join(json.dumps(events[at : at + 3]) + "\n" for at in range(0, len(events), 3)).encode()


FORMS = {
    "CSV": as_csv,
    "CSV with no last line end": lambda events: as_csv(events)[:-1],
    "CSV with broken rows": lambda events: as_csv(events).replace(b"maybe,", b"\n"),
    "gzip": lambda events: gzip.compress(as_csv(events)),
    "JSON Lines": lambda events: "\n".join(map(json.dumps, events)).encode(),
    "JSON array": lambda events: json.dumps(events, indent=1).encode(),
    "lines of arrays": as_arrays,
    "Parquet": as_parquet,
    "Avro": as_avro,
}


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    with patch.object(file_source, "BLOCK_CHARACTERS", 100):
        yield


def source_on(paths, position=None, features=FEATURES):
    position = position and State(json.loads(json.dumps(position.values)), position.arrays)
    history = History.of(position, features.fields)
    return closing(FileSource(paths, FileSettings(), features, LimitSettings(), history=history))


def next_numbers(source, count):
    """None at the end."""
    while (batch := source.read(count)) is not None and not len(batch):
        pass
    return batch and batch.scales[:, 0].astype(int).tolist()


def read_all(paths, position=None, **options):
    with source_on(paths, position, **options) as source:
        return [n for part in iter(lambda: next_numbers(source, 7), None) for n in part], source.position()


@pytest.mark.parametrize("forms", list(pairwise([*FORMS, "CSV"])), ids=", then ".join)
@pytest.mark.slow
def test_stops_at_any_rows_lose_and_repeat_nothing(saved, forms):
    draw = random.Random(forms[0])
    bad, counts = {*draw.sample(range(3, 59), 15), 29, 30, 59}, draw.sample(range(1, 13), 5)
    paths = [
        saved(FORMS[form](rows(range(start, start + 30), bad)), form)
        for form, start in zip(forms, (0, 30), strict=True)
    ]
    good, numbers, news, position = [n for n in range(60) if n not in bad], [], Counter(), None
    while len(numbers) < len(good):
        with source_on([*paths, paths[0]], position) as source:
            numbers += next_numbers(source, counts[len(numbers) % len(counts)])
            news, position = news + source.news().rejected, source.position()
            before_the_next = sum(n < [*good, 60][len(numbers)] for n in bad)
            assert news.total() == sum(source.stats().rejected.values()) == before_the_next
    assert numbers == good
    assert read_all(paths, position)[0] == []
    assert len(History.of(position, ()).marks) <= 3


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_has_grown_gives_its_new_rows_under_any_name(saved, form):
    _, position = read_all([old := saved(FORMS[form](rows(range(30))), "old")])
    grown = saved(FORMS[form](rows(range(50))), "grown")
    numbers, position = read_all([grown], position)
    assert numbers == list(range(30, 50))
    assert read_all([old, grown], position)[0] == []


def test_a_last_row_that_was_still_being_written_does_not_make_the_file_a_new_one(saved):
    data = as_csv(rows(range(30)))
    _, position = read_all([saved(data[: data.index(b"row 20") + 2])])
    assert read_all([saved(data)], position)[0] == list(range(21, 30))


def test_packing_line_ends_codecs_and_added_fields_do_not_make_a_file_a_new_one(saved):
    events = rows(range(30))
    nested = [event | {"user": {"tags": [[b"\xff"], None]}, "none": None} for event in rows(range(30, 40))]
    _, position = read_all([saved(as_csv(events), "a"), saved(as_parquet(nested), "b"), saved(as_avro(events), "c")])
    again = [
        saved(gzip.compress(as_csv(events).replace(b"\n", b"\r\n")), "d"),
        saved(as_parquet(nested, compression="zstd", row_group_size=3, use_dictionary=False), "e"),
        saved(as_avro(events, codec="deflate"), "f"),
    ]
    assert read_all(again, position, features=FEATURES.model_copy(update={"categorical": ("note",)}))[0] == []


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("length", [25, 30, 40])
def test_a_file_that_only_begins_like_a_learned_one_loses_no_row(saved, form, length):
    _, position = read_all([saved(FORMS[form](rows(range(30))))])
    other = rows(range(length))
    other[24]["note"] = "another event"
    assert read_all([saved(FORMS[form](other))], position)[0] == list(range(length))


@pytest.mark.parametrize("kind", TYPED)
def test_a_parquet_file_is_known_by_columns_of_any_type(saved, kind):
    column = TYPED[kind][0]
    nested = pa.MapArray.from_arrays([0, 1], pa.array([7]), pa.ListArray.from_arrays([0, 1], column))
    table = pa.table({"click": [1], "n": [5], "plain": column, "nested": pa.StructArray.from_arrays([nested], ["v"])})
    pyarrow.parquet.write_table(table, path := saved(b""))
    assert read_all([path, path])[0] == [5]


def test_the_same_rows_in_another_partition_are_other_events(saved):
    paths = [saved(as_csv(rows(range(3))), f"{folder}/part.csv") for folder in ("day=1", "day=2", "copy/day=1")]
    assert read_all(paths)[0] == [0, 1, 2] * 2


@pytest.mark.parametrize("folders", [("day=1", "latest"), ("latest", "day=1")])
def test_a_copy_outside_any_partition_is_the_same_file(saved, folders):
    first, second = (saved(as_csv(rows(range(3))), f"{folder}/part.csv") for folder in folders)
    assert read_all([second], read_all([first])[1])[0] == []


@pytest.mark.parametrize(
    ("sent", "new"),
    [(range(60), range(50, 60)), ([*range(45), 99], [*range(30, 45), 99]), ([*range(20), 99], [*range(20), 99])],
)
def test_a_pipe_is_known_by_its_rows_too(saved, tmp_path, sent, new):
    _, position = read_all([saved(as_csv(rows(range(length))), str(length)) for length in (30, 50)])
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(as_csv(rows(sent)),), daemon=True).start()
    assert read_all([pipe], position)[0] == list(new)


def test_rejected_rows_that_are_passed_over_are_not_logged_or_counted_again(saved, caplog):
    _, position = read_all([saved(as_csv(rows(range(30), bad={5, 29})))])
    caplog.clear()
    with source_on([saved(as_csv(rows(range(32), bad={5, 29, 31})))], position) as source:
        assert next_numbers(source, 5) == [30]
        assert (source.rejected, source.already_read, source.stats().rejected) == (1, 30, {"bad_label": 3})
    assert ["line 33" in message for message in caplog.messages] == [True]
