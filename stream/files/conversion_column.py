"""Refuses a `[conversions] column` of flags, delays or other dates, which would pass for one with no conversions."""

import numpy as np

from model.encoding.conversion_times import without_placeholders
from model.encoding.encoder import Encoder
from model.encoding.settings import FeatureSettings, LimitSettings
from model.errors import ConfigError
from stream.files.blocks import Block

_EARLIEST_SECONDS = 86400.0  # before its row. A log may give the date alone
_MOST_PLACEHOLDERS = 4


class ConversionColumn:
    """It looks no further than the first time that a conversion could have."""

    def __init__(self, name: str, features: FeatureSettings, limits: LimitSettings) -> None:
        self._name = name
        self._encoder = Encoder(features, limits, with_fields=False, converted_at=name, keeps_placeholders=True)
        self._seen: set[float] = set()
        self._holds_times = False

    def watch(self, block: Block) -> None:
        if self._holds_times:
            return
        batch = block.encode(self._encoder).batch
        assert batch.converted_at is not None
        has_time = ~np.isnan(batch.times)
        given, times = batch.converted_at[has_time], batch.times[has_time]
        if (without_placeholders(given, times) > times - _EARLIEST_SECONDS).any():
            self._holds_times = True
            return
        self._seen.update(np.unique(np.where(given > 0, given, 0)).tolist())
        if self._seen == {0, 1}:
            fault = "flags, 1 or true"
        elif len(self._seen - {0}) > _MOST_PLACEHOLDERS:
            fault = "only times long before their rows' own, or years after, as a delay in seconds would be"
        else:
            return
        raise ConfigError(
            f'{block.counted_in} {block.lines[0]} on: [conversions] column = "{self._name}" holds {fault}. '
            "It needs the time at which each conversion happened, in ISO 8601 or written as the row's own time is"
        )
