"""These need a GPU, and none of the web or Kafka packages."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from onnstream.model.history.kernels import Timing
from onnstream.model.scorer import ModelScorer
from onnstream.model.table.rows import COPY_BYTES, read_rows
from tests.model.events import EXACT_ROWS, MIXED, PLAIN, batch_of, learn_all, logloss, tiny_learner
from tests.model.step.twins import CASES, WIDE, assert_matches_reference
from tests.support.fatigue import FEATURES, encoded, tiring_events

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CUDA = {"device": "cuda"}


@pytest.mark.parametrize("case", [*CASES.values(), WIDE], ids=[*CASES, "wide"])
def test_triton_kernels_match_the_reference_on_a_gpu(case):
    from onnstream.model.step.backends.cuda import CudaBackend

    device = torch.device("cuda")
    assert_matches_reference(lambda layout: CudaBackend(layout, device), *case, device)


def test_auto_takes_the_gpu():
    assert tiny_learner(step={"device": "auto"}).device_name.startswith("cuda")


@pytest.mark.parametrize("features", [PLAIN, MIXED], ids=["plain", "mixed"])
def test_replayed_graphs_learn_as_a_cpu_does_with_batches_of_any_size(features):
    on_gpu, on_cpu = tiny_learner(features, step=CUDA | {"batch_size": 50}), tiny_learner(features)
    batches = [batch_of(features, size, seed) for seed, size in enumerate([50, 50, 50, 7, 50, 5, 1, 6, 100, 40, 8, 50])]
    pending = [on_gpu.learn(batch) for batch in batches]
    for batch, scores in zip(batches, pending, strict=True):
        np.testing.assert_allclose(scores.ctr, on_cpu.learn(batch).ctr, atol=1e-3)


@pytest.mark.parametrize("preset", ["stream", "small"])
def test_a_step_never_waits_for_the_device(preset):
    learner, batch = tiny_learner(step=CUDA, preset=preset), batch_of(PLAIN, 640)
    learn_all(learner, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        scores = learner.learn(batch[:64])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert scores.ctr.shape == (64,)


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"preset": "small"},
        {"preset": "paper"},
        {"architecture": "deepfm"},
        {"operations": ("inner", "outer"), "dropout": 0.1},
    ],
    ids=str,
)
def test_a_snapshot_from_a_gpu_serves_on_a_cpu(model):
    learner, batch = tiny_learner(MIXED, EXACT_ROWS, CUDA, **model), batch_of(MIXED, 6000)
    learn_all(learner, batch[:1000])
    scorer = ModelScorer(learner.export("full"))
    learn_all(learner, batch[1000:])
    served = scorer.with_delta(learner.export("delta")).score(batch).ctr
    np.testing.assert_allclose(served, learner.score(batch), atol=1e-5)
    assert served.std() > 0.01  # or any constant would pass


def test_a_resumed_gpu_learner_matches_an_uninterrupted_one():
    whole, resumed = (tiny_learner(step=CUDA | {"precision": "auto"}) for _ in range(2))
    batch = batch_of(PLAIN, 4096)
    learn_all(whole, batch[:2048])
    resumed.restore(whole.export("checkpoint"))
    ctr = learn_all(whole, batch[2048:])
    np.testing.assert_array_equal(learn_all(resumed, batch[2048:]), ctr)
    labels = batch.labels[2048:]
    assert logloss(labels, ctr) < logloss(labels, labels.mean()) - 0.03


def test_history_is_learned_as_on_a_cpu_and_served_from_one():
    """Its lists give each step another number of terms, which a replayed graph must take."""
    on_gpu, on_cpu = tiny_learner(FEATURES, EXACT_ROWS, CUDA), tiny_learner(FEATURES, EXACT_ROWS)
    events = encoded(tiring_events(1280, 1280, users=40)[0])
    for start in range(0, len(events), 64):
        batch, scores = events[start : start + 64], []
        for learner in (on_gpu, on_cpu):
            timing = Timing(batch.times[-1], 0.0)
            inputs = learner.history.read_in_turn(batch, timing, 10.0)
            learner.history.count(batch, timing, 0)
            scores.append(learner.learn(replace(batch, history_keys=inputs)).ctr)
        np.testing.assert_allclose(*scores, atol=1e-3)
    served = ModelScorer(on_gpu.export("full")).score(events).ctr
    np.testing.assert_allclose(served, on_gpu.score(events), atol=1e-5)
    assert served.std() > 0.01


def test_an_export_pins_one_small_buffer():
    table = torch.rand(5 * COPY_BYTES // 400, 100, device="cuda")
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    copy = read_rows(table, np.arange(len(table)))
    np.testing.assert_array_equal(copy, table.cpu().numpy())
    assert not torch.from_numpy(copy).is_pinned()
    assert torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) - before <= COPY_BYTES


@pytest.mark.parametrize("pieces", [0, 0.5, 1, 2, 3.5])
def test_rows_leave_the_device_as_the_hosts_16_bits(pieces):
    count = int(pieces * (COPY_BYTES // 2 // 200))
    table, picked = (torch.randn(count + 9, 100) * 5).exp(), np.random.default_rng(0).permutation(count + 9)[:count]
    np.testing.assert_array_equal(read_rows(table.cuda(), picked, "float16"), read_rows(table, picked, "float16"))
