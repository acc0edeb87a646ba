"""Sees an order through, and says what has become of it."""

import time
from contextlib import suppress

from onnstream.service.forgetting.orders import StoredModel
from onnstream.stream.store.catalog import Catalog
from onnstream.stream.store.errors import SecondLearner
from onnstream.stream.store.lease import take_lease
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.orders import Rewind
from onnstream.stream.store.store import Store

_LOOK_SECONDS = 0.25


def see_through(store: Store, order: str, keep_days: int, deadline: float) -> None:
    """Carries it out if no other process has the lease, and otherwise waits for that one until the deadline."""
    is_first_try = True
    while not _checkpoint_with(store.catalog(), order):
        # A learner that `accept` has sent back lets go of its lease for a moment, and must find it free.
        if is_first_try or store.order_stamp(Rewind) is None:
            with suppress(SecondLearner):
                _carry_out(store, keep_days, wait=is_first_try)
                return
        if time.monotonic() >= deadline:
            return
        is_first_try = False
        time.sleep(_LOOK_SECONDS)


def _carry_out(store: Store, keep_days: int, *, wait: bool) -> None:
    """Also the orders that come meanwhile, whose commands may not wait so long."""
    with take_lease(store.url, wait=wait) as lease:
        while _has_new_orders(store):
            from onnstream.service.forgetting.rewriting import rewrite_checkpoint  # only now is torch needed

            rewrite_checkpoint(store, keep_days, lease)


def _has_new_orders(store: Store) -> bool:
    newest = next(iter(store.catalog().checkpoints()), None)
    return newest is not None and newest.is_from_before(store.erasures.read().whole)


def _checkpoint_with(catalog: Catalog, order: str) -> Manifest | None:
    return next((each for each in reversed(catalog.checkpoints()) if order in each.forgotten), None)


def outcome(model: StoredModel, order: str) -> list[str]:
    """A line for each thing that there is to say."""
    catalog, option = model.store.catalog(), f" --name {model.name}" * model.is_one_of_several
    checkpoint, served = _checkpoint_with(catalog, order), catalog.served()
    if checkpoint:
        lines = [f"Forgotten from checkpoint {checkpoint.version} on."]
    elif catalog.checkpoints():
        lines = [
            "The order is stored, and not carried out yet. `learn` does that when it next writes its status, and "
            f"`train --save` when it ends. `onnstream snapshots list{option}` shows when it is done."
        ]
    else:
        lines = ["The order is stored. There is no checkpoint yet, and the learner's first will be without the values."]
    if served and order in served.forgotten:
        lines.append(f"Servers take snapshot {served.version} within seconds.")
        if (before := model.catalog.served()) and before.events > served.events:
            lost = before.events - served.events
            lines.append(f"It lacks the last {lost:,} events that a killed learner had not put in a checkpoint.")
    elif catalog.pinned is not None or catalog.pin_damage:
        lines.append(
            "WARNING: a pin keeps the servers on a snapshot that still knows the values. "
            f"Run `onnstream snapshots unpin{option}`, or pin a later one."
        )
    elif served and checkpoint:
        lines.append(f"WARNING: servers stay on snapshot {served.version}, which still knows the values, ")
        lines[-1] += _until(catalog.manifests[max(catalog.manifests)], checkpoint, option)
    if older := sum(order not in manifest.forgotten for manifest in catalog.manifests.values()):
        lines.append(f"{older} older snapshot(s) keep the values until they are pruned: see docs/forgetting.md.")
    return lines


def _until(newest: Manifest, checkpoint: Manifest, option: str) -> str:
    if newest.held_by == "catch_up":
        return "until the learner has caught up with it after its restart."
    cause = newest.held_because or f"the {newest.held_by} is open"
    return (
        f"while the guard holds the model back: {cause}. That ends when the data recovers, or with "
        f"`onnstream accept{option}`. To serve the held model now, run "
        f"`onnstream snapshots pin {checkpoint.version}{option}`."
    )
