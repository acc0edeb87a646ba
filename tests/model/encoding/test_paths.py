import json
from datetime import UTC, datetime

import numpy as np
import pytest
from pydantic import ValidationError

from onnstream.model.encoding import keys, paths
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.stream.formats.interface import encode_messages
from onnstream.stream.formats.json import JsonFormat
from tests.model.encoding.test_encoder import text_column
from tests.model.encoding.twins import assert_same_batch
from tests.model.events import encode_json

BID = {
    "imp": [{"banner": {"w": 300}, "cat": ["a", "b"]}, {"cat": ["c"]}, 7],
    "user": {"data": [{"segment": [{"id": 1}, {"id": 2}]}, {}, {"segment": [{"id": 3}]}]},
    "grid": [[1, 2], [3]],
}
SATURDAY_2330 = datetime(2025, 3, 29, 23, 30, tzinfo=UTC).timestamp()  # Berlin's clocks go forward 90 minutes later


def keys_of(name, *texts):
    return [keys.text_key(str(text), keys.field_seed(name)) for text in texts]


def encode(encoder, events, times=None):
    encoded = encode_messages(
        [json.dumps(event).encode() for event in events], JsonFormat(encoder.limits), encoder, times
    )
    assert not encoded.rejections
    return encoded.batch


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("imp[0].banner.w", 300),
        ("imp[0].cat[1]", "b"),
        ("grid[1][0]", 3),
        ("imp[*].cat", ["a", "b", "c"]),
        ("grid[*][*]", [1, 2, 3]),
        ("user.data[*].segment[*].id", [1, 2, 3]),
        *((name, paths.ABSENT) for name in ("imp[3]", "imp[2].cat", "imp.cat", "user[0]", "imp[*].x", "imp[-1]")),
    ],
)
def test_a_path_leads_into_lists(name, value):
    assert paths.lookup(BID, name) == value
    batch = encode(Encoder(FeatureSettings(label="y", multi_valued=[name]), scoring=True), [BID])
    members = [""] if value is paths.ABSENT else value if isinstance(value, list) else [value]
    assert batch.bag_keys.tolist() == keys_of(name, *members)


def test_a_flat_key_comes_first_and_any_stretch_of_a_path_may_be_one():
    nested = {"a": [{"b": {"c": "nested"}}]}
    events = [nested | {"a[0].b.c": "flat"}, {"a[0].b.c": "flat"} | nested, {"a[0]": {"b.c": "half"}}, nested]
    batch = encode(Encoder(FeatureSettings(label="y", categorical=["a[0].b.c"]), scoring=True), events)
    assert batch.keys[:, 0].tolist() == keys_of("a[0].b.c", "flat", "flat", "half", "nested")
    assert paths.steps("a[0][*].b[x]") == ("a", 0, paths.EACH, "b[x]")


def test_a_wildcard_in_a_single_valued_field_is_rejected_with_the_remedy():
    encoder = Encoder(FeatureSettings(label="y", categorical=["imp[*].banner.w"]), scoring=True)
    assert "multi_valued" in encode_json(encoder, [json.dumps(BID).encode()]).rejections[0].detail


def test_the_label_the_time_and_a_clicks_id_take_paths_and_the_models_rules():
    features = FeatureSettings(label="imp[0].won", time="log[0].at", categorical=["a"], spelling=2)
    event = {"imp": [{"won": True, "id": " 7.00"}], "log": [{"at": SATURDAY_2330}]}
    impression = encode(Encoder(features, join_id="imp[0].id"), [event])
    click = encode(Encoder.for_clicks(features, LimitSettings(), "imp[0].id"), [event | {"a": [], "imp[0].won": "?"}])
    assert (impression.labels[0], impression.times[0], impression.join_ids[0]) == (1, SATURDAY_2330, "7")
    assert_same_batch(click, impression, ("times", "join_ids"))


