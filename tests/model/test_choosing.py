import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model import choosing
from onnstream.model.choosing import Offers, choose, propensities_of

NEW, KNOWN = 0.4, 0.004


def offers(scores, of_ads, values=None, of_user=0.0, new=NEW):
    """One request, with a user and then an ad."""
    count = len(scores)
    variances = np.c_[np.full(count, of_user), of_ads, np.full(count, 0.02)].astype(np.float32)
    keys = np.c_[np.zeros(count), np.arange(count)].astype(np.uint64)
    values = np.ones(count) if values is None else np.array(values, np.float64)
    return Offers(np.float32(scores), variances, np.float32([1.0, new]), keys, np.array([count]), values)


CANDIDATES = st.lists(
    st.tuples(st.floats(2**-21, 1 - 2**-21), st.floats(0, 50), st.sampled_from([0.0, 1e-300, 0.5, 1.0, 1e300])),
    min_size=1,
    max_size=30,
)


@settings(max_examples=150)
@given(CANDIDATES, st.sampled_from([0.0, 1e-9, 1.0, 10.0]), st.text())
def test_propensities_add_up_and_the_choice_has_one(candidates, exploration, seed):
    asked = offers(*zip(*candidates, strict=True))
    chosen = choose(asked, [seed], exploration)
    assert chosen.propensities.sum() == pytest.approx(1, abs=1e-12) and chosen.propensities.min() >= 0
    assert chosen.propensities[chosen.choices[0]] > 0
    assert not asked.values.any() or not chosen.propensities[asked.values == 0].any()
    np.testing.assert_array_equal(chosen.propensities, propensities_of(asked, exploration))


@pytest.mark.parametrize("count", [2, 20, 500])
def test_a_propensity_is_the_chance_of_drawing_highest(count, monkeypatch):
    monkeypatch.setattr(choosing, "BOLDNESS", (1.0, 0.0, 0.0))
    random = np.random.default_rng(count)
    scores, variances = 1e-4 * random.lognormal(0, 0.3, count), random.choice([0.001, 0.02, 0.4], count)
    draws = np.log(scores) + np.sqrt(variances) * random.standard_normal((20_000, count))
    won = np.bincount(draws.argmax(axis=1), minlength=count) / len(draws)
    np.testing.assert_allclose(propensities_of(offers(scores, variances), 1.0), won, atol=0.01)


def test_doubt_about_the_context_changes_no_propensity():
    sure, unsure = (offers([0.002, 0.0021, 0.001], [KNOWN, 0.03, NEW], of_user=each) for each in (0.0, 1.0))
    np.testing.assert_array_equal(propensities_of(sure, 1.0), propensities_of(unsure, 1.0))


def test_a_new_ad_is_tried_against_one_three_times_as_good_and_less_once_it_has_had_its_trial():
    new, tried, known = (propensities_of(offers([0.003, 0.001], [KNOWN, each]), 1.0)[1] for each in (NEW, 0.2, KNOWN))
    assert 0.04 < new < 0.06 and tried < 1e-4 and known == 0


def test_new_ads_share_the_trials_and_one_that_could_hardly_be_worth_most_gets_none():
    chances = propensities_of(offers([0.004, *[0.001] * 10], [KNOWN, *[NEW] * 10], [1] * 10 + [0.05]), 1.0)
    assert 0.04 < chances[1:].sum() < 0.06 and chances[-1] == 0


def test_a_new_id_of_a_field_that_matters_little_gets_little_of_a_trial():
    assert propensities_of(offers([0.003, 0.002], [KNOWN, 0.013], new=0.013), 1.0)[1] < 0.005


def test_the_one_key_goes_from_the_top_score_to_bold():
    asked = offers([0.003, 0.003, 0.001, 0.002], [KNOWN, KNOWN, NEW, 0.1])
    assert propensities_of(asked, 0.0).tolist() == [0.5, 0.5, 0, 0]
    explored = [propensities_of(asked, exploration)[2:].sum() for exploration in (0.5, 1.0, 2.0)]
    assert explored[0] < explored[1] < explored[2]


def test_values_weigh_the_scores_in_any_unit():
    cents, dollars = (offers([0.001, 0.002], [0.05, 0.05], [3 * unit, unit]) for unit in (100, 1))
    assert propensities_of(cents, 1.0)[0] > 0.95
    np.testing.assert_allclose(propensities_of(cents, 1.0), propensities_of(dollars, 1.0), atol=1e-9)


def test_requests_in_one_call_are_answered_as_each_alone():
    first, second = offers([0.003, 0.002], [KNOWN, NEW]), offers([0.1, 0.3, 0.2], [NEW, KNOWN, 0.1], [4, 1, 1])
    both = Offers(*map(np.concatenate, zip(first, second, strict=True)))
    together = choose(both._replace(new_variances=first.new_variances, sizes=np.array([2, 0, 3])), [*"abc"], 1.0)
    apart = choose(first, ["a"], 1.0), choose(second, ["c"], 1.0)
    assert together.choices.tolist() == [apart[0].choices[0], -1, apart[1].choices[0]]
    np.testing.assert_array_equal(together.propensities, np.concatenate([each.propensities for each in apart]))
    assert together[2:] == pytest.approx(np.add(apart[0][2:], apart[1][2:]))
