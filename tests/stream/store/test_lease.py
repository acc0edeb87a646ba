import os
import signal
import subprocess
import sys
import threading

import pytest

from onnstream.stream.store import lease
from onnstream.stream.store.errors import DamagedOrder, SecondLearner, Unreachable
from onnstream.stream.store.lease import take_lease
from onnstream.stream.store.storage import open_storage
from onnstream.stream.store.storage.bucket import Bucket
from onnstream.stream.store.writer import Writer
from tests.stream.store.history import EVENTS, STEP, History
from tests.support.processes import wait_for
from tests.support.s3 import KEY_THAT_MAY_NOT_DELETE
from tests.support.streams import Crash, new_loop, run_loop, snapshot_each_batch

HOLDER_WITH_A_CHILD = """
import os, sys
from onnstream.stream.store.lease import take_lease
held = take_lease(sys.argv[1])
if not os.fork():
    print("held", flush=True)
sys.stdin.read()
"""


@pytest.fixture(params=["folder", "s3", "s3 without deletes"])
def url(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return str(tmp_path / "store")
    url = request.getfixturevalue("s3_url")
    if request.param == "s3 without deletes":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_THAT_MAY_NOT_DELETE)
    return url


@pytest.fixture
def stalled(s3_url, monkeypatch):
    """A lease that nobody renews, and little patience with it."""
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 3600)
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 0.5)
    with take_lease(s3_url) as held:
        yield held


def test_a_second_is_refused_until_the_first_lets_go_and_then_need_not_wait(url, monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.2)
    with take_lease(url) as first:
        for wait in (True, False):
            with pytest.raises(SecondLearner, match=f"process {os.getpid()} on"):
                take_lease(url, wait=wait)
        take_lease(f"{url}/models/wide", wait=False).release()
        first.confirm()
    with take_lease(url, wait=False) as second:
        first.release()
        second.confirm()


def test_of_several_who_ask_at_once_one_gets_it(url):
    held, barrier = [], threading.Barrier(4)

    def ask():
        barrier.wait()
        try:
            held.append(take_lease(url, wait=False))
        except SecondLearner:
            held.append(None)

    threads = [threading.Thread(target=ask) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    (winner,) = filter(None, held)
    winner.release()
    assert held.count(None) == 3


def test_a_killed_holder_frees_a_folder_at_once_though_its_forked_child_lives(tmp_path):
    command = [sys.executable, "-c", HOLDER_WITH_A_CHILD, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(SecondLearner, match=f"process {holder.pid} on"):
            take_lease(str(tmp_path))
        holder.kill()
        assert holder.wait() == -signal.SIGKILL
        take_lease(str(tmp_path)).release()
    assert not list(tmp_path.iterdir())


def test_a_lease_that_stands_still_is_taken_over_and_its_holder_commits_nothing(s3_url, stalled):
    history = History(s3_url)
    history.writer = Writer(history.store, 1, stalled)
    history.write("full")
    with take_lease(s3_url) as successor:
        with pytest.raises(SecondLearner, match="has taken the store"):
            history.write("full")
        stalled.release()
        successor.confirm()
    assert history.store.catalog().versions == [1]


def test_a_damaged_lease_is_waited_for_like_any_other(s3_url, stalled):
    open_storage(s3_url).write("writer.json", [b"{"])
    with pytest.raises(SecondLearner):
        take_lease(s3_url, wait=False)
    take_lease(s3_url).release()


def test_a_renewal_whose_answer_is_lost_does_not_cost_the_lease(s3_url, stalled, monkeypatch):
    swap = Bucket.swap

    def unanswered(*arguments):
        swap(*arguments)
        raise Unreachable("timed out")

    with monkeypatch.context() as outage, pytest.raises(Unreachable):
        outage.setattr(Bucket, "swap", unanswered)
        stalled.confirm()
    stalled.confirm()
    assert not stalled.lost


def test_a_holder_notices_by_itself_that_its_lease_is_gone(s3_url, monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.1)
    with take_lease(s3_url) as held:
        wait_for(lambda: open_storage(s3_url).remove("writer.json") or held.lost)
        with pytest.raises(SecondLearner):
            held.confirm()


def test_a_run_that_fails_or_cannot_start_leaves_the_lease_free(url):
    with pytest.raises(Crash):
        snapshot_each_batch(new_loop(step=STEP), EVENTS, url, crash_at=200)
    take_lease(url, wait=False).release()
    open_storage(url).write("rewind.json", [b"{"])
    with pytest.raises(DamagedOrder, match=r"rewind\.json"):
        run_loop(new_loop(step=STEP), EVENTS, url)
    take_lease(url, wait=False).release()
