"""/choose and an A/B test, on a real server with two workers."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from onnstream.stream.store.roster import Roster
from tests.support.processes import wait_for
from tests.support.servers import PROBE, Author, named_author, serving

AUCTION = {"features": PROBE, "candidates": [{"ad": 1}, {"ad": "new"}, {"ad": "newer"}], "values": [0.6, 1, 0.95]}
REQUESTS = [AUCTION | {"seed": f"auction-{n}", "name": (None, "wide", "wide")[n % 3]} for n in range(60)]
SERVE = {"workers": 2, "models": ["main", "wide"]}


@pytest.fixture
def folder(tmp_path):
    wide = named_author(str(tmp_path / "snapshots"), "wide")
    Author(tmp_path / "snapshots").publish(), wide.publish(), wide.publish("delta")
    return tmp_path


def choices_of(answers):
    return [(each["name"], each["version"], each["choice"]) for each in answers]


def from_each_worker(server, ask):
    """A stopped worker takes no connection."""
    answers = []
    for other in server.workers():
        other.suspend()
        try:
            answers.append(ask())
        finally:
            other.resume()
    return answers


def assert_counted(server, page, answers):
    page.goto(str(server.base_url))
    for name in SERVE["models"]:
        ctr, choices = (np.array([each[key] for each in answers if each["name"] == name]) for key in ("ctr", "choice"))
        rows, best = np.arange(len(ctr)), (ctr * AUCTION["values"]).argmax(axis=1)
        greedy, chosen, explored = ctr[rows, best].sum(), ctr[rows, choices].sum(), (choices != best).sum()
        assert 0 < explored < len(ctr)
        expected = {
            "model_answers": len(ctr),
            "choose_choices": len(ctr),
            "choose_explored": explored,
            "choose_greedy_clicks": pytest.approx(greedy),
            "choose_chosen_clicks": pytest.approx(chosen),
        }
        for counter, count in expected.items():
            wait_for(lambda: server.metric(f"{counter}_total", name=name) == count, 30)  # noqa: B023
        cells = page.locator("#choices tr", has_text=name).locator("td")
        expect(cells).to_have_text([name, str(len(ctr)), re.compile("%"), re.compile("%")])
        shares = [float(text.rstrip("%")) / 100 for text in cells.all_inner_texts()[2:]]
        assert shares == pytest.approx([explored / len(ctr), 1 - chosen / greedy], abs=0.00051)


def test_a_seed_gives_one_choice_on_every_worker_and_route_and_after_a_restart(folder, page):
    with serving(folder, SERVE) as server:
        wait_for(lambda: server.answers("/readyz"))  # and so the listed models are loaded too
        first, second = from_each_worker(server, lambda: [server.choose(**each) for each in REQUESTS])
        batched = server.post("/choose/batch", json={"requests": REQUESTS}).json()["responses"]
        assert first == second and choices_of(first) == choices_of(batched)
        assert {each[:2] for each in choices_of(first)} == {("main", 1), ("wide", 2)}

        refused = server.post("/choose/batch", json={"requests": [*REQUESTS, AUCTION | {"name": "a-stranger"}]})
        assert refused.status_code == 422 and "a-stranger" not in server.get("/metrics").text
        assert_counted(server, page, first + second + batched)
        assert [server.metric("predict_requests_total", code=code) for code in ("200", "422")] == [121, 1]
        wait_for(lambda: server.metric("predict_unknown_values_total", field="ad") == 360, 30)
        expect(page.locator("#listed")).to_have_text("A request may name main (version 1), wide (version 2).")

    with serving(folder, SERVE | {"workers": 1}) as server:
        wait_for(lambda: server.answers("/readyz"))
        assert [server.choose(**each) for each in REQUESTS] == first
        Roster(str(folder / "snapshots")).put_in_service("wide")
        wait_for(lambda: server.choose(**AUCTION, name="main")["name"] != server.choose(**AUCTION)["name"])
