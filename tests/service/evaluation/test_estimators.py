import numpy as np
import pytest

from onnstream.service.evaluation.estimators import EventTerms, PolicySums

CONTEXTS, ADS = 12, 20


def estimates_of(*terms):
    sums = PolicySums()
    sums.add(EventTerms(*np.array(terms, float)))
    return sums.estimates()


def test_estimates_of_four_events_are_those_worked_out_by_hand():
    found = estimates_of([1, 0, 0, 1], [1, 1, 2, 1], [2, 0.5, 1, 0], [0.5, 0.2, 0.1, 0.3], [0.4, 0.3, 0.2, 0.1])
    assert found.self_normalised.rate == pytest.approx(2 / 4.5)
    assert found.doubly_robust.rate == pytest.approx((1.4 + 0.2 + 2 * 0.1 + 0.1) / 5)
    assert found.self_normalised.difference == pytest.approx(2 / 4.5 - 2 / 5)
    assert found.effective_sample_size == pytest.approx(4.5**2 / (4 + 0.25 + 4))
    assert found.mean_weight == pytest.approx(4.5 / 5)


def test_logged_policy_itself_gets_wilsons_interval_and_no_difference():
    """Newcombe (1998) gives 0.2535 to 0.3682 for 81 of 263, with the correction for continuity."""
    ones = np.ones(263)
    found = estimates_of(np.arange(263) < 81, ones, ones, 0.3 * ones, 0.3 * ones)
    assert found.self_normalised.interval == pytest.approx((0.2535, 0.3682), abs=5e-5)
    assert found.self_normalised.difference_interval == pytest.approx((0, 0), abs=0.006)
    assert found.effective_clicks == pytest.approx(81)


def test_log_with_no_click_still_bounds_the_rate():
    ones = np.ones(1000)
    low, high = estimates_of(
        0 * ones, ones, np.tile([0.0, 2.0], 500), 0.001 * ones, 0.001 * ones
    ).self_normalised.interval
    assert low == 0
    assert 3 / 500 < high < 5 / 500


def shares(scores):
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def trial(seed, rate, events, greed_of_log, greed_of_model, kept_negatives):
    """Both policies go by noisy scores. A greed of 0 is random, and at 5 some ads get one showing in 10,000."""
    random = np.random.default_rng(seed)
    log_odds = np.log(rate) + sum(random.normal(0, 0.35, size) for size in ((CONTEXTS, 1), ADS, (CONTEXTS, ADS)))
    of_log, of_model = log_odds + random.normal(0, 0.3, (2, CONTEXTS, ADS))
    truth, ctr = 1 / (1 + np.exp(-log_odds)), 1 / (1 + np.exp(-of_model))
    logged, chances = shares(greed_of_log * of_log), shares(greed_of_model * of_model)
    shown = random.multinomial(events, logged.ravel() / CONTEXTS)
    clicks = random.binomial(shown, truth.ravel())
    counts = np.r_[clicks, random.binomial(shown - clicks, kept_negatives)]
    cells, labels = np.tile(np.arange(truth.size), 2).repeat(counts), np.repeat([1.0, 0.0], truth.size).repeat(counts)
    weights, expected = np.where(labels, 1, 1 / kept_negatives), (chances * ctr).sum(axis=1)[cells // ADS]
    sums = PolicySums(kept_negatives)
    sums.add(EventTerms(labels, weights, (chances / logged).ravel()[cells], ctr.ravel()[cells], expected))
    return sums.estimates(), (chances * truth).sum() / CONTEXTS, (logged * truth).sum() / CONTEXTS


@pytest.mark.parametrize(("greed_of_log", "greed_of_model"), [(0, 100), (0, 3), (3, 100), (5, 5)])
@pytest.mark.parametrize(
    ("rate", "events", "kept_negatives"), [(0.1, 3000, 1), (0.002, 10_000, 1), (0.002, 300_000, 0.02)]
)
def test_intervals_cover_the_truth_and_are_not_much_wider_than_the_errors(
    rate, events, kept_negatives, greed_of_log, greed_of_model
):
    trials = [trial(seed, rate, events, greed_of_log, greed_of_model, kept_negatives) for seed in range(100)]
    truth, logged = np.array([each[1:] for each in trials]).T
    # A thin log's intervals allow for heavy clicks that most trials never meet.
    slack = 1.5 if np.median([each[0].effective_clicks for each in trials]) >= 30 else 2.5
    for estimator in ("self_normalised", "doubly_robust"):
        rates, intervals, differences, of_differences = zip(
            *(getattr(each[0], estimator) for each in trials), strict=True
        )
        for found, limits, right in ((rates, intervals, truth), (differences, of_differences, truth - logged)):
            low, high = np.array([each or (np.nan, np.nan) for each in limits]).T
            assert np.count_nonzero((low <= right) & (right <= high)) >= 90
            narrowest = 2 * np.quantile(np.abs(found - right) / truth, 0.95)  # of one width that covers 95 %
            assert np.nanmedian((high - low) / truth) < slack * narrowest
