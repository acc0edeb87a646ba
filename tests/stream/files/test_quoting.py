import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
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


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize("order", [("click", "query", "site"), ("query", "site", "click"), ("site", "click", "query")])
@pytest.mark.parametrize(
    "queries",
    [('"red shoes', "a", "b", 'tv 55"', "c"), ('"red shoes', "a"), ("a", '"red" shoes', '"'), ('"a', '"b', 'c"', 'd"')],
)
def test_stray_quotes_in_a_tsv_are_text(saved, queries, order, separator):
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


def test_quote_that_spans_what_look_like_rows_of_a_csv_is_doubted_and_can_be_made_text(saved, caplog):
    rows = events('"red shoes', "a", 'tv 55"', "b")
    path = saved(joined(rows, ","))
    assert read_events(path, FEATURES)[1] == [2, 5]
    assert "lines 2 to 4 are read as one row" in caplog.text
    assert '[files] quotes = "none"' in caplog.text
    assert_reads_as(path, rows, FEATURES, quotes="none")


def as_spark_writes(value, separator):
    if not set(value) & {'"', "\n", separator}:
        return value
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("query", ['TV 55", black', 'TV 55"', 'say "hi" now', '"', 'two\n"lines"', '{"a":"b"}'])
def test_backslash_before_a_quote_is_never_misread_and_the_message_names_the_key(saved, query, separator):
    rows = events("C:\\dir", query, "b")
    path = saved(joined([row | {"query": as_spark_writes(row["query"], separator)} for row in rows], separator))
    batch, _, [fault] = read_events(path, FEATURES)
    assert (len(batch), fault.line) == (2, 3)
    assert '[files] quotes = "backslash"' in fault.detail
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
