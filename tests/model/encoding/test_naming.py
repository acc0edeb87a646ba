import json

import numpy as np
import pytest

from onnstream.model.batch import Batch
from onnstream.model.encoding.columns import field_columns
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.naming import name_of
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.stream.formats.json import JsonFormat
from onnstream.stream.kafka.chunks import ChunkEncoder
from onnstream.stream.kafka.records import Messages
from tests.model.encoding.test_encoder import text_column
from tests.model.events import encode_json

FEATURES = FeatureSettings(
    label="y",
    categorical=["site", "hour(ts)", "position"],
    numeric=["price", "age"],
    multi_valued=["imp[*].cat"],
    edges={"age": [18, 30.5]},
    defaults={"position": "top"},
)
ENCODER = Encoder(FEATURES)


def encode(events, first_offset=0, encoder=ENCODER):
    values, offsets = [json.dumps({"y": 0} | event).encode() for event in events], np.arange(len(events))
    messages = Messages(first_offset + offsets, np.zeros(len(events)), values)
    return ChunkEncoder(encoder, JsonFormat(encoder.limits)).encode(messages).events


@pytest.mark.parametrize(
    ("field", "event", "named"),
    [
        *(("site", {"site": value}, named) for value, named in [('ü"', 'ü"'), (" True", "true"), (1e-7, "1e-07")]),
        ("site", {}, ""),
        ("hour(ts)", {"ts": 7200}, "2"),
        ("position", {}, "top"),
        *(("price", {"price": value}, named) for value, named in [(92, "90 to 148"), (0, "0"), (-1, "-1.65 to -1")]),
        *(
            ("age", {"age": age}, named)
            for age, named in [(3, "under 18"), (18, "18 to under 30.5"), (40, "30.5 or more")]
        ),
    ],
)
def test_a_key_is_named(field, event, named):
    batch, index = encode([event]), FEATURES.fields.index(field)
    assert name_of(field_columns(FEATURES)[index], batch.keys.item(0, index), batch) == named
    assert name_of(field_columns(FEATURES)[index], 12345, batch) is None


def test_members_of_a_list_are_named_from_json_and_from_text():
    from_text = ENCODER.encode_columns({"y": text_column(["0"]), "imp[*].cat": text_column(["['a|b', 7]"])})
    for batch in (encode([{"imp": [{"cat": ["a|b"]}, {"cat": 7}]}]), from_text.batch):
        assert [name_of(field_columns(FEATURES)[5], key, batch) for key in batch.bag_keys.tolist()] == ["a|b", "7"]


def test_the_same_events_keep_their_text_wherever_reading_begins_and_however_it_is_cut():
    events = [{"site": f"s{place}"} for place in range(400)]
    whole = encode(events, 10**12).sampled_text.tolist()
    assert len(list(filter(None, whole))) == pytest.approx(400 / 16, abs=10)
    for first, run in ((0, 1), (37, 50)):
        pieces = [encode(events[at : at + run], 10**12 + at) for at in range(first, 400, run)]
        assert Batch.concat(pieces).sampled_text.tolist() == whole[first:]


@pytest.mark.parametrize("in_arrays", [False, True])
def test_no_period_hides_a_value(in_arrays):
    period = [{"y": 0, "site": site} for site in range(16)]
    messages = [json.dumps(each).encode() for each in ([period] if in_arrays else period)] * 160
    batch = encode_json(ENCODER, messages).batch
    names = [
        name_of(field_columns(FEATURES)[0], key, batch[batch.keys[:, 0] == key]) for key in batch.keys[:16, 0].tolist()
    ]
    assert names == list(map(str, range(16)))


def test_a_large_event_keeps_little_text_and_its_short_values_are_still_named():
    batch = encode([{"site": "x" * 100_000, "position": "low", "imp": [{"cat": list(range(50_000))}]}])
    assert len(batch.sampled_text[0]) < 3000
    assert name_of(field_columns(FEATURES)[2], batch.keys.item(0, 2), batch) == "low"


def test_scoring_keeps_no_text():
    assert encode([{"site": "a"}], encoder=Encoder(FEATURES, scoring=True)).sampled_text is None
