"""Small batches and learners for the model's tests."""

import numpy as np

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.learner import ModelLearner
from onnstream.model.settings import ModelSettings, StepSettings, TableSettings
from onnstream.stream.formats.interface import encode_messages
from onnstream.stream.formats.json import JsonFormat

PLAIN = FeatureSettings(label="y", categorical=["a", "b", "c"], numeric=["n"])
MIXED = FeatureSettings(label="y", categorical=["a", "b"], numeric=["n"], scaled=["s"], multi_valued=["m", "k"])
EXACT_ROWS = {"served_rows": "float32"}  # for a test that holds a snapshot's scores equal to the learner's


def records(count, seed=0):
    """`a` and `b` decide the label. `b` is nearly constant, and `c` has a long tail."""
    random = np.random.default_rng(seed)
    events = []
    for _ in range(count):
        a, b = int(random.integers(6)), int(random.random() < 0.1)
        events.append(
            {
                "y": bool(random.random() < 0.1 + 0.12 * a + 0.2 * b),
                "a": a,
                "b": b,
                "c": int(random.zipf(1.2)),
                "n": float(random.lognormal()),
                "s": float(random.normal()) if random.random() < 0.9 else None,
                "m": random.integers(20, size=random.integers(5)).tolist(),
                "k": random.zipf(1.5, size=2).tolist(),
            }
        )
    return events


def batch_of(features, count, seed=0):
    return Encoder(features).encode_records(records(count, seed)).batch


def tiny_learner(features=PLAIN, table=None, step=None, **model):
    """The default model, in a small table. Any other preset is made as narrow as that."""
    return ModelLearner(
        features,
        ModelSettings(**{"hidden": ModelSettings().hidden} | model),
        TableSettings(**{"memory_mb": 8} | (table or {})),
        StepSettings(**{"device": "cpu", "precision": "float32"} | (step or {})),
    )


def learn_all(learner, batch, size=64):
    scores = [learner.learn(batch[start : start + size]) for start in range(0, len(batch), size)]
    return np.concatenate([each.ctr for each in scores])


def logloss(labels, ctr):
    return float(-np.log(np.where(labels == 1, ctr, 1 - ctr)).mean())


def encode_json(encoder, messages):
    return encode_messages(messages, JsonFormat(encoder.limits), encoder)
