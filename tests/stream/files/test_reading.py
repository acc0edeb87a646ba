import bz2
import csv
import gzip
import io
import json
import lzma
from datetime import datetime
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.files.reading import Files
from onnstream.stream.files.selection import Selection
from onnstream.stream.files.settings import FileSettings
from tests.stream.files.reading import assert_reads_as, read_events

FEATURES = FeatureSettings(label="click", categorical=["site", "floor"], scaled=["price"])
EVENTS = [
    {"click": 1, "site": "Köln, Süd", "floor": 0.5, "price": 1234.25},
    {"click": 0, "site": "007", "floor": 2, "price": 4.857},
    {"click": 0, "site": None, "floor": 0.5, "price": 0.5},
]
PLAIN = 'click,site,floor,price\n1,"Köln, Süd",0.5,1234.25\n0,007,2,4.857\n0,,0.5,0.5\n'
ROWS = PLAIN.split("\n", 1)[1]
EUROPEAN = "click;site;floor;price\n1;Köln, Süd;0,5;1234,25\n0;007;2;4,857\n0;;0,5;0,5\n"
SAVED_AS = {
    "plain": PLAIN,
    "byte-order mark": "\ufeff" + PLAIN,
    "Windows line ends": PLAIN.replace("\n", "\r\n"),
    "old Mac line ends": PLAIN.replace("\n", "\r"),
    "no last line end": PLAIN.rstrip(),
    "blank rows": PLAIN.replace("\n0,007", "\n\n  \n0,007") + ",,,\n,,,\n\n",
    "title": "Clicks, week 3,,\n\n" + PLAIN,
    "separator hint": "sep=,\n" + PLAIN,
    "names in capitals with spaces": " CLICK ,Site , FLOOR,Price\n" + ROWS,
    "spaces after separators": PLAIN.replace(",", ", ").replace("Köln,  ", "Köln, "),
    "separator ending each line": PLAIN.replace("\n", ",\n"),
    "separator ending the rows alone": "click,site,floor,price\n" + ROWS.replace("\n", ",\n"),
    "spaces around quotes": PLAIN.replace('"Köln, Süd"', ' "Köln, Süd" '),
    "every value quoted": '"click","site","floor","price"\n"1","Köln, Süd","0.5","1234.25"\n"0","007","2","4.857"\n'
    '"0","","0.5","0.5"\n"","","",""\n',
    "thousands commas": PLAIN.replace("1234.25", '"1,234.25"'),
    "tabs": "price\tfloor\tsite\tclick\n1234.25\t0.5\tKöln, Süd\t1\n4.857\t2.0\t007\t0\n0.5\t0.5\t\t0\n",
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234,25", "1.234,25"),
    "thousands spaces": EUROPEAN.replace("1234,25", "1\u00a0234,25"),
    "JSON Lines": "\ufeff" + "\r\n\r\n".join(map(json.dumps, EVENTS)),
    "JSON array": json.dumps(EVENTS),
    "JSON array over many lines": json.dumps(EVENTS, indent=2),
    "JSON array with an event a line": "[" + ",\n".join(map(json.dumps, EVENTS)) + "]",
    "JSON as jq prints it": "\n".join(json.dumps(event, indent=2) for event in EVENTS),
    "JSON objects side by side": "".join(map(json.dumps, EVENTS)),
    "JSON Lines of two files joined": "{}\n{}{}\n".format(*map(json.dumps, EVENTS)),
    "JSON text sequence": "".join(f"\x1e{json.dumps(event)}\n" for event in EVENTS),
    "JSON with a NaN in another name": "\n".join(json.dumps(event | {"x": float("nan")}) for event in EVENTS),
    "two files joined, with their headers": PLAIN.replace("\n0,007", "\n\ufeffclick,site,floor,price\n0,007"),
    "thousands spaces and no comma": PLAIN.replace("1234.25", "1 234.25").replace(",", "\t").replace("\t S", ", S"),
}


PACKERS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "Zstandard": partial(pa.compress, codec="zstd", asbytes=True),
    "LZ4": partial(pa.compress, codec="lz4", asbytes=True),
}


def read(path, features=FEATURES, **settings):
    return read_events(path, features, **settings)


def assert_holds(path, events=EVENTS, features=FEATURES, **settings):
    assert_reads_as(path, events, features, **settings)


@pytest.mark.parametrize("form", SAVED_AS)
def test_file_gives_the_same_events_to_train_and_to_the_topic_however_it_was_saved(saved, form):
    assert_holds(saved(SAVED_AS[form]))
    assert_holds(saved(gzip.compress(SAVED_AS[form].encode())))


@pytest.mark.parametrize("packing", PACKERS)
def test_packed_file_is_read_whole_even_if_it_was_packed_in_pieces(saved, packing):
    pack, data = PACKERS[packing], PLAIN.encode()
    assert_holds(saved(pack(data[:30]) + pack(data[30:])))
    with pytest.raises(Failure, match="cut off or damaged"):
        read(saved(pack(data)[:10] + b"\xff" * 400))


