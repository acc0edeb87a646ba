"""The learning step on Criteo's IDs, against peers of the same shape, plain torch, and the dense layers alone."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import pairwise, repeat
from pathlib import Path

import numpy as np
import torch

from benchmarks.measuring import Rate, Work, hardware, print_table, rates_of
from benchmarks.peers import Run
from benchmarks.streams import batch_of, endless, is_frequent
from onnstream.model.batch import Batch
from onnstream.model.kernels.threads import default_threads
from onnstream.model.learner import ModelLearner
from onnstream.model.network.layout import Layout
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings
from onnstream.model.step.devices import choose_device
from tests.support.logs import LOGS

FEATURES = LOGS["criteo"].features
PEERS = {"deepctr": "DeepCTR-Torch ONN", "fuxictr": "ONN on FuxiCTR's layers"}
LIMIT = "the dense layers alone"
BATCH = 2500


def learning(learner: ModelLearner, batches: Iterator[Batch]) -> Work:
    """With table lookups, admission, the optimizer, and each batch's scores read back as the loop reads them."""
    pending = []

    def step(batch: Batch) -> None:
        pending.append(learner.learn(batch))
        if len(pending) > learner.steps_in_flight:
            _ = pending.pop(0).ctr

    return Work(step, batches, learner.next_batch_size())


def new_learner(preset: str, batch_size: int, kernels: str) -> ModelLearner:
    step = StepSettings(batch_size=batch_size, kernels=kernels, precision="float32")  # as the peers are
    return ModelLearner(FEATURES, ModelSettings(preset=preset), TableSettings(), step)


def dense_limit(preset: str, size: int, device: torch.device, bfloat16: bool) -> Work:
    """Forward, backward and fused Adam for the layers alone, with no norm. On a GPU it is replayed as a graph."""
    settings = ModelSettings(preset=preset)
    sizes = [Layout(FEATURES.fields, settings).input_size, *settings.hidden]
    hidden = [part for pair in pairwise(sizes) for part in (torch.nn.Linear(*pair), torch.nn.ReLU(inplace=True))]
    layers = torch.nn.Sequential(*hidden, torch.nn.Linear(sizes[-1], 1)).to(device)
    optimizer = torch.optim.Adam(layers.parameters(), 1e-6, fused=True, capturable=device.type == "cuda")
    inputs = torch.randn(size, sizes[0], device=device, requires_grad=True)
    labels = torch.rand(size, 1, device=device).round()

    def step() -> None:
        optimizer.zero_grad()
        inputs.grad = None
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16, cache_enabled=False):
            logits = layers(inputs)
        torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), labels).backward()
        optimizer.step()

    if device.type == "cpu":
        return Work(lambda _: step(), repeat(None), size)
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return Work(lambda _: graph.replay(), repeat(step), size)  # `step` holds the tensors that the graph reads


def peer_rates(log: Batch, preset: str, size: int, python: str, seconds: float) -> dict[str, Rate]:
    """The peers' optimizers touch every row in every step, so they get rows for the frequent IDs only."""
    keys, shape, device = log.keys * is_frequent(log.keys), ModelSettings(preset=preset), choose_device(StepSettings())
    ids = np.stack([np.unique(column, return_inverse=True)[1] for column in keys.T], axis=1)
    run = json.dumps(Run(shape.embedding_dim, list(shape.hidden), size, device.type, default_threads(), seconds))
    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := Path(folder, "criteo.npz"), ids=ids, labels=log.labels)
        printed = (subprocess.check_output([python, "-m", "benchmarks.peers", peer, data, run]) for peer in PEERS)
        return {
            name: Rate(json.loads(each.splitlines()[-1])) for name, each in zip(PEERS.values(), printed, strict=True)
        }


def print_against_peers(title: str, rates: dict[str, Rate]) -> None:
    fastest_peer, limit = max(rates[name].median for name in PEERS.values()), rates[LIMIT].median
    print_table(
        [title, "events a second (range)", "over the faster peer", "over the dense limit"],
        (
            [name, rate, f"{rate.median / fastest_peer:.1f}", f"{rate.median / limit:.2f}"]
            for name, rate in rates.items()
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="the Python of the peers' environment")
    parser.add_argument("--seconds", type=float, default=2.0, help="of each of five repeats")
    options = parser.parse_args()
    log, device = batch_of("criteo"), choose_device(StepSettings())

    def ours(preset: str, size: int, kernels: str = "fused") -> Work:
        return learning(new_learner(preset, size, kernels), endless(log, size))

    print(f"{hardware()}; {default_threads()} threads; float32\n")
    for preset in ("stream", "online"):
        works = {
            "onnstream": ours(preset, BATCH),
            "onnstream, in its own batches of 256": ours(preset, 256),
            "onnstream in plain torch": ours(preset, BATCH, "reference"),
            LIMIT: dense_limit(preset, BATCH, device, bfloat16=False),
        }
        rates = rates_of(works, options.seconds)
        del works  # the peers need the memory
        rates |= peer_rates(log, preset, BATCH, options.peer_python, options.seconds)
        print_against_peers(f"the shape of `{preset}`", rates)


if __name__ == "__main__":
    main()
