"""Values as tools write them. Each is read from JSON, from a column of text and by the plain definition."""

import json
import sys
import unicodedata
from datetime import date
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnstream.model.encoding import keys, values
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.respelling import COMPOSED
from onnstream.model.encoding.settings import FeatureSettings
from tests.model.encoding.test_encoder import text_column
from tests.model.encoding.twins import assert_cells_are_as_defined, assert_same_batch
from tests.model.events import encode_json

FIELDS = {"label": "y", "categorical": ["a"], "numeric": ["n"], "scaled": ["s"], "multi_valued": ["m"], "time": "t"}
OLD, SECOND, NEW = (Encoder(FeatureSettings(**FIELDS, spelling=spelling)) for spelling in (1, 2, 3))


def read(encoder=NEW, **event):
    event = {"y": "0"} | event
    batch = encode_json(encoder, [json.dumps(event).encode()]).batch
    assert len(batch) == 1
    assert_cells_are_as_defined(encoder.reader, [event], encoder.reader.read_records([event]))
    if all(isinstance(value, str) for value in event.values()):
        assert_same_batch(encoder.encode_columns({name: text_column([event[name]]) for name in event}).batch, batch)
    return batch


def key_of(field, text):
    return keys.text_key(text, keys.field_seed(field))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *(("True", "true"), ("TRUE", "true"), ("False", "false")),
        *(("100000.000000000", "100000"), ("-7.00", "-7")),
        *(("phone\u00a0", "phone"), ("\u202f\ufeff phone\t", "phone"), ("\u00a0", ""), (" 7.0 ", "7")),
    ],
)
def test_a_category_has_one_spelling_and_a_model_of_the_first_rules_keeps_those(written, meant):
    assert read(a=written).keys[0, 0] == key_of("a", meant)
    assert read(m=[written]).bag_keys.tolist() == read(m=f"{written}|").bag_keys.tolist() == [key_of("m", meant)]
    assert read(OLD, a=written).keys[0, 0] == key_of("a", written)


@pytest.mark.parametrize(
    "text", ["NA", "null", "t", "1.10", "1.0.0", "1e+05", "Truest", "a\u00a0b", "\u3042", "[a]", "1,000", "1,2,3"]
)
def test_other_text_stays_as_it_is_in_a_category(text):
    assert read(a=text).keys[0, 0] == key_of("a", text)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *(("Zu\u0308rich", "Z\u00fcrich"), ("\u1112\u1161\u11ab", "\ud55c"), ("\u304b\u3099", "\u304c")),
        *(("\u212b", "\u00c5"), ("0,5", "0.5"), ("300,250", "300.250"), ("-2,0", "-2")),
    ],
)
def test_accents_and_decimal_commas_have_one_spelling_in_a_new_model_alone(written, meant):
    assert read(a=f"\u00a0{written}").keys[0, 0] == read(a=written).keys[0, 0] == key_of("a", meant)
    for members in ([written, "x"], f"{written}|x", json.dumps([written, "x"])):
        assert read(m=members).bag_keys.tolist() == [key_of("m", meant), key_of("m", "x")]
    assert read(SECOND, a=written).keys[0, 0] == key_of("a", written)


def test_kernels_pass_only_letters_that_composing_leaves_alone():
    pairs = (unicodedata.decomposition(chr(code)).split() for code in range(min(0x20000, sys.maxunicode)))
    seconds = {int(pair[1], 16) for pair in pairs if len(pair) == 2 and pair[0][0] != "<"}
    passed = [code for low, high in [(0, 0x2FF), *COMPOSED.tolist()] for code in range(low, high + 1)]
    text = "".join(map(chr, passed))
    assert seconds.isdisjoint(passed)
    assert not any(map(unicodedata.combining, text))
    assert unicodedata.is_normalized("NFC", text)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *((mark.join(["10000", "10007", "N21"]), ["10000", "10007", "N21"]) for mark in (",", ";", " ", ", ")),
        *(("300,250", ["300", "250"]), ("Food, Drink|Cars", ["Food, Drink", "Cars"]), ("a;b,c", ["a;b", "c"])),
        *(("New York", ["New York"]), ("iOS 17", ["iOS 17"]), ("New York;Bonn", ["New York", "Bonn"])),
    ],
)
def test_list_with_bare_separators_is_split_at_one_kind_in_a_new_model_alone(written, meant):
    assert read(m=written).bag_keys.tolist() == read(m=meant).bag_keys.tolist() == [key_of("m", m) for m in meant]
    assert read(SECOND, m=written).bag_keys.tolist() == [key_of("m", member) for member in written.split("|")]


def test_every_space_is_trimmed():
    assert {read(a=f"{space}x{space}").keys[0, 0] for space in values.SPACES} == {key_of("a", "x")}


