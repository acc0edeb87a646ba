from dataclasses import replace

import numpy as np
import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.stream.guard import counting
from onnstream.stream.guard.common import COMMON_VALUES, count_common
from onnstream.stream.guard.fields import find_falls
from onnstream.stream.guard.kept import KeptEvents
from onnstream.stream.guard.moves import find_moves
from onnstream.stream.guard.odds import counts_of, log_odds
from onnstream.stream.guard.spellings import Spellings
from onnstream.stream.guard.stretches import REFERENCE
from tests.stream.guard import twins
from tests.support.streams import simulated

EVENTS = simulated(6000)


def some_keys(random, rows, fields):
    """Few enough last bits that values fight for their places, and fields from few values to many."""
    values = random.integers(2**64, size=500, dtype=np.uint64) & ~np.uint64(0xFF8)
    return values[random.integers(np.geomspace(2, 500, fields).astype(int), size=(rows, fields))], values


@pytest.mark.parametrize(("rows", "fields"), [(1, 1), (600, 3), (300, 15)])
def test_common_values_are_counted_as_by_the_twin(rows, fields):
    random, shape = np.random.default_rng(rows), (fields, COMMON_VALUES)
    keys, _ = some_keys(random, rows, fields + 1)  # a list's column is none of theirs
    events = keys, (random.random(rows) < 0.3).astype(np.float32), random.integers(1, 9, rows).astype(np.float32)
    tables = np.zeros(shape, np.uint64), *(random.integers(3, size=shape, dtype=np.int32) for _ in range(2))
    ours, theirs = ([*map(np.copy, tables), np.ones((*shape, 4), np.float32)] for _ in range(2))
    count_common(*events, *ours)
    twins.count_common(*events, *theirs)
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize(("rows", "stride"), [(1, 3), (400, 1), (1001, 4)])
def test_known_values_are_counted_as_by_the_twin(rows, stride):
    random, fields = np.random.default_rng(rows), 5
    ours, theirs = (
        [np.zeros((fields, counting.SEEN_VALUES, 3), np.int32), np.zeros((fields, counting.FIELD_COUNTS), np.int64)]
        for _ in range(2)
    )
    keys, values = some_keys(random, 4 * rows, fields)
    for stretch, piece in enumerate(np.split(keys, 4)):
        rules = stride, values[:1].repeat(fields), stretch, random.integers(3, size=fields), random.random(fields) < 0.3
        counting.count_known(piece, *rules, *ours)
        twins.count_known(piece, *rules, *theirs)
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("stretches", [7, 12])
def test_the_falls_of_fields_are_the_twins(stretches):
    random, fields = np.random.default_rng(stretches), 400
    sizes = 2 ** random.integers(1, 11, (fields, counting.FIELD_COUNTS))
    history = random.integers(sizes // 2, sizes, (stretches, *sizes.shape))
    history[..., counting.CELLS] += history[..., counting.MISSING]
    history[..., counting.SAMPLED] += history[..., counting.KNOWN]
    history[:2, :10] = 0  # as after `accept`
    lifetime = random.integers(2, size=sizes.shape)
    falls = find_falls(history, lifetime)
    np.testing.assert_allclose(falls, twins.find_falls(history, lifetime), atol=1e-12)
    assert all(0 < np.count_nonzero(kind) < fields for kind in falls.reshape(2, fields))


@pytest.mark.parametrize(("stretches", "rate"), [(7, 0.3), (12, 0.3), (12, 0.002)])
def test_the_moves_of_rates_are_the_twins(stretches, rate):
    random, places = np.random.default_rng(stretches), 2 * COMMON_VALUES
    is_late = np.arange(stretches)[:, None] >= stretches - 3
    shares = np.geomspace(0.01, 0.2, places) * np.where(is_late, random.uniform(0.2, 4, places), 1)
    events = random.binomial(5000, random.permuted(shares, axis=1) if rate < 0.01 else shares)
    clicks = random.binomial(events, rate * np.where(is_late, random.uniform(0, 1.2, places), 1))
    own = np.stack([events, clicks, 3 * events - clicks, 2 * clicks], axis=-1).astype(float)
    all_clicks = clicks.max(1) + random.binomial(1000, rate, stretches)
    totals = np.column_stack([[5000.0] * stretches, all_clicks, 15_000 - all_clicks, 2 * all_clicks])
    slots, large, counts = random.permutation(13)[:stretches], np.arange(1, places, 2), np.zeros((13, places, 4), "f")
    counts[slots], moves = own, np.zeros(3)

    spread, shift, error, segments = find_moves(totals, counts, slots, large, moves)
    expected = np.array([twins.segment_of(own[:, place], totals) for place in large]).T
    np.testing.assert_allclose(segments, expected, atol=1e-6)
    assert (shift, error) == pytest.approx(twins.shift_of(totals))
    assert spread == pytest.approx(np.ptp([log_odds(stretch) for stretch in totals[REFERENCE]]))
    assert moves == pytest.approx([abs(shift), *(expected[2] * (expected[3] > 3)).reshape(2, -1).max(1)])
    assert 0 < np.count_nonzero(segments[2]) < len(large)


def test_counts_are_the_sums_of_the_labels_and_the_weights():
    events = replace(EVENTS, weights=np.arange(len(EVENTS), dtype=np.float32) % 7)
    sums = len(events), events.labels.sum(), events.weights.sum(), events.weights.dot(events.labels)
    assert counts_of(events) == sums


@pytest.mark.parametrize("size", [50, 700, 3000])
@pytest.mark.parametrize("is_asked", [False, True])
def test_kept_events_are_those_that_their_places_draw_whenever_they_are_asked_for(size, is_asked):
    kept, events = KeptEvents(), replace(EVENTS, times=np.arange(len(EVENTS), dtype=float))
    for number, start in enumerate(range(0, len(events), size)):
        kept.add(events[start : start + size], 10**9 + start, (0.9, 0.1))
        if number % 45 == 2:
            kept.end_stretch()
        if is_asked:
            kept.state()
    is_drawn = (10**9 + events.times) * ((5**0.5 - 1) / 2) % 1 < np.where(events.labels, 0.9, 0.1)
    np.testing.assert_array_equal(kept.state().arrays["times"], np.flatnonzero(is_drawn))


def test_names_do_not_depend_on_when_they_are_asked_for():
    random, features = np.random.default_rng(0), FeatureSettings(label="y", categorical=["ad"], numeric=["price"])
    events = Encoder(features).encode_records([{"ad": f"a{n % 20}", "price": n % 3, "y": 0} for n in range(3000)]).batch
    fields, keys = np.repeat([0, 1], [20, 3]), np.concatenate([events.keys[:20, 0], events.keys[:3, 1]])
    prompt, late, sizes = Spellings(features), Spellings(features), set()
    for number, start in enumerate(range(0, len(events), 50)):
        is_large = random.random(len(keys)) < 0.9
        for spellings in (prompt, late):
            spellings.look_for(fields[is_large], keys[is_large], events[start : start + 50])
        sizes.add(len(prompt.known()) - is_large[:20].sum())
        if number % 12 == 11:
            assert late.known() == prompt.known()
    assert min(sizes) < 0 and late.known()  # some wait for an event that has its text
    assert all(name == f"a{keys.tolist().index(key)}" for (_, key), name in late.known().items())
    assert late.of(1, int(keys[20])) == "0"
