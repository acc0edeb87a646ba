import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import Failure
from tests.stream.files.reading import assert_reads_as, read_events

FEATURES = FeatureSettings(label="click", categorical=["shop", "site"])


def exported(*shops, separator="\t"):
    rows = [("click", "shop", "site"), *(("1", shop, "s") for shop in shops)]
    return "".join(separator.join(row) + "\n" for row in rows)


def events(*shops):
    return [{"click": 1, "shop": shop, "site": "s"} for shop in shops]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (("\\N", "Macy\\'s", "a\\tb\\nc", "C:\\\\dir"), (None, "Macy's", "a\tb\nc", "C:\\dir")),
        (("\\N", "a\\\tb", "two\\\nlines"), (None, "a\tb", "two\nlines")),
        (("\\N", "C:\\dir", "C:\\temp\\"), (None, "C:\\dir", "C:\\temp\\")),
        (("NULL", "null", "\\\\N", "NA"), (None, "null", None, "NA")),
        (("C:\\New", "C:\\temp"), ("C:\\New", "C:\\temp")),
    ],
    ids=["ClickHouse", "MySQL", "Hive", "words", "pandas"],
)
def test_tsv_gives_the_values_that_were_meant(saved, written, meant):
    assert_reads_as(saved(exported(*written)), events(*meant), FEATURES)


def test_csv_has_nulls_and_has_escapes_only_where_the_settings_say(saved):
    assert_reads_as(saved(exported("\\N", "C:\\temp", separator=",")), events(None, "C:\\temp"), FEATURES)
    path = saved(exported("a\\,b", '"say \\"hi\\""', separator=","))
    assert_reads_as(path, events("a,b", 'say "hi"'), FEATURES, escapes="backslash")


def test_clickhouses_list_keeps_the_escapes_of_its_members(saved):
    features = FeatureSettings(label="click", categorical=["site"], multi_valued=["shop"])
    assert_reads_as(saved(exported("['Macy\\'s','b']", "\\N")), events(["Macy's", "b"], None), features)


def test_backslash_that_could_be_either_stops_until_the_settings_say(saved):
    path = saved(exported("C:\\temp", "\\N"))
    with pytest.raises(Failure, match=r'backslashes in "shop" .* \[files\] escapes'):
        read_events(path, FEATURES)
    assert_reads_as(path, events("C:\\temp", None), FEATURES, escapes="none")
    assert_reads_as(path, events("C:\temp", None), FEATURES, escapes="backslash")
    assert len(read_events(path, FeatureSettings(label="click", categorical=["site"]))[0]) == 2


def test_file_that_later_proves_to_have_no_escapes_stops(saved):
    with pytest.raises(Failure, match="some as text"):
        read_events(saved(exported("\\\\nas", *"a" * 50, "C:\\dir")), FEATURES, size=100)


def test_older_model_keeps_its_keys(saved):
    second = FEATURES.model_copy(update={"spelling": 2})
    assert_reads_as(saved(exported("\\N", "Macy\\'s")), events("\\N", "Macy\\'s"), second)


@given(st.lists(st.text("at'\\\t\n|", max_size=6), max_size=12), st.sampled_from("\t|"), st.integers(100, 200))
def test_any_values_that_mysql_wrote_survive_and_keep_their_lines(tmp_path_factory, shops, separator, size):
    escaped = ("".join("\\" * (letter in f"\\\n{separator}") + letter for letter in shop) for shop in shops)
    path = tmp_path_factory.getbasetemp() / "mysql.tsv"
    path.write_text(exported(*["\\N"] * 12, *escaped, "last", separator=separator))
    assert_reads_as(path, events(*[None] * 12, *shops, "last"), FEATURES)
    assert read_events(path, FEATURES, size=size)[1][-1] == path.read_text().count("\n")
