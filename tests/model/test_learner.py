from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import ConfigError
from onnstream.model.scorer import ModelScorer
from tests.model.events import EXACT_ROWS, MIXED, PLAIN, batch_of, learn_all, logloss, tiny_learner

MODELS = [
    {},
    {"preset": "small"},
    {"preset": "small", "architecture": "linear"},
    {"preset": "paper"},
    {"dropout": 0.3},
    {"architecture": "deepfm"},
    {"architecture": "linear"},
]
each_model = pytest.mark.parametrize("model", MODELS, ids=str)


def assert_same_state(left, right):
    left, right = left.export("checkpoint").parts, right.export("checkpoint").parts
    np.testing.assert_equal(left, right)


@each_model
def test_it_learns_something(model):
    batch = batch_of(MIXED, 8000)
    ctr, labels = learn_all(tiny_learner(MIXED, **model), batch, 32)[-2000:], batch.labels[-2000:]
    assert logloss(labels, ctr) < logloss(labels, labels.mean()) - 0.02


def test_batch_normalisation_serves_what_it_learned_after_a_few_steps():
    learner, batch = tiny_learner(MIXED, preset="paper"), batch_of(MIXED, 2000)
    learn_all(learner, batch)
    assert learner.score(batch).std() > 0.003  # a tenth of this, were the running variance to start at 1


@each_model
def test_each_event_is_scored_as_a_server_would_before_it_is_learned(model):
    learner = tiny_learner(MIXED, EXACT_ROWS, **model)
    scorer = ModelScorer(learner.export("full"))
    for seed in range(12):
        batch = batch_of(MIXED, 100, seed)
        np.testing.assert_allclose(learner.learn(batch).ctr, scorer.score(batch).ctr, atol=1e-6)
        scorer = scorer.with_delta(learner.export("delta"))
    assert scorer.ids == learner.table_stats().ids


@each_model
def test_scoring_changes_nothing_and_ignores_the_rows_beside(model):
    scored, untouched, batch = tiny_learner(MIXED, **model), tiny_learner(MIXED, **model), batch_of(MIXED, 600)
    for learner in (scored, untouched):
        learn_all(learner, batch[:500])
    alone = [scored.score(batch[n : n + 1])[0] for n in range(500, 600)]
    np.testing.assert_allclose(scored.score(batch[500:]), alone, atol=1e-6)
    assert_same_state(scored, untouched)


@each_model
def test_resumed_learner_matches_uninterrupted_one(model):
    whole, resumed, batch = tiny_learner(MIXED, **model), tiny_learner(MIXED, **model), batch_of(MIXED, 1280)
    learn_all(whole, batch[:640])
    learn_all(resumed, batch[1000:])
    resumed.restore(whole.export("checkpoint"))
    np.testing.assert_array_equal(learn_all(resumed, batch[640:]), learn_all(whole, batch[640:]))
    assert_same_state(resumed, whole)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 90), min_size=1, max_size=6), st.sampled_from(MODELS))
def test_the_fused_path_learns_as_the_reference_does(sizes, model):
    fused, plain = tiny_learner(MIXED, **model), tiny_learner(MIXED, step={"kernels": "reference"}, **model)
    for seed, size in enumerate(sizes):
        batch = batch_of(MIXED, size, seed)
        np.testing.assert_allclose(fused.learn(batch).ctr, plain.learn(batch).ctr, atol=2e-3)


def test_two_threads_that_share_a_wide_models_step_learn_the_same_every_time():
    first, second = (tiny_learner(step={"threads": 2}, preset="small", hidden=(128, 64)) for _ in range(2))
    batch = batch_of(PLAIN, 3000)
    np.testing.assert_array_equal(learn_all(first, batch, 1000), learn_all(second, batch, 1000))
    tiny_learner(step={"threads": 1})


def test_bfloat16_learns_as_float32_does():
    batch = batch_of(PLAIN, 4000)
    exact, rounded = (
        learn_all(tiny_learner(step={"precision": p}, preset="small", hidden=(8, 6), learning_rate=0.01), batch)
        for p in ("float32", "bfloat16")
    )
    assert 0 < np.abs(exact - rounded).max() < 0.01


def test_the_written_out_pass_has_autograds_gradients():
    """Adam's moments hold the gradients, of the rows too."""
    direct, plain = (
        tiny_learner(step={"kernels": kernels}, optimizer="adam", learning_rate=0.05)
        for kernels in ("fused", "reference")
    )
    batch = batch_of(PLAIN, 768)
    learn_all(plain, batch[:512], 256)
    direct.restore(plain.export("checkpoint"))
    for learner in (direct, plain):
        learner.learn(batch[512:])
    found, expected = (learner.export("checkpoint").parts["learner"] for learner in (direct, plain))
    assert np.abs(expected["mean:layers.0.weight"]).max() > 1e-3
    for name, moments in expected.items():
        np.testing.assert_allclose(found[name], moments, rtol=1e-3, atol=1e-6, err_msg=name)