def test_declared_columns_name_a_headerless_file_and_yield_to_a_header(saved):
    assert_holds(saved(ROWS), columns=["click", "site", "floor", "price"])
    assert_holds(saved(SAVED_AS["tabs"]), columns=["click", "site", "floor", "price"])
    with pytest.raises(ConfigError, match=r"names 5 columns, and the rows of .* have 4"):
        read(saved(ROWS), columns=["click", "site", "floor", "price", "more"])


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_read_when_stated(saved, encoding):
    assert_holds(saved(PLAIN.encode(encoding)), encoding=encoding)


def test_other_encodings_are_never_misread(saved):
    with pytest.raises(Failure, match='encoding = "utf-16"'):
        read(saved(PLAIN.encode("utf-16")))
    _, lines, [fault] = read(saved(PLAIN.encode("cp1252")))
    assert (lines, fault.line) == ([3, 4], 2)
    assert "[files] encoding" in fault.detail


def test_byte_outside_the_encoding_costs_a_row_only_in_a_column_that_is_read(saved):
    path = saved('note,click,site\n"é,\n",1,a\nx,1,"b,é"\n'.encode("cp1252"))
    _, lines, faults = read(path, FeatureSettings(label="click", categorical=["site"]))
    assert (lines, [fault.line for fault in faults]) == ([2], [4])


def test_zero_byte_in_a_value_does_not_make_the_file_a_binary_one(saved):
    assert read(saved(PLAIN.replace("Süd", "\0")))[1:] == ([2, 3, 4], [])


def test_row_of_several_megabytes_is_read_where_the_limit_allows_it(saved):
    path = saved(f'click,site,note\n1,a,"{"x" * 2_500_000}\n"\n0,b,\n')
    features = FeatureSettings(label="click", categorical=["site"])
    assert read(path, features, limits=LimitSettings(event_bytes=4 << 20))[1:] == ([2, 4], [])


def test_comma_that_could_be_either_mark_is_refused_until_the_settings_say(saved):
    path = saved("click;site;floor;price\n1;a;b;1,234\n")
    with pytest.raises(Failure, match=r'"price" holds 1,234, .* \[files\] decimal'):
        read(path)
    assert read(path, decimal=",")[0].scales[0, 0] == pytest.approx(1.234)
    assert read(path, decimal=".")[0].scales[0, 0] == 1234


TIMED = FeatureSettings(label="click", categorical=["site"], time="ts")


def timed(*times):
    return "click;site;ts\n" + "".join(f"1;a;{time}\n" for time in times)


@pytest.mark.parametrize(
    "spelling",
    [
        *("%d/%m/%Y %H:%M", "%m/%d/%y %I:%M:%S %p", "%d.%m.%Y %H:%M", "%Y/%m/%d %H:%M", "%d-%m-%Y %H:%M:%S"),
        *("%d-%b-%Y %H:%M", "%B %d, %Y %H:%M", "%Y-%m-%d %H:%M:%S UTC", "%a %b %d %Y %H:%M:%S GMT+0000"),
    ],
)
def test_times_are_the_same_however_they_are_spelt(saved, spelling):
    times = [datetime(2024, 1, 2, 9, 30), datetime(2024, 1, 31, 14, 5)]
    path = saved(timed(*(time.strftime(spelling) for time in times), ""))
    assert_holds(path, [{"click": 1, "site": "a", "ts": time} for time in (*times, None)], TIMED)


def test_a_date_that_could_be_either_way_round_is_refused_until_the_settings_say(saved):
    path = saved(timed("01/01/2024", "01/02/2024"))
    with pytest.raises(Failure, match=r'line 3: "01/02/2024" .* Set \[files\] dates'):
        read(path, TIMED)
    assert np.diff(read(path, TIMED, dates="day-first")[0].times) == 31 * 86400
    assert np.diff(read(path, TIMED, dates="month-first")[0].times) == 86400


def test_an_offset_counts_and_a_time_that_needs_a_guess_is_rejected(saved):
    guesses = ("10:00", "Jan 2024", "31/01/2024 10:00 IST", "01/31/2024", "soon")
    batch, _, faults = read(saved(timed("1 Jan 1970 02:00 GMT+0100", *guesses)), TIMED, dates="day-first")
    assert batch.times.tolist() == [3600]
    assert [fault.reason for fault in faults] == ["bad_time"] * len(guesses)


def test_category_with_a_comma_stays_text_in_a_tab_file(saved):
    event = {"click": 1, "site": "12,5", "floor": "b", "price": 1.5}
    assert_holds(saved("click\tsite\tfloor\tprice\n1\t12,5\tb\t1,5\n"), [event])


