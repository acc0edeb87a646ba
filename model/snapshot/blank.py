"""A snapshot of the default model that has learned nothing, made without torch."""

from itertools import pairwise

import numpy as np

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.network.layout import Layout
from onnstream.model.settings import ModelSettings, TableSettings
from onnstream.model.snapshot.definition import define
from onnstream.model.state import LEVEL_OFFSET, Arrays, ModelSnapshot
from onnstream.model.table.evidence import FIELD_WIDTH, SERVED_WIDTH
from onnstream.model.table.priors import priors_of


def blank_snapshot(features: FeatureSettings) -> ModelSnapshot:
    """It has no IDs, and all its weights are zero."""
    layout = Layout(features.inputs, ModelSettings())
    fields, sizes = len(layout.fields), (layout.input_size, *layout.settings.hidden, 1)
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("level", LEVEL_OFFSET, "product_share"), (1,))
    for depth, (inputs, units) in enumerate(pairwise(sizes)):
        shapes |= {f"layers.{depth}.weight": (inputs, units), f"layers.{depth}.bias": (units,)}
    dense: Arrays = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    dense |= {"magnitudes": np.zeros((fields, 2)), "average_rows": np.zeros((fields, layout.width), np.float32)}
    dense |= priors_of(np.zeros((fields, FIELD_WIDTH)), rarity=0.0, events=0).arrays()
    shared, no_keys = np.zeros((fields, layout.width), TableSettings().served_rows), np.empty(0, np.uint64)
    rows = {"shared": shared, "keys": no_keys, "removed": no_keys, "weights": shared[:0]}
    rows["evidence"] = np.empty((0, SERVED_WIDTH), np.float32)
    return ModelSnapshot(define(features, layout), {"dense": dense, "rows": rows})
