"""What is kept of one value or combination, and the buckets that the model is shown of it.

A stored model's rows are named by these buckets, so neither they nor the half-lives can change without a new spelling.
"""

import numpy as np

from onnstream.model.kernels.compiling import inlined_part

HALF_LIVES = (300.0, 7200.0, 172_800.0)  # seconds
HORIZONS = len(HALF_LIVES)

# A record: showings and clicks for each horizon, as they stood at the last showing, and the time of that.
# It is float64, since a busy ad's count would stop rising in float32. The whole stream has one too.
SHOWINGS, CLICKS, LAST = 0, HORIZONS, 2 * HORIZONS
WIDTH = 2 * HORIZONS + 1
SERVED_WIDTH = WIDTH + 1  # in float32, where the time is the sum of two numbers
SERVED_BYTES = 8 + 4 * SERVED_WIDTH  # with its key

# An entry's input is a list of buckets: for each horizon one of its count and click rate together, and then one of the
# time since the last showing. That of a value with no record is one bucket, as is that of a missing value.
_COUNT_STEPS, _RATE_STEPS, _GAP_STEPS = 28, 12, 28  # the rate has so many on either side of the stream's
_RATES = 2 * _RATE_STEPS + 1
NEVER_SHOWN, MISSING, _FIRST_GAP = 1, 2, 3  # no bucket is 0
_FIRST_COUNT = _FIRST_GAP + _GAP_STEPS
BUCKETS = _FIRST_COUNT + HORIZONS * _COUNT_STEPS * _RATES
MOST_INPUTS = HORIZONS + 1
_FIRST_GAP_SECONDS, _ROOT_OF_TWO = 10.0, 2**0.5


@inlined_part
def _octave(number: float) -> int:
    """floor(log2) of a positive number, from its bits."""
    return int(np.float64(number).view(np.int64) >> 52) - 1023


@inlined_part
def add_showing(record: np.ndarray, time: float, amount: float) -> None:
    """`amount` is the event's weight, and negative for a click."""
    gap, record[LAST] = time - record[LAST], time
    for horizon in range(HORIZONS):
        left = np.exp2(gap * (-1 / HALF_LIVES[horizon])) if gap > 0 and record[SHOWINGS + HORIZONS - 1] else 1.0
        record[SHOWINGS + horizon] = record[SHOWINGS + horizon] * left + abs(amount)
        record[CLICKS + horizon] = record[CLICKS + horizon] * left + max(-amount, 0.0)


@inlined_part
def has_showings(record: np.ndarray) -> bool:
    return record[SHOWINGS + HORIZONS - 1] > 0


@inlined_part
def write_inputs(record: np.ndarray, stream: np.ndarray, bucket_keys: np.ndarray, inputs: np.ndarray) -> None:
    """As of the stream's last showing. `inputs` holds zeros, and keeps them where the list is short."""
    if not has_showings(record):
        inputs[0] = bucket_keys[NEVER_SHOWN]
        return
    gap = max(stream[LAST] - record[LAST], 0.0)
    for horizon in range(HORIZONS):
        left = np.exp2(gap * (-1 / HALF_LIVES[horizon]))
        showings, clicks = record[SHOWINGS + horizon] * left, record[CLICKS + horizon] * left
        expected = showings * stream[CLICKS + horizon] / stream[SHOWINGS + horizon]
        ratio = (clicks + 1) / (expected + 1)
        count = min(max(_octave((showings + 0.25) ** 2) + 6, 0) // 3, _COUNT_STEPS - 1)  # steps of 2.8 times
        rate = min(max(_octave(ratio**3 * _ROOT_OF_TWO), -_RATE_STEPS), _RATE_STEPS)  # and of 1.26
        inputs[horizon] = bucket_keys[_FIRST_COUNT + (horizon * _COUNT_STEPS + count) * _RATES + rate + _RATE_STEPS]
    inputs[HORIZONS] = bucket_keys[_FIRST_GAP + min(max(_octave(1 + gap / _FIRST_GAP_SECONDS), 0), _GAP_STEPS - 1)]


def as_served(records: np.ndarray) -> np.ndarray:
    served = np.empty((len(records), SERVED_WIDTH), np.float32)
    served[:, :WIDTH] = records
    served[:, WIDTH] = records[:, LAST] - served[:, LAST]
    return served


def from_served(served: np.ndarray) -> np.ndarray:
    records = served[:, :WIDTH].astype(np.float64)
    records[:, LAST] += served[:, WIDTH]
    return records