@pytest.mark.parametrize("size", [40, 64, 1 << 20])
def test_bad_rows_are_reported_with_their_lines_and_the_rest_are_used(saved, size):
    rows = [
        "Clicks",
        "click,site,floor,price",
        '1,"two\nlines",1,1',
        "",
        "maybe,a,1,1",
        "0,a,1",
        '0,"stray,1,1',
        "1,b,1,1",
        '0,"c",1,inf',
        f"0,{'x' * 500},1,1",
        '1,5" disk,1,1',
        '0,d,1,"1',
        "1,e,1,1",
    ]
    _, lines, faults = read(saved("\n".join(rows)), size=size, limits=LimitSettings(event_bytes=200))
    assert lines == [3, 8, 9, 12, 14]
    assert [fault[:2] for fault in faults] == [
        *[(6, "bad_label"), (7, "bad_row")],
        *[(10, "bad_value"), (11, "too_large"), (13, "bad_value")],
    ]


@given(
    st.lists(st.tuples(*[st.text('ab,;"\n\t é', max_size=6)] * 2), min_size=1, max_size=30),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(30, 200),
)
def test_any_values_survive_wherever_the_blocks_are_cut(tmp_path_factory, rows, separator, quoting, size):
    for first, *others in (f"1\t{a}\t{b}".split("\n") for a, b in rows if separator == "\t"):
        assume(not (others and first.count("\t") == others[-1].count("\t") == 2))  # they would be two rows of a TSV
    rows = [("a", "b")] * 15 + rows  # the first block shows the width, and these blocks may hold only half a row
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("click", "a", "b"), *((1, *r) for r in rows)])
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(text.getvalue().encode())
    blocks = list(
        Files([path], FileSettings(quotes="doubled"), LimitSettings(), Selection(["click", "a", "b"]), size).blocks()
    )
    read_back = [(record["a"], record["b"]) for block in blocks for record in block.records()]
    assert read_back == [(a.strip(), b.strip()) for a, b in rows]
    spans = [1 + (a + b).count("\n") for a, b in rows]
    assert np.concatenate([block.lines for block in blocks]).tolist() == (2 + np.cumsum(spans) - spans).tolist()


def test_bad_json_lines_are_reported_with_their_lines(saved):
    _, lines, faults = read(saved(b'{"click": 1}\n\n{"click": 1, "site": "\xff"}\n[{"click": 0}, 7]\n{"click\n'))
    assert lines == [1, 4]
    assert [fault[:2] for fault in faults] == [(3, "not_json"), (4, "not_object"), (5, "not_json")]


def test_parquet_types_encode_as_their_json_does(tmp_path):
    features = FeatureSettings(
        label="click", categorical=["user.id", "ad"], scaled=["price"], multi_valued=["tags"], time="ts"
    )
    moment = datetime(2024, 1, 13, 10, 0, 0, 500)
    events = [
        {"click": True, "user": {"id": 2**62 + 1}, "ad": 1e10, "price": 0.5, "tags": ["a", "b"], "ts": moment},
        {"click": False, "user": None, "ad": None, "price": None, "tags": None, "ts": None},
    ]
    path = tmp_path / "clicks.parquet"
    pyarrow.parquet.write_table(pa.Table.from_pylist(events), path)
    assert_holds(path, events, features)
    assert_holds(path, events, FeatureSettings(label="click", categorical=["user.id"], scaled=["price"], time="ts"))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(Failure, match="cannot be read as Parquet"):
        read(path, features)


def test_parquet_whose_footer_counts_no_rows_is_read(saved):
    pyarrow.parquet.write_table(pa.Table.from_pylist(EVENTS), path := saved(b""))
    count_and_row_groups = b"\x16%c\x19\x1c"  # in Thrift's compact form, which doubles a number
    path.write_bytes(path.read_bytes().replace(count_and_row_groups % (2 * len(EVENTS)), count_and_row_groups % 0))
    assert pyarrow.parquet.read_metadata(path).num_rows == 0
    assert_holds(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN.replace("floor", "flour"), r'"floor" is not a column of .*Did you mean "flour"\?'),
        (ROWS, r"needs \[files\] columns"),
        ("click,site,floor,price,site\n1,a,1,1,b\n", 'columns 2 and 5 .* are both "site"'),
        ('{"clicks": 1}\n', 'Did you mean "clicks"'),
        (json.dumps({"events": EVENTS}, indent=2), "one JSON object with a list inside.*jq '.events'"),
        ("click,Größe\n1,a\n".encode("cp1252"), "header of .* is not UTF-8"),
        ("\n\n", "is empty"),
        (b"PK\3\4\n\0", "is not CSV, TSV, JSON Lines or Parquet.*Unpack a zip archive"),
        (b"\x1f\x8b" + b"junk" * 10, "cut off or damaged"),
    ],
)
def test_unusable_file_is_refused_with_the_cause(saved, content, message):
    with pytest.raises(Failure, match=message):
        read(saved(content))
