"""No damaged order passes for a whole one, or for none."""

import pytest

from onnstream.stream.store.orders import Pin
from onnstream.stream.store.roster import Roster
from onnstream.stream.store.settings import url_of_model
from tests.stream.store.history import EVENTS, STEP, History
from tests.support.commands import call, call_json, simulated_site
from tests.support.processes import free_port, wait_for
from tests.support.servers import Author, serving, serving_here
from tests.support.streams import new_loop, run_loop

DAMAGED = ["", '{"version": 1', "{}", '{"version": "1"}', '{"version": 99}']


@pytest.fixture
def folder(tmp_path):
    """The store, beside a configuration."""
    simulated_site(tmp_path, 100, kafka={"bootstrap_servers": f"127.0.0.1:{free_port()}"})
    return tmp_path / "snapshots"


@pytest.fixture
def promoted(folder):
    """A store of three models, with `wide-2` in service."""
    roster = Roster(str(folder))
    Author(folder).publish()
    for name in ("wide", "wide-2"):
        Author(url_of_model(roster.url, name)).publish()
        roster.add(name)
    roster.put_in_service("wide-2")
    return folder


def lay(path, text):
    path.unlink() if text is None else path.write_text(text)


def finding_on_store(folder):
    lines = call(folder.parent, "check", "clicks.csv", status=1).stdout.splitlines()
    (line,) = (line for line in lines if line.split()[:2] == ["FAILED", "store"])
    return line


@pytest.mark.slow
def test_a_new_server_with_an_empty_pin_serves_nothing_and_says_why_until_it_is_mended(tmp_path):
    author = Author(tmp_path / "snapshots")
    author.publish(), author.publish()
    (tmp_path / "snapshots/pin.json").touch()
    with serving(tmp_path) as server:
        wait_for(lambda: server.answers("/readyz") or "Serving nothing: pin.json" in server.process.log.read_text())
        wait_for(lambda: server.metric("store_up"))
        assert server.get("/readyz").status_code == 503
        (notice,) = server.get("/status/summary").json()["warnings"]
        assert "serves nothing" in notice and "pin.json" in notice and "snapshots unpin" in notice
        assert server.metric("store_damaged_orders") == 1
        call(tmp_path, "snapshots", "pin", 1)
        server.wait_for_version(1)
        assert server.get("/status/summary").json()["tone"] != "bad"


@pytest.mark.parametrize("text", DAMAGED)
@pytest.mark.parametrize("was_pinned", [False, True])
def test_a_running_server_stands_still_under_a_damaged_pin_until_unpin(folder, text, was_pinned):
    author = Author(folder)
    author.publish()
    if was_pinned:
        author.store.write_order(Pin(1))
    with serving_here(folder) as server:
        lay(folder / "pin.json", text)
        author.publish()
        server.follow()
        assert server.predict()["version"] == 1
        assert "keeps the model" in server.get("/status/summary").json()["warnings"][0]
        call(folder.parent, "snapshots", "unpin")
        server.follow()
        assert server.predict()["version"] == 2


@pytest.mark.parametrize("text", DAMAGED)
def test_no_command_takes_a_damaged_pin_for_none(folder, text):
    History(folder).write("full", "full")
    lay(folder / "pin.json", text)
    for command in ("predict", "explain"):
        assert "pin.json" in call(folder.parent, command, "clicks.csv", status=1).stderr
    assert "pin.json" in call(folder.parent, "snapshots", "list").stderr
    assert not any(each["served"] for each in call_json(folder.parent, "snapshots", "list"))
    assert call(folder.parent, "predict", "clicks.csv", "--version", 1).stdout.startswith("ctr")


def test_a_model_with_a_damaged_pin_is_not_promoted(promoted):
    (promoted / "pin.json").touch()
    assert "pin.json" in call(promoted.parent, "promote", "main", "--force", status=1).stderr


@pytest.mark.parametrize(
    "name", ["pin.json", "rewind.json", "accept.json", "models/wide/pin.json", "in_service.txt", "roster.json"]
)
def test_check_names_the_damaged_file(promoted, name):
    lay(promoted / name, "")
    assert f"{(promoted / name).name} in {(promoted / name).parent} is damaged" in finding_on_store(promoted)


@pytest.mark.parametrize("name", ["pin.json", "rewind.json"])
@pytest.mark.parametrize("text", ["", '{"version": 99}'])
def test_pruning_spares_what_a_damaged_order_may_have_named_and_no_more(folder, name, text):
    history = History(folder).write("full", "full")
    lay(folder / name, text)
    history.write(*["full"] * 13)
    assert history.store.catalog().versions == [1, 2, 3, *range(6, 16)]
    (folder / name).unlink()
    assert history.write("full").store.catalog().versions == [*range(7, 17)]


@pytest.mark.parametrize("text", [*DAMAGED, '{"version": 1, "skp": [1, 2]}', '{"version": 1, "spans": [[2, 1]]}'])
def test_a_learner_with_a_damaged_rewind_refuses_to_start(folder, text):
    call(folder.parent, "train", "clicks.csv", "--save")
    lay(folder / "rewind.json", text)
    (line,) = call(folder.parent, "train", "clicks.csv", "--resume", "--save", status=1).stderr.splitlines()
    assert "rewind.json" in line
    assert len(call_json(folder.parent, "snapshots", "list")) == 1
    assert "rewind.json" in call(folder.parent, "learn", "--stop-at-end", status=1).stderr


def test_a_learner_goes_on_under_a_damaged_pin_and_accept_and_says_so(folder, caplog):
    run_loop(new_loop(step=STEP), EVENTS[:200], folder)
    for name in ("pin.json", "accept.json"):
        lay(folder / name, "")
    status = run_loop(new_loop(step=STEP), EVENTS[:400], folder).status()
    assert (status.events, status.holds) == (400, ("pin",))
    assert caplog.text.count("It accepts nothing") == caplog.text.count("snapshots unpin") == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("in_service.txt", text) for text in ("", "wi", "wide", "gone\n", None)),
        *(("roster.json", text) for text in ("", "{}", '{"serving":"wid', None)),
        ("roster.json", '{"serving":"gone","others":["gone"]}'),
    ],
)
def test_one_record_of_the_model_in_service_stands_in_for_the_other(promoted, caplog, name, text):
    lay(promoted / name, text)
    with serving_here(promoted) as server:
        assert server.predict()["name"] == "wide-2"
    assert name in caplog.text
    Roster(str(promoted)).add("new")
    assert Roster(str(promoted)).read().serving == "wide-2"
    call(promoted.parent, "promote", "wide-2")
    assert call(promoted.parent, "models", "list").stderr == ""


def test_with_both_records_damaged_only_a_running_server_serves_until_promote(promoted):
    with serving_here(promoted) as running:
        for name in ("in_service.txt", "roster.json"):
            lay(promoted / name, "")
        Roster(str(promoted)).add("new")
        running.follow(), running.follow()
        assert running.predict()["name"] == "wide-2"
    for command in (("predict", "clicks.csv"), ("models", "remove", "wide-2")):
        assert "onnstream promote NAME" in call(promoted.parent, *command, status=1).stderr
    with serving_here(promoted) as new:
        assert new.get("/readyz").status_code == 503
        assert "in_service.txt" in new.get("/status/summary").json()["warnings"][0]
        call(promoted.parent, "promote", "wide")
        new.follow()
        assert new.predict()["name"] == "wide"
