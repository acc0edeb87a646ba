import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss, mean_squared_error, roc_auc_score

from onnstream.model.batch import Batch
from onnstream.model.validation.progressive import Validation
from onnstream.model.validation.slices import Slices


def batch_of(labels, weights=None, logged=None, carried=None):
    count = len(labels)
    return Batch(
        keys=np.zeros((count, 1), np.uint64),
        scales=np.zeros((count, 0), np.float32),
        bag_sizes=np.zeros((count, 0), np.int32),
        bag_keys=np.zeros(0, np.uint64),
        labels=np.asarray(labels, np.float32),
        weights=np.ones(count, np.float32) if weights is None else np.asarray(weights, np.float32),
        times=np.zeros(count),
        logged_ctr=np.full(count, np.nan, np.float32) if logged is None else np.asarray(logged, np.float32),
        carried=np.empty((count, 0), object) if carried is None else np.array(carried, object)[:, None],
    )


def traffic(count, log_odds, spread=1.0, seed=0):
    random = np.random.default_rng(seed)
    ctr = (1 / (1 + np.exp(-random.normal(log_odds, spread, count)))).astype(np.float32)
    return batch_of(random.random(count) < ctr, random.choice([0.5, 1, 10], count)), ctr


def record(validation, batch, ctr, size):
    for start in range(0, len(batch), size):
        validation.record(batch[start : start + size], ctr[start : start + size])
    return validation.quality()


def assert_matches_scikit_learn(metrics, batch, ctr):
    labels, weights, ctr = batch.labels.astype(float), batch.weights.astype(float), ctr.astype(float)
    covariance = np.cov(ctr, labels, aweights=weights)
    constant = np.full(len(ctr), np.average(labels, weights=weights))
    assert metrics.events == len(batch)
    assert metrics.logloss == pytest.approx(log_loss(labels, ctr, sample_weight=weights), rel=1e-9)
    assert metrics.constant_logloss == pytest.approx(log_loss(labels, constant, sample_weight=weights), rel=1e-9)
    assert metrics.auc == pytest.approx(roc_auc_score(labels, ctr, sample_weight=weights), abs=1e-4)
    assert metrics.rmse == pytest.approx(mean_squared_error(labels, ctr, sample_weight=weights) ** 0.5, rel=1e-9)
    assert metrics.pearson_r == pytest.approx(covariance[0, 1] / math.sqrt(covariance.diagonal().prod()), rel=1e-6)
    assert metrics.calibration == pytest.approx((weights * ctr).sum() / (weights * labels).sum(), rel=1e-9)


@pytest.mark.parametrize(
    ("log_odds", "spread"), [(-1, 1), (-9, 2), (-2, 0.05), (4, 1)], ids=["common", "rare", "narrow", "mostly clicks"]
)
def test_lifetime_and_recent_metrics_match_scikit_learn(log_odds, spread):
    batch, ctr = traffic(200_000, log_odds, spread)
    quality = record(Validation(recent_events=60_000), batch, ctr, 997)
    assert_matches_scikit_learn(quality.lifetime, batch, ctr)
    assert_matches_scikit_learn(quality.recent, batch[-60_000:], ctr[-60_000:])


@settings(max_examples=30)
@given(size=st.integers(1, 700), count=st.integers(1, 600))
def test_metrics_do_not_depend_on_how_the_stream_is_cut(size, count):
    batch, ctr = traffic(count, -1)
    cut, whole = record(Validation(100), batch, ctr, size), record(Validation(100), batch, ctr, count)
    assert (cut.lifetime, cut.recent, cut.calibration_curve) == (whole.lifetime, whole.recent, whole.calibration_curve)


@pytest.mark.parametrize("log_odds", [-8, -6.5])
def test_recent_metrics_reach_back_for_clicks_in_bounded_memory(log_odds):
    batch, ctr = traffic(2_000_000, log_odds)
    first, second = (Validation(20_000, recent_clicks=500) for _ in range(2))
    record(first, batch[:1_500_000], ctr[:1_500_000], 5000)
    second.restore(first.state())
    recent = record(second, batch[1_500_000:], ctr[1_500_000:], 777).recent
    covered = round(recent.events)
    assert 500 <= batch.labels[-covered:].sum() < 560
    assert_matches_scikit_learn(recent, batch[-covered:], ctr[-covered:])
    assert sum(array.nbytes for array in second.state().arrays.values()) < 4 << 20


