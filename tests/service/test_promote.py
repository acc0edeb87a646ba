"""`promote` refuses only where what would be served is in doubt."""

import time
from dataclasses import replace

import numpy as np
import pytest

from onnstream.stream.source import SourceStats
from onnstream.stream.status import Status
from onnstream.stream.store.manifest import Traffic
from onnstream.stream.store.orders import Pin
from onnstream.stream.store.roster import Roster
from onnstream.stream.store.writer import Draft, Writer
from tests.support.commands import call
from tests.support.servers import Author
from tests.support.streams import new_loop, run_loop, simulated

NOW = 1.7e9


def write(store, *snapshots):
    """Each is its event time and what holds it."""
    learner, writer = Author(store.url).learner, Writer(store, keep_days=1)
    for event_time, held_by in snapshots:
        writer.write(Draft("full", learner.export("full"), None, 0, held_by, traffic=Traffic(event_time)))


@pytest.fixture
def main(tmp_path):
    """Its store, while `wide` is in service and has read until NOW."""
    roster = Roster(str(tmp_path / "snapshots"))
    write(roster.store_of("wide"), (NOW, None))
    roster.add("wide")
    roster.put_in_service("wide")
    return roster.store_of("main")


def test_main_is_promoted_in_an_outage_that_has_opened_its_breaker(tmp_path, main):
    events = simulated(8000)
    labels = np.where(np.arange(8000) < 5000, events.labels, 0).astype(np.float32)
    events = replace(events, labels=labels, times=NOW - 8000 + np.arange(8000.0))
    run_loop(new_loop(), events, main.url, stop_at=7000)
    assert "breaker" in run_loop(new_loop(), events, main.url).status().holds
    assert '"main" is in service' in call(tmp_path, "promote", "main").stdout


@pytest.mark.parametrize(
    ("held_by", "holds"), [("breaker", ()), ("warning", ()), ("gate", ("gate", "warning")), ("gate", ("breaker",))]
)
def test_a_model_that_is_kept_from_bad_data_is_judged_by_where_it_has_read(tmp_path, main, held_by, holds):
    main.write_status(Status(0, holds=holds))
    write(main, (NOW - 3600, None), (NOW - 600, held_by))
    assert "10 minutes of event time behind" in call(tmp_path, "promote", "main", status=1).stderr
    write(main, (NOW, held_by))
    assert "from its snapshot 1" in call(tmp_path, "promote", "main").stdout


def test_a_running_learner_has_read_further_than_its_last_checkpoint_says(tmp_path, main):
    write(main, (NOW - 3600, None), (NOW - 600, "breaker"))
    main.write_status(Status(time.time(), every_seconds=600, holds=("breaker",), source=SourceStats(lag_seconds=1)))
    assert "from its snapshot 1" in call(tmp_path, "promote", "main").stdout


def test_a_pin_on_a_snapshot_that_a_warning_held_back_is_refused(tmp_path, main):
    write(main, (NOW, None), (NOW, "warning"), (NOW, None))
    main.write_order(Pin(2))
    assert "pinned snapshot 2 was held by warning" in call(tmp_path, "promote", "main", status=1).stderr
