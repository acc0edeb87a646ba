"""Starts or joins the ranks of one model: those of `torchrun`, or `[learn] devices` of them on this machine."""

import logging
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING

import typer

from onnstream.model.errors import ConfigError, Failure
from onnstream.model.kernels.threads import available_cpus, default_threads
from onnstream.service.config import LearnSettings
from onnstream.service.logs import log_to_stderr
from onnstream.stream.spawning import restore_environment, spawning

if TYPE_CHECKING:
    import torch.distributed as dist

    from onnstream.model.ranks.team import Team

_STARTED = "started"


@contextmanager
def ranks_for(settings: LearnSettings) -> Iterator["Team | None"]:
    """None for one rank. Only rank 0 runs the block: the others follow it, and then end their process."""
    launched = int(os.environ["WORLD_SIZE"]) if {"WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys() else None
    if launched and settings.devices not in (1, launched):
        raise ConfigError(
            f"[learn] devices = {settings.devices}, but torchrun has started {launched} ranks. Leave the key out"
        )
    if (launched or settings.devices) == 1:
        yield None
        return
    from onnstream.model.ranks.engine import dismiss

    with _launched(settings) if launched else _started_here(settings) as team:
        if team.rank:
            _follow(team)
            raise typer.Exit
        try:
            yield team
        except Failure:
            dismiss(team)
            team.close()
            raise
        dismiss(team)
        team.close()


@contextmanager
def _launched(settings: LearnSettings) -> Iterator["Team"]:
    import torch.distributed as dist

    store, rank, size = next(dist.rendezvous("env://"))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_size > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's own choice, where it finds none
        del os.environ["OMP_NUM_THREADS"]
    try:
        team = _join(store, rank, size, int(os.environ["LOCAL_RANK"]), local_size, settings)
    except dist.DistError as error:
        raise Failure(
            f"rank {rank} has lost the launcher at {os.environ['MASTER_ADDR']} ({str(error).splitlines()[0]}). "
            "Start them all again"
        ) from None
    yield team


@contextmanager
def _started_here(settings: LearnSettings) -> Iterator["Team"]:
    """This process is rank 0, so that its input, its output and its exit status are the command's."""
    import torch.distributed as dist
    from torch.multiprocessing.spawn import start_processes

    _takes_gpus(settings, settings.devices)  # for its refusals, before any process is started
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # loopback: ranks trust all who connect
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    with spawning():
        others = start_processes(_run_follower, (port, settings), settings.devices - 1, join=False)

    def end_others() -> None:
        for process in others.processes:
            process.kill()

    try:
        _wait_for_start(store, others.processes)
        team = _join(store, 0, settings.devices, 0, settings.devices, settings)
        team.before_exit = end_others
        yield team
    finally:
        end_others()


def _wait_for_start(store: "dist.Store", processes: list[BaseProcess]) -> None:
    while store.add(_STARTED, 0) < len(processes):
        for rank, process in enumerate(processes, 1):
            if not process.is_alive():
                raise Failure(f"rank {rank} ended as it started, with status {process.exitcode}")
        time.sleep(0.05)


def _run_follower(index: int, port: int, settings: LearnSettings) -> None:
    import torch.distributed as dist

    restore_environment()
    log_to_stderr()
    store = dist.TCPStore("127.0.0.1", port)
    store.add(_STARTED, 1)
    with suppress(ConfigError):  # rank 0 reports it
        _follow(_join(store, index + 1, settings.devices, index + 1, settings.devices, settings))


def _follow(team: "Team") -> None:
    from onnstream.model.ranks.engine import follow

    for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 needs them all for its last checkpoint
        signal.signal(number, signal.SIG_IGN)
    logging.getLogger("onnstream.model").setLevel(logging.WARNING)
    follow(team)
    team.close()


def _join(
    store: "dist.Store", rank: int, size: int, local_rank: int, local_size: int, settings: LearnSettings
) -> "Team":
    import torch

    from onnstream.model.ranks.roll_call import take_roll
    from onnstream.model.ranks.team import Team
    from onnstream.model.step.devices import choose_device

    device = torch.device("cpu")
    if _takes_gpus(settings, local_size):
        torch.cuda.set_device(local_rank)
        device = choose_device(settings.model_copy(update={"device": "auto"}))  # the roll call refuses an odd card
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, min(default_threads(), available_cpus() // local_size))))
    return Team(take_roll(store, rank, size, device.type), rank, size, device, settings.rank_timeout_seconds)


def _takes_gpus(settings: LearnSettings, ranks: int) -> bool:
    """Goes by the machine's first."""
    import torch

    from onnstream.model.step.devices import choose_device

    if choose_device(settings).type == "cpu":
        return False
    if (cards := torch.cuda.device_count()) < ranks:
        raise ConfigError(
            f'{ranks} ranks need a GPU each, and this machine has {cards}. Run fewer, or set [learn] device = "cpu"'
        )
    return True
