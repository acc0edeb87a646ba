import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from onnstream.model.table.directory import Directory
from onnstream.model.table.terms import Terms

CAPACITY = 64


def terms(keys):
    return Terms(len(keys), 1, np.array(keys, np.uint64), np.array([0, len(keys)]), np.empty(0), np.empty(0))


@given(st.integers(0, 2**32))
def test_the_stalest_ids_go_and_all_others_are_still_found(seed):
    """The keys crowd the two ends of the map, so that their runs are long and wrap around."""
    random, directory, last_seen = np.random.default_rng(seed), Directory(1, CAPACITY), {}
    population = (np.arange(1, 201, dtype=np.uint64) << np.uint64(40)) + random.integers(-9, 9, 200).astype(np.uint64)
    for events in range(1, 40):
        keys = random.choice(population, random.integers(1, 12), replace=False)
        rows = directory.find_or_admit(terms(keys), 1, events)
        directory.last_seen[rows[rows > 0]] = events
        last_seen |= dict.fromkeys(keys[rows > 0].tolist(), events)

        evicted = directory.keys[directory.make_room()].tolist()
        assert set(evicted) == set(sorted(last_seen, key=lambda key: (last_seen[key], key))[: len(evicted)])
        last_seen = {key: seen for key, seen in last_seen.items() if key not in evicted}
        assert not evicted or len(last_seen) == CAPACITY - CAPACITY // 16
        found = directory.find(terms(population))
        assert set(population[found > 0].tolist()) == set(last_seen)
        np.testing.assert_array_equal(directory.keys[found[found > 0]], population[found > 0])
    assert directory.admitted > CAPACITY
