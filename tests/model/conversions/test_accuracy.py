"""The conversion model alone, taught campaigns whose rates are known."""

from typing import NamedTuple

import numpy as np
import pytest

from onnstream.model.conversions.learner import ConversionLearner, Lessons
from onnstream.model.conversions.slots import Slots
from onnstream.model.conversions.weights import FACTOR_SUM, ON_LINEAR, ON_SPEED, SCORING_WIDTH, SPANS, SPEED, span_ends
from onnstream.model.settings import ConversionModelSettings
from onnstream.model.state import ModelSnapshot
from onnstream.stream.store.upgrade.model import upgrade_model
from tests.support.campaigns import DAY, HOUR, WEEK, Campaign

pytestmark = pytest.mark.slow

QUICK, SLOW = Campaign("quick", 0.1, 2 * HOUR), Campaign("slow", 0.2, 36 * HOUR)
SHAPES = {  # of delays, as multiples of the campaign's own
    "exponential": lambda random, count: random.exponential(1, count),
    "long tail": lambda random, count: random.lognormal(-1, 2, count),
    "at once or much later": lambda random, count: np.where(
        random.random(count) < 0.6, 1e-4, random.uniform(1, 4, count)
    ),
    "all alike": lambda random, count: np.ones(count),
}


class Stream(NamedTuple):
    lessons: Lessons
    probes: list[Slots]  # for each campaign, clicks by new users
    counted: list[float]  # the share of its clicks that convert within the window, whether or not that is known yet


def keys_of(campaigns, fields, random):
    """The campaign, a site and a device; then its advertiser, a user, ten constants and fields of 2 to 1,000 values."""
    count = len(campaigns)
    columns = [campaigns, random.integers(30, size=count), random.integers(3, size=count)]
    columns += [campaigns, random.integers(2**40, size=count), *np.zeros((10, count), int)]
    columns += [random.zipf(1.3, count) % values for values in ([2, 5, 10, 100, 1000] * 5)[: max(fields - 15, 0)]]
    mixed = (np.transpose(columns[:fields]) * 64 + np.arange(1, 1 + fields)).astype(np.uint64) * np.uint64(
        0x9E3779B97F4A7C15
    )
    return np.ascontiguousarray(mixed ^ mixed >> np.uint64(32))


