import pytest

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.stream.publishing.publisher import Publisher
from onnstream.stream.store.settings import StoreSettings
from tests.support.campaigns import HOUR, Campaign, clicks_on, conversion_loop, replay

BLIND = FeatureSettings(categorical=("site", "device"), time="ts")
FAIR = [Campaign(f"fair {number}", 0.1, 5 * HOUR) for number in range(19)]


def pricing_after(clicks, folder=None, stop_at=None):
    loop = conversion_loop(BLIND, monitored=["campaign"])
    publisher = folder and Publisher(StoreSettings(url=str(folder)), loop.trainer, periodic=False)
    replay(loop, clicks.batch(BLIND, ["campaign"]), clicks.converted_at, publisher, stop_at)
    assert list(loop.status().pricing) == ["cvr"]
    return loop.status().pricing["cvr"], loop.status().totals.conversions


@pytest.fixture(scope="module")
def clicks():
    return clicks_on([*FAIR, Campaign("poor", 0.04, 5 * HOUR)], 3, 500)


def test_a_campaign_that_converts_less_is_listed_before_any_window_has_closed(clicks):
    pricing, totals = pricing_after(clicks)
    assert (totals.matured.events, [each.value for each in pricing.mispriced]) == (0, ["poor"])
    assert pricing.mispriced[0].low < 2.4 < pricing.mispriced[0].high
    _, predicted, observed = map(sum, zip(*pricing.counters["campaign"].values(), strict=True))
    assert (predicted, observed) == pytest.approx((totals.expected_so_far, totals.observed_so_far))


def test_clicks_that_wait_through_a_restart_still_count_for_their_values(clicks, tmp_path):
    pricing_after(clicks, tmp_path, stop_at=12_000)
    assert pricing_after(clicks, tmp_path) == pricing_after(clicks)
