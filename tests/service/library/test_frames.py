"""A frame's values mean what they mean in a JSON event, whichever library holds them."""

import math
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from unittest.mock import patch
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnstream.model.batch import NUMBER_COLUMNS, Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.errors import FrameError
from onnstream.service.library import frames
from onnstream.service.library.frames import FrameReader
from onnstream.stream.files.blocks import TableBlock
from onnstream.stream.files.selection import Selection

NOON = datetime(2025, 3, 1, 12, tzinfo=UTC)
IN_BERLIN = pd.Series([NOON, None]).dt.tz_convert("Europe/Berlin")
AD, PRICE, TAGS = {"categorical": ["x"]}, {"numeric": ["x"]}, {"multi_valued": ["x"]}
TIME, OS = {"categorical": ["hour(x)"], "time": "x"}, {"categorical": ["x.os"]}


def reader_of(**features):
    features = FeatureSettings(**features)
    return FrameReader(Encoder(features), Selection.for_learning(features))


def read(frame, **features):
    return Batch.concat(list(reader_of(**features).batches(frame)))


def assert_same(batch, other):
    for name in NUMBER_COLUMNS:
        np.testing.assert_array_equal(getattr(batch, name), getattr(other, name), name)


def assert_reads_as(frame, events, **features):
    expected = Encoder(FeatureSettings(**features)).encode_records(events)
    assert not expected.rejections
    assert_same(read(frame, **features), expected.batch)


def objects(*cells):
    return pd.Series(cells, dtype=object)


COLUMNS = {
    "whole floats": (AD, pd.Series([1e10, math.nan, 7.0]), [10**10, None, 7]),
    "fractions": (AD, pd.Series([0.1, 2.0, -1e-9], dtype="float32"), [0.1, 2, -1e-9]),
    "nullable integers": (AD, pd.Series([2**62 + 1, pd.NA], dtype="Int64"), [2**62 + 1, None]),
    "nullable booleans": (AD, pd.Series([True, pd.NA], dtype="boolean"), [True, None]),
    "text": (AD, pd.Series(["é", None, ""], dtype="string"), ["é", None, ""]),
    "pandas categories": (AD, pd.Series([3, None, 5], dtype="category"), [3, None, 5]),
    "more categories than rows": (AD, pd.Series(list("abc"), dtype="category")[2:], ["c"]),
    "sparse": (PRICE, pd.Series([0, 3.5], dtype="Sparse[float]"), [0, 3.5]),
    "mixed IDs": (AD, objects(1, "a", 2.0, pd.NA, pd.NaT, True, np.int8(4)), [1, "a", 2, None, None, True, 4]),
    "a boolean among numbers": (AD, objects(1.5, 2, True), [1.5, 2, True]),
    "only booleans and floats": (AD, objects(1.5, True), [1.5, True]),
    "very long integers": (AD, objects(10**30 + 1, None), [10**30 + 1, None]),
    "mixed amounts": (PRICE, objects(1, "2.5", Decimal("40.0"), math.nan), [1, 2.5, 40, None]),
    "decimals": (AD, objects(Decimal("100.000"), Decimal("0.50")), [100, 0.5]),
    "UUIDs": (AD, objects(UUID(int=5)), [str(UUID(int=5))]),
    "only None": (AD, objects(None, None), [None, None]),
    "lists": (TAGS, objects(["a", None, "b"], [], None, math.nan), [["a", "b"], [], None, None]),
    "mixed lists": (TAGS, objects(["a", 1], np.array([2.0]), "b|c", {"d"}), [["a", 1], [2], ["b", "c"], ["d"]]),
    "dicts": (OS, objects({"os": 1, "v": "a"}, {"os": "ios", "v": 2}, None), [{"os": 1}, {"os": "ios"}, None]),
    "dicts that lack the key": (OS, objects({"v": 1}), [{}]),
    "times in a zone": (TIME, IN_BERLIN, [NOON.timestamp(), None]),
    "times in no zone": (TIME, pd.Series([NOON.replace(tzinfo=None)], dtype="M8[ns]"), [NOON.timestamp()]),
    "mixed times": (TIME, objects(IN_BERLIN[0], "2025-03-01T12:00Z", NOON.timestamp()), [NOON.timestamp()] * 3),
    "Polars text": (AD, pl.Series(["a long text, which no view holds inline", None]), None),
    "Polars categories": (AD, pl.Series(["a", None, "b"], dtype=pl.Categorical), None),
    "Polars enum": (AD, pl.Series(["b"], dtype=pl.Enum(["a", "b"])), None),
    "Polars NaN": (PRICE, pl.Series([math.nan, None, 2.0]), [None, None, 2]),
    "128 bits": (AD, pl.Series([2**100], dtype=pl.Int128), None),
    "Polars objects": (AD, pl.Series([UUID(int=5), "a"], dtype=pl.Object), [str(UUID(int=5)), "a"]),
    "lists of categories": (TAGS, pl.Series([["a", "b"], None], dtype=pl.List(pl.Categorical)), None),
    "arrays": (TAGS, pl.Series([[1, 2], None, [3, 4]], dtype=pl.Array(pl.Int32, 2)), None),
    "structs": (OS, pl.Series([{"os": "ios"}, None]), None),
    "lists of structs": ({"categorical": ["x[0].id"]}, pl.Series([[{"id": 1}], []]), None),
    "dates": (TIME, pl.Series([date(2025, 3, 1)]), ["2025-03-01"]),
    "chunks": (AD, pa.chunked_array([pa.array(own).dictionary_encode() for own in (["a", "b"], ["b"])]), None),
    "a slice of lists": (TAGS, pa.array([["a"], None, ["b", "c"]])[1:], None),
    "a slice of maps": (
        OS,
        pa.array([[("os", "a")], None, [("os", "b")]], pa.map_(pa.string(), pa.string()))[1:],
        [None, {"os": "b"}],
    ),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_is_read_as_its_values_are_in_json(kind):
    features, cells, values = COLUMNS[kind]
    build = pd.DataFrame if isinstance(cells, pd.Series) else pl.DataFrame if isinstance(cells, pl.Series) else pa.table
    own = cells.to_list() if hasattr(cells, "to_list") else cells.to_pylist()
    assert_reads_as(build({"x": cells}), [{"x": value} for value in values or own], **features)


@pytest.mark.parametrize("kind", [kind for kind, (_, cells, _) in COLUMNS.items() if isinstance(cells, pd.Series)])
def test_the_dicts_of_a_pandas_frame_are_read_as_the_frame_is(kind):
    features, cells, values = COLUMNS[kind]
    assert_reads_as([{"x": cell} for cell in cells.array], [{"x": value} for value in values], **features)


TEXTS = st.text("aA1.0,|[ é\u0301", max_size=5) | st.sampled_from(["True", "1.0", "0,5"])
FLOATS = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-9, 10**17).map(float)
CELLS = {
    "text": (TEXTS, pa.string()),
    "id": (FLOATS, pa.float64()),
    "one": (FLOATS, pa.float64()),
    "texts": (st.lists(st.none() | TEXTS, max_size=4), pa.large_list(pa.string())),
    "floats": (st.lists(st.none() | FLOATS, max_size=3), pa.list_(pa.float64())),
}


