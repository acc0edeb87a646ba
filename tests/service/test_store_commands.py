import os

import pytest

from onnstream.stream.status import Status
from onnstream.stream.store.orders import Rewind
from onnstream.stream.store.roster import Roster
from tests.stream.store.history import History
from tests.support.commands import call, call_json
from tests.support.processes import write_config


@pytest.fixture
def history(tmp_path):
    write_config(tmp_path, store={"url": "models"})
    return History(tmp_path / "models").write("checkpoint", "delta", "delta")


def test_an_empty_store_lists_nothing_and_is_not_created(tmp_path):
    assert call_json(tmp_path, "snapshots", "list") == []
    assert call(tmp_path, "snapshots", "list").stdout == ""
    assert not list(tmp_path.iterdir())


def test_the_list_is_oldest_first(tmp_path, history):
    listed = call_json(tmp_path, "snapshots", "list")
    assert [[each[key] for key in ("version", "events", "checkpoint", "published", "served")] for each in listed] == [
        [1, 100, True, True, False],
        [2, 200, False, True, False],
        [3, 300, False, True, True],
    ]


def test_a_pin_chooses_what_is_served_until_unpin(tmp_path, history):
    call(tmp_path, "snapshots", "pin", 2)
    assert history.write("delta").served_version() == 2
    assert "served, pinned" in call(tmp_path, "snapshots", "list").stdout.splitlines()[2]
    call(tmp_path, "snapshots", "unpin")
    call(tmp_path, "snapshots", "unpin")
    assert history.served_version() == 4


def test_a_rewind_records_its_checkpoint_and_span(tmp_path, history):
    call(tmp_path, "rewind", 1, "--skip", "1970-01-02T00:00", "90000")
    assert history.store.read_order(Rewind) == Rewind(1, ((86_400, 90_000),))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("snapshots pin 9", 1, "has no snapshot 9"),
        ("snapshots pin 3", 1, "snapshot 1 is damaged"),
        ("rewind 9", 1, "has no snapshot 9"),
        ("rewind 1", 1, "snapshot 1 is damaged"),
        ("rewind 2", 1, "not a checkpoint"),
        ("rewind 1 --skip noon 2026-01-01", 2, "is not a time"),
        ("rewind 1 --skip 2026-01-02 2026-01-01", 2, "earlier time first"),
        ("accept", 1, "is not open"),
    ],
)
def test_an_order_that_cannot_be_carried_out_is_refused(tmp_path, history, arguments, status, message):
    os.truncate(next(tmp_path.glob("models/data/*01-*/rows.*")), 10)
    assert message in call(tmp_path, *arguments.split(), status=status).stderr
    assert not list(tmp_path.glob("models/*.json"))


def test_a_store_that_cannot_be_written_stops_the_learner_at_its_start(tmp_path):
    (tmp_path / "taken").touch()
    features, store = {"label": "click", "categorical": ["ad"]}, {"url": "taken/models"}
    write_config(tmp_path, features=features, model={"preset": "small"}, store=store)
    assert "cannot write to the store" in call(tmp_path, "learn", status=1).stderr


def test_commands_with_no_name_steer_the_model_in_service_and_say_which_that_is(tmp_path, history):
    roster = Roster(history.store.url)
    wide = History(tmp_path / "models/models/wide").write("checkpoint", "delta")
    roster.add("wide"), roster.put_in_service("wide")
    assert len(call_json(tmp_path, "snapshots", "list")) == 2
    assert 'snapshot 1 of "wide". Servers take it' in call(tmp_path, "snapshots", "pin", 1).stdout
    assert 'the learner of "wide"' in call(tmp_path, "rewind", 1).stdout
    assert (wide.served_version(), wide.store.read_order(Rewind)) == (1, Rewind(1))
    assert (history.served_version(), history.store.read_order(Rewind)) == (3, None)
    assert "models/wide" in call(tmp_path, "accept", status=1).stderr

    for command in (("snapshots", "pin", 2), ("rewind", 1), ("snapshots", "unpin")):
        said = call(tmp_path, *command, "--name", "main").stdout
        assert '"main" is not in service: "wide" is' in said and "Servers" not in said
    assert "served if promoted" in call(tmp_path, "snapshots", "list", "--name", "main").stdout
    assert wide.served_version() == 1
    call(tmp_path, "snapshots", "unpin")
    assert wide.served_version() == 2


def test_a_span_to_skip_may_end_now_which_is_the_latest_event_time(tmp_path, history):
    assert "no event with a time" in call(tmp_path, "rewind", 1, "--skip", 1000, "now", status=1).stderr
    history.store.write_status(Status(0, event_time=5000.5))
    assert "until 1970-01-01T01:23:21Z" in call(tmp_path, "rewind", 1, "--skip", 1000, "now").stdout
    assert history.store.read_order(Rewind) == Rewind(1, ((1000, 5001),))
