"""What is known of each ID, counted in expected clicks, and the quick step that a newcomer's linear weight takes by it.

Adagrad's steps are tuned for IDs in general. Where clicks are rare they are too slow for a new ad, so its linear weight
also takes a Kalman filter's step: its residual, times the variance that is left of its field's prior. Each field learns
that prior by regressing its IDs' residuals on how their weights would have moved with a wider one.
"""

from onnstream.model.kernels.compiling import inlined_part

# A row of evidence. An ID's has the information of its events, Σ p(1 - p), and the count of the stream's events over
# which that was gathered; how far its weight would have moved for each unit of prior; and its share of the quick step.
INFORMATION, STRETCH, PULL, NEWNESS = range(4)
# A field's shared row has instead: the information of all its events, and the share of that which fell on well-known
# IDs of late; what its IDs have shown to add to the first prior, and the precision of that.
SETTLED, SHIFT, SHIFT_PRECISION = range(1, 4)
WIDTH = 4
SERVED_SEEN, SERVED_WIDTH = 2, 3  # a server has the first two, and the count of events at the last sighting

# What a step's rows add up to, for each field.
ALL_INFORMATION, SETTLED_INFORMATION, PULLED_RESIDUAL, PULLED_INFORMATION = range(4)

MEMORY = 1000.0  # an ID's information, past which the oldest fades
LEAST_STRETCH, USUAL_PRIOR = 200_000.0, 0.3
WELL_KNOWN, SETTLING = 3.0, 300.0  # information: of an ID that is half settled, and over which a field's share is taken
NETWORK_GAIN = 0.1  # over the root of an ID's information: what the other weights take up of its residual
FEW_EVENTS = 4.0  # in a batch no larger, a row's share of the events says nothing
MOST_SHIFT, MOST_SHIFT_PRECISION, FIRST_SHIFT_PRECISION = 1.0, 1e4, 25.0  # the last for each field of the model


@inlined_part
def doubted_after(gap: float, stretch: float) -> float:
    """The share of its prior's variance that an ID regains. One that has always come seldom may do so again."""
    share = gap / (gap + stretch + LEAST_STRETCH)
    return share * share


@inlined_part
def information_left(information: float, doubted: float) -> float:
    return information * (1 - doubted) / (1 + doubted * USUAL_PRIOR * information)
