from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnstream.model.errors import Failure
from onnstream.model.scorer import ModelScorer
from onnstream.model.serving.clicks import PIECE_EVENTS
from onnstream.model.serving.layers import BlasLayers, TiledLayers
from onnstream.model.serving.passes import LayerInputs
from tests.model.events import MIXED, batch_of, learn_all, tiny_learner


@settings(max_examples=60)
@given(
    sizes=st.lists(st.integers(1, 70), min_size=2, max_size=4),
    rows=st.lists(st.integers(1, 70), min_size=1, max_size=4),
    seed=st.integers(0, 1000),
)
def test_tiles_give_what_blas_does_and_a_row_the_same_bits_among_any_others(sizes, rows, seed):
    random, inputs = np.random.default_rng(seed), sizes[0]

    def floats(*shape):
        return random.standard_normal(shape, np.float32)

    layers = [(floats(size, units) / size**0.5, floats(units)) for size, units in pairwise([*sizes, 1])]
    bounds, counts = pairwise(accumulate(rows, initial=0)), random.integers(inputs + 1, size=len(rows))
    passes = np.array([[*own, counts[each], each] for each, own in enumerate(bounds)])
    places = np.array([random.permutation(inputs) for _ in rows])
    together = LayerInputs(floats(len(rows), inputs), passes, places, floats(sum(rows), counts.max()))
    tiled = TiledLayers(layers)
    logits = tiled.logits(together)
    np.testing.assert_allclose(logits, BlasLayers(layers).logits(together), atol=2e-5)
    for each, (_, end, count, _) in enumerate(passes):
        last = np.array([[0, 1, count, each]]), places, together.others[end - 1 : end]
        assert tiled.logits(LayerInputs(together.contexts[each : each + 1], *last)) == logits[end - 1]


@pytest.fixture(scope="module")
def learner():
    learn_all(learner := tiny_learner(MIXED), batch_of(MIXED, 300))
    return learner


def test_a_pass_has_the_same_bits_wherever_the_pieces_end(learner):
    cuts = [0, 1, 700, PIECE_EVENTS + 1, PIECE_EVENTS + 1, 2 * PIECE_EVENTS + 9, 2 * PIECE_EVENTS + 30]
    scorer, batch = ModelScorer(learner.export("full")), batch_of(MIXED, cuts[-1])
    alone = [scorer.score(batch[start:end], spread=True) for start, end in pairwise(cuts)]
    together = scorer.score(batch, None, cuts, spread=True)
    np.testing.assert_array_equal(together.ctr, np.concatenate([each.ctr for each in alone]))
    np.testing.assert_array_equal(together.variances["ctr"], np.vstack([each.variances["ctr"] for each in alone]))
    np.testing.assert_array_equal(together.unknown["ctr"], sum(each.unknown["ctr"] for each in alone))


@pytest.mark.parametrize("name", ["layers.0.weight", "layers.1.weight", "layers.1.bias"])
def test_layers_of_another_shape_never_reach_the_kernel(learner, name):
    snapshot = learner.export("full")
    snapshot.parts["dense"][name] = snapshot.parts["dense"][name][1:]
    with pytest.raises(Failure, match="layers do not fit"):
        ModelScorer(snapshot)
