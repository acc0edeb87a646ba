from typing import get_args

import pytest

from onnstream.model.settings import ModelSettings
from onnstream.model.validation.metrics import Metrics, Quality
from onnstream.service.http.model_info import ModelInfo
from onnstream.service.http.status_page.situation import Situation
from onnstream.service.http.status_page.summary import summarise
from onnstream.stream.following.cache import Offer
from onnstream.stream.settings import WarningKind
from onnstream.stream.simulator import Simulator
from onnstream.stream.source import JoinStats, SourceStats
from onnstream.stream.status import DataWarning, SnapshotStatus, Status, WarningSpan
from onnstream.stream.store.catalog import Milestone
from onnstream.stream.store.store import Store
from tests.support.shipping import ROOT
from tests.support.statuses import conversion_status, cvr_warning

NOW = 2e9


def model(age_seconds=1):
    facts = {"version": 7, "created": 0, "events": 1, "ids": 1, "features": Simulator.features}
    return ModelInfo.model_construct(age_seconds=age_seconds, model=ModelSettings(), **facts)


def status(age_seconds=0, **changes):
    return Status(NOW - age_seconds, **{"events_per_second": 100} | changes)


def summary(status, model, **offer):
    return summarise(Situation(NOW, Offer(**{"store_up": True} | offer), model, status))


def kinds(*arguments, **offer):
    return [notice.kind for notice in summary(*arguments, **offer).notices]


def commands(told):
    return [step.command for notice in told.notices for step in notice.steps if step.command]


def recent(clicks, predicted_clicks, loss=0.0):
    return Quality(recent=Metrics(10_000, 10_000, clicks, predicted_clicks, loss))


def test_verdict_follows_the_way_from_an_empty_store_to_a_live_model():
    assert "waiting for a learner" in summary(None, None, store_up=None).verdict
    assert "first snapshot" in summary(status(), None).verdict
    assert "loading" in summary(None, None, chain=("first",)).verdict
    assert summary(status(), model()).tone == "good"
    assert "no learner" in summary(None, model()).verdict
    assert "not learning" in summary(status(events_per_second=0), model()).verdict


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"age_seconds": 400}, "has not reported"),
        ({"holds": ("breaker",)}, "breaker is open"),
        ({"holds": ("gate",)}, "gate"),
        ({"holds": ("warning",)}, "warning holds"),
        ({"source": SourceStats(broker_up=False)}, "broker"),
        ({"source": SourceStats(join=JoinStats(clicks_silent=True))}, "click topic"),
        ({"quality": recent(0, 1000)}, "far more clicks than came"),
        ({"quality": recent(1000, 700)}, "far fewer clicks than came"),
        ({"quality": recent(1000, 1000, loss=4000)}, "worse than a constant"),
    ],
)
def test_each_kind_of_trouble_gets_one_warning(changes, warning):
    told = summary(status(**changes), model())
    assert told.tone == "bad"
    assert [warning in each for each in told.warnings] == [True]
    assert told.notices[0].steps


def test_a_poor_model_from_files_is_called_poor_and_still_from_files():
    told = summary(status(phase="trained", quality=recent(1000, 1000, loss=4000)), model())
    assert "trained from files" in told.verdict
    assert (told.tone, [notice.kind for notice in told.notices]) == ("caution", ["worse_than_constant"])


def test_a_few_clicks_are_not_judged():
    assert kinds(status(quality=recent(10, 30, loss=4000)), model()) == []


def test_an_old_model_is_trouble_unless_it_is_pinned_or_was_trained_from_files():
    assert kinds(status(), model(age_seconds=400)) == ["stale_model"]
    assert kinds(status(), model(age_seconds=400), pinned=7) == ["pin"]
    assert kinds(status(400, phase="trained"), model(age_seconds=400)) == []


def test_a_learner_that_reports_rarely_is_not_late():
    assert kinds(status(590, every_seconds=600), model(age_seconds=590)) == []
    assert kinds(status(1300, every_seconds=600), model(age_seconds=1300)) == ["silent"]


def test_the_pin_is_the_servers_and_says_when_another_version_is_served():
    assert kinds(status(holds=("pin",)), model()) == []
    pin, damaged = sorted(summary(status(), model(), pinned=9, damaged=1).warnings, reverse=True)
    assert "Version 9 is pinned, but this server still serves version 7" in pin
    assert "damaged" in damaged


def test_a_server_without_its_store_does_not_blame_the_learner():
    assert kinds(status(400), model(age_seconds=400), store_up=False) == ["store"]
    assert kinds(status(), model(), fault="full") == ["local_fault"]


def test_a_stopped_learners_connections_are_no_news_but_its_warnings_are():
    last = status(
        phase="stopped",
        source=SourceStats(broker_up=False),
        warnings=(DataWarning("rate_shift", None, None, 1, None, "clicks fell"),),
        holds=("catch_up",),
    )
    assert kinds(last, model(age_seconds=400)) == ["rate_shift", "stopped"]


@pytest.mark.parametrize(("store", "state"), [("store_format_1", "trained"), ("kafka_store_format_1", "silent")])
def test_a_status_of_format_1_is_from_train_unless_it_had_a_broker(store, state):
    learner = summary(Store(str(ROOT / "tests/fixtures" / store)).read_status(), model()).learner
    assert (learner.state, learner.events_per_second) == (state, 0)
    assert learner.history[-1].logloss > 0 and learner.history[-1].constant_logloss > 0


