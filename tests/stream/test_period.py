import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import ConfigError
from onnstream.model.state import State
from onnstream.stream import period as period_module
from onnstream.stream.history import History
from onnstream.stream.kafka.handover import taught_by_files
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.period import Period

FEATURES = FeatureSettings(label="click", categorical=["n"], time="ts")
EPOCH = 1_700_000_000


def events(times):
    return Encoder(FEATURES).encode_records([{"click": 0, "n": n, "ts": ts} for n, ts in enumerate(times)]).batch


def period_of(*batches):
    """It is saved and restored after each batch."""
    period = Period(FEATURES.fields)
    for batch in batches:
        period.add(batch)
        period = Period(FEATURES.fields, period.state())
    return period


@settings(max_examples=40)
@given(
    st.integers(0, 400),
    st.integers(10, 1000),
    st.sampled_from([1, 7, 300, 2000]),
    st.dictionaries(st.integers(0, 1499), st.sampled_from([1, EPOCH + 86_400, 4 * 10**9]), max_size=3),
    st.integers(0, 1000),
)
def test_exactly_the_taught_events_match_whatever_the_ties_and_strays(first, count, per_second, strays, cut):
    stream = events([strays.get(n, EPOCH + n // per_second) for n in range(1500)])
    taught = stream[first : first + count]
    period, at_once = period_of(taught[:cut], taught[cut:]), period_of(taught)
    np.testing.assert_equal(period.state().arrays, at_once.state().arrays)
    matches = period.match(stream[:700]), Period(FEATURES.fields, period.state()).match(stream[700:])
    assert np.flatnonzero(np.concatenate(matches)).tolist() == list(range(first, first + count))


def test_a_remembered_event_stands_for_one_copy_alone():
    twice = events([EPOCH])[np.array([0, 0])]
    assert period_of(twice[:1]).match(twice).tolist() == [True, False]


def test_after_a_change_of_fields_the_last_second_is_matched_by_count():
    stream = events([EPOCH] * 5)
    period = Period(["n", "added"], period_of(stream[3:]).state())
    assert period.match(stream).tolist() == [True, True, False, False, False]


def history_after(files, *, topic=None):
    history = History.of(None, FEATURES.fields)
    if topic:
        offsets = history.rest.values | {"topics": {"events": {"not_before": None}}}
        history = history.after_topic(State(offsets), period_of(topic), period_of())
    return history.after_files(history.marks, period_of(files), {})


def test_more_ties_than_are_remembered_need_a_start(monkeypatch):
    monkeypatch.setattr(period_module, "MOST_TIES", 100)
    history = history_after(events([EPOCH] * 300))
    assert len(history.files_period().state().arrays["times"]) == 100
    with pytest.raises(ConfigError, match=r"have the same time.* \[kafka\] start"):
        taught_by_files(history, KafkaSettings())


@pytest.mark.parametrize(("start", "left_out"), [(-50, range(20, 30)), (25, range(9, 25))])
def test_with_offsets_a_start_counts_only_if_the_learner_has_not_passed_it(start, left_out):
    stream = events(range(EPOCH, EPOCH + 40))
    period = taught_by_files(history_after(stream[20:30], topic=stream[:10]), KafkaSettings(start=EPOCH + start))
    assert np.flatnonzero(period.match(stream)).tolist() == list(left_out)
