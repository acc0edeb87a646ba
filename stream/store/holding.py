"""Chooses the snapshot that servers go back to when the learner finds a fault in what it has learned."""

from onnstream.stream.store.catalog import Catalog
from onnstream.stream.store.manifest import Manifest

_GROWN_CLICKS = 100
# The guard dates a fault some clicks early. That is no reason to go back much further, as from the end of one day's
# file to that of the day before.
_EARLY_CLICKS, _FAR_CLICKS = 19, 50


def is_grown(manifest: Manifest, events: int) -> bool:
    """Whether it can stand in for a model that has learned so many. One from a learner's first seconds cannot."""
    return 2 * manifest.events >= events or _clicks_in(manifest.events, manifest) >= _GROWN_CLICKS


def version_to_hold(catalog: Catalog, fault_from: int, spare: int | None) -> int | None:
    """The newest from before so many events were learned or, failing that, the one with the least of the fault.

    `spare` is one that was never published, and was taken at the first sign of a fault.
    """
    followed = catalog.followed()
    before = next((manifest for manifest in followed if manifest.events <= fault_from), None)
    after = next((manifest for manifest in reversed(followed) if manifest.events > fault_from), None)
    if before and is_grown(before, fault_from):
        is_far = _clicks_in(fault_from - before.events, before) >= _FAR_CLICKS
        is_as_good = after and is_far and _clicks_in(after.events - fault_from, before) <= _EARLY_CLICKS
        return after.version if after and is_as_good else before.version
    if after:
        return after.version
    return spare if spare in catalog.manifests else before.version if before else None


def _clicks_in(events: int, manifest: Manifest) -> float:
    """Or non-clicks, where those are the rarer."""
    rate = manifest.traffic.observed_ctr or 0.0
    return events * min(rate, 1 - rate)