def test_a_warnings_notice_has_its_message():
    told = status(warnings=(DataWarning("segment_shift", "advertiser", "acme", 1, None, "acme clicks less"),))
    assert summary(told, model()).notices[0].detail == "acme clicks less"


def test_each_warning_has_words_of_its_own_for_each_output():
    of_ctr = [
        DataWarning(kind, None, None, 1, None, "") for kind in get_args(WarningKind) if kind != "conversion_shift"
    ]
    of_cvr = [cvr_warning(kind) for kind in ("feedback_unmatched", "id_reused", "conversion_shift")]
    words = summary(status(warnings=(*of_ctr, *of_cvr)), model()).warnings
    assert len(set(words)) == len(words)
    assert ["conver" in each for each in words] == [False] * len(of_ctr) + [True] * len(of_cvr)


def test_a_silent_feed_is_told_once_and_its_hold_is_of_cvr_alone():
    conversions = conversion_status(is_silent=True, held_by=("conversion_shift",))
    told = summary(status(warnings=(cvr_warning("conversion_shift"),), conversions=conversions), model())
    assert [notice.kind for notice in told.notices] == ["conversion_shift", "cvr_hold"]
    assert "`cvr` alone" in told.warnings[1] and "served model" not in told.warnings[1]
    assert commands(told) == ["onnstream check", "onnstream accept"]
    assert kinds(status(conversions=conversion_status(is_silent=True)), model()) == ["conversions_silent"]


def test_an_unfit_cvr_gets_a_caution_with_the_reason():
    assert kinds(status(conversions=conversion_status()), model()) == []
    told = summary(status(conversions=conversion_status(unfit_because="it is young")), model())
    assert (told.verdict, told.tone) == ("Learning and serving", "caution")
    assert [(notice.kind, notice.detail) for notice in told.notices] == [("cvr_unfit", "The reason: it is young.")]


def test_a_topic_of_conversions_that_cannot_be_read_shows_why_unless_the_broker_is_down():
    (notice,) = summary(status(source=SourceStats(conversions_fault="it is gone")), model()).notices
    assert (notice.kind, notice.tone, notice.detail) == ("conversions_topic", "bad", "it is gone")
    assert kinds(status(source=SourceStats(broker_up=False, conversions_fault="no answer")), model()) == ["broker"]


# Newest first. The changes below begin at event 3,500, and at the time 350.
MILESTONES = [Milestone(version, version % 3 == 2, 1000 * version, 100.0 * version) for version in range(6, 0, -1)]
PIN, LEARN, ACCEPT = "snapshots pin 2", "learn", "accept"
SKIP = "rewind 2 --skip 1970-01-01T00:05:50Z now"


def commands_for(status, milestones=MILESTONES):
    told = summarise(Situation(NOW, Offer(store_up=True), model(), status, milestones=milestones))
    return [command.removeprefix("onnstream ") for command in commands(told)]


def warned(kind, since=350.0, span=WarningSpan(3500), **changes):  # noqa: B008
    warning = DataWarning(kind, None, None, 6000, since, "")
    return status(warnings=(warning,), warning_spans=(span,) if span else (), **changes)


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (warned("segment_shift"), [PIN, SKIP, LEARN, ACCEPT]),
        (warned("field_unknown", span=None), [PIN, SKIP, LEARN, ACCEPT]),
        (warned("field_missing"), ["check", PIN, SKIP, LEARN, ACCEPT]),
        (warned("field_missing", None, WarningSpan(0)), ["check", ACCEPT]),
        (warned("time_reversed"), [PIN, "rewind 2 --skip 1970-01-01T00:00:00Z 1970-01-01T00:03:20Z", LEARN, ACCEPT]),
        (warned("rejected"), ["rejected list", PIN, "rewind 2", LEARN, ACCEPT]),
        (warned("rejected", phase="trained"), [PIN, "rewind 2", ACCEPT]),
        (warned("id_reused"), ["check", PIN, ACCEPT]),
        (warned("rate_shift", None), [PIN, "rewind 2", LEARN, ACCEPT]),
        (warned("rate_shift", 150.0, WarningSpan(1500)), ["snapshots pin 1", ACCEPT]),
        (warned("rate_shift", 50.0, WarningSpan(500)), [ACCEPT]),
        (warned("segment_shift", snapshots=SnapshotStatus(held_version=3)), [SKIP, LEARN, ACCEPT]),
        (warned("segment_shift", snapshots=SnapshotStatus(held_version=5)), [PIN, SKIP, LEARN, ACCEPT]),
        (status(holds=("gate",), gate_objection="its weights are not finite"), ["snapshots list", "rewind 5", LEARN]),
        (status(holds=("gate",), gate_objection="it has learned no click yet"), ["snapshots list", "check"]),
        (
            status(holds=("gate",), gate_objection="it predicted 9", phase="trained", snapshots=SnapshotStatus(7)),
            ["snapshots list", "snapshots pin 7"],
        ),
    ],
)
def test_each_trouble_gets_the_commands_that_fit_it(status, expected):
    assert commands_for(status) == expected


def test_main_is_named_too_once_the_store_has_several_models():
    assert commands(summary(status(), model(), pinned=7, name="main")) == ["onnstream snapshots unpin --name main"]


def test_a_learner_that_is_far_behind_says_so():
    assert kinds(status(source=SourceStats(lag_seconds=900)), model()) == ["behind"]
