"""Uses a worker's wait for its first snapshot, so that a server and a learner that start together compile together."""

import time

import numpy as np

from onnstream.model.choosing import Offers, choose
from onnstream.model.encoding.columns import TextColumn
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.scorer import ModelScorer
from onnstream.model.serving.query import parse_query
from onnstream.model.snapshot.blank import blank_snapshot
from onnstream.stream.following.cache import Cache
from onnstream.stream.following.follower import warm_up

# A kernel is compiled for the types of its arguments, and not for the fields' names or number.
_FEATURES = FeatureSettings(label="click", categorical=("ad",), numeric=("price",))
_COLUMNS = {"ad": TextColumn(np.frombuffer(b"a", np.uint8), np.arange(2))}
_REQUEST = b'{"candidates": [{"ad": "a", "price": 0.5}, {}]}'


def take_head_start(cache: Cache, seconds: float) -> None:
    """Looks at the cache so often. A store that has a snapshot says itself which kernels are needed."""
    while (offer := cache.read_offer()).store_up is None:
        time.sleep(seconds)
    if not offer.chain:
        compile_default_kernels()


def compile_default_kernels() -> None:
    """Or loads them."""
    encoder = Encoder(_FEATURES, LimitSettings(), scoring=True)
    encoder.encode_columns(_COLUMNS)  # first, since a learner on this machine needs these kernels too
    candidates = parse_query(_REQUEST, encoder.reader, encoder.limits).candidates(encoder, 0.0)
    blank = blank_snapshot(_FEATURES)
    scorer = ModelScorer(blank).with_delta(blank)
    warm_up(scorer, encoder)
    scored, keys = scorer.score(*candidates, spread=True), candidates.batch.keys
    scores, variances = scored.ctr, scored.variances["ctr"]
    assert scores is not None and variances is not None
    offers = Offers(scores, variances, scorer.new_variances("ctr"), keys, np.array([len(keys)]), np.ones(len(keys)))
    choose(offers, [None], 1.0)