@given(st.lists(st.fixed_dictionaries({name: st.none() | own for name, (own, _) in CELLS.items()})), st.integers(1, 3))
def test_floats_and_lists_get_the_keys_of_records_with_no_object_for_each_cell(rows, spelling):
    table = pa.Table.from_pylist([{}, *rows], pa.schema({name: kind for name, (_, kind) in CELLS.items()}))[1:]
    names = {"categorical": ["text", "id"], "multi_valued": ["texts", "one", "floats"]}
    encoder = Encoder(FeatureSettings(**names, defaults={"texts": ["x", "y"]}, spelling=spelling))
    with patch.object(TableBlock, "records", side_effect=AssertionError):
        encoded = TableBlock(np.arange(len(rows)), [], None, table).encode(encoder)
    assert_same(encoded.batch, encoder.encode_records(rows).batch)


def test_columns_that_nothing_reads_do_not_matter():
    events, odd = [{"x": 1}, {"x": 2}], [object(), 1j]
    pandas = pd.DataFrame({"x": [1, 2], "odd": odd, 5: 1j, "twice": 1, "again": 2}).rename(columns={"again": "twice"})
    polars = pl.DataFrame(
        {"x": [1, 2], "odd": pl.Series(odd, dtype=pl.Object), "wide": pl.Series([1, 2], dtype=pl.Int128)}
    )
    arrow = pa.table([[1, 2], [0, 0], [0, 0]], ["x", "twice", "twice"])
    failing = pl.LazyFrame({"x": [1, 2], "text": ["a", "b"]}).with_columns(pl.col("text").cast(pl.Int8))
    for frame in (pandas, polars, arrow, failing, [{"x": 1, "odd": odd, 5: 1}, {"x": 2}]):
        assert_reads_as(frame, events, **AD)


def test_a_named_index_is_a_column_and_names_match_in_any_letter_case():
    frame = pd.DataFrame({"a": [1, 2], "b": [3, 4], "X ": [5, 6]})
    for indexed in (frame.set_index("a"), frame.set_index(["a", "b"]), frame.set_index("a", drop=False)):
        assert_reads_as(indexed, [{"a": 1, "b": 3, "x": 5}, {"a": 2, "b": 4, "x": 6}], categorical=["a", "b", "x"])


