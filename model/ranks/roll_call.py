"""How the ranks of one start find each other, in a store that may hold the keys of earlier starts.

A launcher's count of restarts can't tell the starts apart: a machine that has replaced another counts from 0.
"""

import json
import logging
import time
import uuid

import torch.distributed as dist

from onnstream.model.errors import ConfigError

log = logging.getLogger(__name__)

_CALL = "roll call"
_PAUSE_SECONDS = 0.05
_SECONDS_BETWEEN_LINES = 30


def take_roll(store: dist.Store, rank: int, size: int, device: str) -> dist.Store:
    """Waits for all ranks, and gives a part of the store that is theirs alone. All raise if their devices differ."""
    start, devices = _answer(store, rank, device) if rank else _call(store, size, device)
    if odd := [other for other, kind in enumerate(devices) if kind != devices[0]]:
        raise ConfigError(
            f"rank 0 would learn on {devices[0]}, and rank {odd[0]} on {devices[odd[0]]}. "
            'Give each rank a GPU that this torch supports, or set [learn] device = "cpu" for all'
        )
    return dist.PrefixStore(start, store)


def _call(store: dist.Store, size: int, device: str) -> tuple[str, list[str]]:
    start, logged_at = uuid.uuid4().hex, time.monotonic()
    store.set(_CALL, start)
    while absent := [rank for rank in range(1, size) if not store.check([f"{start}/here/{rank}"])]:
        if time.monotonic() - logged_at > _SECONDS_BETWEEN_LINES:
            logged_at = time.monotonic()
            log.warning("Waiting for these ranks to start: %s", ", ".join(map(str, absent)))
        time.sleep(_PAUSE_SECONDS)
    answers = [store.get(f"{start}/here/{rank}").decode().split() for rank in range(1, size)]
    devices = [device, *(kind for _, kind in answers)]
    for process, _ in answers:
        store.set(f"admitted/{process}", json.dumps([start, devices]))
    return start, devices


def _answer(store: dist.Store, rank: int, device: str) -> tuple[str, list[str]]:
    """The call in the store may be of a rank 0 that is gone, so each is answered until one admits this process."""
    process = uuid.uuid4().hex
    while not store.check([f"admitted/{process}"]):
        if store.check([_CALL]):
            store.set(f"{store.get(_CALL).decode()}/here/{rank}", f"{process} {device}")
        time.sleep(_PAUSE_SECONDS)
    start, devices = json.loads(store.get(f"admitted/{process}"))
    return start, devices
