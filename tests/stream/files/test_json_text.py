import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.stream.files.reading import Files
from onnstream.stream.files.selection import Selection
from onnstream.stream.files.settings import FileSettings
from tests.stream.files.reading import assert_reads_as, produced, read_events

FEATURES = FeatureSettings(label="click", categorical=["site"])
TEXTS = st.text('a{}[]",\\\n é', max_size=5)
VALUES = st.recursive(
    st.none() | st.integers(0, 9) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=5,
)


@given(
    st.lists(st.dictionaries(TEXTS, VALUES, max_size=3), min_size=1, max_size=6),
    st.sampled_from([None, 0, 2, "\t"]),
    st.sampled_from(["", " ", "\n", "\r\n", ",\n", "in an array"]),
    st.integers(1, 60),
)
def test_any_events_survive_however_they_are_laid_out_and_cut(tmp_path_factory, events, indent, between, size):
    path = tmp_path_factory.getbasetemp() / "any.json"
    apart = between.join(json.dumps(event, indent=indent) for event in events)
    path.write_text(json.dumps(events, indent=indent) if between == "in an array" else apart)
    blocks = list(Files([path], FileSettings(), LimitSettings(), Selection(), size).blocks())
    assert [record for block in blocks for record in block.records()] == events
    assert [fault for block in blocks for fault in block.unreadable()] == []


@pytest.mark.parametrize("size", [7, 50, 1 << 20])
def test_broken_or_huge_event_among_indented_ones_costs_itself_alone(saved, size):
    good = json.dumps({"click": 1, "imp": [{"a": 1}, {"a": 2}]}, indent=2)
    huge = json.dumps({"click": 1, "more": [{"text": '\\"}' * 200}] * 2}, indent=2)
    parts = [good, good[: good.index(",") + 1], good, huge, good, "oops", good, "oops"]
    starts = [1 + sum(part.count("\n") + 1 for part in parts[:place]) for place in range(len(parts))]
    _, lines, faults = read_events(saved("\n".join(parts)), FEATURES, size, LimitSettings(event_bytes=200))
    assert lines == starts[::2]
    reasons = ["not_json", "too_large", "not_json", "not_json"]
    assert [fault[:2] for fault in faults] == list(zip(starts[1::2], reasons, strict=True))


def test_array_on_one_line_may_be_far_longer_than_an_event(saved):
    events = [{"click": n % 2, "site": n} for n in range(5000)]
    batch, _, faults = read_events(saved(json.dumps(events)), FEATURES, 1 << 14, LimitSettings(event_bytes=100))
    assert (batch.labels.tolist(), faults) == ([event["click"] for event in events], [])


def test_json_from_powershell_is_read_whatever_the_encoding_of_csv_files(saved):
    events = [{"click": 1, "site": "Köln"}]
    text = json.dumps(events, indent=4, ensure_ascii=False)
    assert_reads_as(saved(text.encode("utf-16")), events, FEATURES)
    assert_reads_as(saved(text), events, FEATURES, encoding="cp1252")


def test_bare_nan_reaches_the_topic_as_it_is_and_not_as_a_missing_value(saved):
    assert produced(saved('[{"click": 1, "site": NaN}]\n'), FEATURES) == [b'{"click":1,"site":NaN}']
