import math
import socket
import time
from typing import get_args

import httpx
import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import SecretStr
from sklearn.metrics import log_loss

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.errors import Failure
from onnstream.model.validation.progressive import Validation
from onnstream.model.validation.slices import Slices
from onnstream.service.metrics.learner import PipelineCollector, serve_learner_metrics
from onnstream.service.metrics.status import StatusCollector
from onnstream.stream.settings import WarningKind
from onnstream.stream.simulator import Simulator
from onnstream.stream.source import JoinStats, SourceStats
from onnstream.stream.status import DataWarning, JoinTotals, Status, Totals
from tests.support.monitoring import check_exposition
from tests.support.processes import free_port
from tests.support.statuses import conversion_status, cvr_warning


def status_after(records, ctr):
    validation = Validation(recent_events=10_000, slices=Slices(["site"], 100))
    validation.record(Encoder(Simulator.features, carried=("site",)).encode_records(records).batch, np.float32(ctr))
    quality, pricing = validation.quality(), {"ctr": validation.slices().pricing()}
    return Status(time.time(), quality=quality, pricing=pricing, totals=Totals(scored=quality.lifetime))


def exposition(status):
    registry = CollectorRegistry()
    registry.register(StatusCollector(lambda: ("main", status), "onnstream_progressive"))
    return generate_latest(registry).decode()


def series(status, name):
    """The values of one metric, by their label values."""
    samples = [sample for family in text_string_to_metric_families(exposition(status)) for sample in family.samples]
    return {tuple(each.labels.values()): each.value for each in samples if each.name == f"onnstream_progressive_{name}"}


def test_nothing_is_exported_before_the_first_status():
    assert exposition(None) == ""


def test_gauge_and_sums_both_give_the_logloss():
    records, ctr = Simulator().draw(2000)
    status, expected = status_after(records, ctr), log_loss([record["click"] for record in records], ctr)
    assert series(status, "logloss")[()] == pytest.approx(expected)
    assert series(status, "loss_total")[()] / series(status, "weight_total")[()] == pytest.approx(expected)
    assert series(status, "events_total") == {(): 2000}


def test_a_window_with_no_clicks_has_a_logloss_but_no_auc_or_calibration():
    status = status_after([{"click": 0}] * 200, np.full(200, 0.1))
    assert series(status, "logloss")[()] == pytest.approx(-math.log(0.9))
    assert series(status, "auc") == series(status, "calibration") == {}


def test_bins_of_the_calibration_curve_sort_as_text_and_hold_every_event():
    weights = series(status_after(*Simulator().draw(2000)), "bin_weight")
    assert list(weights) == sorted(weights) == sorted(weights, key=lambda labels: float(labels[0]))
    assert sum(weights.values()) == 2000


def test_awkward_values_stay_text_and_overlong_ones_make_no_label():
    values = ['say\n"hi"\\', "<script>", "é", "long" * 500]
    status = status_after([{"click": 1, "site": value} for value in values] * 50, np.full(200, 0.5))
    assert {value for _, value in series(status, "slice_logloss")} == set(values[:3])
    assert series(status, "value_clicks_total") == {("site", value): 50 for value in values[:3]}
    assert {value for *_, value in series(status, "mispriced_rank")} == set(values[:3])
    check_exposition(exposition(status))


def test_labels_stay_bounded_however_many_values_a_field_has():
    status = status_after([{"click": 0, "site": site % 500} for site in range(5000)], np.full(5000, 0.1))
    assert 0 < len(series(status, "slice_logloss")) <= 10
    assert len(series(status, "value_weight_total")) == 100
    assert series(status, "uncounted_share") == {("site", "ctr"): 0.8}


def test_a_mispriced_value_is_exported_with_its_interval_and_what_is_at_stake():
    clicks = {"right": 200, "half": 100, "none": 0}
    records = [{"site": site, "click": n < count} for site, count in clicks.items() for n in range(2000)]
    status = status_after(records, np.full(6000, 0.1))
    half, none = (("site", "ctr", site) for site in ("half", "none"))
    assert series(status, "value_predicted_clicks_total") == pytest.approx({("site", site): 200 for site in clicks})
    assert series(status, "mispriced_values") == {("ctr",): 2}
    assert series(status, "mispriced_rank") == {none: 1, half: 2}
    assert series(status, "mispriced_excess") == pytest.approx({none: 200, half: 100})
    assert series(status, "mispriced_ratio") == pytest.approx({half: 2})
    assert 1.5 < series(status, "mispriced_low")[half] < 2 < series(status, "mispriced_high")[half] < 2.7


def test_age_and_holds_follow_the_status():
    status = Status(time.time() - 1000, holds=("gate",))
    assert series(status, "age_seconds")[()] >= 1000
    assert series(status, "hold") == {
        ("pin",): 0,
        ("gate",): 1,
        ("breaker",): 0,
        ("catch_up",): 0,
        ("warning",): 0,
        ("doubt",): 0,
    }


