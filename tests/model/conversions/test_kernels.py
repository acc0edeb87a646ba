import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numba import njit
from numpy.linalg import inv

from onnstream.model.batch import SharedBags
from onnstream.model.conversions import kernels
from onnstream.model.conversions.learner import Lessons
from onnstream.model.conversions.slots import BAG_SLOTS, Slots, slots_of
from onnstream.model.conversions.weights import LINEAR, MEMORY, SPANS, SPEED, WIDTH, first_common
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.learner import ModelLearner
from onnstream.model.scorer import ModelScorer
from onnstream.model.settings import ConversionModelSettings, ModelSettings, StepSettings, TableSettings
from tests.model.events import MIXED, batch_of

slopes_of = njit(lambda *arguments: kernels._slopes(*arguments))


def plain_chances(logit, log_speed, log_hazards):
    """Of converting in each span, for a click that has not before."""
    by_end = -(-(log_speed + log_hazards).exp().cumsum(0)).expm1()
    by_end = logit.sigmoid() * by_end / by_end[-1]
    earlier = torch.cat([torch.zeros(1), by_end[:-1]])
    return (by_end - earlier) / (1 - earlier)


@given(
    st.floats(-6, 3),
    st.floats(-2, 0),
    st.lists(st.floats(-6, 0), min_size=SPANS, max_size=SPANS),
    st.integers(0, SPANS - 1),
)
def test_the_slopes_are_those_of_the_spans_chance(logit, log_speed, log_hazards, span):
    inputs = torch.tensor([log_speed, logit, *log_hazards], dtype=float, requires_grad=True)
    chance = plain_chances(inputs[1], inputs[0], inputs[2:])[span]
    chance.log().backward()
    expected, slopes = inputs.grad.numpy(), np.empty(1 + SPANS)
    expected[np.arange(2 + SPANS) != 1] *= (shrink := 5 / max(abs(expected[0]), 5))
    found = slopes_of(inputs[1].sigmoid().item(), log_speed, np.array(log_hazards), span, slopes)
    assert [*found, *slopes] == pytest.approx([chance.item(), expected[0], shrink, *expected[1:]], rel=1e-5, abs=1e-8)


class PlainFilter:
    """The kernel's update with whole matrices, for plain fields, equal weights and no step in the rates."""

    def __init__(self, common, ids, fields):
        self.common, self.covariance, self.field_squares = common[0].copy(), common[1:].copy(), np.zeros(fields)
        self.weights, self.information, self.level_then = np.zeros((ids, 2)), np.zeros((ids, 2, 2)), np.zeros((ids, 2))
        self.lessons, self.evidence = np.zeros((2, ids))  # ID 0 is the level

    def learn(self, ids, span, converted):
        inputs = torch.tensor([*self.weights[ids].sum(axis=0), *self.common], requires_grad=True)
        chance = plain_chances(inputs[0] + inputs[2], inputs[1], inputs[3:])[span]
        chance.log().backward()
        slopes, common_slopes = np.split(inputs.grad.numpy(), [2])
        odds, shares = chance.item() / (1 - chance.item()), self.evidence[ids] / (self.evidence[0] + 1)

        self.lessons[ids] += 1
        squares = self.weights[ids] ** 2 @ [1, kernels._SPEED_SCALE]
        self.field_squares += (squares - self.field_squares) / kernels._FIELD_LESSONS
        priors = kernels._SHARED_PRIOR / len(ids) + np.minimum(squares + self.field_squares, kernels._MOST_SHOWN)
        priors *= self.lessons[ids] / (self.lessons[ids] + kernels._YOUNG_LESSONS)
        covariances = inv(self.information[ids] + inv(priors[:, None, None] * np.diag([1, kernels._SPEED_SCALE])))
        moved = (self.weights[0] - self.level_then[ids])[:, :, None]
        self.weights[ids] -= kernels._GIVEN_BACK * (covariances @ self.information[ids] @ moved)[:, :, 0]
        self.level_then[ids] = self.weights[0]

        variance = common_slopes @ self.covariance @ common_slopes
        variance += covariances @ slopes @ slopes @ (1 - kernels._GIVEN_BACK * shares)
        step = (1 if converted else -odds) / (1 + variance * (0.5 + odds))
        self.common += step * self.covariance @ common_slopes
        self.weights[ids] += step * covariances @ slopes
        self.weights[0] += step * inv(self.information[0] + np.eye(2)) @ slopes
        if converted:
            self.information[ids] *= 1 - (1 - shares[:, None, None]) / MEMORY
            self.information[[0, *ids]] += kernels._TRUST * (1 + odds) * np.outer(slopes, slopes)
            self.evidence[[0, *ids]] += 1
            added = kernels._COMMON_TRUST * (1 + odds) * np.outer(common_slopes, common_slopes)
            self.covariance = inv(inv(self.covariance) + added)
            drift = np.r_[kernels._BIAS_DRIFT, np.full(SPANS, kernels._HAZARD_DRIFT)]
            self.covariance += np.diag(drift * (self.covariance.diagonal() < kernels._MOST_DRIFT))
        return chance.item()