@pytest.mark.parametrize(
    ("decimal", "meant"),
    [("100000.000000000", 100000), ("0E-9", 0), ("0.50", 0.5), ("0.000010", 1e-5), ("1" * 30 + ".00", "1" * 30)],
)
def test_a_decimal_is_the_number_that_it_equals(decimal, meant):
    batch = NEW.encode_records([{"y": 0, "a": Decimal(decimal), "n": Decimal(decimal), "m": [Decimal(decimal)]}]).batch
    assert_same_batch(batch, read(a=meant, n=meant, m=[meant]))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *((text, ["news", "food"]) for text in ("['news', 'food']", '["news","food"]', "{news,food}", "[news, food]")),
        *((text, ["news", "food"]) for text in ("['news' 'food']", "('news', 'food')", 'c("news", "food")')),
        *((text, [1, 2]) for text in ("[1, 2]", "[1.0, 2.0, nan]", "[1 2]", "[1. 2.]", "{1,2,NULL}", " [1,2,1] ")),
        *((text, []) for text in ("[]", "{}", "()", "[None]")),
        ("""["men's", 'a, "b"', 'c|d', 'e\\xa0f']""", ["men's", 'a, "b"', "c|d", "e\u00a0f"]),
        ('{"real estate",men\'s wear,"a\\"b","NULL"}', ["real estate", "men's wear", 'a"b', "NULL"]),
        *((text, text.split("|")) for text in ("(not set)", "[a]|[b]", '{"a":1}', "[[1]]", "[a")),
        ('{a""}', ['{a""}']),
    ],
)
def test_a_list_written_as_text_gives_its_members(written, meant):
    assert_same_batch(read(m=written), read(m=meant))
    assert read(OLD, m=written).bag_keys.tolist() == [key_of("m", piece) for piece in written.split("|")]


@given(st.lists(st.text(max_size=6) | st.integers(), max_size=4), st.sampled_from([repr, json.dumps, ascii]))
def test_any_list_comes_back_from_the_text_that_python_writes(members, write):
    assert values.category_list(write(members)) == values.category_list(members)


@pytest.mark.parametrize(("yes", "no"), [("t", "f"), ("T", "F"), ("Y", "n"), (3, 0), ("2", "0.0"), (12.0, "-1")])
def test_labels_of_databases_and_counts_of_clicks(yes, no):
    assert [read(encoder, y=label).labels[0] for label in (yes, no) for encoder in (OLD, NEW)] == [1, 1, 0, 0]


@pytest.mark.parametrize(("label", "named"), [(None, "defaults"), ("NA", "defaults"), (1.5, "count"), (-2, "count")])
def test_a_bad_label_says_what_to_do(label, named):
    assert named in encode_json(NEW, [json.dumps({"y": label}).encode()]).rejections[0].detail


@pytest.mark.parametrize("word", ["NA", "null", "NULL", "nan", "NaN", "\\N", "None", "N/A", "#N/A", "<NA>", "NaT"])
def test_a_word_for_no_number_is_missing(word):
    assert_same_batch(read(n=word, s=word, t=word), read())


def test_true_is_one_among_numbers_however_it_is_written():
    assert_same_batch(read(n="True", s="false"), read(n=True, s=0))


@pytest.mark.parametrize(
    "time",
    [
        *(1740787200_250000, "1740787200250000", 1740787200_250000_000, "1740787200250000000", 1.74078720025e18),
        *("2025-03-01 00:00:00.25 UTC", "2025-03-01T00:00:00.250000000Z", "2025-03-01 01:00:00.25 +0100 CET"),
        *("2025-03-01 01:00:00.25 +01:00", "2025-03-01T01:00:00.25+01:00[Europe/Berlin]", "2025-03-01 00:00:00.25GMT"),
    ],
)
def test_times_in_finer_units_and_with_named_zones(time):
    assert read(t=time).times[0] == pytest.approx(1740787200.25, abs=1e-6, rel=0)


def test_a_zone_that_has_only_an_ambiguous_name_is_rejected_and_a_date_is_its_midnight():
    encoded = NEW.encode_records([{"y": 0, "t": "2025-03-01 00:00:00 IST"}, {"y": 0, "t": date(2025, 3, 1)}])
    assert (encoded.rejections[0].reason, encoded.batch.times.tolist()) == ("bad_time", [1740787200])


def test_a_nan_in_a_list_is_rejected_and_a_null_is_passed_over():
    encoded = NEW.encode_records([{"y": 0, "m": ["a", np.inf]}, {"y": 0, "m": ["a", None]}])
    assert (encoded.origins.tolist(), encoded.batch.bag_keys.tolist()) == ([1], [key_of("m", "a")])
