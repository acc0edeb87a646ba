import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.errors import Failure
from onnstream.stream.files.reading import Files
from onnstream.stream.files.selection import Selection
from onnstream.stream.files.settings import FileSettings
from tests.stream.files.reading import assert_reads_as, read_events

FEATURES = FeatureSettings(label="click", categorical=["query", "site"])


def events(*queries):
    return [{"click": n % 2, "query": query, "site": f"s{n}"} for n, query in enumerate(queries)]


def joined(rows, separator="\t", order=("click", "query", "site")):
    lines = [order, *([str(row[name]) for name in order] for row in rows)]
    return "".join(separator.join(line) + "\n" for line in lines)


@pytest.mark.parametrize("separator", "\t|,;")
@pytest.mark.parametrize("order", [("click", "query", "site"), ("query", "site", "click"), ("site", "click", "query")])
@pytest.mark.parametrize(
    "queries",
    [('"red shoes', "a", "b", 'tv 55"', "c"), ('"red shoes', "a"), ('"red" shoes', '"', "a"), ('"a', '"b', 'c"', 'd"')],
)
def test_stray_quotes_are_text(saved, queries, order, separator):
    rows = events(*queries)
    path = saved(joined(rows, separator, order))
    assert_reads_as(path, rows, FEATURES)
    assert read_events(path, FEATURES, size=20)[1] == list(range(2, len(rows) + 2))


def test_stray_quote_in_the_first_row_of_a_headerless_tsv_is_text(saved):
    rows = events('"red shoes', "a", "b")
    assert_reads_as(saved(joined(rows).split("\n", 1)[1]), rows, FEATURES, columns=["click", "query", "site"])


def test_quotes_around_a_value_of_a_tsv_still_enclose_it(saved):
    path = saved(joined(events('"two\nlines"', '"a\tb"', '"5"" disk"')))
    assert_reads_as(path, events("two\nlines", "a\tb", '5" disk'), FEATURES)


def test_model_with_the_first_spelling_keeps_its_key_for_a_partly_quoted_value(saved):
    first = FEATURES.model_copy(update={"spelling": 1})
    assert_reads_as(saved(joined(events('"red" shoes'))), events("red shoes"), first)


def test_stray_quotes_beside_real_ones_lose_no_row(saved):
    path = saved('click,site,query\n0,"s,0","red shoes\n1,"s,1",a\n0,s2,tv 55"\n1,"s3,"a,b"\n0,s4,"two\nlines, a, b"\n')
    queries, sites = ('"red shoes', "a", 'tv 55"', "a,b", "two\nlines, a, b"), ("s,0", "s,1", "s2", '"s3', "s4")
    assert_reads_as(path, [row | {"site": site} for row, site in zip(events(*queries), sites, strict=True)], FEATURES)


def test_with_no_label_to_tell_by_a_quote_over_two_rows_stops_until_the_settings_say(saved):
    def queries(text, **settings):
        files = Files([saved(text)], FileSettings(**settings), LimitSettings(), Selection.for_scoring(FEATURES))
        return [record["query"] for block in files.blocks() for record in block.records()]

    two = joined(events('"red', 'tv"', "b"), ",")
    with pytest.raises(Failure, match=r'lines 2 to 3 may be several rows .* \[files\] quotes = "none"'):
        queries(two)
    assert queries(two, quotes="none") == ['"red', 'tv"', "b"]
    assert queries(two, quotes="doubled") == ["red,s0\n1,tv", "b"]
    assert queries(joined(events('"red', "a", "b", 'tv"'), ",")) == ['"red', "a", "b", 'tv"']


def as_spark_writes(value, separator):
    if not set(value) & {'"', "\n", separator}:
        return value
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("query", ['TV 55", black', 'TV 55"', 'say "hi" now', '"', 'two\n"lines"', '{"a":"b"}'])
def test_backslash_before_a_quote_is_never_misread_and_the_message_names_the_key(saved, query, separator):
    rows = events("C:\\dir", query, "b")
    path = saved(joined([row | {"query": as_spark_writes(row["query"], separator)} for row in rows], separator))
    with pytest.raises(Failure, match=r'line 3: .* \[files\] quotes = "backslash"'):
        read_events(path, FEATURES)
    assert_reads_as(path, rows, FEATURES, quotes="backslash")


def test_backslash_before_a_quote_needs_no_key_in_a_column_that_is_not_read(saved):
    path = saved('click,query,note,site\n0,a,"say \\"hi\\" now",s0\n')
    assert read_events(path, FEATURES)[1:] == ([2], [])


def test_backslash_at_the_end_of_a_quoted_value_needs_no_key(saved):
    assert_reads_as(saved(joined(events('"C:\\"', '"a\\""b"'), ",")), events("C:\\", 'a\\"b'), FEATURES)


@given(st.lists(st.tuples(*[st.text('a,"\\\n', max_size=6)] * 2), min_size=1, max_size=20), st.integers(20, 200))
def test_any_values_that_spark_wrote_survive_wherever_the_blocks_are_cut(tmp_path_factory, rows, size):
    rows = [("a", "b")] * 15 + rows  # the first block shows the width, and these blocks may hold only half a row
    path = tmp_path_factory.getbasetemp() / "spark.csv"
    path.write_text("n,a,b\n" + "".join(f"1,{as_spark_writes(a, ',')},{as_spark_writes(b, ',')}\n" for a, b in rows))
    blocks = Files([path], FileSettings(quotes="backslash"), LimitSettings(), Selection(["n", "a", "b"]), size).blocks()
    read_back = [(record["a"], record["b"]) for block in blocks for record in block.records()]
    assert read_back == [(a.strip(), b.strip()) for a, b in rows]
