import io

import fastavro
import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.errors import Failure
from tests.model.encoding.twins import assert_same_batch
from tests.stream.files.reading import assert_reads_as, read_events
from tests.stream.formats.decoding import avro_bytes, mutations, varint
from tests.support import bids
from tests.support.bids import record

SYNC = b"0123456789abcdef"
CODECS = ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"]
LINK = record("Link", click="int", x="string", next=["null", "Link"])
FEATURES = FeatureSettings(label="click", categorical=["x"])


def link(x="a", following=None):
    return {"click": 1, "x": x, "next": following}


def written(schema, values, codec="null"):
    fastavro.writer(file := io.BytesIO(), schema, values, codec, sync_interval=4000, sync_marker=SYNC)
    return file.getvalue()


def with_block(codec, count, packed):
    header = written(LINK, []).replace(b"\x08null", avro_bytes("string", codec))
    return header + avro_bytes("long", count) + avro_bytes("bytes", packed) + SYNC


@pytest.mark.parametrize("codec", CODECS)
def test_rows_get_the_keys_of_the_same_events_in_json(saved, codec, monkeypatch):
    monkeypatch.setattr("onnstream.stream.files.avro._BLOCK_ROWS", 7)
    events = bids.draw_bids(30)
    batch, lines, _ = read_events(saved(written(bids.avro_schema(), map(bids.for_avro, events), codec)), bids.FEATURES)
    assert_same_batch(batch, Encoder(bids.FEATURES).encode_records(events).batch)
    assert lines == list(range(1, 31))


def test_rows_reach_a_topic_as_the_same_events_with_their_folder_s_name(saved):
    features = FeatureSettings(label="click", categorical=["x", "next.x", "day"])
    path = saved(written(LINK, [link("a", link("b"))]), "day=7/part-0")
    assert_reads_as(path, [link("a", link("b")) | {"day": 7}], features)


def test_file_with_no_rows_gives_none(saved):
    assert read_events(saved(written(LINK, [])), FEATURES)[1:] == ([], [])


def test_default_that_does_not_fit_its_field_is_no_obstacle(saved):
    schema = record("Row", click="int", x="string")
    schema["fields"][1]["default"] = "QQ"
    assert read_events(saved(written(schema, [link()]).replace(b'"QQ"', b"null")), FEATURES)[1:] == ([1], [])


def test_row_past_a_limit_is_rejected_and_the_rest_are_read(saved):
    rows = [link("a", link("a", link())), link(), link("a" * 99), 5, link()]
    limits = LimitSettings(nesting=2, event_bytes=50)
    _, lines, faults = read_events(saved(written([LINK, "int"], rows)), FEATURES, limits=limits)
    assert (lines, [fault[:2] for fault in faults]) == ([2, 5], [(1, "too_deep"), (3, "too_large"), (4, "not_object")])


@pytest.mark.parametrize(
    "content",
    [
        written(LINK, [link()] * 10)[:-20],
        written(LINK, []) + avro_bytes("long", 100)[:1],
        b"Obj\x01" + varint(2**61),
        written(LINK, []) + b"\2" + varint(2**61),
        with_block("null", 2**60, b"\2\2a\0"),
        with_block("null", 1, b"\2\2a\0" * 2),
        with_block("brotli", 1, b""),
    ],
    ids=["cut", "cut in a count", "huge header", "huge block", "huge count", "bytes left over", "unknown codec"],
)
def test_file_that_is_cut_off_or_claims_too_much_is_refused(saved, content):
    with pytest.raises(Failure, match="clicks is cut off or damaged: it cannot be read as Avro"):
        read_events(saved(content), FEATURES)


def test_mutated_files_give_rows_or_one_line(saved):
    schema = record("Row", click="int", x=bids.array("bytes"), day={"type": "int", "logicalType": "date"})
    values = [{"click": 1, "x": [b"ab"], "day": day} for day in range(9)]
    refusals = []
    for content in mutations([written(schema, values, codec) for codec in CODECS], 400, keep=4):
        try:
            read_events(saved(content), FeatureSettings(label="click", categorical=["day"]))
        except Failure as failure:
            refusals.append(str(failure))
    assert len(refusals) > 300
    assert "\n" not in "".join(refusals)
