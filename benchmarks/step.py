"""The learning step on Criteo's IDs, against the peers, the plain torch reference and the dense layers alone."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import count, cycle, islice, pairwise, repeat
from pathlib import Path

import numpy as np
import torch

from benchmarks.measuring import Rate, Work, hardware, print_table, rates_of
from benchmarks.streams import batch_of, endless, is_frequent
from benchmarks.vowpal import progressive_run
from onnstream.model.batch import Batch
from onnstream.model.kernels.threads import default_threads
from onnstream.model.learner import Learner
from onnstream.model.network.layout import Layout
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings
from onnstream.model.step.devices import choose_device, has_native_bfloat16
from onnstream.model.table.plan import PlanSize, as_numpy
from onnstream.model.table.table import IdTable
from onnstream.model.table.terms import terms_of
from tests.support.logs import LOGS

FEATURES = LOGS["criteo"].features
PEERS = {"deepctr": "DeepCTR-Torch ONN", "fuxictr": "ONN on FuxiCTR's layers"}
LIMIT = "the dense layers alone"
BATCH = 2500


def learning(learner: Learner, batches: Iterator[Batch]) -> Work:
    """With table lookups, admission, the optimizer, and each batch's scores read back as the loop reads them."""
    pending = []

    def step(batch: Batch) -> None:
        pending.append(learner.learn(batch))
        if len(pending) > learner.steps_in_flight:
            _ = pending.pop(0).ctr

    return Work(step, batches, learner.next_batch_size())


def new_learner(preset: str, batch_size: int, kernels: str = "fused", precision: str = "auto") -> Learner:
    step = StepSettings(batch_size=batch_size, kernels=kernels, precision=precision)
    return Learner(FEATURES, ModelSettings(preset=preset), TableSettings(), step)


def planning(log: Batch, size: int) -> Work:
    """All that the host does for a GPU's step: looking IDs up, admitting them, and writing the plan."""
    fields, events = len(FEATURES.fields), count(size, size)
    table = IdTable(Layout(FEATURES.fields, ModelSettings()), TableSettings(), torch.device("cpu"))
    shape, magnitudes = PlanSize(size, fields, size * fields), np.zeros((fields, 2))
    plan = as_numpy(shape.plan_over(torch.zeros(shape.words, dtype=torch.int32)))
    batches = cycle(list(islice(endless(log, size), 100)))  # made beforehand, as that takes as long
    return Work(lambda batch: table.plan_learning(terms_of(batch, magnitudes), plan, next(events)), batches, size)


def dense_limit(device: torch.device, bfloat16: bool) -> Work:
    """Forward, backward and fused Adam for the layers alone, with no norm. On a GPU it is replayed as a graph."""
    settings = ModelSettings(preset="paper")
    sizes = [Layout(FEATURES.fields, settings).input_size, *settings.hidden]
    hidden = [part for pair in pairwise(sizes) for part in (torch.nn.Linear(*pair), torch.nn.ReLU(inplace=True))]
    layers = torch.nn.Sequential(*hidden, torch.nn.Linear(sizes[-1], 1)).to(device)
    optimizer = torch.optim.Adam(layers.parameters(), 1e-6, fused=True, capturable=device.type == "cuda")
    inputs = torch.randn(BATCH, sizes[0], device=device, requires_grad=True)
    labels = torch.rand(BATCH, 1, device=device).round()

    def step() -> None:
        optimizer.zero_grad()
        inputs.grad = None
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16, cache_enabled=False):
            logits = layers(inputs)
        torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), labels).backward()
        optimizer.step()

    if device.type == "cpu":
        return Work(lambda _: step(), repeat(None), BATCH)
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return Work(lambda _: graph.replay(), repeat(step), BATCH)  # `step` holds the tensors that the graph reads


def peer_rate(log: Batch, peer: str, python: str, device: torch.device, seconds: float) -> Rate:
    """The peers' optimizers touch every row in every step, so they get rows for the frequent IDs only."""
    keys = log.keys * is_frequent(log.keys)
    ids = np.stack([np.unique(column, return_inverse=True)[1] for column in keys.T], axis=1)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := Path(folder, "criteo.npz"), ids=ids, labels=log.labels)
        command = [python, "-m", "benchmarks.peers", peer, data, device.type, str(default_threads()), str(seconds)]
        return Rate(json.loads(subprocess.check_output(command).splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="the Python of the peers' environment")
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, "vw"], default=[*PEERS, "vw"])
    parser.add_argument("--seconds", type=float, default=2.0, help="of each of five repeats")
    options = parser.parse_args()
    log, seconds, device = batch_of("criteo"), options.seconds, choose_device(StepSettings())
    bfloat16 = has_native_bfloat16(device)

    def ours(preset: str, size: int, **step: str) -> Work:
        return learning(new_learner(preset, size, **step), endless(log, size))

    runs = [("stream", 256), ("stream", BATCH), ("online", BATCH), ("online", 256), ("paper", BATCH), ("small", 256)]
    runs += [("stream", 8192), ("online", 8192)] if device.type == "cuda" else []
    works = {f"`{preset}`, batches of {size:,}": ours(preset, size) for preset, size in runs}
    for preset in ("online", "paper"):
        works[f"`{preset}` on the plain torch reference"] = ours(preset, BATCH, kernels="reference")
    works["planning alone, batches of 8,192"] = planning(log, 8192)
    works[LIMIT] = dense_limit(device, bfloat16)
    if bfloat16:
        works["`online` in float32"] = ours("online", BATCH, precision="float32")
        works[f"{LIMIT} in float32"] = dense_limit(device, False)
    rates = rates_of(works, seconds)
    del works  # the peers need the memory
    peers = {
        PEERS[peer]: peer_rate(log, peer, options.peer_python, device, seconds)
        for peer in options.peers
        if peer in PEERS
    }
    rates |= peers
    if "vw" in options.peers:
        rates["Vowpal Wabbit `-q ::`, from its text file"] = Rate(
            [30_000 / progressive_run(log[:30_000], "-q ::")[1] for _ in range(3)]
        )

    fastest_peer = max((rate.median for rate in peers.values()), default=float("nan"))
    precision = "bfloat16" if bfloat16 else "float32"
    print(f"{hardware()}; {default_threads()} threads; our layers and the limit in {precision}\n")
    print_table(
        ["", "events a second (range)", "over the fastest ONN peer", "over the dense limit"],
        (
            [name, rate, f"{rate.median / fastest_peer:.1f}", f"{rate.median / rates[LIMIT].median:.2f}"]
            for name, rate in rates.items()
        ),
    )


if __name__ == "__main__":
    main()
