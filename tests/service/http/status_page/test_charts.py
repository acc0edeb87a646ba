import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.validation.progressive import Validation
from onnstream.service.http.status_page.charts import calibration_curve, loss_curve
from tests.model.validation.test_progressive import batch_of, record, traffic


def quality_of(rates, predicted):
    labels = np.random.default_rng(0).random(len(rates)) < rates
    return record(Validation(20_000), batch_of(labels), np.asarray(predicted, np.float32), 500)


@pytest.mark.parametrize("events", [100_000, 1_000_000])
def test_the_true_rate_of_rare_clicks_is_drawn_level_with_the_constant(events):
    rates = np.full(events, 0.0005)
    points = loss_curve(quality_of(rates, rates))
    assert 1 < sum(each.logloss for each in points) / sum(each.constant_logloss for each in points) < 1.01


def test_the_constant_follows_a_change_of_the_click_rate_as_the_card_does():
    rates = np.repeat([0.3, 0.02], 50_000)
    quality = quality_of(rates, rates)
    last = loss_curve(quality)[-1]
    assert (last.logloss, last.constant_logloss) == pytest.approx(
        (quality.recent.logloss, quality.recent.constant_logloss)
    )


@settings(max_examples=25)
@given(count=st.integers(1, 20_000), log_odds=st.integers(-9, 3), size=st.integers(200, 3000))
def test_a_young_models_curve_ends_at_its_recent_metrics(count, log_odds, size):
    quality = record(Validation(20_000), *traffic(count, log_odds), size)
    last, recent = loss_curve(quality)[-1], quality.recent
    assert (last.events, last.logloss, last.constant_logloss) == pytest.approx(
        (count, recent.logloss, recent.constant_logloss)
    )


def test_a_bin_that_expects_hardly_a_click_is_not_drawn():
    rates = np.repeat([0.0002, 0.25], 1000)
    assert [predicted for predicted, _ in calibration_curve(quality_of(rates, rates))] == [0.25]