def stream_of(
    campaigns, days, clicks_a_day, *, fields=3, seed=0, window=WEEK, shape="exponential", is_daily=False, weights=(1,)
):
    """The lessons come as their spans close, or else each day's at once and in any order."""
    random, ends = np.random.default_rng(seed), span_ends(window)
    runs = [(campaign.first_day, min(campaign.last_day, days)) for campaign in campaigns]
    times = [DAY * random.uniform(first, last, round(clicks_a_day * (last - first))) for first, last in runs]
    names = [campaign.name for campaign in campaigns]  # those of one name are one campaign, whose rate changes
    of, times = np.repeat(np.arange(len(campaigns)), list(map(len, times))), np.concatenate(times)
    numbers, rates, mean_delays = np.transpose([(names.index(each.name), *each[1:3]) for each in campaigns])[:, of]
    delays = np.where(random.random(len(of)) < rates, mean_delays * SHAPES[shape](random, len(of)), np.inf)
    converts_in, closes = np.searchsorted(ends, delays), times[:, None] + ends
    clicks, spans = np.nonzero((closes <= days * DAY) & (np.arange(SPANS) <= converts_in[:, None]))
    closes = closes[clicks, spans]
    order = np.argsort(closes // DAY + random.random(len(closes)) if is_daily else closes)
    clicks, spans, slots = clicks[order], spans[order], keys_of(numbers.astype(int), fields, random)
    importance = random.choice(np.array(weights, np.float32), len(of))
    return Stream(
        Lessons(Slots(slots[clicks], fields), spans, converts_in[clicks] == spans, importance[clicks]),
        [Slots(keys_of(np.full(1000, names.index(name)), fields, random), fields) for name in names],
        [(delays[of == number] <= window).mean() for number in range(len(campaigns))],
    )


def new_model(stream):
    return ConversionLearner(ConversionModelSettings(table_mb=16), stream.lessons.slots.plain, 0)


def teach(model, stream, start=0, stop=None, at_once=8192):
    (keys, plain), *rest = stream.lessons
    stop = stop or len(keys)
    parts = [slice(first, min(first + at_once, stop)) for first in range(start, stop, at_once)]
    return np.concatenate(
        [model.learn(Lessons(Slots(keys[part], plain), *(each[part] for each in rest))) for part in parts]
    )


def prices(stream, model=None):
    if model is None:
        teach(model := new_model(stream), stream)
    return [float(model.score(probes).mean()) for probes in stream.probes]


@pytest.mark.parametrize(
    ("rate", "hours", "fields"), [(0.3, 17, 3), (0.4, 1, 3), (0.03, 2, 3), (0.3, 8, 5), (0.35, 4, 39), (0.04, 3, 39)]
)
@pytest.mark.parametrize("seed", range(3))
def test_a_day_old_campaign_is_within_a_quarter_of_its_rate(rate, hours, fields, seed):
    older = [QUICK._replace(last_day=2), SLOW._replace(last_day=2)]
    stream = stream_of([*older, Campaign("new", rate, hours * HOUR, first_day=9)], 10, 5000, fields=fields, seed=seed)
    assert prices(stream)[2] == pytest.approx(stream.counted[2], rel=0.25)


@pytest.mark.parametrize("seed", [0, 12])  # whose first conversions come thick and fast
def test_a_slow_campaign_is_not_overpriced_before_any_window_has_closed(seed):
    stream = stream_of([QUICK, SLOW, Campaign("new", 0.3, 17 * HOUR, first_day=4)], 5, 4000, seed=seed)
    assert prices(stream)[:2] == pytest.approx(stream.counted[:2], rel=0.2)


@pytest.mark.parametrize("fields", [3, 15, 39])
def test_prices_are_near_the_plain_count_just_after_a_lump_of_lessons(fields):
    streams = (stream_of([QUICK, SLOW], 10, 1000, fields=fields, seed=seed, is_daily=True) for seed in range(4))
    errors = np.log([np.divide(prices(stream), stream.counted) for stream in streams])
    assert np.sqrt(np.mean(errors**2)) < 0.07


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("rates", "clicks"), [((0.6, 0.3), 2000), ((0.005, 0.01), 60_000)], ids=["common", "rare"])
@pytest.mark.parametrize("delay", [0.001, 0.2, 0.7])
def test_any_rate_and_any_delay_are_learned(shape, rates, clicks, delay):
    campaigns = [Campaign(str(rate), rate, delay * DAY) for rate in rates]
    stream = stream_of(campaigns, 5, clicks / 5, window=DAY, shape=shape, is_daily=True)
    assert prices(stream) == pytest.approx(stream.counted, rel=0.15)


def test_events_count_by_their_weights_whatever_the_unit():
    plain, heavy = (stream_of([QUICK, SLOW], 10, 1000, weights=each) for each in ((1, 4), (500, 2000)))
    assert prices(heavy) == pytest.approx(prices(plain), rel=1e-3)
    assert prices(plain) == pytest.approx(plain.counted, rel=0.1)

    stream = stream_of([Campaign("a", 0.1, HOUR), Campaign("b", 0.3, HOUR)], 5, 2000, window=DAY)
    keys, (a, b) = stream.lessons.slots.keys, (probes.keys[0, 0] for probes in stream.probes)
    stream.lessons.weights[keys[:, 0] == a] = 3
    keys[keys[:, 0] == b, 0] = a
    assert prices(stream)[0] == pytest.approx(0.15, rel=0.08)


