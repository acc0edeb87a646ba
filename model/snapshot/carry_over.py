"""Fits a checkpoint to a configuration that has gained or lost fields.

An added field's shared row starts at zero. Its copy and all its products are then zero, so no score moves until it
learns.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.network.layout import Layout, Span
from onnstream.model.network.network import seeded_network
from onnstream.model.snapshot.definition import read_definition
from onnstream.model.snapshot.stored_settings import require_fit, require_same
from onnstream.model.state import Arrays, ModelSnapshot
from onnstream.model.table.evidence import FIELD_WIDTH
from onnstream.model.table.rows import EMBEDDING_STD


def carry_over(checkpoint: ModelSnapshot, features: FeatureSettings, layout: Layout) -> dict[str, Arrays]:
    old_features, old = read_definition(checkpoint.definition)
    require_fit(old_features, old, features, layout)
    parts = {name: dict(arrays) for name, arrays in checkpoint.parts.items()}
    for name in ("weights", "shared"):
        parts["rows"][name] = parts["learner"].pop(f"exact_{name}", parts["rows"][name])
    if (old.fields, old.adapts) == (layout.fields, layout.adapts):
        return parts
    parts["learner"].setdefault("upsets", np.zeros(2, np.float32))  # it may only now begin to adapt
    _carry_rows(parts["rows"], parts["learner"], old, layout)
    _carry_dense(parts["dense"], parts["learner"], old, layout)
    return parts


def _matches(old: Sequence[Hashable], new: Sequence[Hashable]) -> tuple[list[int], list[int]]:
    """The places in `old` and in `new` of the names that both have."""
    place_in_old = {name: place for place, name in enumerate(old)}
    kept = [place for place, name in enumerate(new) if name in place_in_old]
    return [place_in_old[new[place]] for place in kept], kept


def _numbered(spans: list[Span], per_name: int = 1) -> list[Hashable]:
    return [(span, number) for span in spans for number in range(span.size // per_name)]


def _row_names(layout: Layout, field: str, per_name: int = 1) -> list[Hashable]:
    names = _numbered(layout.slices[field], per_name)
    unused = [object() for _ in range(layout.vectors * layout.vector_size // per_name - len(names))]
    return [*names, *unused, *["linear"] * layout.has_linear]


def _state_names(layout: Layout, field: str) -> list[Hashable]:
    if layout.settings.optimizer == "adam":
        return [(moment, name) for moment in range(2) for name in _row_names(layout, field)]
    return [*_row_names(layout, field, layout.vector_size), *["trace"] * layout.adapts]


def _carry_rows(rows: Arrays, learner: Arrays, old: Layout, new: Layout) -> None:
    """The learner's arrays start with the shared rows, so here the weights do too."""
    old_shared, shared = len(old.fields), len(new.fields)
    old_numbers, numbers = _matches(old.fields, new.fields)
    renumbered = np.full(old_shared, -1, np.int32)
    renumbered[old_numbers] = numbers
    kept = np.flatnonzero(renumbered[rows["fields"]] >= 0)
    fields = renumbered[rows["fields"][kept]]

    weights = np.zeros((shared + len(kept), new.width), np.float32)
    optimizer = np.zeros((len(weights), new.optimizer_width), np.float32)
    last_seen = np.zeros(len(weights), np.int64)
    evidence = np.zeros((len(weights), learner["evidence"].shape[1]), np.float32)
    random = np.random.default_rng(new.settings.seed)
    for old_number, number in zip(old_numbers, numbers, strict=True):
        field, own = new.fields[number], np.flatnonzero(fields == number)
        sources, targets = np.r_[old_number, old_shared + kept[own]], np.r_[number, shared + own]
        known = np.concatenate([rows["shared"][[old_number]], rows["weights"][kept[own]]])
        old_places, places = _matches(_row_names(old, field), _row_names(new, field))
        added = np.setdiff1d(np.arange(new.width), places)
        weights[np.ix_(targets, places)] = known[:, old_places]
        weights[np.ix_(targets, added)] = random.normal(0, EMBEDDING_STD, (len(targets), len(added)))
        old_places, places = _matches(_state_names(old, field), _state_names(new, field))
        optimizer[np.ix_(targets, places)] = learner["optimizer"][np.ix_(sources, old_places)]
        last_seen[targets], evidence[targets] = learner["last_seen"][sources], learner["evidence"][sources]
    rows |= {"shared": weights[:shared], "weights": weights[shared:], "keys": rows["keys"][kept], "fields": fields}
    of_fields = np.zeros((shared, FIELD_WIDTH), np.float32)
    of_fields[numbers] = learner["field_evidence"][old_numbers]
    learner |= {"optimizer": optimizer, "evidence": evidence, "field_evidence": of_fields, "last_seen": last_seen}


def _first_axis_names(tensor: str, layout: Layout) -> Sequence[Hashable] | None:
    if tensor == "layers.0.weight" or (tensor.startswith("layers.0.batch_norm.") and "batches" not in tensor):
        return _numbered(layout.inputs)
    if tensor.startswith("operations.pairwise."):
        return layout.pairs
    return layout.fields if tensor in ("operations.factors", "magnitudes") else None


def _carry_dense(dense: Arrays, learner: Arrays, old: Layout, new: Layout) -> None:
    fresh = {name: tensor.numpy() for name, tensor in seeded_network(new).state_dict().items()}
    for name, tensor in (fresh | {"magnitudes": np.zeros((len(new.fields), 2))}).items():
        old_names, names = _first_axis_names(name, old), _first_axis_names(name, new)
        if old_names is None or names is None:
            continue
        require_same(f"[model] the shape of {name}", dense[name].shape[1:], tensor.shape[1:])
        old_places, places = _matches(old_names, names)
        for arrays, key in ((dense, name), (learner, f"mean:{name}"), (learner, f"square:{name}")):
            if key in arrays:
                carried = tensor if arrays is dense else np.zeros_like(tensor)
                carried[places] = arrays[key][old_places]
                arrays[key] = carried
