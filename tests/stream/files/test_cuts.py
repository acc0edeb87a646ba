"""No file that is cut off passes for a whole one, and no message shows what a row holds."""

import io
import json

import fastavro
import pyarrow as pa
import pyarrow.parquet
import pytest

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import Failure
from tests.stream.files.reading import read_events
from tests.stream.files.test_reading import PACKERS

pytestmark = pytest.mark.slow

FEATURES = FeatureSettings(label="click", categorical=["site"])
EVENTS = [{"click": n % 2, "site": f"Köln {n}", "tags": [[n], {"a": "]"}]} for n in range(4)]
CSV = "click,site\n" + "".join(f"{event['click']},{event['site']}\n" for event in EVENTS)


def as_parquet(events, **options):
    pyarrow.parquet.write_table(pa.Table.from_pylist(events), file := io.BytesIO(), **options)
    return file.getvalue()


def as_avro(events, **options):
    fields = [{"name": name, "type": "long" if type(value) is int else "string"} for name, value in events[0].items()]
    fastavro.writer(file := io.BytesIO(), {"type": "record", "name": "Event", "fields": fields}, events, **options)
    return file.getvalue()


FLAT = [{"click": event["click"], "site": event["site"]} for event in EVENTS]
WHOLE = {name: pack(CSV.encode()) for name, pack in PACKERS.items()} | {
    "Parquet": as_parquet(FLAT),
    "JSON array": json.dumps(EVENTS[:2], ensure_ascii=False).encode(),
    "JSON array over many lines": json.dumps(EVENTS[:2], indent=2).encode(),
    "JSON array with an event a line": ("[\n" + ",\n".join(map(json.dumps, EVENTS[:2])) + "\n]").encode(),
}


def cuts_that_pass(saved, data, size=1 << 20, **settings):
    def passes(length):
        try:
            read_events(saved(data[:length]), FEATURES, size, **settings)
        except Failure:
            return False
        return True

    return [length for length in range(1, len(data) + 1) if passes(length)]


@pytest.mark.parametrize("form", WHOLE)
def test_a_file_with_an_end_of_its_own_is_refused_wherever_it_is_cut(saved, form):
    assert cuts_that_pass(saved, WHOLE[form]) == [len(WHOLE[form])]


@pytest.mark.parametrize("packing", PACKERS)
def test_a_packed_file_is_refused_wherever_a_later_piece_is_cut_or_its_start_is_damaged(saved, packing):
    first, second = (PACKERS[packing](text.encode()) for text in (CSV, "1,Bonn\n"))
    assert cuts_that_pass(saved, first + second) == [len(first), len(first + second)]
    for tail in (b"1,Bonn\n", b"\xff" + second[1:], second[:4] + b"\xff" * 40):
        with pytest.raises(Failure, match="cut off or damaged"):
            read_events(saved(first + tail), FEATURES)


@pytest.mark.parametrize("packing", ["gzip", "bzip2", "xz"])
def test_padding_and_empty_pieces_hide_no_row(saved, packing):
    first, empty, second = (PACKERS[packing](text.encode()) for text in (CSV, "", "1,Bonn\n"))
    path = saved(first + bytes(1 << 17) + empty + second + bytes(4))
    assert len(read_events(path, FEATURES)[0]) == len(EVENTS) + 1


@pytest.mark.parametrize("size", [7, 1 << 20])
@pytest.mark.parametrize("indent", [None, 2])
def test_json_events_pass_only_if_the_last_is_whole(saved, indent, size):
    texts = [json.dumps(event, indent=indent, ensure_ascii=False).encode() + b"\n" for event in EVENTS[:2]]
    ends = [len(b"".join(texts[: count + 1])) for count in range(len(texts))]
    assert cuts_that_pass(saved, b"".join(texts), size) == [cut for end in ends for cut in (end - 1, end)]


def test_avro_passes_only_with_whole_blocks(saved):
    data = as_avro(FLAT, sync_marker=(marker := b"m" * 16))
    assert cuts_that_pass(saved, data) == [data.index(marker) + len(marker), len(data)]


@pytest.mark.parametrize("size", [20, 1 << 20])
@pytest.mark.parametrize(
    ("end", "sign"),
    [
        (b"1", "line 6 ends after 1 of 2 cells"),
        (b'1,"a', "the quote in line 6 is still open"),
        (b'1,"a\n', "the quote in line 6 is still open"),
        (b'1,"a\nb\nc\n', "the quote in line 6 is still open"),
        (b'1,"a\nb', "line 7 ends after 1 of 2 cells"),
        (b"1,K\xc3", "line 6 ends inside a character"),
    ],
)
def test_a_table_that_ends_inside_a_row_is_refused(saved, end, sign, size):
    with pytest.raises(Failure, match=f"clicks is cut off: {sign}"):
        read_events(saved(CSV.encode() + end), FEATURES, size)


def test_a_tsv_that_ends_inside_a_quote_is_refused(saved):
    with pytest.raises(Failure, match="cut off: the quote in line 6"):
        read_events(saved(CSV.replace(",", "\t") + '1\t"a'), FEATURES)


def test_utf_16_that_ends_inside_a_character_is_refused(saved):
    with pytest.raises(Failure, match="cut off"):
        read_events(saved(CSV.encode("utf-16")[:-3]), FEATURES, encoding="utf-16")


@pytest.mark.parametrize("row", ["1,ann@example.com,10.1.2.3", "no,ann@example.com,10.1.2.3", "true,site.10.1.2.3"])
def test_the_first_row_of_a_file_with_no_header_is_not_shown(saved, row):
    with pytest.raises(Failure, match=r"needs \[files\] columns") as refusal:
        read_events(saved(f"{row}\n" * 3), FEATURES)
    assert "10.1.2.3" not in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        'click,site,mail\n1,a,SECRET,x\nmaybe,a,SECRET\n1,"a,b,SECRET\n1,\udcff,SECRET\n1,a,SECRET\n',
        '{"click": 1}\n{"click": 7, "m": "SECRET"}\n{"m": SECRET}\n"SECRET"\n["SECRET"]\n{"m": "SECRET\udcff"}\n',
    ],
)
def test_a_rejected_row_s_other_values_are_not_shown(saved, text):
    _, _, faults = read_events(saved(text.encode(errors="surrogateescape")), FEATURES)
    assert len(faults) >= 4
    assert "SECRET" not in repr(faults)


@pytest.mark.parametrize("rows", ['1,"2,SECRET\nx,3",x\n', "1,SECRET@example.com,2\n"])
def test_a_value_that_has_slipped_into_another_column_is_not_shown(saved, rows):
    features = FeatureSettings(label="click", numeric=["price"])
    _, _, faults = read_events(saved("click,price,mail\n" + "0,1,x\n" * 300 + rows), features)
    assert len(faults) == 1
    assert "SECRET" not in repr(faults)


def test_keys_that_are_data_are_not_shown(saved):
    with pytest.raises(Failure, match=r'It has "site"\. Add') as refusal:
        read_events(saved('{"ann@example.com": 1, "10.1.2.3": 0, "site": "a"}\n'), FEATURES)
    assert "example" not in str(refusal.value)
