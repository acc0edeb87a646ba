"""S3 credentials that may do anything but delete."""

import pytest

from onnstream.stream.store.errors import SecondLearner
from onnstream.stream.store.orders import Pin, Rewind
from onnstream.stream.store.store import Store
from tests.stream.store.history import History
from tests.support.commands import call, simulated_site
from tests.support.processes import free_port, write_config
from tests.support.s3 import KEY, KEY_THAT_MAY_NOT_DELETE


@pytest.fixture
def url(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_THAT_MAY_NOT_DELETE)
    return s3_url


def test_unpin_fails_while_the_pin_stays_in_force(url, tmp_path, monkeypatch):
    store = History(url).write("full").store
    write_config(tmp_path, store={"url": url})
    call(tmp_path, "snapshots", "unpin")  # with no pin, there is nothing to delete
    call(tmp_path, "snapshots", "pin", 1)
    refused = call(tmp_path, "snapshots", "unpin", status=1)
    assert "cannot delete pin.json" in refused.stderr and "s3:DeleteObject" in refused.stderr
    assert (refused.stdout, store.catalog().pinned) == ("", 1)

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    call(tmp_path, "snapshots", "unpin")
    assert store.read_order(Pin) is None


def test_check_fails_the_store(url, tmp_path):
    nobody = {"bootstrap_servers": f"127.0.0.1:{free_port()}"}
    simulated_site(tmp_path, 10, store={"url": url}, kafka=nobody)
    (line,) = (line for line in call(tmp_path, "check", status=1).stdout.splitlines() if url in line)
    assert "FAILED" in line and "cannot delete" in line


def test_pruning_says_that_it_freed_nothing(url, caplog):
    history = History(url).write(*["full"] * 11)
    assert "Old snapshots stay" in caplog.text and "cannot delete" in caplog.text
    assert history.served_version() == len(history.store.catalog().versions) == 11


def test_a_learner_goes_on_with_a_warning_but_starts_no_rewind_that_it_could_not_end(url, tmp_path):
    clicks, store = simulated_site(tmp_path, 200, store={"url": url}), Store(url)
    assert "cannot delete" in call(tmp_path, "train", clicks, "--save").stderr
    call(tmp_path, "rewind", 1)
    assert "cannot delete" in call(tmp_path, "train", clicks, "--save", "--resume", status=1).stderr
    assert (store.read_order(Rewind).version, store.catalog().versions) == (1, [1])


def test_a_second_learner_stops_though_it_cannot_clear_up(url):
    first, second = History(url), History(url)
    first.write("full")
    with pytest.raises(SecondLearner):
        second.write("full")
