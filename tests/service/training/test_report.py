import json
import re

import numpy as np

from tests.support.commands import call, simulated_site

pytest_plugins = ["tests.support.browser"]


def report_on(folder, events, *options):
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, events)))
    call(folder, "train", "log.jsonl", "--report", "report.html", *options)
    return folder / "report.html"


def test_report_is_self_contained_ranks_what_matters_and_keeps_names_as_text(tmp_path):
    name, random = "<script>$x$</script>", np.random.default_rng(0)
    simulated_site(tmp_path, features={"categorical": ["noise", name], "numeric": []})
    events = [{"click": random.random() < (0.1, 0.6)[n % 2], name: n % 2, "noise": n % 7} for n in range(4000)]
    page = report_on(tmp_path, events).read_text()
    assert page.count("<svg") == 3
    assert "<script" not in page
    assert "<li>" not in page
    assert not re.search(r'(src|href)="[^#]', page)
    assert page.index("<td>&lt;script&gt;$x$&lt;/script&gt;</td>") < page.index("<td>noise</td>")


def test_one_click_is_called_too_few_and_no_field_is_ranked(tmp_path):
    simulated_site(tmp_path, features={"categorical": ["noise"], "numeric": []})
    page = report_on(tmp_path, [{"click": n == 1000, "noise": n % 7} for n in range(2000)]).read_text()
    assert "too few clicks to judge a model: 1 in 2,000 rows" in page
    assert "worse than a constant" in page
    assert "noise" not in page


def test_a_holdout_with_few_clicks_is_called_so_and_the_fields_are_still_ranked(tmp_path):
    simulated_site(tmp_path, features={"categorical": ["ad"], "numeric": []})
    events = [{"click": n % 10 == 0, "ad": n % 5} for n in range(2000)]
    page = report_on(tmp_path, events, "--holdout", 0.1).read_text()
    assert "too few clicks to judge a model: 20 in 200 rows" in page
    assert "<td>ad</td>" in page


def test_on_a_phone_every_figure_is_on_the_screen_and_every_label_can_be_read(tmp_path, page):
    simulated_site(tmp_path, features={"logged_ctr": "p"}, monitor={"recent_events": 1000})
    call(tmp_path, "train", "clicks.csv", "--report", "report.html")
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    assert page.get_by_role("cell", name="logloss of a constant").count() == 2
    assert page.locator("td, svg").evaluate_all("all => all.every(each => each.getBoundingClientRect().right <= 390)")
    pixels = page.locator("svg text").evaluate_all(
        "all => all.map(text => parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a)"
    )
    assert len(pixels) > 30
    assert min(pixels) >= 11
