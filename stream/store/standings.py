"""How each model of a store is doing against the one in service, and whether it is fit to take its place."""

import time

from msgspec import Struct

from model.validation.ledger import HeadToHead, LedgerPage, compare
from stream.status import Hold, Phase, Status
from stream.store.manifest import Manifest
from stream.store.store import Store

_FAR_BEHIND_SECONDS = 300


class ModelStanding(Struct, frozen=True):
    name: str
    serving: bool
    events: int  # learned
    phase: Phase | None  # of its learner; None before it has reported
    reported: float | None  # when, in seconds since 1970
    is_running: bool
    holds: tuple[Hold, ...]
    calibration: float | None  # on the shared traffic where there is any, and otherwise on its own recent events
    against_serving: HeadToHead | None  # None for the model in service, and where the two share too little

    @property
    def verdict(self) -> str:
        if self.serving:
            return "in service"
        if self.against_serving is None:
            return "too little traffic in common"
        low, high = self.against_serving.interval
        return "better" if high < 0 else "worse" if low > 0 else "no clear difference"


def standings(stores: dict[str, Store], serving: str) -> list[ModelStanding]:
    pages = {name: store.read_ledger() or LedgerPage() for name, store in stores.items()} if len(stores) > 1 else {}
    return [
        _standing(
            name,
            store.read_status(),
            name == serving,
            compare(pages[name], pages[serving]) if name != serving else None,
        )
        for name, store in stores.items()
    ]


def _standing(name: str, status: Status | None, is_serving: bool, result: HeadToHead | None) -> ModelStanding:
    if status is None:
        return ModelStanding(name, is_serving, 0, None, None, False, (), None, result)
    calibration = result.calibration if result else status.quality.recent.calibration
    state = status.phase, status.time, is_running(status)
    return ModelStanding(name, is_serving, status.events, *state, status.holds, calibration, result)


def is_running(status: Status) -> bool:
    return status.phase == "learning" and time.time() - status.time <= 2 * status.every_seconds + 10


def doubts_about(store: Store, in_service: Store) -> list[str]:
    """Why a model should not be promoted unless someone insists."""
    doubts, status, catalog = [], store.read_status(), store.catalog()
    served, newest = catalog.served(), catalog.manifests[max(catalog.manifests)]
    holds = {*(status.holds if status else ()), newest.held_by}
    # These keep bad data from a sound snapshot. The gate may well object to that same data.
    is_shielded = bool(holds & {"breaker", "warning", "doubt"})
    if served and served.held_by in ("gate", "warning") and catalog.pinned is not None:
        doubts.append(f"its pinned snapshot {served.version} was held by {served.held_by}{_because(served)}")
    elif "gate" in holds and not is_shielded:
        doubts.append(f"it is held by gate{_because(newest)}")

    by_learner = is_shielded and catalog.pinned is None  # its served snapshot stands still on purpose
    ours, theirs = (
        each and each.traffic.event_time for each in (newest if by_learner else served, in_service.catalog().served())
    )
    lag = status.source.lag_seconds if status and is_running(status) else None
    behind = theirs - ours if ours and theirs else lag or 0
    if by_learner and lag is not None:
        behind = min(behind, lag)  # a learner that learns nothing writes only its rare checkpoints
    if behind > _FAR_BEHIND_SECONDS:
        doubts.append(f"it is {behind / 60:,.0f} minutes of event time behind the model in service")
    return doubts


def _because(manifest: Manifest) -> str:
    return f" ({manifest.held_because})" if manifest.held_because else ""
