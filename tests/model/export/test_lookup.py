import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from onnstream.model.export.graph import Graph
from onnstream.model.export.lookup import KeyIndex
from tests.support.exports import Bidder

_KEY = st.integers(-(2**63), 2**63 - 1) | st.integers(-70, 70)


def assert_finds(known, others, reserved):
    graph = Graph()
    index = KeyIndex(graph, np.array(known, np.int64).view(np.uint64), reserved)
    graph.output("slots", graph.cast(index.find(graph.input("keys", np.int64, ["n"])), np.float32), "n")
    [found] = Bidder(graph.files({}, "unused").model).session.run(None, {"keys": np.array([*known, *others], np.int64)})
    assert found.tolist() == [*index.slots, *[0] * len(others)]
    assert len({*index.slots, *range(reserved)}) == len(known) + reserved


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sets(_KEY, max_size=200), st.sets(_KEY, max_size=50), st.integers(1, 40))
@example(set(), set(range(-200, 200)), 1)
@example({0, -(2**63), 2**63 - 1, -1}, set(range(-200, 200)), 1)
def test_each_key_has_a_slot_of_its_own_and_no_other_key_finds_one(known, others, reserved):
    assert_finds(list(known), list(others - known), reserved)


@pytest.mark.parametrize(
    "step", [0x9E3779B97F4A7C15 % 2**45, 2**32, 3000 // 3 + 1], ids=["spread", "high", "one group"]
)
def test_thousands_of_keys_however_alike(step):
    keys = np.arange(6000) * step
    assert_finds(keys[::2].tolist(), keys[1::2].tolist(), 3)