def test_a_window_with_no_clicks_has_a_logloss_and_no_auc():
    recent = record(Validation(100), batch_of([0] * 10), np.full(10, 0.1, np.float32), 4).recent
    assert recent.logloss == pytest.approx(-math.log(0.9))
    assert (recent.auc, recent.calibration, recent.pearson_r, recent.normalized_entropy) == (None,) * 4


def test_certain_and_wrong_scores_have_a_finite_loss():
    lifetime = record(Validation(100), batch_of([1, 0]), np.array([0, 1], np.float32), 2).lifetime
    assert math.isfinite(lifetime.logloss)
    assert lifetime.auc == 0


def test_equal_scores_have_an_auc_of_a_half_and_no_correlation():
    lifetime = record(Validation(100), batch_of([1, 0, 0] * 999), np.full(2997, 0.3, np.float32), 50).lifetime
    assert (lifetime.auc, lifetime.pearson_r) == (0.5, None)


def test_logged_scores_are_measured_on_the_events_that_have_them():
    batch, ctr = traffic(5000, -1)
    batch = replace(batch, logged_ctr=np.where(np.arange(5000) % 2, ctr / 2, np.nan).astype(np.float32))
    quality = record(Validation(1000), batch, ctr, 64)
    assert_matches_scikit_learn(quality.logged_lifetime, batch[1::2], ctr[1::2] / 2)
    assert quality.logged_recent.events == 500
    assert quality.history[-1].logged_logloss > quality.history[-1].logloss


def test_each_bin_of_the_calibration_curve_holds_the_scores_between_its_edges():
    batch, ctr = traffic(50_000, -2)
    lower = 0
    for each in record(Validation(50_000), batch, ctr, 5000).calibration_curve:
        inside = (ctr.astype(float) > lower) & (ctr.astype(float) <= each.upper)
        assert each.sums.events == inside.sum()
        assert each.sums.clicks == (batch.labels * batch.weights)[inside].sum()
        lower = each.upper


def test_slices_follow_the_commonest_values_among_endless_rare_ones():
    values = [("site", "app", "site", f"rare {n}")[n % 4] for n in range(40_000)]
    batch = batch_of([value == "app" for value in values], carried=values)
    slices = record(Validation(10_000, Slices(["kind"], 100)), batch, np.full(40_000, 0.25, np.float32), 500).slices
    assert len(slices) == 10
    assert [(each.value, each.sums.observed_ctr) for each in slices[:2]] == [("site", 0), ("app", 1)]
    assert slices[0].sums.events == pytest.approx(5000, rel=0.05)


def test_the_history_spans_the_whole_stream_in_a_bounded_number_of_points():
    batch, ctr = traffic(1_000_000, -1)
    quality = record(Validation(100), batch, ctr, 500)
    assert 100 < len(quality.history) <= 256
    assert quality.history[-1].events == 1_000_000
    assert np.mean([point.logloss for point in quality.history]) == pytest.approx(quality.lifetime.logloss, rel=0.01)


def test_restored_validation_goes_on_as_an_uninterrupted_one():
    batch, ctr = traffic(6000, -1)
    batch = replace(batch, carried=np.array([[f"v{n % 300}"] for n in range(6000)], object))
    first, second = (Validation(1000, Slices(["a/b"], 100)) for _ in range(2))
    record(first, batch[:3300], ctr[:3300], 100)
    second.restore(first.state())
    assert record(second, batch[3300:], ctr[3300:], 100) == record(first, batch[3300:], ctr[3300:], 100)


def test_a_restore_copes_with_another_window_and_another_monitored_field():
    batch, ctr = traffic(3000, -1)
    first, second = Validation(1000), Validation(200, Slices(["new"], 100))
    record(first, batch, ctr, 100)
    second.restore(first.state())
    assert_matches_scikit_learn(second.quality().recent, batch[-200:], ctr[-200:])


def test_nothing_depends_on_how_often_it_is_read():
    batch, ctr = traffic(5000, -2)
    ctr[1000:1300] = np.nan
    prompt, late = Validation(1000), Validation(1000)
    for start in range(0, len(batch), 130):
        record(prompt, batch[start : start + 130], ctr[start : start + 130], 130)
    assert record(late, batch, ctr, 130) == prompt.quality()
    np.testing.assert_equal(late.state().arrays, prompt.state().arrays)
