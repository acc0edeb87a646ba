"""A store that was saved from Python is like any other, and no save loses a model."""

import shutil

import numpy as np
import pandas as pd
import pytest

import onnstream
from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.store.errors import SecondLearner
from onnstream.stream.store.lease import take_lease
from onnstream.stream.store.store import Store
from tests.service.library.test_learner import (
    CONVERSIONS,
    SIMULATED,
    SMALL,
    TIMED,
    new_learner,
    simulated,
    timed,
    with_outage,
)
from tests.support.commands import call
from tests.support.processes import write_config
from tests.support.s3 import s3_server, s3_url  # noqa: F401
from tests.support.servers import serving_here

RICH = {"features": TIMED | {"history": [["user", "ad"]]}, "conversions": CONVERSIONS}


def load(store, **sections):
    return onnstream.Learner.load(store, **SMALL | sections)


def checkpoints(store):
    return [each.events for each in Store(str(store)).catalog().checkpoints()]


@pytest.mark.slow
def test_predict_gives_what_a_server_gives_from_a_save_made_now(tmp_path):
    frame, learner = timed(12_000), new_learner(**RICH)
    probe = frame[-40:][TIMED["categorical"]]
    learner.learn(frame[:11_900])
    for start in range(11_900, 12_000, 20):  # which reach the predictions as deltas
        learner.predict(probe)
        learner.learn(frame[start : start + 20])
    own = {output: learner.predict(probe, output) for output in ("ctr", "cvr", "spread", "cvr_spread")}
    version = learner.save(tmp_path)
    with serving_here(tmp_path) as server:
        answer = server.predict(candidates=probe.to_dict("records"), spread=True)
    assert answer["version"] == version
    for output, scores in own.items():
        np.testing.assert_allclose(scores, answer[output], rtol=1e-5)
        np.testing.assert_array_equal(scores, learner.predict(probe, output))


