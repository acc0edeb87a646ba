from dataclasses import replace

import numpy as np
import pytest

from onnstream.model.conversions.learner import Lessons
from onnstream.model.conversions.slots import slots_of
from onnstream.model.conversions.weights import SPANS
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.request import encode_request
from onnstream.model.learner import ModelLearner
from onnstream.model.scorer import ModelScorer
from onnstream.model.serving import rows
from onnstream.model.settings import ConversionModelSettings, ModelSettings, StepSettings, TableSettings
from tests.model.events import MIXED, batch_of, learn_all

ENCODER, EVENTS = Encoder(MIXED, scoring=True), batch_of(MIXED, 3000)


def new_learner(features=MIXED):
    settings = ModelSettings(), TableSettings(memory_mb=8), StepSettings(device="cpu")
    return ModelLearner(features, *settings, ConversionModelSettings(table_mb=1))


def taught(features=MIXED):
    learner, spans = new_learner(features), np.random.default_rng(0).integers(SPANS, size=len(EVENTS))
    learner.conversions.learn(Lessons(slots_of(EVENTS), spans, EVENTS.labels > 0, EVENTS.weights))
    if features.label:
        learn_all(learner, EVENTS)
    return learner


def logits(scorer, batch):
    cvr = scorer.score(batch).cvr.astype(float)
    return np.log(cvr / (1 - cvr))


def test_the_shares_add_up_and_are_shapleys_values():
    snapshot, (one, other) = taught().export("full"), (EVENTS[at : at + 1] for at in (0, 2))
    part = snapshot.parts["cvr"]
    part["weights"] = np.random.default_rng(0).normal(0, 0.3, part["weights"].shape).astype(np.float32)
    scorer, batch = ModelScorer(snapshot), batch_of(MIXED, 200, seed=1)
    baseline, shares = scorer.shares(batch, output="cvr")
    np.testing.assert_allclose(baseline + shares.sum(axis=1), logits(scorer, batch), atol=1e-3)

    part["sample"] = slots_of(other).keys  # so that the average event is one that can be scored
    scorer = ModelScorer(snapshot)
    first, last = (replace(a, keys=np.c_[b.keys[:, :1], a.keys[:, 1:]]) for a, b in ((other, one), (one, other)))
    moves = logits(scorer, first) - logits(scorer, other), logits(scorer, one) - logits(scorer, last)
    assert abs(moves[0] - moves[1]) > 0.01
    assert scorer.shares(one, output="cvr").fields[0, 0] == pytest.approx(np.mean(moves), abs=1e-4)


@pytest.mark.parametrize("label", ["y", None])
def test_unknown_and_missing_values_are_counted_and_marked(label):
    scorer = ModelScorer(taught(MIXED.model_copy(update={"label": label})).export("full"))
    context = {"a": 1, "n": 1, "m": [1, "new", "newer"]}
    batch = encode_request(ENCODER, context, [{"b": "new", "s": 1e9}, {"b": None, "s": 1, "k": [1]}, {}])
    scored = scorer.score(batch)
    assert scored.unknown["cvr"].tolist() == [0, 1, 0, 1, 6, 0]
    assert scored.missing.tolist() == [0, 2, 0, 1, 0, 2]
    assert scorer.unknown_cells(batch, output="cvr").tolist() == [[0, 1, 0, 1, 1, 0], *[[0, 0, 0, 0, 1, 0]] * 2]


@pytest.mark.parametrize("array", ["weights", "common"])
def test_weights_that_are_not_finite_make_cvr_null_and_leave_ctr_alone(array):
    learner = taught()
    checkpoint = learner.export("checkpoint")
    checkpoint.parts["cvr"][array][0, 0] = np.nan
    learner.restore(checkpoint)
    assert learner.is_finite()
    scorer = ModelScorer(learner.export("full")).with_delta(learner.export("delta"))
    scored = scorer.score(EVENTS)
    assert scored.cvr is None and np.isfinite(scored.ctr).all() and "not finite" in scorer.unfit["cvr"]


def test_explaining_from_a_mapped_snapshot_compiles_no_lookup_while_a_caller_waits():
    snapshot = taught().export("full")
    for array in snapshot.parts["cvr"].values():
        array.flags.writeable = False
    ModelScorer(snapshot).shares(EVENTS[:1], output="cvr")
    assert {keys.mutable for *_, keys, _ in rows._fill_in.signatures} == {True}
