import time

import msgspec
import pytest

from model.settings import ModelSettings
from model.validation.metrics import Metrics, Quality, Slice, Sums
from service.http.model_info import ModelInfo
from service.http.status_page.summary import summarise
from stream.simulator import Simulator
from stream.source import JoinStats, SourceStats
from stream.status import Status


def model(age_seconds=1, pinned=False):
    facts = {"version": 7, "created": 0, "events": 1, "ids": 1, "features": Simulator.features}
    return ModelInfo(age_seconds=age_seconds, pinned=pinned, model=ModelSettings(), **facts)


def status(age_seconds=0, **changes):
    return Status(time.time() - age_seconds, **{"events_per_second": 100} | changes)


def recent(clicks, predicted_clicks, loss=0.0):
    return Quality(recent=Metrics(10_000, 10_000, clicks, predicted_clicks, loss))


def test_verdict_follows_the_way_from_an_empty_store_to_a_live_model():
    assert "waiting for a learner" in summarise(None, None).verdict
    assert "first snapshot" in summarise(status(), None).verdict
    assert summarise(status(), model()).tone == "good"
    for idle in (None, status(events_per_second=0), status(age_seconds=100)):
        assert "not learning" in summarise(idle, model()).verdict


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"age_seconds": 400}, "has not reported"),
        ({"holds": ("breaker",)}, "breaker is open"),
        ({"holds": ("gate",)}, "gate"),
        ({"holds": ("pin",)}, "unpin"),
        ({"holds": ("catch_up",)}, "catching up"),
        ({"source": SourceStats(broker_up=False)}, "broker"),
        ({"source": SourceStats(join=JoinStats(clicks_silent=True))}, "click topic"),
        ({"quality": recent(0, 1000)}, "predicted 1,000 recent clicks, and 0 came"),
        ({"quality": recent(1000, 700)}, "predicted 700"),
        ({"quality": recent(1000, 1000, loss=4000)}, "worse than a constant"),
    ],
)
def test_each_kind_of_trouble_gets_one_warning(changes, warning):
    summary = summarise(status(**changes), model())
    assert summary.tone == "bad"
    assert [warning in each for each in summary.warnings] == [True]


def test_a_few_clicks_are_not_judged():
    assert summarise(status(quality=recent(10, 30, loss=4000)), model()).warnings == []


def test_an_old_model_is_trouble_unless_it_is_pinned():
    assert summarise(status(), model(age_seconds=400)).warnings
    assert not summarise(status(), model(age_seconds=400, pinned=True)).warnings


def test_the_summary_names_no_field_and_no_id():
    quality = Quality(slices=(Slice("advertiser", "acme", Sums()),))
    text = msgspec.json.encode(summarise(status(quality=quality), model())).decode()
    assert "advertiser" not in text
    assert "acme" not in text
