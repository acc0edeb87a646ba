import json
from collections import Counter

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import OneHotEncoder

from onnstream.model.encoding.encoder import Encoder
from onnstream.stream.simulator import Simulator, logloss_floor
from tests.model.events import encode_json


def log_odds(ctr):
    return np.log(ctr / (1 - ctr))


def share_that_a_linear_model_explains(simulator):
    table, ctr = simulator.draw_table(20_000)
    names = [name for name in Simulator.features.fields if name not in ("user", "price")]
    categories = OneHotEncoder().fit_transform(np.column_stack([np.array(table[name]).astype(str) for name in names]))
    target = log_odds(ctr) + 0.25 * np.log(table["price"])
    return LinearRegression().fit(categories, target).score(categories, target)


@pytest.mark.parametrize("fatigue", [False, True])
def test_events_do_not_depend_on_how_many_are_drawn_at_a_time(fatigue):
    in_parts, whole = (Simulator(3, fatigue=fatigue) for _ in range(2))
    assert in_parts.draw(1)[0] + in_parts.draw(0)[0] + in_parts.draw(999)[0] == whole.draw(1000)[0]


def test_with_fatigue_each_showing_to_a_user_clicks_less_while_the_streams_rate_is_steady():
    table, ctr = Simulator(fatigue=True, pair_effects=False).draw_table(100_000)
    showings, earlier = Counter(), []
    for pair in zip(table["user"].to_pylist(), table["ad"].to_pylist(), strict=True):
        earlier.append(showings[pair])
        showings[pair] += 1
    first, second, tenth = (ctr[np.array(earlier) == count].mean() for count in (0, 1, 9))
    assert first > 1.5 * second > 3 * tenth
    assert ctr[:10_000].mean() == pytest.approx(ctr[-10_000:].mean(), rel=0.1)


def test_seeds_give_different_traffic():
    assert Simulator(1).draw(10)[0] != Simulator(2).draw(10)[0]


def test_records_messages_and_columns_encode_alike():
    encoder = Encoder(Simulator.features)
    records, _ = Simulator().draw(2000)
    expected = encoder.encode_records(records).batch
    messages = encode_json(encoder, [json.dumps(record).encode() for record in records]).batch
    columns = encoder.encode_columns(Simulator().draw_columns(2000)[0]).batch
    assert len(expected) == 2000
    for batch in (messages, columns):
        np.testing.assert_array_equal(batch.keys, expected.keys)
        np.testing.assert_array_equal(batch.labels, expected.labels)


def test_clicks_follow_the_true_probabilities():
    table, ctr = Simulator().draw_table(200_000)
    clicks = np.array(table["click"])
    for decile in np.array_split(np.argsort(ctr), 10):
        assert clicks[decile].mean() == pytest.approx(ctr[decile].mean(), abs=0.01)
    assert log_loss(clicks, ctr) == pytest.approx(logloss_floor(ctr), abs=0.004)


def test_only_pair_effects_are_beyond_a_linear_model():
    assert share_that_a_linear_model_explains(Simulator(pair_effects=False)) > 0.95
    assert share_that_a_linear_model_explains(Simulator()) < 0.6


def test_ids_have_a_heavy_head_and_a_long_tail():
    sightings = Counter(Simulator().draw_table(50_000)[0]["user"].to_pylist())
    assert max(sightings.values()) > 1000
    assert sum(count == 1 for count in sightings.values()) > 15_000


@pytest.mark.parametrize(("ad_lifetime", "renewed"), [(10_000, True), (None, False)])
def test_new_ads_replace_old_ones_unless_switched_off(ad_lifetime, renewed):
    ads = Simulator(ad_lifetime=ad_lifetime).draw_table(30_000)[0]["ad"].to_pylist()
    assert set(ads[:10_000]).isdisjoint(ads[20_000:]) == renewed


def test_drift_starts_slowly_and_ends_by_reversing_every_effect():
    def effects(drift_period):
        with_effects = Simulator(drift_period=drift_period).draw_table(10_000)[1]
        return log_odds(with_effects) - log_odds(
            Simulator(main_effects=False, pair_effects=False).draw_table(10_000)[1]
        )

    drifting, still = effects(20_000), effects(None)
    np.testing.assert_allclose(drifting[:10], still[:10], atol=0.05)
    np.testing.assert_allclose(drifting[-10:], -still[-10:], atol=0.05)


def test_a_shift_keeps_the_ids_and_changes_their_effects():
    shifted = Simulator()
    shifted.shift()
    (before, before_ctr), (after, after_ctr) = Simulator().draw_table(5000), shifted.draw_table(5000)
    assert before.drop_columns("click") == after.drop_columns("click")
    assert np.corrcoef(before_ctr, after_ctr)[0, 1] < 0.4
