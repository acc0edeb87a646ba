"""The size of each step's batch, and its learning rates. Both follow from counts alone, so a resume changes nothing."""

import math

from model.network.layout import Layout
from model.settings import ModelSettings

PAPER_BATCH = 2500
GROWN_BATCH, GROWN_WIDE_BATCH = 256, 8192
# The first size, and how many batches of a size the model must have seen before it takes that size.
GROWTH, STREAM_GROWTH, WIDE_AGE = (64, 400), (32, 800), 480
# Added to the root of Adagrad's sum, so that a faint first gradient takes no full step.
EMBEDDING_DAMPING, LINEAR_DAMPING = 0.01, 0.5
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
FADING, UP, DOWN, EPOW, WIDE_POWER = 2.0, 1.0, 0.0, 0.0, 0.5


def grown_batch_size(settings: ModelSettings, *, is_wide: bool) -> int:
    """A GPU, or several ranks, need wide batches."""
    if settings.preset == "paper":
        return PAPER_BATCH
    return GROWN_WIDE_BATCH if is_wide and settings.preset == "stream" else GROWN_BATCH


def batch_size(settings: ModelSettings, events: int, grown: int) -> int:
    """A young model learns most from frequent steps, so its batches start small, and double as it ages."""
    if settings.preset == "paper":
        return grown
    first, age = STREAM_GROWTH if settings.preset == "stream" else GROWTH
    due = events // age if events < age * 2 * GROWN_BATCH else events // WIDE_AGE
    return min(grown, max(first, 1 << due.bit_length() >> 1))


def rates(layout: Layout, step: int, batch_events: int) -> tuple[float, ...]:
    """In the order of Plan.rates."""
    settings, fields = layout.settings, len(layout.fields)
    adam_rate = settings.learning_rate * math.sqrt(1 - BETA2**step) / (1 - BETA1**step)
    # Adam's step doesn't shrink with its batch, so the few events of a quiet second would otherwise shake the layers.
    adam_rate *= math.sqrt(min(1.0, batch_events / GROWN_BATCH))
    embedding_rate = settings.embedding_rate
    if settings.preset == "stream":
        adam_rate *= max(1.0, batch_events / GROWN_BATCH) ** WIDE_POWER
        embedding_rate *= (20 / fields) ** EPOW
    adagrad = embedding_rate, EMBEDDING_DAMPING, settings.linear_rate / fields, LINEAR_DAMPING
    return *adagrad, adam_rate, BETA1, BETA2, EPSILON, settings.adaptation, FADING, UP, DOWN
