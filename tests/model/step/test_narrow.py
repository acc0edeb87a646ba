"""The one kernel of a narrow model, and the thread that runs it."""

import gc
import threading

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.step.narrow import step
from tests.model.events import MIXED, batch_of, learn_all, tiny_learner
from tests.support.processes import wait_for


def events_with(plain_fields, count, seed):
    """With a scaled field and a list too. IDs have long tails, so some are new in each batch."""
    names, random = [f"f{number}" for number in range(plain_fields)], np.random.default_rng(seed)
    features = FeatureSettings(label="y", categorical=names, scaled=["s"], multi_valued=["m"])
    records = [
        dict(zip(names, random.zipf(1.6, plain_fields).tolist(), strict=True))
        | {"y": int(random.random() < 0.3), "s": random.normal(), "m": random.zipf(1.5, random.integers(4)).tolist()}
        for _ in range(count)
    ]
    return features, Encoder(features).encode_records(records).batch


def assert_one_step_matches_the_reference(plain_fields, size, **model):
    features, batch = events_with(plain_fields, 300 + size, seed=size)
    narrow, plain = (tiny_learner(features, step={"kernels": each}, **model) for each in ("fused", "reference"))
    learn_all(narrow, batch[:300], 30)
    plain.restore(narrow.export("checkpoint"))
    np.testing.assert_allclose(narrow.score(batch), plain.score(batch), atol=1e-6)
    np.testing.assert_allclose(narrow.learn(batch[300:]).ctr, plain.learn(batch[300:]).ctr, atol=1e-6)
    found, expected = (each.export("checkpoint").parts["learner"] for each in (narrow, plain))
    assert np.abs(expected["mean:layers.0.weight"]).max() > 0
    for name, numbers in expected.items():
        np.testing.assert_allclose(
            found[name], numbers, rtol=1e-3, atol=1e-4 * np.abs(numbers).max(initial=0), err_msg=name
        )


@settings(max_examples=12)
@given(st.integers(0, 20), st.integers(1, 200), st.lists(st.integers(8, 48), min_size=1, max_size=3))
@example(6, 64, [64, 32])  # the fewest fields whose products go by eights
@example(37, 129, [64, 32])
@example(3, 65, [131, 9])
@pytest.mark.slow
def test_a_step_of_any_shape_matches_the_reference(plain_fields, size, hidden):
    assert_one_step_matches_the_reference(plain_fields, size, hidden=hidden)


@pytest.mark.parametrize(
    "model",
    [{"embedding_dim": 10}, {"optimizer": "adam"}, {"linear_term": False}, {"inherit_embeddings": True}],
    ids=str,
)
def test_a_step_with_other_settings_matches_the_reference(model):
    assert_one_step_matches_the_reference(9, 100, **model)


def step_threads():
    return [thread for thread in threading.enumerate() if thread.name == "step"]


@settings(max_examples=10)
@given(st.lists(st.sampled_from([1, 7, 32, 256, 300, None]), min_size=1, max_size=40))
@example([32] * 60 + [None] + [300] * 20)  # more steps than lanes, whose scores are read only at the end
def test_any_number_of_threads_gives_the_same_bits(sizes):
    """None stands for a scoring pass."""
    batch, outcomes = batch_of(MIXED, 400), []
    for threads in (2, 8, 1):
        learner, scores, passes = tiny_learner(MIXED, step={"threads": threads}), [], []
        for start, size in enumerate(sizes):
            if size:
                scores.append(learner.learn(batch[start : start + size]))
            else:
                passes.append(learner.score(batch))
        outcomes.append((learner.export("checkpoint").parts, [each.ctr for each in scores], passes))
    np.testing.assert_equal(outcomes[:2], outcomes[1:])


@pytest.mark.parametrize(("threads", "beside"), [(1, 0), (2, 1), (8, 1)])
def test_the_steps_thread_runs_only_until_the_model_is_read(threads, beside):
    learner, before = tiny_learner(MIXED, step={"threads": threads}), step_threads()
    learn_all(learner, batch_of(MIXED, 200))
    own = [thread for thread in step_threads() if thread not in before]
    assert len(own) == beside
    assert learner.is_finite()
    assert not any(thread.is_alive() for thread in own)


def test_a_learner_that_is_dropped_still_gives_its_scores_and_leaves_no_thread():
    batch, learner, before = batch_of(MIXED, 100), tiny_learner(MIXED, step={"threads": 2}), step_threads()
    scores = [learner.learn(batch) for _ in range(5)]
    [own] = [thread for thread in step_threads() if thread not in before]
    del learner
    gc.collect()
    wait_for(lambda: not own.is_alive())
    on_one = tiny_learner(MIXED, step={"threads": 1})
    np.testing.assert_equal([each.ctr for each in scores], [on_one.learn(batch).ctr for _ in range(5)])


def test_an_error_on_the_steps_thread_reaches_whoever_waits(monkeypatch):
    def fail(*_):
        raise MemoryError

    batch, learner = batch_of(MIXED, 100), tiny_learner(MIXED, step={"threads": 2})
    learner.learn(batch)
    monkeypatch.setattr(step, "_take_steps", fail)
    scores = learner.learn(batch)
    with pytest.raises(MemoryError):
        _ = scores.ctr
    with pytest.raises(MemoryError):
        learner.export("checkpoint")
