import pytest

from onnstream.stream.store.catalog import Catalog
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.pruning import versions_to_keep

DAY = 86_400


def kept_after(snapshots, keep_days=1):
    """Prunes after each (time, kind, held), as the writer does, and yields what is left."""
    manifests = {}
    for version, (created, kind, held) in enumerate(snapshots, 1):
        manifests[version] = Manifest(
            version=version,
            kind=kind,
            parent=version - 1 if kind == "delta" else None,
            created=created,
            events=version,
            held_by="gate" if held else None,
            held_because=None,
            folder="",
            files={},
            state=None,
            definition={},
        )
        kept = versions_to_keep(Catalog(manifests, {}, None), keep_days)
        manifests = {version: manifest for version, manifest in manifests.items() if version in kept}
        yield Catalog(manifests, {}, None)


def steady(seconds):
    return ((time, "delta" if time % 300 else "checkpoint", False) for time in range(0, seconds, 50))


@pytest.mark.parametrize("keep_days", [1, 3])
def test_one_can_always_go_back_the_stated_days_on_a_bounded_disk(keep_days):
    for catalog in kept_after(steady(6 * DAY), keep_days):
        now = catalog.served().created
        ages = [now - checkpoint.created for checkpoint in catalog.checkpoints()]
        assert len(ages) <= 12 + keep_days
        assert len(catalog.manifests) - len(ages) <= 15
        assert max(ages) >= min(now, keep_days * DAY)
        assert now < DAY or any(3600 <= age <= 2 * 3600 for age in ages)


def test_the_served_chain_and_a_fallback_outlast_a_long_hold():
    published = [(0, "full", False), (1, "full", False), (2, "full", False), (3, "delta", False)]
    *_, catalog = kept_after([*published, *((time, "full", True) for time in range(4, 40))])
    assert [manifest.version for manifest in catalog.published()] == [4, 3, 2]
