import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numba import njit

from model.batch import SharedBags
from model.conversions import kernels
from model.conversions.learner import SPANS, Lessons
from model.conversions.slots import BAG_SLOTS, slots_of
from model.encoding.encoder import Encoder
from model.learner import Learner
from model.scorer import Scorer
from model.settings import ConversionModelSettings, ModelSettings, StepSettings, TableSettings
from tests.model.events import MIXED, batch_of

HAZARDS = st.floats(1e-3, 8)
slopes = njit(lambda *arguments: kernels._slopes(*arguments))


@given(st.floats(-6, 3), st.just(0.0) | HAZARDS, HAZARDS, st.just(0.0) | HAZARDS, st.booleans())
def test_the_slopes_are_those_of_the_spans_likelihood(logit, before, within, later, converted):
    inputs = torch.tensor([logit, before, before + within, before + within + later], dtype=float, requires_grad=True)
    p, (earlier, by_end) = inputs[0].sigmoid(), (-inputs[1:3]).expm1() / (-inputs[3]).expm1()
    chance = p * (by_end - earlier) / (1 - p * earlier)
    (-(chance if converted else 1 - chance).log()).backward()
    found = slopes(p.item(), *inputs[1:].tolist(), converted)
    assert found == pytest.approx([chance.item(), *inputs.grad.tolist()], rel=1e-5, abs=1e-8)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=30, unique=True))
def test_a_list_is_stood_for_by_its_smallest_keys_whether_or_not_it_is_shared(members):
    batch = Encoder(MIXED).encode_records([{"y": 1, "m": members, "k": [1]}]).batch
    slots = slots_of(batch)
    own = slots.keys[0, slots.plain : slots.plain + BAG_SLOTS]
    assert own[own != 0].tolist() == sorted(batch.bag_keys[:-1].tolist())[:BAG_SLOTS]
    shared = SharedBags(batch.bag_keys, batch.bag_sizes.copy(), np.array([0]))
    batch.bag_sizes[:] = 0
    assert slots_of(batch, shared).keys.tolist() == slots.keys.tolist()


def new_learner(table_mb=1):
    settings = ModelSettings(), TableSettings(memory_mb=8), StepSettings(device="cpu")
    return Learner(MIXED, *settings, ConversionModelSettings(table_mb=table_mb))


def teach(learner, seed):
    """Each event has an ID that never comes again, so that the table fills."""
    batch, random = batch_of(MIXED, 1000, seed), np.random.default_rng(seed)
    batch.keys[:, 1] = random.integers(2**64, size=1000, dtype=np.uint64)
    learner.conversions.learn(
        Lessons(slots_of(batch), random.integers(SPANS, size=1000), batch.labels > 0, batch.weights)
    )
    return batch


def test_servers_follow_it_through_deltas_and_evictions():
    learner = new_learner()
    scorer, first = Scorer(learner.export("full")), teach(learner, 0)
    for seed in range(1, 14):
        batch = teach(learner, seed)
        scorer = scorer.with_delta(delta := learner.export("delta"))
    assert len(delta.parts["rows"]["conversion:removed"]) and scorer.outputs == ("ctr", "cvr")
    for events in (first, batch):
        np.testing.assert_array_equal(scorer.score(events).cvr, learner.conversions.score(slots_of(events)))
    assert scorer.score(batch).cvr.std() > 0.01


def test_it_resumes_exactly_and_into_a_smaller_table():
    whole, resumed, smaller = new_learner(2), new_learner(2), new_learner(1)
    for seed in range(12):
        batch = teach(whole, seed)
    for learner in (resumed, smaller):
        learner.restore(whole.export("checkpoint"))
    np.testing.assert_array_equal(*(each.conversions.score(slots_of(batch)) for each in (smaller, whole)))
    for seed in range(12, 24):
        teach(whole, seed), teach(resumed, seed)
    np.testing.assert_equal(whole.export("checkpoint").parts, resumed.export("checkpoint").parts)
