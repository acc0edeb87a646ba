import pytest

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import ConfigError, Failure
from onnstream.model.network.layout import Layout
from onnstream.model.settings import ModelSettings
from onnstream.model.snapshot.definition import define, read_definition
from onnstream.model.snapshot.stored_settings import settings_to_learn_with
from tests.model.events import PLAIN

STORED = ModelSettings(preset="small", hidden=(8,), embedding_rate=0.02, seed=5)


def definition_of(model=STORED, features=PLAIN):
    return define(features, Layout(features.fields, model))


@pytest.mark.parametrize("configured", [{}, {"preset": "small"}, {"hidden": (8,)}], ids=str)
def test_a_stored_model_keeps_its_settings_where_the_configuration_is_silent(configured):
    _, model = settings_to_learn_with(definition_of(), PLAIN, ModelSettings(**configured))
    assert model.model_dump() == STORED.model_dump()


def test_a_configured_rate_wins_even_where_it_is_the_default():
    default = ModelSettings().embedding_rate
    _, model = settings_to_learn_with(definition_of(), PLAIN, ModelSettings(embedding_rate=default))
    assert model.model_dump() == STORED.model_dump() | {"embedding_rate": default}


def test_another_preset_speaks_for_all_its_keys():
    with pytest.raises(ConfigError, match="embedding_dim is 10, but 4"):
        settings_to_learn_with(definition_of(), PLAIN, ModelSettings(preset="online"))


def test_a_retired_field_takes_its_stored_sizes_with_it():
    stored = ModelSettings(embedding_dim=4, field_dims={"a": 8, "c": 8}, pair_dims=[("a", "c", 4), ("a", "b", 8)])
    without_c = FeatureSettings(label="y", categorical=["a", "b"], numeric=["n"])
    _, model = settings_to_learn_with(definition_of(stored), without_c, ModelSettings())
    assert (model.field_dims, model.pair_dims) == ({"a": 8}, (("a", "b", 8),))


def test_a_later_releases_settings_are_refused_by_name():
    later = definition_of()
    later["model"] |= {"warm_up": 3, "preset": "newer"}
    with pytest.raises(Failure, match=r"cannot read the snapshot's \[model\] .*warm_up. Upgrade"):
        read_definition(later)
