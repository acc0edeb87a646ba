"""A server whose model has `[features] history`."""

from collections import Counter

import numba
import numpy as np
import pytest

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.learner import ModelLearner
from onnstream.model.scorer import ModelScorer
from onnstream.model.serving import history
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings
from onnstream.stream.settings import GuardSettings, MonitorSettings, SamplingSettings
from onnstream.stream.source import News
from onnstream.stream.store.store import Store
from onnstream.stream.store.writer import Draft, Writer
from onnstream.stream.trainer import Trainer
from tests.support.fatigue import FEATURES, encoded, tiring_events
from tests.support.servers import serving_here

pytestmark = pytest.mark.slow

EVENTS = tiring_events(16_000, 16_000, users=2000)[0]  # with more pairs than 1 MiB holds
ASKED = EVENTS[::40]
CONTEXT, CANDIDATES = {"user": EVENTS[3990]["user"], "site": "s1"}, [{"ad": f"a{n}"} for n in range(13)] + [{}]
REQUEST = {"features": CONTEXT, "candidates": CANDIDATES}


def trainer_of(features):
    learner = ModelLearner(
        features, ModelSettings(), TableSettings(memory_mb=8, history_mb=1), StepSettings(device="cpu")
    )
    return Trainer(learner, SamplingSettings(), GuardSettings(), MonitorSettings())


def publish(writer, trainer, events, kind):
    for start in range(0, len(events), 200):
        trainer.step(encoded(events[start : start + 200]), News(Counter()))
    trainer.settle()
    writer.write(Draft(kind, trainer.learner.export(kind), None, trainer.events, None))


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """The store, and its learner's scores for REQUEST."""
    folder, trainer = tmp_path_factory.mktemp("store"), trainer_of(FEATURES)
    publish(Writer(Store(str(folder)), keep_days=1), trainer, EVENTS[:4000], "full")
    return folder, trainer.learner.score(encoded([CONTEXT | each | {"click": 0, "time": 0} for each in CANDIDATES]))


def test_it_follows_deltas_across_evictions_and_an_added_entry(tmp_path):
    writer, trainer = Writer(Store(str(tmp_path)), keep_days=1), trainer_of(FEATURES)
    wider = FeatureSettings(**FEATURES.model_dump(exclude_defaults=True) | {"history": ("site", *FEATURES.history)})
    with serving_here(tmp_path) as server:
        for turn, kind in enumerate(["full", *["delta"] * 4, "full", "delta", "delta"]):
            if turn == 5:
                assert trainer.history_status().evicted
                before, trainer = trainer, trainer_of(wider)
                trainer.learner.restore(before.learner.export("checkpoint"))
                trainer.history.restore(before.history.state())
            publish(writer, trainer, EVENTS[2000 * turn : 2000 * (turn + 1)], kind)
            server.follow()
            served = server.predict(candidates=ASKED)["ctr"]
            np.testing.assert_allclose(served, trainer.learner.score(encoded(ASKED)), rtol=3e-3)
        assert server.get("/model").json()["features"]["history"] == ["site", "ad", ["user", "ad"]]
    np.testing.assert_allclose(served, ModelScorer(trainer.learner.export("full")).score(encoded(ASKED)).ctr, rtol=1e-6)


@pytest.mark.parametrize(("precision", "rtol"), [("float32", 3e-3), ("int8", 3e-2)])
def test_every_route_gives_the_learners_scores(learned, precision, rtol):
    with serving_here(learned[0], precision=precision) as server:
        ctr = server.predict(**REQUEST)["ctr"]
        singles = [{"features": CONTEXT | each} for each in CANDIDATES]
        batch = server.post("/predict/batch", json={"requests": singles}).json()["responses"]
        explained = server.post("/explain", json=REQUEST).json()["explanations"]
        others = server.choose(**REQUEST)["ctr"], [each["ctr"][0] for each in batch], [e["ctr"] for e in explained]
    np.testing.assert_allclose(ctr, learned[1], rtol=rtol)
    np.testing.assert_allclose(others, [ctr] * 3, rtol=rtol)
    for each in explained:
        assert each["shares"].keys() == {*FEATURES.fields, "history(ad)", "history(ad, user)"}
        assert sum(each["shares"].values()) == pytest.approx(each["logit"] - each["baseline"], abs=1e-3)
    assert np.ptp([each["shares"]["history(ad, user)"] for each in explained]) > 0.1


def test_no_request_needs_a_kernel_that_the_warm_up_has_not_loaded(learned, monkeypatch):
    signatures = set()

    def noting(kernel):
        return lambda *arguments: signatures.add((kernel, *map(numba.typeof, arguments))) or kernel(*arguments)

    for name in ("combine", "_buckets_of", "_embed"):
        monkeypatch.setattr(history, name, noting(getattr(history, name)))
    with serving_here(learned[0]) as server:
        warmed = set(signatures)
        for path in ("/predict", "/choose", "/explain"):
            assert server.post(path, json=REQUEST).is_success
        assert server.post("/predict/batch", json={"requests": [REQUEST, {}] * 80}).is_success
    assert signatures == warmed and len(warmed) >= 3
