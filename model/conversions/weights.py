"""Where the conversion model's weights lie, as it learns and in a snapshot, and how the common ones begin."""

import math

import numpy as np

SPANS = 10  # each ends twice as late as the one before

# A row begins with its factors and its weight in the logit, which servers read.
FACTORS = 4
LINEAR, SPEED, FACTOR_SUM = range(4, 7)
ON_LINEAR, ON_BOTH, ON_SPEED = range(7, 10)  # the information matrix of those two weights
LEVEL_LINEAR, LEVEL_SPEED = range(10, 12)  # the level's weights at its last lesson
SURPRISE, LESSONS, EVIDENCE = range(12, 15)  # its recent conversions less the expected ones, and two counts
EXPECTED_LINEAR, EXPECTED_BOTH, EXPECTED_SPEED = range(15, 18)  # the information that its lessons were to bring
STRETCH = 18  # the count of the stream's lessons over which that was gathered
SCORING_WIDTH, WIDTH = SPEED, STRETCH + 1
# A served row goes on with what its spread needs: its evidence, that stretch, and the count at its last lesson.
SERVED_EVIDENCE, SERVED_STRETCH, SERVED_SEEN, SERVED_WIDTH = range(SCORING_WIDTH, SCORING_WIDTH + 4)
# The common weights are the bias and then the logarithm of each span's hazard. The rows below are their covariance.
BIAS = 0

MEMORY = 3000  # conversions over which an ID forgets, so that it follows a slow drift
FIRST_CVR = 0.05
FIRST_PRIOR = 0.4  # the variance of an ID's effect, until its field has shown its own
NO_FIELD = -1  # of a row, until its next lesson
# Prior variances. The first conversions can't tell a high rate from a high speed, and the speed is the safer guess.
_BIAS_PRIOR, _ALL_HAZARDS_PRIOR, _HAZARD_PRIORS = 0.25, 8.0, 2 * 0.8 ** np.arange(SPANS)


def span_ends(window_seconds: float) -> np.ndarray:
    return window_seconds / 2.0 ** np.arange(SPANS)[::-1]


def first_common() -> np.ndarray:
    common = np.zeros((2 + SPANS, 1 + SPANS))
    # To begin with, delays have a mean of an eighth of the window.
    common[0] = math.log(FIRST_CVR / (1 - FIRST_CVR)), *np.log(np.diff(span_ends(8.0), prepend=0))
    common[1, BIAS], common[2:, 1:] = _BIAS_PRIOR, _ALL_HAZARDS_PRIOR + np.diag(_HAZARD_PRIORS)
    return common
