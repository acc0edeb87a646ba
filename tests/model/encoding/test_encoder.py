import json
import math

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from onnstream.model.encoding import keys, spans
from onnstream.model.encoding.columns import TextColumn
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.json.tokens import nesting_depth
from onnstream.model.encoding.request import encode_request
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.encoding.values import BadValue
from onnstream.model.errors import ConfigError
from tests.model.events import encode_json

FEATURES = FeatureSettings(
    label="click",
    categorical=["site", "user.device"],
    numeric=["price", "age"],
    scaled=["quality"],
    multi_valued=["tags"],
    edges={"age": [18, 30.5]},
    time="ts",
    weight="w",
    logged_ctr="p",
)
ENCODER = Encoder(FEATURES, carried=("id",))
FIRST_RULES = Encoder(FEATURES.model_copy(update={"spelling": 1}), scoring=True)


def encode(**event):
    return encode_json(ENCODER, [json.dumps({"click": 1} | event).encode()])


def key(field, value):
    return int(encode(**{field: value}).batch.keys[0, FEATURES.fields.index(field)])


def text_column(cells):
    data = [cell.encode() for cell in cells]
    return TextColumn(np.frombuffer(b"".join(data), np.uint8), np.cumsum([0, *map(len, data)]))


def test_keys_match_the_pinned_vectors():
    assert [key("site", "a91"), key("site", None), key("price", 3.5), key("age", 20), key("quality", 2)] == [
        0x8D5F05644E22D8BD,
        0xA1F4138B86B4E001,
        0x4914E06F2982DEFE,
        0x99A07B422F4D0EB4,
        0x7D1BF4C74416B56B,
    ]


@given(st.text(max_size=120).filter(lambda text: not text.endswith(".0")))
def test_a_key_is_the_librarys_hash_of_the_text(text):
    assert key("site", f"<{text}>") == xxhash.xxh64_intdigest(f"<{text}>".encode(), xxhash.xxh64_intdigest(b"site"))
    found = encode_json(FIRST_RULES, [json.dumps({"site": text}).encode()]).batch.keys[0, 0]
    assert found == xxhash.xxh64_intdigest(text.encode(), xxhash.xxh64_intdigest(b"site"))


def test_spellings_of_one_id_are_one_category():
    assert len({key("site", value) for value in (123, "123", 123.0, "123.0")}) == 1
    assert len({key("site", value) for value in (None, "")} | {int(encode().batch.keys[0, 0])}) == 1


def test_text_is_never_read_as_a_number():
    values = ("007", 7, "7e535333", "7e535334", "1e3", 1000, 10**30, 10**30 + 1, "1.50", 1.5)
    assert len({key("site", value) for value in values}) == len(values)


def test_numerics_share_the_papers_buckets_and_extremes_have_their_own():
    assert key("price", 92) == key("price", "95") == keys.bucket_key(9, keys.field_seed("price"))
    assert len({key("price", value) for value in (1e308, -5, 5, 0, 0.001, 1, None)}) == 7


def test_edges_of_ones_own_replace_the_papers_rule():
    assert key("age", -3) == key("age", 17.9) != key("age", 18) == key("age", 30) != key("age", 30.5)


def test_a_dotted_name_is_a_flat_key_or_a_path():
    assert encode(user={"device": 7}).batch.keys[0, 1] == key("user.device", 7) != key("user.device", None)


@pytest.mark.parametrize(
    ("yes", "no"), [(1, 0), ("1", "-1"), (True, False), ("TRUE", "False"), (" Yes", "no"), (1.0, -1)]
)
def test_labels_in_each_spelling(yes, no):
    assert [encode(click=label).batch.labels[0] for label in (yes, no)] == [1, 0]


@pytest.mark.parametrize(
    "time", ["2023-11-14T22:13:20", "2023-11-14 23:13:20+01:00", 1_700_000_000, "1700000000000", 1.7e12]
)
def test_times_in_each_spelling(time):
    assert encode(ts=time).batch.times[0] == 1_700_000_000


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (None, "empty"),
        (b"{nope", "not_json"),
        (b'{"click": 1, "site": "\xff"}', "not_json"),
        (b'{"click": 1, "price": NaN}', "not_json"),
        (b"null", "not_object"),
        (b"7", "not_object"),
        (b"{}", "no_label"),
        (b'{"click": 0.5}', "bad_label"),
        (b'{"click": 1, "price": "Infinity"}', "bad_value"),
        (b'{"click": 1, "price": 1e999}', "bad_value"),
        (b'{"click": 1, "site": {"a": 1}}', "bad_value"),
        (b'{"click": 1, "w": 0}', "bad_value"),
        (b'{"click": 1, "p": 1.5}', "bad_value"),
        (b'{"click": 1, "ts": "soon"}', "bad_time"),
        (b'{"click": 1, "x": ' + b"[" * 16 + b"]" * 16 + b"}", "too_deep"),
        (b"[" * 500_000, "too_deep"),
        (b'{"click": 1, "x": "' + b"x" * (1 << 20) + b'"}', "too_large"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_message_is_rejected_and_its_neighbours_are_kept(message, reason):
    encoded = encode_json(ENCODER, [b'{"click": 1}', message, b'{"click": 0}'])
    assert [(rejection.origin, rejection.reason) for rejection in encoded.rejections] == [(1, reason)]
    assert encoded.origins.tolist() == [0, 2]
    assert encoded.batch.labels.tolist() == [1, 0]


def test_an_array_message_keeps_each_events_index():
    events = [{"click": 1, "tags": ["a", "b"]}, 5, {"tags": ["c"]}, {"click": 0, "tags": "d"}]
    encoded = encode_json(ENCODER, [json.dumps(events).encode()] * 200)
    assert encoded.items.tolist() == [0, 3] * 200
    assert [rejection[:2] for rejection in encoded.rejections[-2:]] == [(199, 1), (199, 2)]
    assert encoded.batch.bag_keys.tolist() == [keys.text_key(tag, keys.field_seed("tags")) for tag in "abd"] * 200


def test_a_nan_in_a_record_is_rejected_and_not_taken_for_missing():
    encoded = ENCODER.encode_records([{"click": 1, "price": math.nan}, {"click": 1, "price": None}])
    assert encoded.origins.tolist() == [1]
    assert "price" in encoded.rejections[0].detail


def test_too_many_fields_are_refused():
    with pytest.raises(ConfigError, match="fields"):
        Encoder(FEATURES, LimitSettings(fields=3))


texts = st.one_of(st.text(max_size=8), st.text('01-.e59|"\\', max_size=18), st.sampled_from(["1.0", "-.0", "yes"]))
scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False, allow_infinity=False), st.floats(-2, 2), texts
)
json_values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=2)
)


