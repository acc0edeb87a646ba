"""What only a long simulated stream can show: the gap to the floor, flat memory, and recovery from a shift."""

import argparse
import resource
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.measuring import print_table
from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.learner import ModelLearner
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings
from onnstream.stream.simulator import Simulator, logloss_floor

BLOCK = 16_384  # whole batches of any size


def blocks(simulator: Simulator, events: int) -> Iterator[tuple[Batch, np.ndarray]]:
    encoder = Encoder(simulator.features)
    for _ in range(-(-events // BLOCK)):
        columns, truth = simulator.draw_columns(BLOCK)
        yield encoder.encode_columns(columns).batch, truth


def learn(learner: ModelLearner, block: Batch) -> np.ndarray:
    scores, start = [], 0
    while start < len(block):
        end = start + learner.next_batch_size()
        scores.append(learner.learn(block[start:end]))
        start = end
    return np.concatenate([each.ctr for each in scores])


def excess_loss(truth: np.ndarray, ctr: np.ndarray | float) -> float:
    """The expected logloss above the floor, which is free of the labels' own noise."""
    return float(-(truth * np.log(ctr) + (1 - truth) * np.log1p(-ctr)).mean()) - logloss_floor(truth)


def new_learner(model: ModelSettings, memory_mb: int = 2048, max_batch_size: int | None = None) -> ModelLearner:
    step = StepSettings(max_batch_size=max_batch_size)
    return ModelLearner(Simulator.features, model, TableSettings(memory_mb=memory_mb), step)


def last_fifth_excess(learner: ModelLearner, events: int) -> tuple[float, float]:
    """The model's, and a constant's."""
    scored = [(truth, learn(learner, block)) for block, truth in blocks(Simulator(), events)]
    truth, ctr = (np.concatenate(column)[-events // 5 :] for column in zip(*scored, strict=True))
    return excess_loss(truth, ctr), excess_loss(truth, truth.mean())


def gap(scale: float) -> None:
    events, rows = int(2_000_000 * scale), []
    for name, model in {
        "`linear`": ModelSettings(architecture="linear"),
        "ONN, `small`": ModelSettings(preset="small"),
        "ONN, `stream`": ModelSettings(),
    }.items():
        excess, of_a_constant = last_fifth_excess(new_learner(model), events)
        rows.append([name, f"{excess:.4f}", f"{1 - excess / of_a_constant:.1%}"])
    print_table(
        [f"last fifth of {events:,} events", "logloss above the floor", "share of a constant's gap closed"], rows
    )


def wide(scale: float) -> None:
    events, rows = int(5_000_000 * scale), []
    for name, most in (("a CPU's", 256), ("a GPU's", 8192)):
        excess, _ = last_fifth_excess(learner := new_learner(ModelSettings(), max_batch_size=most), events)
        rows.append([name, f"{learner.next_batch_size():,}", f"{excess:.4f}"])
    print_table([f"schedule, over {events:,} events", "last batch", "logloss above the floor, last fifth"], rows)


def memory(scale: float) -> None:
    """Every user is new, and comes four times. Run it in a process of its own, since a peak never falls."""
    learner, simulator = new_learner(ModelSettings(), memory_mb=64), Simulator()
    rows, random = [], np.random.default_rng(0)
    for events in (int(700_000 * scale), int(7_000_000 * scale)):
        for block, truth in blocks(simulator, events - learner.events):
            keys = block.keys.copy()
            keys[:, 0] = random.integers(2**64, size=BLOCK // 4, dtype=np.uint64).repeat(4)
            excess = excess_loss(truth, learn(learner, replace(block, keys=keys)))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        rows.append([f"{learner.events:,}", f"{learner.table_stats().evicted:,}", f"{peak:,}", f"{excess:.4f}"])
    print_table(["events", "IDs evicted", "peak MiB", "logloss above the floor"], rows)


def recovery(scale: float) -> None:
    """A shift draws every effect anew. The model has recovered when it again closes 80 % of a constant's gap."""
    rows = []
    for age in (int(age * scale) for age in (300_000, 2_000_000, 10_000_000)):
        learner, simulator = new_learner(ModelSettings()), Simulator(drift_period=None)
        for block, _ in blocks(simulator, age):
            learn(learner, block)
        simulator.shift()
        shifted_at = learner.events
        for block, truth in blocks(simulator, 5_000_000):
            if excess_loss(truth, learn(learner, block)) < 0.2 * excess_loss(truth, truth.mean()):
                break
        rows.append([f"{age:,}", f"{learner.events - shifted_at:,}"])
    print_table(["events before the shift", "events to recover"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (gap, wide, memory, recovery)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the counts of events")
    options = parser.parse_args()
    parts[options.part](options.scale)


if __name__ == "__main__":
    main()