def test_hour_and_weekday_follow_the_zones_clocks():
    features = FeatureSettings(label="y", categorical=["hour(ts)", "weekday(ts)"], timezone="Europe/Berlin")
    times = [SATURDAY_2330 - 3600, SATURDAY_2330 * 1000, "2025-03-30T01:30:00Z"] * 6
    batch = encode(Encoder(features, scoring=True, carried=("hour(ts)",)), [{"ts": time} for time in times])
    assert batch.keys[:, 0].tolist() == keys_of("hour(ts)", 23, 0, 3) * 6
    assert batch.keys[:, 1].tolist() == keys_of("weekday(ts)", 5, 6, 6) * 6
    assert batch.carried[:3, 0].tolist() == ["23", "0", "3"]


def test_hour_takes_a_key_of_its_name_then_the_time_then_the_messages_timestamp():
    encoder = Encoder(FeatureSettings(label="y", categorical=["hour(ts)"], timezone="Asia/Kathmandu"), scoring=True)
    events = [{"hour(ts)": 14, "ts": 0}, {"ts": 900}, [{}, {"ts": None}], {}]
    batch = encode(encoder, events, np.array([0, 0, SATURDAY_2330, np.nan]))
    assert batch.keys[:, 0].tolist() == keys_of("hour(ts)", 14, 5, 5, 5, "")
    assert encode(encoder, [{}], np.array([SATURDAY_2330 + 2700])).keys[0].tolist() == keys_of("hour(ts)", 6)


def test_hour_may_be_bucketed_and_read_from_a_compact_time():
    features = FeatureSettings(
        label="y", time="h", numeric=["hour(h)"], edges={"hour(h)": [6, 18]}, time_formats={"h": "%y%m%d%H"}
    )
    events = [{"y": 0, "h": time} for time in (14102105, "14102106", "2014-10-21T18:00:00Z")]
    batch = encode(Encoder(features), events)
    assert batch.keys[:, 0].tolist() == [keys.bucket_key(bucket, keys.field_seed("hour(h)")) for bucket in range(3)]
    assert batch.times[0] == datetime(2014, 10, 21, 5, tzinfo=UTC).timestamp()
    assert "%y%m%d%H" in Encoder(features).encode_records([{"y": 0, "h": 1740787200}]).rejections[0].detail


def test_a_default_stands_for_a_missing_value_in_messages_and_columns():
    given = {"y": 0, "a.b": 1, "hour(ts)": 12, "n": 3.5, "s": 2, "m": ["x", "y"], "w": 4}
    fields = {"categorical": ["a.b", "hour(ts)"], "numeric": ["n"], "scaled": ["s"], "multi_valued": ["m"]}
    plain = Encoder(FeatureSettings(label="y", weight="w", **fields), carried=("a.b",))
    defaults = {name: value for name, value in given.items() if name != "a.b"} | {"a": {"b": 1}}  # as TOML reads a.b
    encoder = Encoder(FeatureSettings(label="y", weight="w", defaults=defaults, **fields), carried=("a.b",))
    for event in ({}, dict.fromkeys(given), dict.fromkeys(given, ""), {"y": "NA", "n": "\\N", "m": []}):
        assert_same_batch(encode(encoder, [event]), encode(plain, [given]))
    assert_same_batch(encoder.encode_columns({"y": text_column([""])}).batch, encode(plain, [given]))
    own = {"y": 1, "a": {"b": 0}, "ts": 0, "n": 0, "s": 0, "m": [0], "w": 1}
    assert_same_batch(encode(encoder, [own]), encode(plain, [own]))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"defaults": {"postion": 1}}, "postion"),
        ({"defaults": {"y": "maybe"}}, "not a label"),
        ({"defaults": {"n": "cheap"}}, "not a finite number"),
        ({"defaults": {"position": [1]}}, "single value"),
        ({"timezone": "Berlin"}, "Europe/Berlin"),
        ({"timezone": "../etc"}, "not a time zone"),
        ({"time_formats": {"n": "%Y%m%d"}}, "neither the time"),
        ({"time_formats": {"ts": "yyyyMMdd"}}, "whole date"),
    ],
)
def test_a_setting_that_cannot_be_meant_is_refused(keys, named):
    with pytest.raises(ValidationError, match=named):
        FeatureSettings(label="y", categorical=["position", "hour(ts)"], numeric=["n"], **keys)