@pytest.mark.slow
def test_a_learner_that_is_saved_or_loaded_goes_on_as_an_undisturbed_one_and_as_train_does(tmp_path):
    frame, plain, saved = timed(), new_learner(**RICH), new_learner(**RICH)
    plain.learn(frame[:3000]), saved.learn(frame[:3000]), saved.save(store := tmp_path / "snapshots")
    expected = plain.learn(frame[3000:])
    for learner in (saved, load(store, conversions={"column": "sold_at"})):
        np.testing.assert_array_equal(learner.learn(frame[3000:]), expected)
        np.testing.assert_array_equal(learner.predict(frame, "cvr"), plain.predict(frame, "cvr"))
    write_config(tmp_path, **RICH, **SMALL)
    frame[3000:].to_csv(tmp_path / "rest.csv", index=False)
    call(tmp_path, "train", "rest.csv", "--resume", "--predictions", "scores.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "scores.csv").ctr, expected, rtol=0, atol=1e-5)
    with pytest.raises(ConfigError, match="learns conversions"):
        load(store)
    assert "conversions" not in load(store, conversions=None).metrics


def test_a_save_goes_only_on_top_of_what_this_learner_saved_or_was_loaded_from(tmp_path):
    frame, first, other = simulated(300), new_learner(), new_learner()
    with pytest.raises(Failure, match="nothing to save"):
        first.save(tmp_path)
    with pytest.raises(Failure, match="no checkpoint"):
        load(tmp_path)
    for version in (1, 2):
        first.learn(frame)
        assert first.save(tmp_path) == version
    other.learn(frame)
    with pytest.raises(ConfigError, match="holds another model"):
        other.save(tmp_path)
    other.save(tmp_path, name="other")
    assert np.array_equal(load(tmp_path, name="other").predict(frame), other.predict(frame))

    (loaded := load(tmp_path)).learn(frame)
    with take_lease(str(tmp_path)), pytest.raises(SecondLearner):
        loaded.save(tmp_path)
    loaded.save(tmp_path)
    with pytest.raises(ConfigError, match="has changed since"):
        first.save(tmp_path)
    assert checkpoints(tmp_path) == [900, 600, 300]
    for place, name in (("gs://bucket", "main"), (tmp_path, "../up")):
        with pytest.raises(ConfigError):
            first.save(place, name=name)


def test_a_store_on_s3_is_saved_twice_and_loaded(s3_url):  # noqa: F811
    frame, learner = simulated(300), new_learner()
    for _ in range(2):
        learner.learn(frame), learner.save(s3_url)
    np.testing.assert_array_equal(load(s3_url).predict(frame), learner.predict(frame))


def test_a_field_can_be_added_to_a_loaded_model(tmp_path):
    frame, learner = simulated(600), new_learner({"label": "click", "categorical": ["ad"]})
    learner.learn(frame), learner.save(tmp_path)
    wider = load(tmp_path, features={"label": "click", "categorical": ["ad", "site"]})
    wider.learn(frame), wider.save(tmp_path)
    np.testing.assert_array_equal(onnstream.Scorer(tmp_path).predict(frame), wider.predict(frame))
    with pytest.raises(ConfigError, match="can't be carried over"):
        load(tmp_path, model={"embedding_dim": 2})


@pytest.mark.slow
def test_a_model_that_the_guard_holds_is_saved_and_not_served_until_it_is_accepted(tmp_path):
    frame, learner, store = with_outage(), new_learner(), tmp_path / "snapshots"
    learner.learn(frame[:15_000]), learner.save(store), learner.learn(frame[15_000:])
    with pytest.raises(Failure, match=r"is saved, but is not served.*onnstream accept"):
        learner.save(store)
    write_config(tmp_path, features=SIMULATED, **SMALL)
    call(tmp_path, "accept")
    (loaded := load(store)).learn(frame[16_000:])
    assert (loaded.metrics["skipped"], loaded.save(store)) == (0, onnstream.Scorer(store).version)


def test_a_prediction_does_not_hide_a_broken_row_from_the_gate(tmp_path):
    frame, learner = simulated(300), new_learner()
    learner.learn(frame)
    table = learner._trial.learner._table
    table.rows.weights[table._directory.changed_rows()[0]] = np.nan
    learner.predict(frame)
    with pytest.raises(Failure, match="not served: its weights are not finite"):
        learner.save(tmp_path)


def test_a_rewind_is_carried_out_and_is_not_undone_by_a_learner_from_before_it(tmp_path):
    frame, learner, store = timed(900), new_learner(TIMED), tmp_path / "snapshots"
    for part in (frame[:300], frame[300:600]):
        learner.learn(part), learner.save(store)
    write_config(tmp_path, features=TIMED, **SMALL)
    times = [pd.Timestamp(frame.time[row] - 0.0005, unit="s", tz="UTC").isoformat() for row in (300, 600)]
    call(tmp_path, "rewind", 1, "--skip", *times)
    with pytest.raises(ConfigError, match="has changed since"):
        learner.save(store)
    (rewound := load(store)).learn(frame[300:])
    rewound.save(store), rewound.save(store)
    assert checkpoints(store)[0] == 600 and rewound.metrics["skipped"] == 300
    assert not (store / "rewind.json").exists()


def test_an_order_to_forget_reaches_a_model_as_it_is_saved(tmp_path):
    frame, learner, store = timed(900), new_learner(TIMED), tmp_path / "snapshots"
    learner.learn(frame), learner.save(store)
    shutil.copytree(store, tmp_path / "before")
    write_config(tmp_path, features=TIMED, **SMALL)
    call(tmp_path, "forget", "ad", "a1")
    shutil.copytree(store / "forget", tmp_path / "before" / "forget")
    rows = [{"ad": "a1"}, {"ad": "never seen"}]
    assert np.ptp(learner.predict(rows)) > 0
    learner.save(tmp_path / "before")
    assert np.ptp(learner.predict(rows)) == np.ptp(onnstream.Scorer(tmp_path / "before").predict(rows)) == 0
