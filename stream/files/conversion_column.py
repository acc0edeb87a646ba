"""Refuses a `[conversions] column` of flags, delays or other dates, or one that has the row's own time for none."""

import numpy as np

from onnstream.model.encoding.conversion_times import without_placeholders
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.errors import ConfigError
from onnstream.stream.files.blocks import Block

_EARLIEST_SECONDS = 86400.0  # before its row. A log may give the date alone
_MOST_PLACEHOLDERS = 4
_WATCHED_ROWS, _MANY_COPIES = 50_000, 30


class ConversionColumn:
    """It looks at the first rows, and on to the first time that a conversion could have."""

    def __init__(self, name: str, features: FeatureSettings, limits: LimitSettings) -> None:
        self._name = name
        self._encoder = Encoder(features, limits, with_fields=False, converted_at=name, keeps_placeholders=True)
        self._seen: set[float] = set()
        self._holds_times = False
        self._rows = self._filled = self._copies = 0

    def watch(self, block: Block) -> None:
        if self._holds_times and self._rows >= _WATCHED_ROWS:
            return
        batch = block.encode(self._encoder).batch
        assert batch.converted_at is not None
        has_time = ~np.isnan(batch.times)
        given, times = batch.converted_at[has_time], batch.times[has_time]
        converted_at = without_placeholders(given, times)
        where = f'{block.counted_in} {block.lines[0]} on: [conversions] column = "{self._name}"' if len(times) else ""
        if self._mostly_copies(converted_at, times):
            raise ConfigError(
                f"{where} holds the row's own time in most rows that have one, as COALESCE would write it. "
                "Those would all count as conversions. Leave it empty where there was none"
            )
        if self._holds_times or (converted_at > times - _EARLIEST_SECONDS).any():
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
            f"{where} holds {fault}. "
            "It needs the time at which each conversion happened, in ISO 8601 or written as the row's own time is"
        )

    def _mostly_copies(self, converted_at: np.ndarray, times: np.ndarray) -> bool:
        """Judged after each row, so that the blocks' size does not matter."""
        room = max(0, _WATCHED_ROWS - self._rows)
        converted_at, times = converted_at[:room], times[:room]
        has_seconds = (times % 60 > 0) & (times % 60 != 59)  # a bare date may be written as 23:59:59
        copies = np.cumsum(np.r_[self._copies, has_seconds & (converted_at == times)])
        filled = np.cumsum(np.r_[self._filled, ~np.isnan(converted_at)])
        self._rows, self._filled, self._copies = self._rows + len(times), int(filled[-1]), int(copies[-1])
        return bool(((copies >= _MANY_COPIES) & (2 * copies > filled)).any())
