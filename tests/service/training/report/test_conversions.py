"""The report's section about conversions, in a browser."""

import numpy as np
import pyarrow
import pytest

from tests.service.training.report.reading import drawn, marked, notice_with, notices, rows_of, save_log, show_report
from tests.support.campaigns import DAY, HOUR, START, Campaign, clicks_on
from tests.support.logs import LOGS


def save_clicks(folder, rate, *, lost_from=1.0, window_days=2, label=None, clicks_a_day=500):
    """As a log that is exported at its end, and so lacks the later conversions."""
    records, converted_at = clicks_on([Campaign("shoes", rate, 8 * HOUR)], 10, clicks_a_day, site_effect=1)
    is_told = (converted_at < START + 10 * DAY) & (np.arange(len(records)) < lost_from * len(records))
    columns = pyarrow.Table.from_pylist(records).to_pydict() | {"bought": pyarrow.array(converted_at, mask=~is_told)}
    features = {"categorical": ["site"], "time": "ts"}
    if label:
        columns[label], features["label"] = (np.array(columns["device"]) > 0).astype(int), label
    save_log(
        folder, columns, features, conversions={"column": "bought", "window_seconds": window_days * DAY, "table_mb": 16}
    )


@pytest.mark.parametrize("label", [None, "click"], ids=["alone", "beside clicks"])
def test_sound_conversions_get_a_verdict_and_their_last_clicks_do_not_look_broken(tmp_path, page, label):
    save_clicks(tmp_path, 0.2, label=label, clicks_a_day=1000)
    show_report(page, tmp_path)
    assert [text for text in notices(page) if "conver" in text or "cvr" in text] == []
    assert "less logloss than a constant" in page.inner_text("#conversions .verdict")
    places, rates = drawn(page, "#conversions-rate")
    assert 0.7 < places.max() < 0.8 and rates[-4:].mean() == pytest.approx(rates.mean(), rel=0.25)
    assert drawn(page, "#conversions-rate", "third")[0].max() > 0.9
    figures = {name: cell for name, cell, *_ in rows_of(page, "#conversions-all")}
    groups = rows_of(page, "#conversions-calibration")
    assert f"{sum(int(row[0].replace(',', '')) for row in groups):,}" == figures["clicks"]
    assert f"can differ from the overall {figures['observed conversion rate']}" in page.inner_text("#delays")
    assert page.locator("#clicks").count() == bool(label)


def test_a_few_conversions_are_called_too_few_and_worse_than_a_constant(tmp_path, page):
    save_clicks(tmp_path, 0.002)
    show_report(page, tmp_path)
    assert notice_with(page, "too few conversions to judge a model")
    assert notice_with(page, "The model of conversions is worse than a constant")
    assert "cannot be judged" in page.inner_text("#conversions .verdict")


def test_a_loss_shows_by_the_quick_conversions_before_any_window_has_closed(tmp_path, page):
    save_clicks(tmp_path, 0.2, lost_from=0.5, window_days=16)
    show_report(page, tmp_path)
    assert marked(page, "#conversions-rate", "convert within 24 hours") == pytest.approx((0.5, 1), abs=0.02)
    assert "No click has had the whole window of 16 days" in page.inner_text("#checks")


@pytest.mark.parametrize("is_emptied", [False, True], ids=["sound", "emptied"])
def test_airbnb_looks_broken_only_from_where_its_column_is_emptied(tmp_path, page, is_emptied):
    log = LOGS["airbnb"]
    columns = log.table().slice(0, 50_000).to_pydict()
    if is_emptied:
        columns["conversion_time"][25_000:] = [None] * 25_000
    conversions = {"column": "conversion_time", "window_seconds": 30 * DAY, "table_mb": 16}
    save_log(tmp_path, columns, {"categorical": log.features.categorical, "time": log.time}, conversions=conversions)
    show_report(page, tmp_path)
    places, rates = drawn(page, "#conversions-rate")
    if is_emptied:
        for words in ("The conversion rate fell abruptly", "brought 0 conversions"):
            assert marked(page, "#conversions-rate", words) == pytest.approx((0.5, 1), abs=0.01)
        assert rates[places > 0.52].max() == 0
        assert "no sign of progress" in page.inner_text("#conversions .verdict")
    else:
        assert notices(page) == [] and rates.min() > 0.25
