import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.request import encode_request
from onnstream.model.scorer import ModelScorer
from onnstream.model.serving import kernels
from onnstream.model.serving.rows import addresses_of
from tests.model.events import MIXED, batch_of, learn_all, logloss, records, tiny_learner

ENCODER = Encoder(MIXED, scoring=True)


@pytest.fixture(scope="module", params=[{}, {"preset": "paper"}, {"architecture": "pnn"}], ids=str)
def learner(request):
    learner = tiny_learner(MIXED, table={"served_rows": "float16"}, learning_rate=0.01, **request.param)
    learn_all(learner, batch_of(MIXED, 4000))
    return learner


@pytest.mark.parametrize("width", [1, 7, 8, 31])
def test_every_finite_float16_is_widened_exactly(width):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = np.resize(halves[np.isfinite(halves)], (-(-(1 << 16) // width), width))
    kernels.gather(addresses_of(halves), widened := np.empty(halves.shape, np.float32))
    assert widened.tobytes() == halves.astype(np.float32).tobytes()


@pytest.mark.parametrize(("precision", "bound"), [("float32", 1e-4), ("int8", 5e-4)])
def test_narrow_numbers_hardly_move_the_logloss(learner, precision, bound):
    batch, snapshot = batch_of(MIXED, 5000, seed=1), learner.export("full")
    exact, served = learner.score(batch), ModelScorer(snapshot, precision).score(batch).ctr
    assert snapshot.parts["rows"]["weights"].dtype == np.float16
    assert 0 < np.abs(served - exact).max() < 50 * bound
    assert logloss(batch.labels, served) == pytest.approx(logloss(batch.labels, exact), abs=bound)


@settings(max_examples=15)
@given(st.sets(st.sampled_from(MIXED.fields)), st.sampled_from(["float32", "int8"]))
def test_a_score_is_the_same_alone_or_among_others(learner, varying, precision):
    scorer, (context, *events) = ModelScorer(learner.export("full"), precision), records(20)
    candidates = [{field: event[field] for field in varying} for event in events]
    alone = [scorer.score(encode_request(ENCODER, context | candidate, None)).ctr[0] for candidate in candidates]
    np.testing.assert_allclose(scorer.score(encode_request(ENCODER, context, candidates)).ctr, alone, atol=1e-5)


def test_a_checkpoint_keeps_every_bit_of_its_rows():
    whole, resumed = (tiny_learner(MIXED, table={"served_rows": "float16"}) for _ in range(2))
    learn_all(whole, batch := batch_of(MIXED, 1000))
    resumed.restore(whole.export("checkpoint"))
    np.testing.assert_array_equal(learn_all(resumed, batch), learn_all(whole, batch))


def test_a_weight_past_the_range_of_16_bits_stays_finite():
    learner = tiny_learner(MIXED, table={"served_rows": "float16"})
    learn_all(learner, batch_of(MIXED, 200))
    learner._table.rows.weights[10, 0] = 1e6
    assert learner.export("full").parts["rows"]["weights"].max() == np.finfo(np.float16).max


def test_shares_add_up_to_the_logits_distance_from_the_baseline(learner):
    scorer, batch = ModelScorer(learner.export("full")), batch_of(MIXED, 30, seed=1)
    (baseline, shares), ctr = scorer.shares(batch), scorer.score(batch).ctr.astype(float)
    np.testing.assert_allclose(baseline + shares.sum(axis=1), np.log(ctr / (1 - ctr)), atol=1e-4)
    assert np.square(shares).mean(axis=0).argmax() == MIXED.fields.index("a")
