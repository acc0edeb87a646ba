"""What is known of each ID, counted in expected clicks, and the quick step that a newcomer's linear weight takes by it.

Adagrad's steps are tuned for IDs in general. Where clicks are rare they are too slow for a new ad, so its linear weight
also takes a Kalman filter's step: its residual, times the variance that is left of its field's prior. Each field learns
that prior by regressing its IDs' residuals on how their weights would have moved with a wider one.
"""

# An ID's evidence: the information of its events, Σ p(1 - p), and the count of the stream's events over which that was
# gathered; how far its weight would have moved for each unit of prior; and its share of the quick step.
INFORMATION, STRETCH, PULL, NEWNESS = range(4)
WIDTH = 4
SERVED_SEEN, SERVED_WIDTH = 2, 3  # a server has the first two, and the count of events at the last sighting

# A field's evidence: the information of all its events, and the share of that which fell on well-known IDs of late;
# what it has learned to add to the quick step's first prior, and the precision of that; and the sum of its newcomers'
# squared weights, with how many IDs that stands for.
TOTAL, SETTLED, SHIFT, SHIFT_PRECISION, SQUARES, SQUARED_IDS = range(6)
# A step's sums for a field lie the same way, but the second is information too, and the third a residual.
FIELD_WIDTH = 6

MEMORY = 1000.0  # an ID's information, past which the oldest fades
LEAST_STRETCH, USUAL_PRIOR = 100_000.0, 0.3
WELL_KNOWN, SETTLING = 3.0, 300.0  # information: of an ID that is half settled, and over which a field's share is taken
HALF_SHOWN = 15.0  # the information at which a weight shows half of its ID's effect
MOST_SQUARE, MOST_SQUARED_IDS = 9.0, 100.0
NETWORK_GAIN = 0.1  # over the root of an ID's information: what the other weights take up of its residual
FEW_EVENTS = 4.0  # in a batch no larger, a row's share of the events says nothing
MOST_SHIFT, MOST_SHIFT_PRECISION, FIRST_SHIFT_PRECISION = 1.0, 1e4, 25.0  # the last for each field of the model
