"""Real ranks, with the variables and the lasting store that torchrun gives them. NCCL's waits are simulated."""

import os
import socket
import sys
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import typer

from onnstream.model.kernels import threads
from onnstream.model.ranks.engine import RankEngine
from onnstream.service.cli import main
from onnstream.service.config import LearnSettings
from onnstream.service.training import launching
from tests.model.events import MIXED, records
from tests.support.forks import FORKS
from tests.support.processes import write_config, write_events
from tests.system.test_ranks import ON_THE_CPU

STUCK_SECONDS = 3


@pytest.fixture
def launch(tmp_path):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
    common |= {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}

    def run(program, *arguments, restarts=(0, 0), **variables):
        """Each rank's exit status, and what it printed."""
        ranks = []
        for rank, count in enumerate(restarts):
            own = common | variables | {"RANK": rank, "LOCAL_RANK": rank, "TORCHELASTIC_RESTART_COUNT": count}
            ranks.append(FORKS.Process(target=_run_rank, args=(tmp_path, own, program, *arguments)))
            ranks[-1].start()
        try:
            for process in ranks:
                process.join(300)
            return [(process.exitcode, (tmp_path / f"{rank}.log").read_text()) for rank, process in enumerate(ranks)]
        finally:
            for process in ranks:
                process.kill()

    yield run
    del store


def _run_rank(folder, variables, program, *arguments):
    os.chdir(folder)
    os.environ.update({name: str(value) for name, value in variables.items()})
    with (folder / f"{variables['RANK']}.log").open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    program(*arguments)


def _join_on_twelve_cores():
    launching.available_cpus = threads.available_cpus = lambda: 12
    with suppress(typer.Exit), launching.ranks_for(LearnSettings(device="cpu")):
        pass
    print(threads.default_threads(), "threads", flush=True)


def test_ranks_meet_again_whatever_their_launchers_counts_of_restarts(launch):
    for restarts in [(0, 0), (1, 0), (0, 0)]:  # a machine is replaced, and then both
        assert [status for status, _ in launch(_join_on_twelve_cores, restarts=restarts)] == [0, 0]


@pytest.mark.parametrize(("given", "taken"), [(1, 6), (3, 3)])
def test_ranks_share_the_cores_in_spite_of_torchruns_one_thread(launch, given, taken):
    for _, printed in launch(_join_on_twelve_cores, OMP_NUM_THREADS=given):
        assert printed.endswith(f"{taken} threads\n")


def _train_until_the_third_step_hangs(fault):
    """No collective is complete when its `wait` returns. Once one hangs, so does the next copy from the device."""
    run, all_reduce, steps, hang = RankEngine._run, dist.all_reduce, [], threading.Event().wait

    def count_steps(engine, *arguments):
        steps.append(engine)
        scores = run(engine, *arguments)
        if len(steps) == 2:  # the kernels are compiled by now
            if fault == "device":
                engine._team._stuck_seconds = 1
                time.sleep(2)  # a quiet topic is no hang
            engine._team._stuck_seconds = STUCK_SECONDS
        return scores

    def like_nccl(*arguments, **keywords):
        if len(steps) < 3:
            return SimpleNamespace(wait=all_reduce(*arguments, **keywords).wait, is_completed=lambda: False)
        print("in the third step", flush=True)
        if fault == "host" and dist.get_rank():
            hang()
        torch.Tensor.cpu = lambda _: hang()
        return SimpleNamespace(wait=lambda: True, is_completed=lambda: False)

    def swap_like_nccl(*arguments, async_op=False):
        if async_op and len(steps) == 3:
            return SimpleNamespace(wait=lambda: True, is_completed=lambda: False)
        return swap(*arguments, async_op=async_op)

    swap = dist.all_to_all_single
    RankEngine._run, dist.all_reduce, dist.all_to_all_single = count_steps, like_nccl, swap_like_nccl
    sys.argv = ["onnstream", "train", "log.jsonl"]
    main()


@pytest.mark.parametrize(
    ("fault", "named"), [("host", "rank 1 hangs"), ("device", "a rank's device or its link hangs")]
)
def test_a_hang_is_noticed_though_each_wait_returns_at_once(launch, tmp_path, fault, named):
    write_events(tmp_path / "log.jsonl", records(200))
    write_config(tmp_path, features=MIXED.model_dump(exclude_defaults=True), learn=ON_THE_CPU | {"batch_size": 32})
    for status, printed in launch(_train_until_the_third_step_hangs, fault):
        assert status == 1
        assert "in the third step" in printed
        assert f"error: {named}" in printed
