import json

import numpy as np
import pytest

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.examples import text_of_key
from onnstream.model.encoding.settings import FeatureSettings
from tests.model.encoding.test_encoder import text_column
from tests.model.events import encode_json

FEATURES = FeatureSettings(
    label="y",
    categorical=["site", "hour(ts)", "position"],
    numeric=["price", "age"],
    multi_valued=["imp[*].cat"],
    edges={"age": [18, 30.5]},
    defaults={"position": "top"},
    spelling=2,
)


def encode(events, encoder=None):
    return encode_json(encoder or Encoder(FEATURES), [json.dumps({"y": 0} | event).encode() for event in events]).batch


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
    assert text_of_key(FEATURES, batch.examples, index, batch.keys[0, index]) == named
    assert text_of_key(FEATURES, batch.examples, index, 12345) is None


def test_members_of_a_list_are_named_from_json_and_from_text():
    from_text = Encoder(FEATURES).encode_columns({"y": text_column(["0"]), "imp[*].cat": text_column(["['a|b', 7]"])})
    for batch in (encode([{"imp": [{"cat": ["a|b"]}, {"cat": 7}]}]), from_text.batch):
        assert [text_of_key(FEATURES, batch.examples, 5, key) for key in batch.bag_keys] == ["a|b", "7"]


@pytest.mark.parametrize("run", [4, 16, 1024])
def test_no_period_hides_a_value(run):
    encoder, events = Encoder(FEATURES), [{"site": place % 16} for place in range(2048)]
    batch = Batch.concat([encode(events[start : start + run], encoder) for start in range(0, len(events), run)])
    assert np.count_nonzero(batch.examples) == 2048 // min(run, 16)
    assert [text_of_key(FEATURES, batch.examples, 0, key) for key in batch.keys[:16, 0]] == list(map(str, range(16)))


def test_an_example_is_small_and_of_an_event_that_was_kept():
    large = {"site": "x" * 100_000, "imp": [{"cat": list(range(50_000))}]}
    (example,) = encode([*[{"y": "bad"}] * 40, large]).examples
    assert 2000 < len(example) < 3000


def test_scoring_keeps_no_examples():
    assert encode([{}] * 20, Encoder(FEATURES, scoring=True))[3:5].examples.tolist() == [None, None]
