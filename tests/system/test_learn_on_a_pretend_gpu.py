"""`learn` on the pretend GPU, against a CPU, and with faults planted in it. Triton's interpreter wants tiny sizes."""

import json
import shutil
from collections import Counter
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch

from onnstream.model.ranks.team import Team
from onnstream.model.step.step import Step
from onnstream.model.table import rows
from tests.support.fatigue import tiring_events
from tests.support.forks import forked, run_forked
from tests.support.pretend_gpu import COUNTS, pretend_gpu
from tests.support.processes import free_port
from tests.support.twin_learners import LEARN, Topics, Twin

# A CPU learns the first events, so that the layers matter and `cvr` is served. The last batch leaves a rank nothing.
BATCH, HEAD_START = 8, 2000
EVENTS = tiring_events(HEAD_START + 7 * BATCH + 1, 1000, click_rate=0.5, users=200, ads=4)[0]
EXACT = {"batch_size": BATCH, "precision": "float32"}


def learn(twin, plant=None, ranks=1, status=0):
    """What the ranks printed. They are started as torchrun would, on a card each."""
    meeting = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    meeting |= {"LOCAL_WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
    start = partial(forked, twin.folder, *LEARN, within=partial(pretend_gpu, plant), **meeting)
    (twin.folder / "learn.log").unlink(missing_ok=True)
    with ExitStack() as stack:
        processes = [stack.enter_context(start(RANK=rank, LOCAL_RANK=rank)) for rank in map(str, range(ranks))]
        assert [process.wait(300) for process in processes] == [status] * ranks, processes[0].log.read_text()
    return processes[0].log.read_text()


def counts_in(log):
    return sum((Counter(json.loads(rest.partition("\n")[0])) for rest in log.split(COUNTS)[1:]), Counter())


def copy_in_small_pieces():
    """So that a few rows leave the card as a large table's do."""
    rows.COPY_BYTES = min(rows.COPY_BYTES, 1 << 12)


def assert_checkpoints_agree(twin, on_cpu, tolerance, floor=1e-29, norm_of_moments=np.inf):
    """The tolerance is a share of each array's norm. A CPU keeps Adam's moments off zero, under the floor."""
    found, expected = twin.checkpoint(), on_cpu.checkpoint()
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        if array.dtype.kind == "f":
            norm = norm_of_moments if "/mean:" in name or "/square:" in name else np.inf
            gap, size = (np.linalg.norm(np.append(each, 0.0), norm) for each in (found[name] - array, array))
            assert gap <= tolerance * size + floor, name
        else:
            np.testing.assert_array_equal(found[name], array, err_msg=name)


@pytest.fixture(scope="module")
def cpu_run(kafka_broker, tmp_path_factory):
    """The topics, a copy of the CPU's folder after its head start, and its twin at the end."""
    topics = Topics(kafka_broker.address)
    twin = Twin(tmp_path_factory.mktemp("cpu"), topics, **EXACT, device="cpu")
    topics.send(EVENTS[:HEAD_START])
    run_forked(twin.folder, *LEARN)
    start = shutil.copytree(twin.folder, tmp_path_factory.mktemp("start") / "folder")
    topics.send(EVENTS[HEAD_START:])
    run_forked(twin.folder, *LEARN)
    return topics, start, twin


@pytest.mark.parametrize(
    ("ranks", "precision", "tolerance", "work"),
    [
        (1, "float32", 1e-4, ["replays"]),
        (1, "auto", 5e-2, ["replays"]),
        (2, "float32", 1e-4, ["collectives on cuda:0", "collectives on cuda:1"]),
    ],
    ids=["float32", "bfloat16", "two ranks"],
)
def test_a_gpu_learns_what_a_cpu_does_and_a_cpu_serves_it(cpu_run, tmp_path, ranks, precision, tolerance, work):
    topics, start, on_cpu = cpu_run
    twin = Twin(shutil.copytree(start, tmp_path / "gpu"), topics, batch_size=BATCH, precision=precision)
    log = learn(twin, copy_in_small_pieces, ranks)
    assert f"learning on cuda (Pretend) in {precision.replace('auto', 'bfloat16')}" in log
    assert all(counts_in(log)[kind] >= 3 for kind in work), counts_in(log)

    status, expected = twin.status, on_cpu.status
    assert (status.events, status.skipped_steps) == (len(EVENTS), 0)
    assert status.history == expected.history and status.history.rows
    assert status.totals.conversions == expected.totals.conversions
    assert status.totals.scored.loss == pytest.approx(expected.totals.scored.loss, abs=3e-3)

    served = twin.served(EVENTS[-200:])
    for output, values in on_cpu.served(EVENTS[-200:]).items():
        assert values.std() > 0, output
        np.testing.assert_allclose(served[output], values, rtol=1e-3, err_msg=output)
    # In bfloat16 a unit may fall on the other side of its ReLU, which moves a few of Adam's moments far.
    assert_checkpoints_agree(twin, on_cpu, tolerance, norm_of_moments=np.inf if precision == "float32" else 2)


@pytest.fixture(scope="module")
def one_batch(kafka_broker):
    topics = Topics(kafka_broker.address)
    topics.send(EVENTS[:BATCH])
    return topics


def test_with_no_fault_a_new_model_starts_as_on_a_cpu(one_batch, tmp_path):
    twin, on_cpu = (Twin(tmp_path / device, one_batch, **EXACT, device=device) for device in ("cuda", "cpu"))
    learn(twin)
    run_forked(on_cpu.folder, *LEARN)
    assert_checkpoints_agree(twin, on_cpu, 1e-4, floor=1e-5)  # after one step, some arrays hold only rounding


def leave_a_tensor_of_the_step_on_the_host():
    learn = Step.learn
    Step.learn = lambda step, plan: learn(step, plan._replace(labels=plan.labels.cpu()))


def read_a_number_within_the_step():
    learn = Step.learn
    Step.learn = lambda step, plan: learn(step, plan) if plan.weights.sum().item() else None


def give_triton_a_tensor_of_the_host():
    learn = Step.learn
    Step.learn = lambda step, plan: learn(step, plan._replace(term_row=plan.term_row.cpu()))


def give_nccl_a_tensor_of_the_host():
    add_up = Team.start_adding_up
    Team.start_adding_up = lambda team, numbers: add_up(team, numbers.cpu())


@pytest.mark.parametrize(
    ("plant", "ranks", "error"),
    [
        (leave_a_tensor_of_the_step_on_the_host, 1, "Expected all tensors to be on the same device"),
        (read_a_number_within_the_step, 1, "operation not permitted when stream is capturing"),
        (give_triton_a_tensor_of_the_host, 1, "Pointer argument cannot be accessed from Triton"),
        (give_nccl_a_tensor_of_the_host, 2, "No backend type associated with device type cpu"),
    ],
    ids=["mixed devices", "sync in a capture", "host tensor for Triton", "host tensor for NCCL"],
)
def test_a_planted_fault_ends_the_learner_as_a_card_would(one_batch, tmp_path, plant, ranks, error):
    assert error in learn(Twin(tmp_path, one_batch, **EXACT), plant, ranks, status=1)


def let_no_stream_wait_for_another():
    type(torch.cuda.current_stream()).wait_stream = lambda stream, other: None


def test_a_step_that_does_not_wait_for_its_plan_learns_nothing(one_batch, tmp_path):
    learn(twin := Twin(tmp_path, one_batch, **EXACT), let_no_stream_wait_for_another)
    assert twin.status.skipped_steps == 1