def test_a_column_with_a_default_may_be_absent():
    for frame in (pd.DataFrame({"y": [1, 2]}), pl.LazyFrame({"y": [1, 2]}), pa.table({"y": [1, 2]})):
        assert_reads_as(frame, [{"x": 7}] * 2, **AD, defaults={"x": 7})


def test_an_empty_frame_has_no_batch():
    for frame in ([], pd.DataFrame(), pd.DataFrame({"x": []}), pl.DataFrame({"x": []}), pa.table({"x": []})):
        assert not list(reader_of(**AD).batches(frame))


def test_blocks_keep_their_order_for_each_of_several_threads(monkeypatch):
    monkeypatch.setattr(frames, "BLOCK_ROWS", 3)
    events, reader = [{"x": n} for n in range(20)], reader_of(**AD)
    table = pa.concat_tables([pa.Table.from_pylist(events[:7]), pa.Table.from_pylist(events[7:])])
    given = [events, table, table.to_reader(), table.to_pandas(), pl.DataFrame(events)]
    with ThreadPoolExecutor(4) as pool:
        for batches in pool.map(lambda frame: list(reader.batches(frame)), given):
            assert_same(Batch.concat(batches), reader.encoder.encode_records(events).batch)


def test_a_row_with_no_time_is_scored_at_the_present_hour():
    with patch("time.time", NOON.timestamp):
        reader = FrameReader.for_scoring(FeatureSettings(categorical=["hour(x)"]), LimitSettings())
    [batch] = reader.batches([{}, {"x": NOON}, {"x": NOON + timedelta(hours=1)}])
    assert batch.keys[0] == batch.keys[1] != batch.keys[2]


def ending_in(last, usual=1):
    """Its index is not its positions."""
    return pd.DataFrame({"x": [usual] * 4 + [last]}, index=range(10, 15))


@pytest.mark.parametrize(
    ("features", "frame", "message"),
    [
        (PRICE, ending_in("much"), "the frame, row 4: x: 'much' is not a finite number"),
        (PRICE, ending_in(math.inf), "row 4: x: .*inf.* is not a finite number"),
        (AD, ending_in(math.inf), "row 4: x: inf is not a finite number"),
        (AD, ending_in(2.0**60), 'row 4: "x" holds IDs as 64-bit floats'),
        (AD, ending_in(2.0**30).astype("float32"), 'row 4: "x" holds IDs as 32-bit floats'),
        (AD, ending_in([1, 2]), "row 4: x: a list is not a single value"),
        (AD, ending_in(object()), "row 4: x: object is no type that can be read"),
        (AD, objects(*"abcd", "\ud800").to_frame("x"), "row 4: x: .* not Unicode"),
        (AD, pl.DataFrame({"x": [[1]]}), "row 0: x: a list is not a single value"),
        (AD, pa.table({"x": pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])])}), '"x" holds sparse'),
        (TIME, ending_in("soon", "2025-03-01"), "row 4: x: 'soon' is not a time"),
        (TIME, ending_in("01/02/2025", "2025-03-01"), 'row 4: "01/02/2025" does not show .* in "x"'),
        ({"label": "x", "categorical": ["y"]}, ending_in(None).assign(y=1), "row 4: x: the label is missing"),
        (OS, ending_in("{broken", '{"os": 1}'), "row 4: x: a path leads into it"),
        (AD, [{"x": 1}] * 4 + [{"x": math.inf}], "row 4: x: inf is not a finite number"),
        (AD, [{"x": 1}] * 4 + [(1,)], "row 4: a row is a dict, not tuple"),
        (AD, [{"x": (loop := [])}] * (loop.append(loop) or 1), "row 0: x: it is nested deeper"),
        ({"categorical": ["site"]}, pd.DataFrame({"sites": [1]}), '"site" is not a column of the frame. Did you mean'),
        (AD, pl.DataFrame({"y": []}), '"x" is not a column of the frame'),
        (AD, pd.DataFrame([[1, 2]], columns=["x", "x"]), 'of the frame are both "x"'),
        (AD, {"x": 1}, "not dict. Put a single row in a list"),
        (AD, "log.csv", "not str"),
        (AD, pl.Series([1]), "not Series"),
        (AD, np.ones((2, 2)), "not ndarray"),
    ],
)
def test_bad_input_is_a_value_error_that_names_its_column_and_its_row(monkeypatch, features, frame, message):
    monkeypatch.setattr(frames, "BLOCK_ROWS", 3)
    with pytest.raises(FrameError, match=message) as refusal:
        read(frame, **features)
    assert isinstance(refusal.value, ValueError)
