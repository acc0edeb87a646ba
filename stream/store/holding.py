"""Chooses the snapshot that servers go back to when the learner finds a fault in what it has learned."""

from stream.store.catalog import Catalog
from stream.store.manifest import Manifest

_GROWN_CLICKS = 100


def is_grown(manifest: Manifest, events: int) -> bool:
    """Whether it can stand in for a model that has learned so many. One from a learner's first seconds cannot."""
    rate = manifest.traffic.observed_ctr or 0.0
    return 2 * manifest.events >= events or manifest.events * min(rate, 1 - rate) >= _GROWN_CLICKS


def version_to_hold(catalog: Catalog, fault_from: int, spare: int | None) -> int | None:
    """The newest from before so many events were learned or, failing that, the one with the least of the fault.

    `spare` is one that was never published, and was taken at the first sign of a fault.
    """
    followed = catalog.followed()
    before = next((manifest for manifest in followed if manifest.events <= fault_from), None)
    if before and is_grown(before, fault_from):
        return before.version
    later = [manifest.version for manifest in followed if manifest.events > fault_from]
    if later:
        return min(later)
    return spare if spare in catalog.manifests else before.version if before else None
