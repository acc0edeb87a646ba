import io
import tracemalloc
import zlib

import fastavro
import pyarrow as pa
import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import LimitSettings
from onnstream.model.errors import Failure
from onnstream.stream.formats.container import read_container
from tests.model.encoding.twins import assert_same_batch
from tests.stream.formats.decoding import avro_bytes, mutations, varint
from tests.support import bids
from tests.support.bids import record

SYNC = b"0123456789abcdef"
LINK = record("Link", x="string", next=["null", "Link"])


def written(schema, values, codec="null"):
    fastavro.writer(file := io.BytesIO(), schema, values, codec, sync_interval=4000, sync_marker=SYNC)
    return file.getvalue()


def with_block(codec, count, packed):
    header = written(LINK, []).replace(b"\x08null", avro_bytes("string", codec))
    return header + avro_bytes("long", count) + avro_bytes("bytes", packed) + SYNC


def rows_of(content, **limits):
    return [row for run in read_container(io.BytesIO(content), "log.avro", LimitSettings(**limits)) for row in run]


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "bzip2", "xz"])
def test_rows_get_the_keys_of_the_same_events_in_json(codec, monkeypatch):
    monkeypatch.setattr("onnstream.stream.formats.container._RUN", 7)
    monkeypatch.setattr("onnstream.stream.formats.avro.messages._RUN", 2)
    events, encoder = bids.draw_bids(30), Encoder(bids.FEATURES)
    rows = rows_of(written(bids.avro_schema(), map(bids.for_avro, events), codec))
    assert_same_batch(encoder.encode_records(rows).batch, encoder.encode_records(events).batch)


def test_zstandard_and_a_file_with_no_rows():
    assert rows_of(with_block("zstandard", 2, pa.compress(b"\2a\0\2b\0", "zstd", asbytes=True))) == [
        {"x": "a", "next": None},
        {"x": "b", "next": None},
    ]
    assert rows_of(written(LINK, [])) == []


def test_row_past_a_limit_is_rejected_and_the_rest_are_read():
    good = {"x": "a", "next": None}
    deep = {"x": "a", "next": {"x": "a", "next": good}}
    rows = rows_of(written([LINK, "int"], [deep, good, {"x": "a" * 99}, 5, good]), nesting=2, event_bytes=50)
    assert [getattr(row, "reason", row) for row in rows] == ["too_deep", good, "too_large", "not_object", good]


def test_cut_file_gives_its_whole_blocks_and_then_says_so():
    runs = read_container(io.BytesIO(written(LINK, [{"x": "a" * 998}] * 10)[:-50]), "log.avro", LimitSettings())
    assert len(next(runs)) == 8
    with pytest.raises(Failure, match=r"log\.avro cannot be read as Avro after 8 rows \(it is cut short\)"):
        next(runs)


@pytest.mark.parametrize(
    "content",
    [
        b"Obj\x01\x02" + varint(200 << 20),
        b"Obj\x01" + varint(2**61),
        written(LINK, []) + b"\2" + varint(200 << 20),
        with_block("null", 2**60, b"\2a\0"),
        with_block("null", 1, b"\2a\0\2a\0"),
        with_block("snappy", 1, varint(100 << 20) + b"\0" * 8),
        with_block("deflate", 1, zlib.compress(bytes(20 << 20), wbits=-15)),
        with_block("brotli", 1, b""),
    ],
    ids=range(8),
)
def test_sizes_that_a_file_only_claims_are_not_allocated(content, monkeypatch):
    if b"deflate" in content:
        monkeypatch.setattr("onnstream.stream.formats.container._MOST_BLOCK_BYTES", 1 << 20)
    rows_of(written(LINK, [{"x": "a"}]))
    tracemalloc.start()
    with pytest.raises(Failure, match=r"^log\.avro"):
        rows_of(content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


def test_mutated_files_give_rows_or_one_line():
    schema = record("Row", link=LINK, tags=bids.array("bytes"), day={"type": "int", "logicalType": "date"})
    values = [{"link": {"x": "a" * 9}, "tags": [b"ab"], "day": day} for day in range(9)]
    files, refused = [written(schema, values, codec) for codec in ("null", "deflate", "snappy", "bzip2", "xz")], 0
    for content in mutations(files, 2000):
        try:
            rows_of(content)
        except Failure as failure:
            assert "\n" not in str(failure)
            refused += 1
    assert refused > 1500