@each_model
def test_batches_of_one_event_and_with_no_clicks_are_learned(model):
    learner, batch = tiny_learner(**model), batch_of(PLAIN, 100)
    learn_all(learner, replace(batch, labels=np.zeros(100, np.float32)), size=1)
    assert learner.is_finite()
    assert learner.score(batch).mean() < 0.4


def test_extreme_values_leave_the_weights_finite():
    events = [
        {"y": n % 2, "n": number, "s": scale} for n, number in enumerate((1e308, -5, 0, 0.001)) for scale in (1e30, 0)
    ]
    learner, batch = tiny_learner(MIXED), Encoder(MIXED).encode_records(events * 50).batch
    ctr = learn_all(learner, batch, 8)
    assert learner.is_finite()
    assert ((ctr > 0) & (ctr < 1)).all()


@each_model
@pytest.mark.parametrize("column", ["weights", "labels"])
def test_a_non_finite_step_never_reaches_the_weights(model, column):
    learner, batch = tiny_learner(table={"admit_after": 1}, **model), batch_of(PLAIN, 50)
    learn_all(learner, batch)
    before = learner.score(batch)
    learner.learn(replace(batch, **{column: getattr(batch, column) * np.float32("nan")}))
    np.testing.assert_array_equal(learner.score(batch), before)
    assert learner.skipped_steps == 1


@pytest.mark.parametrize("unit", [1e-6, 1, 1e9])
def test_a_scaled_field_is_learned_in_any_unit(unit):
    random = np.random.default_rng(0)
    values = random.normal(size=4000)
    labels = random.random(4000) < 1 / (1 + np.exp(-2 * values))
    features = FeatureSettings(label="y", scaled=["s"])
    batch = (
        Encoder(features)
        .encode_records([{"y": bool(y), "s": float(s * unit)} for y, s in zip(labels, values, strict=True)])
        .batch
    )
    assert logloss(labels[-1000:], learn_all(tiny_learner(features), batch)[-1000:]) < 0.5


def test_weights_restore_the_scale_of_sampled_traffic():
    batch = batch_of(PLAIN, 20_000)
    kept = batch[(batch.labels == 1) | (np.arange(len(batch)) % 5 == 0)]
    learner = tiny_learner()
    learn_all(learner, replace(kept, weights=np.where(kept.labels == 1, 1, 5).astype(np.float32)))
    assert learner.score(batch).mean() == pytest.approx(batch.labels.mean(), rel=0.15)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_with_no_gpu_is_a_clear_error():
    with pytest.raises(ConfigError, match="finds no GPU"):
        tiny_learner(step={"device": "cuda"})
    assert tiny_learner(step={"device": "auto"}).device_name == "cpu"


def test_an_upset_makes_both_paths_forget_alike():
    """The labels are turned over once the model has gained enough over a constant."""
    fused, plain = (tiny_learner(step={"kernels": kernels}, preset="stream") for kernels in ("fused", "reference"))
    batch = batch_of(PLAIN, 15_000)
    learn_all(fused, batch, 250)
    calm = fused.export("checkpoint")
    plain.restore(calm)
    upset = replace(batch, labels=1 - batch.labels)[:2000]
    np.testing.assert_allclose(learn_all(fused, upset, 250), learn_all(plain, upset, 250), atol=2e-3)
    before, after = (each.parts["learner"] for each in (calm, fused.export("checkpoint")))
    assert before["upsets"][1] == 500 > after["upsets"][1]
    np.testing.assert_allclose(after["upsets"], plain.export("checkpoint").parts["learner"]["upsets"], atol=1)


def test_a_stream_with_no_signal_upsets_nothing():
    learner, batch = tiny_learner(preset="stream"), batch_of(PLAIN, 20_000)
    learn_all(learner, replace(batch, labels=np.random.default_rng(0).permutation(batch.labels)), 250)
    assert learner.export("checkpoint").parts["learner"]["upsets"][1] == 0


def test_batches_grow_by_counts_and_settings_alone():
    def sizes(**options):
        learner, found = tiny_learner(**options), []
        for learner.events in (0, 51_200, 102_400, 500_000, 3_300_000, 10**9):
            found.append(learner.next_batch_size())
        return found

    assert sizes(preset="stream") == [32, 128, 256, 256, 256, 256]
    assert sizes(preset="stream", step={"max_batch_size": 8192}) == [32, 128, 256, 1024, 8192, 8192]
    assert sizes(preset="online") == [64, 128, 256, 256, 256, 256]
