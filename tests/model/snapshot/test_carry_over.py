import numpy as np
import pytest

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import ConfigError
from onnstream.model.scorer import ModelScorer
from tests.model.events import EXACT_ROWS, PLAIN, batch_of, learn_all, logloss, tiny_learner

WITHOUT_A = FeatureSettings(label="y", categorical=["c", "b"], numeric=["n"])
MODELS = [
    {},
    {"preset": "paper"},
    {"operations": ("inner", "outer")},
    {"operations": ("subnetwork",)},
    *({"architecture": name} for name in ("linear", "fm", "ffm", "dnn", "pnn", "deepfm", "ipnn", "opnn")),
]


def trained(features, **model):
    learner = tiny_learner(features, **model)
    learn_all(learner, batch_of(features, 2000))
    return learner


@pytest.mark.parametrize("model", MODELS, ids=str)
@pytest.mark.slow
def test_an_added_field_moves_no_score_until_it_learns(model):
    old, new, batch = (
        trained(WITHOUT_A, **model),
        tiny_learner(PLAIN, EXACT_ROWS, **model),
        batch_of(PLAIN, 6000, seed=1),
    )
    new.restore(old.export("checkpoint"))
    before = old.score(batch_of(WITHOUT_A, 6000, seed=1))
    np.testing.assert_allclose(new.score(batch), before, atol=1e-6)
    np.testing.assert_allclose(ModelScorer(new.export("full")).score(batch).ctr, before, atol=1e-6)
    assert (new.events, new.table_stats().ids) == (old.events, old.table_stats().ids)
    learn_all(new, batch, 32)
    assert logloss(batch.labels, new.score(batch)) < logloss(batch.labels, before) - 0.02


def test_a_retired_field_frees_its_rows_and_the_rest_is_kept():
    without_c = FeatureSettings(label="y", categorical=["a", "b"], numeric=["n"])
    old, new = trained(PLAIN), tiny_learner(without_c)
    new.restore(old.export("checkpoint"))
    assert new.table_stats().ids == trained(without_c).table_stats().ids < old.table_stats().ids
    assert np.corrcoef(new.score(batch_of(without_c, 500)), old.score(batch_of(PLAIN, 500)))[0, 1] > 0.9


@pytest.mark.parametrize(
    ("features", "model", "named"),
    [
        (PLAIN, {"embedding_dim": 5}, "embedding_dim is 5, but 4"),
        (PLAIN, {"hidden": (8,)}, r"hidden is \[8\], but \[64, 32\]"),
        (PLAIN, {"field_dims": {"a": 8}}, 'embedding of "a"'),
        (FeatureSettings(label="y", categorical=["a", "n"]), {}, 'kind of "n"'),
        (FeatureSettings(label="y", numeric=["n"], edges={"n": [1]}), {}, 'edges of "n"'),
        (FeatureSettings(label="y", categorical=["z"]), {}, "list of fields"),
    ],
)
def test_a_change_that_cannot_be_carried_over_is_named(features, model, named):
    with pytest.raises(ConfigError, match=named):
        tiny_learner(features, **model).restore(tiny_learner().export("checkpoint"))
