"""Rows that count impressions and clicks."""

import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.stream.totals import events_of
from tests.support.commands import call, call_json
from tests.support.processes import write_config

FEATURES = {"label": "clicks", "impressions": "shown", "categorical": ["ad", "site"]}
REPORTS = {  # ads, rows, the mean and spread of a row's log impressions, and the log odds of a click
    "a few large rows": (30, 120, 9, 0.5, -4.5),
    "mostly single impressions": (50, 6000, 0, 1, -3.3),
    "rare clicks in rows of all sizes": (100, 1500, 7, 2, -6),
}


def save_report(folder, ads, rows, mean, spread, level):
    """Returns each row's impressions, clicks and true rate."""
    random = np.random.default_rng(0)
    ad, site = random.integers(0, ads, rows), random.integers(0, 8, rows)
    truth = 1 / (1 + np.exp(-level - random.normal(0, 0.6, ads)[ad] - random.normal(0, 0.3, 8)[site]))
    shown = np.ceil(random.lognormal(mean, spread, rows)).astype(int)
    clicks = random.binomial(shown, truth)
    lines = (",".join(map(str, row)) + "\n" for row in zip(ad, site, shown, clicks, strict=True))
    (folder / "report.csv").write_text("ad,site,shown,clicks\n" + "".join(lines))
    write_config(folder, features=FEATURES, table={"memory_mb": 8})
    return shown, clicks, truth


@pytest.mark.slow
@pytest.mark.parametrize("report", REPORTS)
def test_served_scores_are_the_true_rates_and_the_metrics_are_those_of_the_impressions(tmp_path, report):
    shown, clicks, truth = save_report(tmp_path, *REPORTS[report])
    outcome = call_json(tmp_path, "train", "report.csv", "--save", "--predictions", "scores.csv")
    served = np.array(call(tmp_path, "predict", "report.csv").stdout.split()[1:], float)
    assert (outcome["events"], outcome["warnings"]) == (len(shown), [])
    assert served @ shown == pytest.approx(truth @ shown, rel=0.15)
    assert np.corrcoef(np.log(served), np.log(truth))[0, 1] > 0.75

    lines = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [(int(line["label"]), int(line["impressions"])) for line in lines] == list(zip(clicks, shown, strict=True))
    labels, scores = np.repeat([1, 0], len(shown)), [float(line["ctr"]) for line in lines] * 2
    weights = np.r_[clicks, shown - clicks]
    assert outcome["logloss"] == pytest.approx(log_loss(labels, scores, sample_weight=weights), rel=1e-5)
    assert outcome["auc"] == pytest.approx(roc_auc_score(labels, scores, sample_weight=weights), abs=1e-3)


@pytest.mark.slow
def test_report_counts_its_evidence_in_impressions_and_lost_clicks_hold_the_model(tmp_path):
    save_report(tmp_path, *REPORTS["a few large rows"])
    call(tmp_path, "train", "report.csv", "--report", "report.html")
    assert "too few" not in (tmp_path / "report.html").read_text()

    save_report(tmp_path, 20, 900, 6, 0.5, -4.5)
    lines = (tmp_path / "report.csv").read_text().splitlines()
    (tmp_path / "report.csv").write_text("\n".join([*lines[:600], *(f"{x.rpartition(',')[0]},0" for x in lines[600:])]))
    assert "is not served" in call(tmp_path, "train", "report.csv", "--save", status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(40, 1500, 7, 1, -4), (40, 3000, 10, 1, -6)], ids=["common clicks", "rare clicks"])
def test_large_rows_that_have_lost_all_their_clicks_hold_the_model_too(tmp_path, shape):
    save_report(tmp_path, *shape)
    lines, sound = (tmp_path / "report.csv").read_text().splitlines(), 2 * shape[1] // 3
    lines[sound:] = (f"{line.rpartition(',')[0]},0" for line in lines[sound:])
    (tmp_path / "report.csv").write_text("\n".join(lines))
    assert "rate_shift" in call(tmp_path, "train", "report.csv", "--save", status=1).stdout


@pytest.mark.slow
def test_share_of_rejected_rows_is_not_diluted_by_what_the_good_ones_count(tmp_path):
    save_report(tmp_path, 20, 900, 6, 0.5, -4.5)
    lines = (tmp_path / "report.csv").read_text().splitlines()
    (tmp_path / "report.csv").write_text("\n".join(line + "?" * (n % 2) for n, line in enumerate(lines)))
    assert [warning["kind"] for warning in call_json(tmp_path, "train", "report.csv")["warnings"]] == ["rejected"]


def test_counts_that_cannot_be_are_rejected_and_a_double_click_is_not():
    counts = [(0, 0), (1, 2), (1, 43), (None, 0), (5, None), (-1, 0), (4, 1)]
    encoded = Encoder(FeatureSettings(**FEATURES)).encode_records([{"shown": n, "clicks": c} for n, c in counts])
    assert [bad[::2][:2] for bad in sorted(encoded.rejections)] == [
        *((2, "bad_label"), (3, "bad_value"), (4, "no_label"), (5, "bad_value"))
    ]
    assert (encoded.batch.impressions.tolist(), encoded.batch.labels.tolist()) == ([0, 1, 4], [0, 1, 0.25])


@given(st.lists(st.tuples(st.integers(0, 10**9), st.floats(0, 1)), max_size=30), st.floats(0, 1))
def test_events_are_few_and_keep_every_proportion(rows, ctr):
    counts = np.array([(shown, round(shown * rate)) for shown, rate in rows], np.int64).reshape(-1, 2)
    batch = Encoder(FeatureSettings(**FEATURES)).encode_records([{"shown": n, "clicks": c} for n, c in counts.tolist()])
    events, row_of = events_of(batch.batch, np.full(len(batch.batch), ctr), seed=0)
    assert len(events) <= 140 * len(rows)
    summed = np.array([np.bincount(row_of, events.weights * part, len(rows)) for part in (1, events.labels)]).T
    np.testing.assert_allclose(summed / max(summed.sum(), 1e-30), counts / max(counts.sum(), 1), atol=1e-4)


@pytest.mark.parametrize(
    "sections",
    [
        {"join": {"clicks_topic": "c", "id": "id"}},
        {"conversions": {"column": "at"}},
        {"sampling": {"upstream_negatives": 0.1}},
    ],
)
def test_settings_that_need_single_events_are_refused(tmp_path, sections):
    write_config(tmp_path, features=FEATURES, **sections)
    assert "needs single events" in call(tmp_path, "train", "report.csv", status=2).stderr