def assert_match_the_plain_twin(cells, rows):
    for row, value in enumerate(rows):
        for place, column in enumerate(ENCODER.reader.columns):
            try:
                plain_key, number, extra = column.read(value)
            except BadValue:
                assert row in cells.faults
                continue
            if isinstance(extra, list):
                assert np.split(cells.bag_keys, cells.bag_sizes.cumsum())[row].tolist() == extra
            elif extra is not None:
                assert cells.carried[row, 0] == extra
            elif place < len(FEATURES.fields):
                assert cells.keys[row, place] == plain_key
            if number is not None and column.kind != spans.BUCKETED:
                assert cells.numbers[row, place] == number


@given(st.lists(json_values, max_size=20))
def test_the_kernels_read_json_values_as_the_plain_twin_does(rows):
    picked = [[value] * len(ENCODER.reader.columns) for value in rows]
    assert_match_the_plain_twin(ENCODER.reader.read_values(picked), rows)


@given(st.lists(texts, max_size=20))
def test_the_kernels_read_text_as_the_plain_twin_does(rows):
    assert_match_the_plain_twin(ENCODER.reader.read_text([text_column(rows)] * len(ENCODER.reader.columns)), rows)


@given(json_values)
def test_nesting_ignores_brackets_in_text(value):
    def depth(node):
        if not isinstance(node, list | dict):
            return 0
        return 1 + max(map(depth, node.values() if isinstance(node, dict) else node), default=0)

    assert nesting_depth(json.dumps(['[{\\"', value]).encode()) == 1 + depth(value)


def assert_same_fields(left, right):
    for column in ("keys", "scales", "bag_sizes", "bag_keys"):
        np.testing.assert_array_equal(getattr(left, column), getattr(right, column))


def test_file_kafka_and_http_give_the_same_ids():
    event = {"site": 123, "user": {"device": "x"}, "price": 3.5, "quality": 0.25, "tags": ["a", 7]}
    row = {"site": "123.0", "user.device": "x", "price": "3.50", "age": "", "quality": ".25", "tags": "a|7"}
    scoring = Encoder(FEATURES, scoring=True)
    from_file = scoring.encode_columns({name: text_column([cell]) for name, cell in row.items()}).batch
    assert_same_fields(from_file, encode(**event).batch)
    assert_same_fields(from_file, encode_request(scoring, event, None))


def test_candidates_are_laid_over_the_context_key_by_key():
    scoring = Encoder(FEATURES, scoring=True)
    context = {"site": "s", "user": {"device": 1}, "price": 2, "tags": ["a", "b"]}
    candidates = [{}, {"site": None, "tags": "c"}, {"user": {"other": 2}, "quality": 3}, {"user": {"device": 2}}]
    whole = [context | candidate for candidate in candidates]
    assert_same_fields(encode_request(scoring, context, candidates), scoring.encode_records(whole).batch)
    assert len(encode_request(scoring, context, [])) == 0
    with pytest.raises(BadValue, match=r"candidates\[1\]\.price: 'dear'"):
        encode_request(scoring, context, [{}, {"price": "dear"}])


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("y", None, "no_label"),
        ("y", "maybe", "bad_label"),
        ("ts", "noon", "bad_time"),
        ("weight", -1, "bad_value"),
        ("price", "dear", "bad_value"),
        ("site", [1], "bad_value"),
        ("id", {}, "bad_value"),
    ],
)
def test_a_rejection_names_the_configured_name_at_fault(field, value, reason):
    features = FeatureSettings(label="y", categorical=["site"], numeric=["price"], time="ts", weight="weight")
    [rejection] = Encoder(features, carried=("id",)).encode_records([{"y": 1} | {field: value}]).rejections
    assert (rejection.reason, rejection.field) == (reason, field)
