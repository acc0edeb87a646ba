"""How each model of a store is doing against the one in service, and whether it is fit to take its place."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from onnstream.model.snapshot.definition import outputs_of
from onnstream.model.state import Output
from onnstream.model.validation.ledger import HeadToHead, LedgerPage, compare
from onnstream.stream.status import Hold, Phase, Status, running_until
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.store import Store

_FAR_BEHIND_SECONDS = 300
_CLEARLY_WORSE = 0.005  # as a share of the logloss; enough traffic shows even a difference that is worth nothing


class OutputStanding(Struct, frozen=True):
    verdict: str  # or why there is no result
    calibration: float | None = None  # on the shared traffic where there is any, and otherwise on its own recent events
    result: HeadToHead | None = None  # against the model in service
    unfit_because: str | None = None  # while its learner has it served as null


class ModelStanding(Struct, frozen=True):
    name: str
    serving: bool
    events: int  # learned
    phase: Phase | None  # of its learner; None before it has reported
    reported: float | None  # when, in seconds since 1970
    running_until: float  # when its learner counts as gone, unless it reports again
    holds: tuple[Hold, ...]
    outputs: dict[Output, OutputStanding]  # each that any of the store's models gives
    published_version: int | None = None

    @property
    def is_running(self) -> bool:
        return time.time() <= self.running_until


class _Record(NamedTuple):
    """What a learner has reported of one output."""

    page: LedgerPage
    calibration: float | None
    window_seconds: float | None = None
    unfit_because: str | None = None


def standings(stores: dict[str, Store], serving: str) -> list[ModelStanding]:
    statuses = {name: store.read_status() for name, store in stores.items()}
    records = {name: _records(statuses[name], store.read_ledger() or LedgerPage()) for name, store in stores.items()}
    outputs = sorted({output for each in records.values() for output in each})
    return [
        ModelStanding(
            name,
            name == serving,
            status.events if status else 0,
            status.phase if status else None,
            status.time if status else None,
            running_until(status) if status else 0.0,
            status.holds if status else (),
            {output: _standing(output, records[name].get(output), records[serving].get(output)) for output in outputs},
            status.snapshots.published_version if status else None,
        )
        for name, status in statuses.items()
    ]


def _records(status: Status | None, page: LedgerPage) -> dict[Output, _Record]:
    records: dict[Output, _Record] = {"ctr": _Record(page, status.quality.recent.calibration if status else None)}
    if status and (cvr := status.conversions):
        records["cvr"] = _Record(
            page.cvr or LedgerPage(), cvr.recent.calibration, cvr.window_seconds, cvr.unfit_because
        )
        if status.events and not status.quality.lifetime.events:  # it has no label
            del records["ctr"]
    return records


def _standing(output: Output, own: _Record | None, served: _Record | None) -> OutputStanding:
    if own is None:
        return OutputStanding(f"gives no {output}")
    result = None
    if own is served:
        verdict = "in service"
    elif served is None:
        verdict = f"the model in service gives no {output}"
    elif own.window_seconds != served.window_seconds:
        verdict = "another window than the model in service"
    elif (result := compare(own.page, served.page)) and result.is_of_other_clicks:
        result, verdict = None, f"other {'clicks' if output == 'ctr' else 'conversions'} than the model in service"
    elif result:
        low, high = result.interval
        verdict = "better" if high < 0 else "worse" if low > 0 else "no clear difference"
    else:
        verdict = "too little traffic in common" if output == "ctr" else "too few closed windows in common"
    return OutputStanding(verdict, result.calibration if result else own.calibration, result, own.unfit_because)


def waiting_for_promotion(standings: Sequence[ModelStanding]) -> list[ModelStanding]:
    """The other models, where the one in service has no snapshot and no learner that would write one."""
    if any(each.serving and (each.published_version or each.is_running) for each in standings):
        return []
    return [each for each in standings if not each.serving]


def doubts_about(store: Store, unfit: dict[Output, str], in_service: Store) -> list[str]:
    """Why a model should not be promoted unless someone insists. `unfit` is that of the snapshot that it serves."""
    doubts, status, catalog, rival = [], store.read_status(), store.catalog(), in_service.catalog().served()
    served, newest = catalog.served(), catalog.manifests[max(catalog.manifests)]
    holds = {*(status.holds if status else ()), newest.held_by}
    # These keep bad data from a sound snapshot. The gate may well object to that same data.
    is_shielded = bool(holds & {"breaker", "warning", "doubt"})
    if served and served.held_by in ("gate", "warning") and catalog.pinned is not None:
        doubts.append(f"its pinned snapshot {served.version} was held by {served.held_by}{_because(served)}")
    elif "gate" in holds and not is_shielded:
        doubts.append(f"it is held by gate{_because(newest)}")

    by_learner = is_shielded and catalog.pinned is None  # its served snapshot stands still on purpose
    ours, theirs = (each and each.traffic.event_time for each in (newest if by_learner else served, rival))
    lag = status.source.lag_seconds if status and time.time() <= running_until(status) else None
    behind = theirs - ours if ours and theirs else lag or 0
    if by_learner and lag is not None:
        behind = min(behind, lag)  # a learner that learns nothing writes only its rare checkpoints
    if rival and behind > _FAR_BEHIND_SECONDS:
        doubts.append(f"it is {behind / 60:,.0f} minutes of event time behind the model in service")

    given = outputs_of((served or newest).definition)
    for output in [each for each in outputs_of(rival.definition) if each not in rival.unfit] if rival else ():
        if output not in given:
            doubts.append(f"it gives no {output}, and the model in service does")
        elif output in unfit:
            doubts.append(f"its {output} would be null ({unfit[output]}), and that of the model in service is not")
        elif output == "cvr" and _is_clearly_worse(output, store, in_service):
            doubts.append("its cvr is worse than that of the model in service, as `onnstream models list` shows")
    return doubts


def _is_clearly_worse(output: Output, *stores: Store) -> bool:
    own, served = (_records(each.read_status(), each.read_ledger() or LedgerPage()).get(output) for each in stores)
    result = _standing(output, own, served).result
    return bool(result and result.interval[0] > 0 and result.logloss_difference > _CLEARLY_WORSE * result.other_logloss)


def _because(manifest: Manifest) -> str:
    return f" ({manifest.held_because})" if manifest.held_because else ""
