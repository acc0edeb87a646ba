from itertools import pairwise

import numpy as np
import pytest

from onnstream.model.batch import Batch
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from tests.model.encoding.twins import COLUMNS, assert_same_batch

FEATURES = FeatureSettings(label="y", categorical=["a"], scaled=["s"], multi_valued=["m", "l"])
RECORDS = [{"y": n % 2, "a": n, "s": n, "m": list(range(n % 4)), "l": [n, -n], "id": n} for n in range(30)]


def encoded(records, with_fields=True):
    return Encoder(FEATURES, carried=("a",), join_id="id", with_fields=with_fields).encode_records(records).batch


@pytest.mark.parametrize(
    "picked", [slice(7), slice(7, 19), slice(-5, None), slice(9, 3), slice(40, 50), slice(3, 25, 4)]
)
def test_a_slice_has_the_events_of_that_slice(picked):
    assert_same_batch(encoded(RECORDS)[picked], encoded(RECORDS[picked]), (*COLUMNS, "join_ids"))


@pytest.mark.parametrize("with_fields", [True, False])
def test_woven_batches_have_each_event_in_its_place(with_fields):
    places, events = np.random.default_rng(0).permutation(30), encoded(RECORDS, with_fields)
    woven = Batch.woven([events[start:end] for start, end in pairwise([0, 4, 4, 21, 30])], places)
    assert_same_batch(woven, encoded([RECORDS[at] for at in places.argsort()], with_fields), (*COLUMNS, "join_ids"))
