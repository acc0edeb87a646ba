"""Stores that earlier releases wrote. If one of these tests fails, mend the code and not the fixture."""

import json
import shutil
from pathlib import Path

import pytest

from onnstream.model.scorer import ModelScorer
from onnstream.model.settings import ModelSettings
from onnstream.model.snapshot.stored_settings import settings_to_learn_with
from onnstream.stream.publishing.publisher import Publisher
from onnstream.stream.publishing.resuming import definition_to_resume
from onnstream.stream.store.loading import load_scorer
from onnstream.stream.store.manifest import FORMAT
from onnstream.stream.store.settings import StoreSettings
from onnstream.stream.store.store import Store
from tests.fixtures import make_store
from tests.fixtures.make_store import FEATURES, encode, fixture_loop, records
from tests.support.servers import serving
from tests.support.streams import run_loop


@pytest.fixture(params=range(1, FORMAT + 1))
def folder(request, tmp_path):
    fixture = Path(make_store.__file__).with_name(f"store_format_{request.param}")
    return shutil.copytree(fixture, tmp_path / "snapshots")


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def test_each_kind_of_snapshot_gives_its_expected_predictions(folder, expected):
    kinds = set()
    for version, ctr in expected["ctr"].items():
        scorer, manifest = load_scorer(Store(str(folder)), int(version))
        assert scorer.score(encode(expected["events"], scorer.features)).ctr == pytest.approx(ctr, abs=1e-5)
        kinds.add(manifest.kind)
    assert kinds == {"checkpoint", "full", "delta"}


def test_it_has_a_spread_that_is_widest_for_an_unknown_id_and_moves_no_score(folder, expected):
    features, model = settings_to_learn_with(definition_to_resume(Store(str(folder))), FEATURES, ModelSettings())
    with Publisher(StoreSettings(url=str(folder)), trainer := fixture_loop(features, model).trainer):
        resumed = ModelScorer(trainer.learner.export("full"))
    batch = encode([expected["events"][0] | {"device": device} for device in ("phone", "never seen")], features)
    for scorer in (resumed, *(load_scorer(Store(str(folder)), int(version))[0] for version in expected["ctr"])):
        scored = scorer.score(batch, spread=True)
        known, unknown = scored.variances["ctr"][:, features.fields.index("device")]
        assert 0 < 2 * known < unknown < 2 and scored.ctr.tolist() == scorer.score(batch).ctr.tolist()


def test_it_is_served_with_its_expected_predictions_and_its_status(folder, expected):
    version, ctr = expected["ctr"].popitem()
    with serving(folder.parent) as server:
        server.wait_for_version(int(version))
        assert server.predict(features={}, candidates=expected["events"])["ctr"] == pytest.approx(ctr, abs=1e-5)
        assert server.metric("progressive_events_total") == 900


def test_learning_resumes_from_it(folder, expected):
    features, model = settings_to_learn_with(definition_to_resume(Store(str(folder))), FEATURES, ModelSettings())
    assert model.preset == ("small" if features.spelling == 1 else "stream")  # with no [model], it stays what it was
    trainer = fixture_loop(features, model).trainer
    with Publisher(StoreSettings(url=str(folder)), trainer) as publisher:
        assert publisher.position.values["offset"] == trainer.events == 300
    served = pytest.approx(expected["ctr"]["1"], abs=1e-5 if features.spelling == 1 else 5e-5)  # later, from 16 bits
    assert trainer.learner.score(encode(expected["events"], features)) == served

    status = run_loop(fixture_loop(features, model), encode(records(3000, seed=0), features), folder).status()
    assert status.quality.lifetime.events == Store(str(folder)).catalog().served().events == 3000
    assert status.quality.recent.calibration == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("number", range(3, FORMAT + 1))
def test_a_store_with_history_is_served_and_resumed_with_its_counts(number, tmp_path):
    folder = shutil.copytree(Path(make_store.__file__).with_name(f"history_store_format_{number}"), tmp_path / "store")
    expected, features = json.loads((folder / "expected.json").read_text()), make_store.WITH_HISTORY
    events = encode(expected["events"], features)
    assert load_scorer(Store(str(folder)))[0].score(events).ctr == pytest.approx(expected["ctr"], abs=1e-5)
    with Publisher(StoreSettings(url=str(folder)), trainer := fixture_loop(features).trainer):
        assert trainer.learner.score(events) == pytest.approx(expected["ctr"], abs=5e-5)
