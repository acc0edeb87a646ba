"""The size of each step's batch, and its learning rates. Both follow from counts alone, so a resume changes nothing."""

import math

from model.network.layout import Layout
from model.settings import ModelSettings

PAPER_BATCH = 2500
FIRST_BATCH, GROWN_BATCH = 64, 256
AGE_IN_BATCHES = 400  # a batch doubles once the model has seen this many of the doubled size
# Added to the root of Adagrad's sum, so that a faint first gradient takes no full step.
EMBEDDING_DAMPING, LINEAR_DAMPING = 0.01, 0.5
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


def grown_batch_size(settings: ModelSettings) -> int:
    return PAPER_BATCH if settings.preset == "paper" else GROWN_BATCH


def batch_size(settings: ModelSettings, events: int) -> int:
    """A young model learns most from frequent steps, so its batches start small, and double as it ages."""
    if settings.preset == "paper":
        return PAPER_BATCH
    return min(GROWN_BATCH, max(FIRST_BATCH, 1 << (events // AGE_IN_BATCHES).bit_length() >> 1))


def rates(layout: Layout, step: int, batch_events: int) -> tuple[float, ...]:
    """In the order of Plan.rates."""
    settings = layout.settings
    adam_rate = settings.learning_rate * math.sqrt(1 - BETA2**step) / (1 - BETA1**step)
    # Adam's step doesn't shrink with its batch, so the few events of a quiet second would otherwise shake the layers.
    adam_rate *= math.sqrt(min(1.0, batch_events / GROWN_BATCH))
    linear_rate = settings.linear_rate / len(layout.fields)
    return settings.embedding_rate, EMBEDDING_DAMPING, linear_rate, LINEAR_DAMPING, adam_rate, BETA1, BETA2, EPSILON
