"""The report's charts and tables of clicks and fields, in a browser."""

import re
import zlib

import numpy as np
import pyarrow
import pytest

from onnstream import Learner
from tests.service.training.report.reading import (
    START,
    drawn,
    marked,
    notice_with,
    notices,
    rows_of,
    save_log,
    show_report,
)
from tests.support.commands import call, simulated_site
from tests.support.logs import LOGS

FEATURES = {"label": "click", "categorical": ["ad", "site"], "time": "ts"}


def traffic(count, rate=0.1):
    random = np.random.default_rng(0)
    ad, site = random.integers(10, size=(2, count))
    click = random.random(count) < rate * (0.55 + ad / 10)
    return {"ts": START + np.arange(count), "ad": ad, "site": site.astype(str), "click": click.astype(int)}


def lose_clicks(columns, start, end, *, half=False):
    columns["click"][start + np.flatnonzero(columns["click"][start:end])[:: 1 + half]] = 0
    return columns


def test_a_sound_run_has_a_verdict_and_no_notice_and_its_names_stay_text(tmp_path, page):
    name, columns = "<script>$x$</script>", traffic(20_000)
    columns[name] = np.where(np.arange(20_000) % 3, columns.pop("ad").astype(str), "")
    save_log(tmp_path, columns, FEATURES | {"categorical": ["site", name]})
    show_report(page, tmp_path)
    assert (notices(page), page.locator("script").count(), len(page.requested)) == ([], 0, 1)
    assert re.match(r"The model has [\d.]+% less logloss than a constant", page.inner_text("#clicks .verdict"))
    assert [row[0] for row in rows_of(page, "#fields")] == [name, "site"]
    assert f"{name} is empty in 33.3%" in page.inner_text("#empty")
    assert "Never empty: site." in page.inner_text("#empty")


