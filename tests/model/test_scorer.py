import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.request import encode_request
from onnstream.model.errors import Failure
from onnstream.model.scorer import ModelScorer
from tests.model.events import MIXED, batch_of, learn_all, records, tiny_learner

ENCODER = Encoder(MIXED, scoring=True)


@pytest.fixture(scope="module", params=[{}, {"preset": "paper"}, {"architecture": "pnn"}], ids=str)
def learner(request):
    learner = tiny_learner(MIXED, table={"served_rows": "float32"}, **request.param)
    learn_all(learner, batch_of(MIXED, 2000))
    return learner


@settings(max_examples=20)
@given(st.sets(st.sampled_from(MIXED.fields)), st.integers(1, 20))
def test_candidates_score_as_the_same_rows_sent_alone(learner, varying, count):
    scorer, (context, *events) = ModelScorer(learner.export("full")), records(count + 1)
    candidates = [{field: event[field] for field in varying} for event in events]
    alone = [scorer.score(encode_request(ENCODER, context | candidate, None)).ctr[0] for candidate in candidates]
    np.testing.assert_allclose(scorer.score(encode_request(ENCODER, context, candidates)).ctr, alone, atol=1e-6)


def test_a_large_batch_scores_as_in_the_learner(learner):
    batch, snapshot = batch_of(MIXED, 5000), learner.export("full")
    np.testing.assert_allclose(ModelScorer(snapshot).score(batch).ctr, learner.score(batch), atol=1e-6)
    np.testing.assert_allclose(ModelScorer(snapshot, "bfloat16").score(batch).ctr, learner.score(batch), atol=0.02)


def test_unknown_and_missing_values_are_counted_by_field(learner):
    batch = encode_request(
        ENCODER, {"a": 1, "n": 1, "s": 1, "m": [1, "new"], "k": [1]}, [{"b": "new"}, {"b": None}, {}]
    )
    scored = ModelScorer(learner.export("full")).score(batch)
    assert scored.unknown["ctr"].tolist() == [0, 1, 0, 0, 3, 0]
    assert scored.missing.tolist() == [0, 2, 0, 0, 0, 0]


def test_a_delta_leaves_the_older_scorer_as_it_was():
    learner, batch = tiny_learner(MIXED), batch_of(MIXED, 500)
    learn_all(learner, batch)
    older = ModelScorer(learner.export("full"))
    before = older.score(batch).ctr
    learn_all(learner, batch)
    assert (older.with_delta(learner.export("delta")).score(batch).ctr != before).all()
    np.testing.assert_array_equal(older.score(batch).ctr, before)


def test_rows_of_another_shape_are_refused(learner):
    snapshot = learner.export("full")
    snapshot.parts["rows"]["weights"] = snapshot.parts["rows"]["weights"][:-1]
    with pytest.raises(Failure, match="do not fit"):
        ModelScorer(snapshot)
