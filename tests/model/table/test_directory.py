import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from onnstream.model.table.directory import Directory
from onnstream.model.table.ids import AdmissionRule, Patience
from onnstream.model.table.terms import Terms

CAPACITY = 64
PATIENCE = Patience(1000, np.array([True, False]))


def terms(keys):
    return Terms(len(keys), 1, np.array(keys, np.uint64), np.array([0, len(keys)]), np.empty(0), np.empty(0))


@given(st.integers(0, 2**32))
def test_the_stalest_ids_go_and_all_others_are_still_found(seed):
    """The keys crowd the two ends of the map, so that their runs are long and wrap around."""
    random, directory, last_seen = np.random.default_rng(seed), Directory(1, CAPACITY), {}
    population = (np.arange(1, 201, dtype=np.uint64) << np.uint64(40)) + random.integers(-9, 9, 200).astype(np.uint64)
    for events in range(1, 40):
        keys = random.choice(population, random.integers(1, 12), replace=False)
        rows = directory.find_or_admit(terms(keys), AdmissionRule(1, events))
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


def test_an_id_waits_until_a_server_could_know_it_unless_it_is_busy():
    directory, visitor, ad = Directory(1, CAPACITY), 1 << 40, 2 << 40

    def has_rows(keys, events, directory=directory):
        return (directory.find_or_admit(terms(keys), AdmissionRule(2, events, PATIENCE)) > 0).tolist()

    assert has_rows([visitor] * 50, 2**32 - 500) == [False] * 50
    assert has_rows([ad] * 201, 2**32) == [False] * 199 + [True] * 2
    resumed, state = Directory(1, CAPACITY), directory.state(np.arange(1))
    resumed.restore(np.empty(0, np.uint64), np.empty(0, np.int32), state)
    for each in (directory, resumed):
        assert has_rows([visitor], 2**32 + 499, each) == [False]
        assert has_rows([visitor], 2**32 + 500, each) == [True]


def test_an_id_of_another_field_does_not_wait():
    keys, fields = [1 << 40, 2 << 40] * 2, np.array([0, 1, 0, 1])
    assert Directory(2, CAPACITY).find_or_admit(terms(keys), AdmissionRule(2, 9, PATIENCE), fields).tolist() == [
        0,
        1,
        0,
        2,
    ]


def test_an_id_that_waits_outlasts_ids_that_come_once_and_those_that_never_came_back():
    """All these keys share one bucket of four entries."""
    directory, visitor = Directory(1, CAPACITY), 1 << 40

    def see(keys, events):
        return directory.find_or_admit(terms(keys), AdmissionRule(2, events, PATIENCE))

    see([number << 40 for number in range(2, 6) for _ in range(9)], 1)
    see([visitor, visitor], 2000)
    for events in range(2001, 2100):
        see([events << 40], events)
    assert see([visitor], 3000)[0]


def test_a_checkpoint_is_in_order_of_key_also_where_keys_differ_only_in_their_last_bits():
    random = np.random.default_rng(0)
    crowded = random.integers(1, 2**63, (100, 1), np.uint64) + np.arange(0, 5000, 1000, np.uint64)
    keys = random.permutation(np.r_[crowded.ravel(), random.integers(1, 2**64, 2000, np.uint64)])
    directory = Directory(1, len(keys))
    directory.last_seen[directory.find_or_admit(terms(keys), AdmissionRule(1, 1))] = 1
    np.testing.assert_array_equal(directory.keys[directory.export("checkpoint", 1)[0]], np.sort(keys))
