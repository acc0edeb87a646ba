import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from onnstream.model.batch import Batch
from onnstream.model.settings import StepSettings
from onnstream.model.step.runners import Scores
from onnstream.stream.loop import _Stopwatch
from onnstream.stream.settings import GuardSettings, MonitorSettings, SamplingSettings
from tests.support.logs import LOGS
from tests.support.streams import new_loop, real, run_loop, simulated, weights_of

STEP = StepSettings(device="cpu", batch_size=128)


def test_each_event_is_scored_before_it_is_learned():
    events, scores = simulated(1280), []
    run_loop(new_loop(step=STEP, guard=GuardSettings(breaker=False), hook=lambda _, ctr: scores.append(ctr)), events)
    twin = new_loop(step=STEP).trainer.learner
    for index, ctr in enumerate(scores):
        batch = events[index * 128 : (index + 1) * 128]
        np.testing.assert_allclose(ctr, twin.score(batch), atol=1e-6)
        twin.learn(batch)
    assert len(scores) == 10


def test_shuffled_labels_give_an_auc_of_a_half():
    events = simulated(30_000)
    shuffled = replace(events, labels=np.random.default_rng(0).permutation(events.labels))
    assert run_loop(new_loop(step=STEP), shuffled).status().quality.lifetime.auc == pytest.approx(0.5, abs=0.02)
    assert run_loop(new_loop(step=STEP), events).status().quality.lifetime.auc > 0.6


def test_scores_that_come_some_steps_late_from_another_thread_are_recorded_in_order():
    late, prompt = (new_loop(step=STEP.model_copy(update={"threads": threads})) for threads in (2, 1))
    events, prompt.trainer.learner.steps_in_flight = simulated(5000), 0
    assert late.trainer.learner.steps_in_flight > 1
    assert run_loop(late, events).status().quality == run_loop(prompt, events).status().quality
    assert weights_of(late) == weights_of(prompt)


def test_a_wait_for_a_step_counts_as_learning_in_any_stage(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([0.0, 1.0, 8.0, 10.0]).__next__)
    stopwatch = _Stopwatch()
    stopwatch.start("snapshot")
    _ = Scores(torch.empty(0), lambda: None).ctr
    stopwatch.start("read")
    monkeypatch.undo()
    assert stopwatch.seconds == pytest.approx({"read": 0, "learn": 7, "validate": 0, "snapshot": 3})


@pytest.mark.parametrize("keep", [1.0, 0.3])
def test_resumed_learner_matches_uninterrupted_one(tmp_path, keep):
    def fresh():
        sampling, monitor = SamplingSettings(keep_negatives=keep), MonitorSettings(fields=["site"])
        return new_loop(sampling=sampling, monitor=monitor)

    events = simulated(4000, carried=("site",))
    whole = run_loop(fresh(), events)
    for stop_at in (700, 2900, None):
        resumed = run_loop(fresh(), events, tmp_path, stop_at)
    assert weights_of(resumed) == weights_of(whole)
    assert resumed.status().quality == whole.status().quality
    assert resumed.status().events == 4000


def test_sampling_trains_on_a_share_of_non_clicks_and_scores_every_event():
    events = simulated(20_000)
    loop = run_loop(new_loop(step=STEP, sampling=SamplingSettings(keep_negatives=0.1)), events)
    clicks, lifetime = events.labels.sum(), loop.status().quality.lifetime
    assert (lifetime.events, lifetime.weight, lifetime.clicks) == (20_000, 20_000, clicks)
    assert loop.trainer.learner.events == pytest.approx(clicks + (20_000 - clicks) / 10, rel=0.03)


def thinned(events, share):
    return events[(events.labels > 0) | (np.random.default_rng(1).random(len(events)) < share)]


def calibration(loop, events):
    return loop.trainer.learner.score(events).mean() / events.labels.mean()


@pytest.mark.parametrize("where", ["learner", "upstream", "weights"])
def test_predictions_on_criteo_are_on_the_scale_of_the_unsampled_traffic(where):
    events, held_out = real("criteo")[:80_000], real("criteo")[80_000:100_000]
    sampling = SamplingSettings(keep_negatives=0.1) if where == "learner" else SamplingSettings()
    if where != "learner":
        events = thinned(events, 0.1)
    if where == "upstream":
        sampling = SamplingSettings(upstream_negatives=0.1)
    if where == "weights":
        events = replace(events, weights=np.where(events.labels > 0, 1, 10).astype(np.float32))
    loop = run_loop(new_loop(LOGS["criteo"].features, sampling=sampling), events)
    assert 0.9 < calibration(loop, held_out) < 1.1
    assert loop.status().quality.lifetime.observed_ctr == pytest.approx(0.25, abs=0.02)
    assert loop.status().totals.skipped_events == 0


def test_a_change_of_the_upstream_rate_between_two_starts_moves_no_scale(tmp_path):
    events = simulated(100_000)
    stream = Batch.concat([events[:20_480], thinned(events[20_480:90_000], 0.1)])
    run_loop(new_loop(step=STEP), stream, tmp_path, stop_at=20_480)
    loop = run_loop(new_loop(step=STEP, sampling=SamplingSettings(upstream_negatives=0.1)), stream, tmp_path)
    assert 0.85 < calibration(loop, events[90_000:]) < 1.15
    assert loop.status().quality.lifetime.observed_ctr == pytest.approx(events[:90_000].labels.mean(), rel=0.05)
    assert loop.status().totals.skipped_events == 0
