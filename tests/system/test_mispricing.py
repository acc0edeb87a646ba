"""The default model on traffic in which a few advertisers get other outcomes than it can know."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.service.training.report.reading import START, rows_of, save_log, show_report
from tests.support.browser import cut_off_on_a_phone
from tests.support.commands import call, call_json
from tests.support.processes import write_config
from tests.support.servers import serving

MARKUP = "<img src=x onerror=alert(1)>`$x"
FEATURES = {"label": "click", "categorical": ["site", "device"]}
MONITOR = {"fields": ["advertiser"]}


def traffic(count, rate, halved=(), seed=0):
    """200 advertisers. The three largest have a twentieth of the impressions each."""
    random = np.random.default_rng(seed)
    shares = np.r_[[0.05] * 3, 0.85 * random.dirichlet([2] * 197)]
    advertiser, site, device = random.choice(200, count, p=shares), *random.integers(20, size=(2, count))
    ctr = rate * random.lognormal(-0.08, 0.4, 20)[site] * np.where(np.isin(advertiser, halved), 0.5, 1)
    names = np.array([MARKUP, *(f"a{number}" for number in range(1, 200))])
    return {"advertiser": names[advertiser], "site": site, "device": device % 3, "click": random.random(count) < ctr}


def test_at_rare_clicks_three_advertisers_at_half_head_the_list_on_every_page(tmp_path, page):
    save_log(tmp_path, traffic(2_000_000, 0.002, halved=[0, 1, 2]), FEATURES, monitor=MONITOR)
    halved = {f"advertiser = {name}" for name in (MARKUP, "a1", "a2")}

    printed = show_report(page, tmp_path, "--save").stdout
    rows = rows_of(page, "#mispriced-ctr")
    assert {row[0] for row in rows} == halved
    assert all(
        row[2].startswith("overbid by") and " ".join(row[:2]) in " ".join(printed.replace("|", "").split())
        for row in rows
    )
    expect(page.locator("body")).to_contain_text("3 monitored values are surely mispriced")
    expect(page.locator("#mispriced")).to_contain_text("197 of 200 values have too few clicks")

    with serving(tmp_path) as server:
        page.goto(str(server.base_url))
        expect(page.locator("#pricing-ctr")).to_contain_text("Of 200 values of advertiser, 3 surely get")
        assert rows_of(page, "#pricing-ctr") == rows
        assert (page.locator("#pricing-card img").count(), cut_off_on_a_phone(page)) == (0, [])
        expect(page.locator("#pricing-hint")).to_be_hidden()
        labels = {"field": "advertiser", "value": "a1"}
        observed = next(row[4] for row in rows if row[0].endswith("a1"))
        assert server.metric("progressive_value_clicks_total", **labels) == int(observed)


@pytest.mark.parametrize("count", [5_000, 300_000])
def test_a_young_model_lists_nobody_where_none_is_mispriced(tmp_path, count):
    save_log(tmp_path, traffic(count, 0.002), FEATURES | {"categorical": ["site", "advertiser"]}, monitor=MONITOR)
    assert call_json(tmp_path, "train", "log.csv")["mispriced"] == {"ctr": []}


def test_a_holdout_is_judged_alone_and_a_later_epoch_not_at_all(tmp_path):
    before, after = traffic(40_000, 0.1), traffic(40_000, 0.1, halved=[1], seed=1)
    after["click"] &= np.random.default_rng(0).random(40_000) < np.where(after["advertiser"] == "a1", 0.5, 1)
    columns = {name: np.r_[before[name], after[name]] for name in before}
    save_log(tmp_path, columns, FEATURES | {"categorical": ["device", "advertiser"]}, monitor=MONITOR)
    found = call_json(tmp_path, "train", "log.csv", "--holdout", 0.5, "--epochs", 2)["mispriced"]["ctr"][0]
    assert (found["value"], found["among"]) == ("a1", after["click"].sum())
    assert found["observed"] == after["click"][after["advertiser"] == "a1"].sum()


def test_conversions_have_a_list_of_their_own_and_pages_say_how_to_get_one(tmp_path, page):
    columns, random = traffic(60_000, 0.3), np.random.default_rng(1)
    converts = columns["click"] & (random.random(60_000) < np.where(columns["advertiser"] == "a2", 0.4, 0.1))
    columns["ts"] = START + np.arange(60_000)
    columns["sold"] = np.where(converts, (columns["ts"] + random.integers(1, 500, 60_000)).astype(str), "")
    sections = {"conversions": {"column": "sold", "window_seconds": 600}}
    save_log(tmp_path, columns, FEATURES | {"time": "ts"}, monitor=MONITOR, **sections)

    show_report(page, tmp_path, "--save")
    ((value, _, stake, *_),) = rows_of(page, "#mispriced-cvr")
    assert (value, stake.split()[0], stake.split()[-1]) == ("advertiser = a2", "underbid", "conversions")
    expect(page.locator("#mispriced-ctr")).to_contain_text("none surely gets more or fewer clicks")

    with serving(tmp_path) as server:
        page.goto(str(server.base_url))
        expect(page.locator("#pricing-cvr")).to_contain_text(stake)
        write_config(tmp_path, features=FEATURES | {"time": "ts"}, table={"memory_mb": 16}, **sections)
        call(tmp_path, "train", "log.csv", "--resume", "--save")
        expect(page.locator("#pricing-hint")).to_be_visible()
        expect(page.locator("#pricing-cvr")).to_be_hidden()