def test_a_learner_in_python_marks_and_ranks_all_of_its_frames(tmp_path, page):
    learner = Learner(features=FEATURES, table={"memory_mb": 16})
    frame = pyarrow.table(lose_clicks(traffic(40_000), 30_000, 40_000))
    for start in (0, 20_000):
        learner.learn(frame.slice(start, 20_000))
        learner.report(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert marked(page, "#clicks-rate", "The breaker was open") == pytest.approx((0.75, 1), abs=0.01)
    assert [row[0] for row in rows_of(page, "#fields")] == ["ad", "site"]
    assert "the final model's own estimate" in page.inner_text("#fields")


def test_asking_for_a_report_changes_no_score(tmp_path):
    save_log(tmp_path, traffic(5000), FEATURES | {"history": ["ad"]})
    call(tmp_path, "train", "log.csv", "--predictions", "without")
    call(tmp_path, "train", "log.csv", "--predictions", "with", "--report", "report.html")
    assert (tmp_path / "with").read_text() == (tmp_path / "without").read_text()


def assert_shows_half_lost_from_the_middle(page, words):
    assert marked(page, "#clicks-rate", words) == (pytest.approx(0.5, abs=0.06), 1)
    places, rates = drawn(page, "#clicks-rate")
    assert rates[places > 0.55].mean() / rates[places < 0.45].mean() == pytest.approx(0.5, abs=0.1)
    assert "no sign of progress" in page.inner_text("#clicks .verdict")
    assert "Lower is better" not in page.content()


def test_half_of_the_clicks_lost_on_ebnerd_show_with_their_place(tmp_path, page):
    log = LOGS["ebnerd"]
    columns = log.table().slice(0, 50_000).to_pydict()
    columns["label"] = lose_clicks({"click": np.array(columns["label"])}, 25_000, 50_000, half=True)["click"]
    save_log(tmp_path, columns, log.features.model_dump(exclude_defaults=True) | {"time": log.time})
    show_report(page, tmp_path)
    assert_shows_half_lost_from_the_middle(page, "%, against")
    places, saved = drawn(page, "#clicks-saving")
    assert saved[places > 0.6].max() < saved[(places > 0.1) & (places < 0.45)].min()
    assert re.search(r"From about event 2\d,\d{3} \(2023-05-18T19:", notice_with(page, "%, against"))


def test_rare_clicks_lost_where_the_guard_does_not_look_show_all_the_same(tmp_path, page):
    save_log(tmp_path, lose_clicks(traffic(240_000, 0.002), 120_000, 240_000, half=True), FEATURES)
    assert "WARNING rate_shift" not in show_report(page, tmp_path, "--holdout", 0.5).stdout
    assert_shows_half_lost_from_the_middle(page, "The click rate fell abruptly")
    assert "too short for the guard to judge smaller shifts" in page.inner_text("#checks")
    page.get_by_role("link", name="See which").click()
    assert page.url.endswith("#checks")

    groups = rows_of(page, "#clicks-calibration")
    assert sum(int(row[0].replace(",", "")) for row in groups) == 120_000
    assert page.locator(
        "#clicks-calibration [id^=PathCollection] > :is(path, use), #clicks-calibration [id^=PathCollection] g use"
    ).count() == len(groups)


def test_faults_that_end_are_marked_from_their_start_to_their_end(tmp_path, page):
    columns = lose_clicks(traffic(100_000), 20_000, 40_000)
    columns["site"][70_000:85_000] = ""
    save_log(tmp_path, columns, FEATURES)
    show_report(page, tmp_path)
    for chart in ("#clicks-rate", "#clicks-loss", "#clicks-saving", "#empty"):
        assert marked(page, chart, "much less: 0%") == pytest.approx((0.2, 0.4), abs=0.03)
        assert marked(page, chart, "The breaker was open") == pytest.approx((0.2, 0.4), abs=0.01)
        assert marked(page, chart, "has gone empty") == pytest.approx((0.7, 0.87), abs=0.04)
    places, saved = drawn(page, "#clicks-saving")
    assert saved[(places > 0.25) & (places < 0.35)].max() < 0
    assert re.search(r"event [\d,]+ \(.+Z\) to event [\d,]+ \(.+Z\). By then it", notice_with(page, "much less"))
    assert "which came after it" in page.inner_text("#clicks .verdict")
    area = page.get_attribute("#empty .strip path", "d")
    full = [float(x) for x in re.findall(r"V0\.0H([\d.]+)", area)]
    assert (min(full), max(full)) == pytest.approx((72, 85), abs=2)


def test_many_warnings_at_once_share_a_mark_and_are_folded_away_once_they_have_ended(tmp_path, page):
    names, columns = [f"f{number}" for number in range(9)], traffic(50_000, 0.3)
    columns["site"][20_000:30_000] = ""
    save_log(tmp_path, columns | dict.fromkeys(names, columns["site"]), FEATURES | {"categorical": ["ad", *names]})
    show_report(page, tmp_path)
    assert page.locator("#clicks-rate .mark text").all_text_contents() == ["1", "2", "3", "4+"]
    assert page.locator("#notices li:visible").count() == 6
    page.get_by_text("3 more that ended").click()
    assert page.locator("#notices li:visible").count() == 9
    page.locator("#clicks-rate .mark").last.locator("text").click()
    assert "has gone empty" in page.inner_text("li:target")


@pytest.mark.parametrize("options", [(), ("--epochs", 2)], ids=["once", "twice"])
def test_marks_keep_their_place_beside_a_holdout(tmp_path, page, options):
    save_log(tmp_path, lose_clicks(traffic(40_000), 20_000, 40_000), FEATURES)
    show_report(page, tmp_path, "--holdout", 0.25, *options)
    assert marked(page, "#clicks-rate", "much less")[0] == pytest.approx(0.5, abs=0.02)
    assert "does not look at the holdout, from event 30,000 on" in page.inner_text("#checks")
    if options:
        assert "The breaker is off with --epochs" in page.inner_text("#checks")
    else:
        assert marked(page, "#clicks-rate", "breaker") == pytest.approx((0.5, 0.75), abs=0.01)


def test_marks_keep_their_place_in_a_resumed_run_and_a_held_checkpoint_has_a_notice(tmp_path, page):
    columns = lose_clicks(traffic(45_000), 30_000, 45_000)
    for end in (20_000, 40_000, 45_000):
        save_log(tmp_path, {name: column[:end] for name, column in columns.items()}, FEATURES)
        show_report(page, tmp_path, "--save", "--resume", "--name", "wide", status=int(end > 20_000))
        if end == 40_000:
            assert marked(page, "#clicks-rate", "Warning rate_shift") == pytest.approx((0.5, 1), abs=0.02)
            assert "onnstream accept --name wide" in notice_with(page, "is saved, but is not served")
    assert "stands from before this run" in notice_with(page, "Warning rate_shift")


def test_marks_keep_their_place_among_rows_of_totals(tmp_path, page):
    columns = traffic(3000) | {"shown": np.full(3000, 500)}
    columns["click"] = np.random.default_rng(0).binomial(500, np.where(np.arange(3000) < 2000, 0.01, 0.002))
    save_log(tmp_path, columns, FEATURES | {"impressions": "shown"})
    show_report(page, tmp_path)
    assert marked(page, "#clicks-rate", "Warning rate_shift") == pytest.approx((2 / 3, 1), abs=0.08)
    places, rates = drawn(page, "#clicks-rate")
    assert rates[places < 0.6].mean() == pytest.approx(0.01, rel=0.05)


def test_all_of_39_fields_are_shown_and_their_bars_are_printed(tmp_path, page):
    random, columns = np.random.default_rng(0), traffic(3000, 0.3)
    names = [f"a_long_name_for_the_field_{number}" for number in range(38)]
    columns |= {name: random.choice(["", "x", "y"], 3000) for name in names}
    save_log(tmp_path, columns, FEATURES | {"categorical": [*names, "ad"]})
    show_report(page, tmp_path)
    ranked = [row[0] for row in rows_of(page, "#fields")]
    assert sorted(ranked) == sorted([*names, "ad"])
    assert "Only the first 12 fields are paired" in page.inner_text("#pairs")
    page.get_by_text("54 weaker pairs").click()
    assert page.locator("#pairs tr:visible").count() == 66
    assert page.locator("#empty .strip:visible").count() == 8

    def bars_printed():
        streams = re.findall(
            rb"FlateDecode[^>]*>> stream\n(.*?)\nendstream", page.pdf(print_background=False), re.DOTALL
        )
        return sum(len(re.findall(rb" re\nf\n", zlib.decompress(stream))) for stream in streams)

    with_bars = bars_printed()
    page.emulate_media(media="print")
    assert page.locator("#empty .strip").evaluate_all("all => all.filter(each => each.checkVisibility()).length") == 38
    page.locator("#pairs tr > :nth-child(2) > *").evaluate_all("all => all.forEach(each => each.remove())")
    assert with_bars - bars_printed() == 66


def test_one_click_is_called_too_few_and_no_field_is_ranked(tmp_path, page):
    save_log(tmp_path, traffic(2000) | {"click": (np.arange(2000) == 1000).astype(int)}, FEATURES)
    show_report(page, tmp_path)
    assert notice_with(page, "too few clicks to judge a model: 1 in 2,000 rows")
    assert notice_with(page, "worse than a constant")
    assert "The fields are not ranked" in page.inner_text("#matters")
    assert "Every field has a value" in page.inner_text("#empty")


def test_a_holdout_with_few_clicks_is_called_so_and_the_fields_are_still_ranked(tmp_path, page):
    columns = traffic(2000) | {"click": (np.arange(2000) % 10 == 0).astype(int), "ad": np.arange(2000) % 5}
    save_log(tmp_path, columns, FEATURES)
    show_report(page, tmp_path, "--holdout", 0.1)
    assert notice_with(page, "too few clicks to judge a model: 20 in 200 rows")
    assert rows_of(page, "#fields")[0][0] == "ad"


def test_a_logged_score_is_measured_and_drawn_beside_ours(tmp_path, page):
    simulated_site(tmp_path, features={"logged_ctr": "p"}, monitor={"recent_events": 1000})
    show_report(page, tmp_path, file="clicks.csv")
    assert page.get_by_role("columnheader", name="logged_ctr").count() == 2
    assert drawn(page, "#clicks-loss", "second")[1].mean() < drawn(page, "#clicks-loss")[1].mean()
    assert "time is not set" in page.inner_text("#checks")
