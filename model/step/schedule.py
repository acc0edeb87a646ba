"""The size of each step's batch, and its learning rates. Both follow from counts alone, so a resume changes nothing."""

import math
from typing import NamedTuple

import numpy as np

from onnstream.model.network.layout import Layout
from onnstream.model.settings import ModelSettings, StepSettings
from onnstream.model.table.ids import NO_PATIENCE, Patience

PAPER_BATCH = 2500
GROWN_BATCH, GROWN_WIDE_BATCH = 256, 8192
_YOUNG_EVENTS = 51_200
_AGE_IN_BATCHES = 400  # after those, a batch doubles once the model has seen this many of the doubled size
_USUAL_FIELDS, _FEW_FIELDS = 20, 10
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
_DENSE_CLICKS, _REMEMBERED_CLICKS = 0.05, 1000
_HALF_RARE, _HALF_MATURE = 0.02, 100  # a share of clicks, and a count of them
_DENSE_UNTIL, _RARE_UNTIL, _DENSE_CROWDING, _RARE_CROWDING = 10.0, 30.0, 3.0, 1.0


class Age(NamedTuple):
    """Of a model, with the batch in hand."""

    events: int
    steps: int
    click_share: float
    clicks: float  # of those that ClickShare remembers
    patience: Patience = NO_PATIENCE


class ClickShare:
    """Of the events learned of late. They are not weighted, since it measures how much evidence a batch holds."""

    def __init__(self) -> None:
        self.counts = np.array([40.0, 10.0])  # events and clicks; a model takes them for dense until it knows better

    @property
    def share(self) -> float:
        return float(self.counts[1] / self.counts[0])

    @property
    def clicks(self) -> float:
        return float(self.counts[1])

    def add(self, events: int, clicks: int) -> None:
        self.counts += events, clicks
        self.counts *= min(1.0, _REMEMBERED_CLICKS / self.counts[1])


def grown_batch_size(settings: ModelSettings, step: StepSettings, *, is_wide: bool) -> int:
    """A GPU, or several ranks, need wide batches."""
    if step.max_batch_size:
        return step.max_batch_size
    if settings.preset == "paper":
        return PAPER_BATCH
    return GROWN_WIDE_BATCH if is_wide and settings.preset == "stream" else GROWN_BATCH


def batch_size(settings: ModelSettings, events: int, grown: int) -> int:
    """A young model learns most from frequent steps, so its batches start small, and double as it ages."""
    if settings.preset == "paper":
        return grown
    first = 32 if settings.preset == "stream" else 64
    return min(grown, first if events < _YOUNG_EVENTS else 1 << (events // _AGE_IN_BATCHES).bit_length() >> 1)


def rates(layout: Layout, age: Age, batch_events: int) -> tuple[float, ...]:
    """In the order of Plan.rates."""
    settings, fields = layout.settings, len(layout.fields)
    adam_rate = settings.learning_rate * math.sqrt(1 - BETA2**age.steps) / (1 - BETA1**age.steps)
    # Adam's step doesn't shrink with its batch, so the few events of a quiet second would otherwise shake the layers.
    adam_rate *= math.sqrt(min(1.0, batch_events / GROWN_BATCH))
    if settings.preset == "stream":  # so would each click, where most batches have none
        adam_rate *= math.sqrt(min(1.0, age.click_share / _DENSE_CLICKS))
    # The steps of all the pairs add up. The damping keeps pace, so that a rare ID's first steps stay as they are.
    scale = (_USUAL_FIELDS / max(fields, _FEW_FIELDS)) ** settings.fields_power
    embeddings = scale * settings.embedding_rate, scale * settings.embedding_damping
    return (
        *embeddings,
        settings.linear_rate / fields,
        settings.linear_damping,
        adam_rate,
        BETA1,
        BETA2,
        EPSILON,
        settings.adaptation,
        *quick_step(layout, age),
        batch_events,
    )


def rarity(click_share: float) -> float:
    """From 0 for dense clicks to 1 for rare ones."""
    return 1 / (1 + (click_share / _HALF_RARE) ** 2)


def quick_step(layout: Layout, age: Age) -> tuple[float, float, float, float]:
    """Its first prior, a new row's share of it, the information at which it halves, and how much crowding damps it.

    Where clicks are dense, the network soon learns an ID by itself. An ID that fills much of a batch takes little of
    the step, since a change of the whole rate would be put down to it. So do the IDs of a young model, which are all
    new at once.
    """
    rare = rarity(age.click_share)
    return (
        layout.settings.newcomer_variance * layout.has_linear * rare,
        age.clicks**2 / (age.clicks**2 + _HALF_MATURE**2),
        _DENSE_UNTIL + rare * (_RARE_UNTIL - _DENSE_UNTIL),
        _DENSE_CROWDING + rare * (_RARE_CROWDING - _DENSE_CROWDING),
    )
