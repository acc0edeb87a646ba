"""The size of each step's batch, and its learning rates. Both follow from counts alone, so a resume changes nothing."""

import math

from model.layout import Layout
from model.settings import ModelSettings
from model.tuning import T

PAPER_BATCH = 2500
FIRST_BATCH, GROWN_BATCH = 64, 256
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


def grown_batch_size(settings: ModelSettings) -> int:
    return PAPER_BATCH if settings.preset == "paper" else GROWN_BATCH


def batch_size(settings: ModelSettings, events: int) -> int:
    """A young model learns most from frequent steps, so its batches start small, and double as it ages."""
    if settings.preset == "paper":
        return PAPER_BATCH
    return min(GROWN_BATCH, max(T.min_batch, 1 << (events // T.ramp).bit_length() >> 1))


def rates(layout: Layout, step: int, batch_events: int) -> tuple[float, ...]:
    """In the order of Plan.rates."""
    settings = layout.settings
    adam_rate = settings.learning_rate * math.sqrt(1 - BETA2**step) / (1 - BETA1**step)
    # Adam's step doesn't shrink with its batch, so the few events of a quiet second would otherwise shake the layers.
    adam_rate *= min(1.0, batch_events / GROWN_BATCH) ** T.lr_power
    linear_rate = settings.linear_rate / len(layout.fields) ** T.lin_power
    return settings.embedding_rate, T.emb_damp, linear_rate, T.lin_damp, adam_rate, BETA1, BETA2, EPSILON