@pytest.mark.parametrize("fields", [3, 15])
@pytest.mark.parametrize("rate", [0.1, 0.26, 0.4])
def test_a_step_is_followed_within_a_thousand_conversions_and_leaves_other_campaigns_be(rate, fields):
    before, after = Campaign("a", 0.2, HOUR, last_day=15), Campaign("a", rate, HOUR, first_day=15)
    stream = stream_of([before, after, QUICK], 15 + 1000 / rate / 2000, 2000, window=DAY / 2, fields=fields)
    _, stepped, other = prices(stream)
    assert stepped == pytest.approx(rate, rel=0.08) and other == pytest.approx(QUICK.rate, rel=0.15)


def test_a_slow_drift_and_a_step_of_many_small_campaigns_are_followed():
    drift = [Campaign("a", 0.1 * 1.03**day, HOUR, day, day + 1) for day in range(24)]
    assert prices(stream_of([*drift, QUICK], 24, 2000, window=DAY / 2))[-2] == pytest.approx(drift[-1].rate, rel=0.12)
    small = [Campaign(str(n), rate, HOUR, *days) for rate, days in ((0.2, (0, 10)), (0.1, (10, 13))) for n in range(50)]
    stream = stream_of(small, 13, 50, window=DAY / 2)
    assert np.mean(prices(stream)) == pytest.approx(np.mean(stream.counted[50:]), rel=0.1)


def test_how_lessons_are_cut_into_calls_changes_no_bit():
    stream = stream_of([QUICK, SLOW], 3, 500, fields=20, weights=(1, 3))
    one, other = new_model(stream), new_model(stream)
    np.testing.assert_array_equal(teach(one, stream), teach(other, stream, at_once=37))
    assert prices(stream, one) == prices(stream, other)


@pytest.mark.parametrize("converts", [False, True])
def test_a_feed_in_which_all_clicks_or_none_convert_leaves_it_finite_and_able_to_learn(converts):
    faulty = Campaign("quick", float(converts), 1, last_day=3)
    stream = stream_of([faulty, QUICK._replace(first_day=3)], 13, 2000, window=DAY, fields=5)
    teach(model := new_model(stream), stream)
    assert model.is_finite() and prices(stream, model)[1] == pytest.approx(stream.counted[1], rel=0.12)


@pytest.mark.parametrize("fields", [3, 15])
def test_a_checkpoint_with_adagrads_sums_scores_as_it_did_and_goes_on(fields):
    stream = stream_of([QUICK, SLOW], 20, 1000, fields=fields)
    half, model, resumed = len(stream.lessons.spans) // 2, new_model(stream), new_model(stream)
    teach(model, stream, stop=half)
    parts = model.export("checkpoint")
    table = np.hstack([parts["rows"]["weights"][:, :SCORING_WIDTH], parts["learner"]["rest"]])
    rest = table[:, [SPEED, FACTOR_SUM, ON_LINEAR, ON_SPEED]]
    old = {name: array for name, array in parts["learner"].items() if name not in model._filter}
    old |= {"rest": rest, "lessons": old.pop("counts")[:1]}
    parts["rows"]["weights"] = parts["rows"]["weights"][:, :SCORING_WIDTH]
    common = np.vstack([parts["dense"]["common"][0], np.r_[1000, np.full(SPANS, 100)]])
    stored = parts | {"dense": {"common": common}, "learner": old}
    stored = {part: {f"conversion:{name}": each for name, each in arrays.items()} for part, arrays in stored.items()}
    definition = {"conversions": {}, "layout": {"row": range(fields)}}
    parts = upgrade_model(ModelSnapshot(definition, stored)).parts
    resumed.restore({"dense": parts["cvr"], "rows": parts["cvr"], "learner": parts["cvr_learner"]})
    assert prices(stream, resumed) == prices(stream, model)
    for start in range(half, 2 * half - 20_000, 20_000):
        teach(resumed, stream, start, start + 20_000)
        assert prices(stream, resumed) == pytest.approx(stream.counted, rel=0.12)
