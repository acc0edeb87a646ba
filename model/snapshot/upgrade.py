"""Gives a snapshot of an earlier format the parts that it would have today."""

from collections import ChainMap
from dataclasses import replace

from onnstream.model.state import CVR, CVR_LEARNER, Arrays, ModelSnapshot

_PREFIX = "conversion:"


def upgrade(snapshot: ModelSnapshot) -> ModelSnapshot:
    """Format 2 has the conversion model's arrays among the click model's, and no verdict on `cvr`."""
    parts = snapshot.parts
    if "conversions" not in snapshot.definition or CVR in parts:
        return snapshot

    def of_conversions(part: str) -> Arrays:
        return {name.removeprefix(_PREFIX): array for name, array in parts[part].items() if name.startswith(_PREFIX)}

    own = {CVR: of_conversions("dense") | of_conversions("rows")}
    if "learner" in parts:
        own[CVR_LEARNER] = of_conversions("learner")
    has_learned = own[CVR]["common"][1].any()  # the sums of its squared gradients
    return replace(
        snapshot,
        parts=ChainMap(own, parts),  # type: ignore[arg-type]
        unfit={} if has_learned else {"cvr": "it has learned no conversions"},
    )