@pytest.mark.parametrize("counts", [{1.0: 2, 10.0: 5}, {1.0: 2, 10.0: 4, math.inf: 5}])
def test_click_delays_are_a_histogram(counts):
    totals = Totals(join=JoinTotals(delay_counts=counts, delay_seconds_sum=21.0))
    status = Status(time.time(), totals=totals, source=SourceStats(join=JoinStats()))
    assert series(status, "join_delay_seconds_bucket") == {("1.0",): 2, ("10.0",): counts[10], ("+Inf",): 5}
    assert series(status, "join_delay_seconds_count") == {(): 5}


def test_learner_exports_only_its_own_names_and_frees_its_port():
    port = free_port()
    with serve_learner_metrics(
        "127.0.0.1", port, lambda: Status(time.time(), source=SourceStats(lag_messages=7)), tokens=()
    ):
        text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    assert "\nonnstream_learner_lag_messages 7.0\n" in text
    assert '\nonnstream_learner_rejected_total{reason="not_json"} 0.0\n' in text
    assert all(family.name.startswith("onnstream_learner_") for family in text_string_to_metric_families(text))
    socket.create_server(("127.0.0.1", port)).close()


def test_with_tokens_the_learners_port_opens_only_healthz():
    port = free_port()
    with (
        serve_learner_metrics("127.0.0.1", port, lambda: Status(0), tokens=[SecretStr("secret")]),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        for path in ("/metrics", "/", "/healthz/x"):
            for headers in ({}, {"Authorization": "Bearer guess"}, {"Authorization": b"Bearer \xe9"}):
                refused = client.get(path, headers=headers)
                assert (refused.status_code, refused.headers["WWW-Authenticate"]) == (401, "Bearer")
                assert "onnstream_" not in refused.text
        assert client.get("/healthz").json() == {"status": "ok"}
        assert "onnstream_learner_" in client.get("/metrics", headers={"Authorization": "Bearer secret"}).text


def test_a_taken_port_names_the_key_to_change():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(Failure, match=r"already in use.*\[learn\] metrics_port"),
        serve_learner_metrics("127.0.0.1", taken.getsockname()[1], lambda: Status(0), tokens=()),
    ):
        pass


def test_a_warning_is_1_for_its_kind_and_field_and_its_name_stays_text():
    field = 'site"\n}'
    warning = DataWarning("segment_shift", field, "a91", 5000, None, "")
    totals = Totals(missing_values={field: 7}, warnings={"segment_shift": 1})
    status = Status(0, fields=(field, "ad"), warnings=(warning,), totals=totals)
    registry = CollectorRegistry()
    registry.register(StatusCollector(lambda: ("main", status), "onnstream_learner"))
    families = {each.name: each for each in text_string_to_metric_families(generate_latest(registry).decode())}
    standing = {tuple(each.labels.values()): each.value for each in families["onnstream_learner_warning"].samples}
    assert [labels for labels, value in standing.items() if value] == [(field, "segment_shift", "ctr")]
    assert standing["", "rate_shift", "ctr"] == standing["ad", "field_missing", "ctr"] == 0
    assert registry.get_sample_value("onnstream_learner_missing_values_total", {"field": field}) == 7
    assert registry.get_sample_value("onnstream_learner_warnings_total", {"kind": "segment_shift"}) == 1


def test_every_kind_of_warning_has_a_series_and_the_outputs_are_told_apart():
    status = Status(0, fields=("ad",), warnings=(cvr_warning("id_reused"),), conversions=conversion_status())
    standing = series(status, "warning")
    assert {kind for _, kind, _ in standing} == set(get_args(WarningKind))
    assert [labels for labels, value in standing.items() if value] == [("", "id_reused", "cvr")]
    assert standing["", "id_reused", "ctr"] == 0


def test_the_state_of_cvr_is_exported_apart_from_the_holds_of_the_model():
    def exported(**changes):
        status = Status(0, conversions=conversion_status(**changes))
        assert not any(series(status, "hold").values())
        assert series(status, "conversion_messages_total")["impossible",] == 0
        check_exposition(exposition(status))
        names = "unfit", "held", "lateness_seconds", "learned_until_timestamp_seconds"
        return [series(status, f"conversion_{name}").get(()) for name in names]

    assert exported() == [0, 0, 0, None]
    assert exported(unfit_because="it is young", lateness_seconds=60) == [1, 0, 60, None]
    assert exported(held_by=("conversion_shift",), learned_until=2e9) == [0, 1, 0, 2e9]


@pytest.mark.parametrize(("fault", "is_up"), [(None, 1), ("it does not exist", 0)])
def test_the_state_of_the_feeds_is_exported(fault, is_up):
    source = SourceStats(join=JoinStats(lateness_seconds=90), conversions_fault=fault)
    totals = Totals(join=JoinTotals(reused_impressions=7))
    status = Status(0, source=source, totals=totals, conversions=conversion_status())
    registry = CollectorRegistry()
    registry.register(PipelineCollector(lambda: status))
    assert registry.get_sample_value("onnstream_learner_conversions_up") == is_up
    assert registry.get_sample_value("onnstream_learner_join_lateness_seconds") == 90
    assert series(status, "join_reused_impressions_total") == {(): 7}
