import numpy as np
import pytest

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.stream.visitors import Visitors
from tests.support.fatigue import FEATURES, PLAIN, START, encoded, sessions
from tests.support.streams import new_loop, run_loop, weights_of


def follow(visitors, seconds, features=PLAIN):
    """A second has 1,000 events. A new user comes with every 30th, and a new ad with every 100th."""
    for second in seconds:
        numbers = range(1000 * second, 1000 * second + 1000)
        batch = encoded([{"user": n // 30, "ad": n // 100, "site": n % 7, "click": 0} for n in numbers], features)
        patience = visitors.follow(batch, START + second, numbers.stop, 9.5)
    return patience


def test_users_wait_for_the_events_of_one_delay_and_ads_do_not():
    visitors = Visitors(PLAIN)
    assert follow(visitors, range(10)).events == 0
    patience = follow(visitors, range(10, 40))
    assert (patience.events, patience.in_fields.tolist()) == (10_000, [True, False, False])


def test_what_is_known_of_a_field_outlasts_a_restart_with_other_fields():
    features, before = FeatureSettings(label="click", categorical=("ad", "user"), numeric=("price",)), Visitors(PLAIN)
    follow(before, range(20))
    after = Visitors(features)
    after.restore(before.state())
    patience = after.follow(encoded([{"click": 0}], features), START + 20, 20_001, 9.5)
    assert (patience.events, np.flatnonzero(patience.in_fields).tolist()) == (9001, [1])


@pytest.mark.slow
@pytest.mark.parametrize("features, most", [(FEATURES, 1.1), (PLAIN, 1.4)], ids=["history", "plain"])
def test_servers_do_not_price_a_whole_visit_like_its_first_showing(features, most):
    """Labels wait a minute. Where users got their rows at once, the servers predicted twice the clicks that came."""
    events = encoded(sessions(60_000, 100, seconds_apart=3))
    loop = run_loop(new_loop(features.model_copy(update={"label_delay_seconds": 60})), events[:44_000])
    predicted = 0.0
    for first in range(50_000, len(events), 1000):
        predicted += loop.trainer.learner.score(events[first : first + 1000]).sum()
        run_loop(loop, events[first - 6000 : first - 5000])
    assert 0.9 < predicted / events.labels[50_000:].sum() < most


def test_a_learner_that_is_resumed_while_users_wait_ends_in_the_same_bits(tmp_path):
    features, events = PLAIN.model_copy(update={"label_delay_seconds": 20}), encoded(sessions(16_000, 100))
    for stop_at in (12_000, None):
        resumed = run_loop(new_loop(features), events, tmp_path, stop_at)
    whole = run_loop(new_loop(features), events)
    assert weights_of(resumed) == weights_of(whole) != weights_of(run_loop(new_loop(PLAIN), events))
