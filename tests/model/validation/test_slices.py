import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chi2

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.state import Erasure, gather, restore_parts, scatter
from onnstream.model.table.forgotten import ForgottenValues, keys_of_texts
from onnstream.model.validation.membership import PERIOD_EVENTS
from onnstream.model.validation.slices import Slices
from onnstream.model.validation.tally import Outcomes

ADVERTISERS = np.array([f"a{number}" for number in range(200)], object)
HALVED = ["a7", "a90", "a199"]


def add(slices, values, ctr, labels, weights=1.0, impressions=None):
    columns = (np.broadcast_to(each, len(values)).astype(np.float32) for each in (ctr, labels, weights))
    slices.add(np.asarray(values, object)[:, None], Outcomes(*columns), impressions)
    return slices


def market(seed, halved=(), *, kept=0.01, weight=1.0):
    """20 million impressions at 0.2 % clicks, of which all the clicks and a share of the others are `kept`."""
    random, slices = np.random.default_rng(seed), Slices(["advertiser"], 500)
    rates = 0.002 * np.where(np.isin(ADVERTISERS, halved), 1, random.lognormal(-0.08, 0.4, 200))
    scores = np.outer(rates, [0.2, 0.8, 2.0]).ravel()
    shown = 20_000_000 // len(scores)
    clicks = random.binomial(shown, scores * np.where(np.isin(ADVERTISERS, halved), 0.5, 1).repeat(3))
    kinds = random.permutation(np.arange(2 * len(scores)).repeat(np.r_[clicks, random.binomial(shown - clicks, kept)]))
    is_click, cells = kinds < len(scores), kinds % len(scores)
    return add(slices, ADVERTISERS[cells // 3], scores[cells], is_click, weight * np.where(is_click, 1, 1 / kept))


def listed(slices):
    return [each.value for each in slices.pricing().mispriced]


def state_of(slices):
    return gather({name: part.state() for name, part in slices.parts().items()})


def restored(slices, state):
    restore_parts(slices.parts(), scatter(state))
    return slices


@pytest.mark.parametrize("seed", range(5))
def test_three_of_200_advertisers_that_click_half_as_often_head_the_list(seed):
    head = market(seed, HALVED).pricing().mispriced[:3]
    assert {each.value for each in head} == set(HALVED)
    for each in head:
        assert 1 < each.low < 2 < each.high
        assert each.excess == pytest.approx(100, abs=45)


def test_with_none_mispriced_the_list_is_empty_in_nine_seeds_of_ten():
    assert sum(not listed(market(seed)) for seed in range(20)) >= 18


@pytest.mark.parametrize("weight", [0.001, 1000])
def test_the_scale_of_the_weights_is_no_evidence(weight):
    plain, scaled = (market(0, HALVED, weight=each).pricing().mispriced for each in (1, weight))
    assert [each.value for each in scaled] == [each.value for each in plain]
    assert [each.low for each in scaled] == pytest.approx([each.low for each in plain], rel=1e-4)


def test_a_row_of_totals_is_as_much_evidence_as_its_impressions():
    rows = add(Slices(["f"], 9), ["a"], 0.01, 0.005, 20_000, np.array([20_000.0]))
    events = add(Slices(["f"], 9), ["a"] * 20_000, 0.01, np.arange(20_000) % 200 == 0)
    (of_rows,), (of_events,) = rows.pricing().mispriced, events.pricing().mispriced
    assert (of_rows.low, of_rows.high) == pytest.approx((of_events.low, of_events.high), rel=1e-4)


@pytest.mark.parametrize("clicks", [0, 5, 20, 150])
def test_an_interval_is_that_of_a_poisson_count(clicks):
    slices = add(Slices(["f"], 9), ["a"], 6e-5, clicks / 1e6, 1e6, np.array([1e6]))
    (found,) = slices.pricing().mispriced
    assert found.low == pytest.approx(60 / (chi2.ppf(0.99, 2 * clicks + 2) / 2), rel=0.01)
    assert found.high == (pytest.approx(60 / (chi2.ppf(0.01, 2 * clicks) / 2), rel=0.03) if clicks else None)


def test_a_large_value_that_is_surely_off_by_a_little_is_not_listed():
    def after(share):
        return listed(add(Slices(["f"], 9), ["a"], 0.01, 0.01 * share, 1e8, np.array([1e8])))

    assert (after(0.95), after(0.85), after(1.2)) == ([], ["a"], ["a"])


def test_a_new_fault_shows_at_once_and_leaves_the_list_again_while_the_counters_keep_it():
    random, slices = np.random.default_rng(0), Slices(["f"], 9)

    def traffic(events, share):
        values = random.integers(4, size=events)
        add(slices, ADVERTISERS[values], 0.2, random.random(events) < np.where(values, 0.2, 0.2 * share))
        return listed(slices)

    assert [traffic(400_000, 1), traffic(8000, 0), traffic(400_000, 1)] == [[], ["a0"], []]
    _, predicted, observed = slices.pricing().counters["f"]["a0"]
    assert predicted == pytest.approx(0.2 * 808_000 / 4, rel=0.01)
    assert predicted - observed == pytest.approx(400, abs=400)


def test_a_long_tail_of_tiny_values_hides_no_large_one_and_can_itself_be_listed():
    values, clicks = ["large", "bot", *map(str, range(5000))], np.r_[66, 12, np.zeros(5000)]
    shown = np.r_[50_000.0, 100, np.ones(5000)]
    assert listed(add(Slices(["f"], 9000), values, 0.002, clicks / shown, shown, shown)) == ["bot", "large"]


def test_only_the_surest_ten_are_listed_and_the_others_counted():
    slices = add(Slices(["f"], 99), ADVERTISERS[:25].repeat(100 + 10 * np.arange(25)), 0.3, 0)
    assert (listed(slices), slices.pricing().unlisted) == (ADVERTISERS[24:14:-1].tolist(), 15)


def test_it_says_how_many_values_are_too_small_to_tell():
    (coverage,) = (
        add(Slices(["f"], 9), ["a"] * 5000 + ["b", "c"] * 50, 0.1, np.arange(5100) % 10 == 0).pricing().coverage
    )
    assert (coverage.values, coverage.too_small, coverage.uncounted_share) == (3, 2, 0)


def test_a_common_newcomer_takes_a_rare_values_place_and_counts_from_zero():
    slices = add(Slices(["f"], 50), [f"once {number}" for number in range(PERIOD_EVENTS)], 0.1, 0)
    add(slices, ["new" if number % 100 == 0 else f"again {number}" for number in range(2 * PERIOD_EVENTS)], 0.1, 0)
    counters = slices.pricing().counters["f"]
    assert (len(counters), counters["new"][0]) == (50, 82)
    assert "again" not in str(state_of(slices).values)


def test_values_that_are_alike_do_not_take_each_others_places():
    values = np.random.default_rng(0).integers(2000, size=500_000).astype(str).astype(object)
    slices = add(Slices(["f"], 500), values[:100_000], 0.1, 0)
    before = slices.pricing().counters["f"].keys()
    pricing = add(slices, values[100_000:], 0.1, 0).pricing()
    assert len(before & pricing.counters["f"].keys()) >= 495
    assert pricing.coverage[0].uncounted_share == pytest.approx(0.75, abs=0.02)


@settings(max_examples=15)
@given(st.lists(st.integers(0, 40_000), max_size=5))
def test_neither_cuts_nor_restores_change_a_bit(cuts):
    random = np.random.default_rng(0)
    values = (random.zipf(1.3, 40_000) + np.arange(40_000) // 9000 * 7).astype(str).astype(object)
    ctr, labels, weights = random.random(40_000), random.random(40_000) < 0.4, random.choice([0.5, 1, 10], 40_000)
    whole, cut = add(Slices(["f"], 20), values, ctr, labels, weights), Slices(["f"], 20)
    for part in np.split(np.arange(40_000), sorted(cuts)):
        cut = restored(Slices(["f"], 20), state_of(add(cut, values[part], ctr[part], labels[part], weights[part])))
    assert (cut.pricing(), state_of(cut).values) == (whole.pricing(), state_of(whole).values)
    np.testing.assert_equal(state_of(cut).arrays, state_of(whole).arrays)


def test_with_less_room_the_commonest_keep_their_counters():
    slices = add(Slices(["f"], 9), list("abbcccdddd"), 0.5, 1)
    pricing = restored(Slices(["f"], 2), state_of(slices)).pricing()
    assert pricing.counters == {"f": {"c": (3, 1.5, 3), "d": (4, 2, 4)}}
    assert pricing.coverage[0].uncounted_share == pytest.approx(0.3)


def test_a_forgotten_value_leaves_nothing_and_moves_no_others_counters():
    features = FeatureSettings(label="click", categorical=["f"])
    slices = add(Slices(["f"], 2), ["gone"] * 90 + ["kept"] * 80 + ["waiting"] * 70, 0.5, 0)
    keys = keys_of_texts(features, "f", ["gone", "waiting"])
    assert "waiting" in str(state_of(slices).values)
    slices.forget(ForgottenValues(features, [Erasure("f", 0, keys)]))
    assert (slices.pricing().counters, listed(slices)) == ({"f": {"kept": (80, 40, 0)}}, ["kept"])
    assert not [value for value in ("gone", "waiting") if value in str(state_of(slices).values)]


def test_outcomes_that_come_later_find_their_values_also_after_the_fields_have_changed():
    before = Slices(["site", "ad"], 2)
    tags = before.tags_of(np.array([["x", "a"], ["y", "x"], ["x", "c"]], object))
    after = restored(Slices(["ad", "new"], 2), state_of(before))
    after.add_tagged(tags, Outcomes(*np.float32([[0.5, 0.25, 0.125], [1, 0, 1], [1, 1, 1]])))
    assert after.pricing().counters == {"ad": {"a": (1, 0.5, 1), "x": (1, 0.25, 0)}, "new": {}}