def test_the_update_is_the_plain_filters():
    random, common = np.random.default_rng(0), first_common()
    ids, spans = (random.integers([1, 3, 13], [3, 13, 14], (600, 3))).astype(np.int32), random.integers(7, size=600)
    converted, plain = random.random(600) < 0.01 * spans * ids[:, 0], PlainFilter(common, 14, 3)
    table = np.zeros((14, WIDTH), np.float32)  # factors of zero stay so
    rest = np.zeros(WIDTH), np.zeros(3), np.zeros(2)
    chances = kernels.learn(
        ids.astype(np.uint64), 3, ids, spans, converted, np.ones(600, np.float32), table, common, *rest
    )
    np.testing.assert_allclose(chances, list(map(plain.learn, ids, spans, converted)), rtol=1e-4)
    np.testing.assert_allclose(table[1:, [LINEAR, SPEED]], plain.weights[1:], atol=1e-5)
    np.testing.assert_allclose(common, np.vstack([plain.common, plain.covariance]), atol=1e-4)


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
    return ModelLearner(MIXED, *settings, ConversionModelSettings(table_mb=table_mb))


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
    scorer, first = ModelScorer(learner.export("full")), teach(learner, 0)
    for seed in range(1, 14):
        batch = teach(learner, seed)
        scorer = scorer.with_delta(delta := learner.export("delta"))
    assert len(delta.parts["cvr"]["removed"]) and scorer.outputs == ("ctr", "cvr")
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


def test_a_forecast_splits_the_score_as_lessons_expect_and_counts_each_keys_conversions():
    model, batch = new_learner().conversions, batch_of(MIXED, 1000, 0)
    slots, random = slots_of(batch), np.random.default_rng(0)
    spans, converted = random.integers(SPANS, size=1000), random.random(1000) < 0.1
    model.learn(Lessons(slots, spans, converted, batch.weights))
    slots.keys[:500, 0] = np.arange(1, 501)
    before, forecast = model.export("checkpoint"), model.forecast(slots)
    np.testing.assert_equal(model.export("checkpoint"), before)
    np.testing.assert_array_equal(forecast.cvr, model.score(slots))
    np.testing.assert_allclose(forecast.by_span.sum(axis=1), forecast.cvr, rtol=1e-6)

    taught = slots_of(batch).keys[converted]
    counts = [[np.count_nonzero(taught == key) if key else np.inf for key in keys] for keys in slots.keys[490:510]]
    assert forecast.evidence[490:510].tolist() == counts and {0, np.inf} < set(np.ravel(counts))

    for click, span in enumerate(range(SPANS), 500):
        one = Slots(slots.keys[[click]], slots.plain)
        by_span = model.forecast(one).by_span[0]
        (chance,) = model.learn(Lessons(one, np.array([span]), converted[:1], batch.weights[:1]))
        assert chance == pytest.approx(by_span[span] / (1 - by_span[:span].sum()), rel=1e-5)
