"""A Scorer in a program of the user's that forks, as gunicorn does with `preload_app`."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.processes import wait_for
from tests.support.servers import PROBE, Author

# It has no guard for __main__. Each line that it reads is an order, and after `fork` the child reads them until `exit`.
PROGRAM = f"""
import json, os, sys
import onnstream

scorer = onnstream.Scorer(sys.argv[1], follow=True)
for order in map(str.strip, sys.stdin):
    if order == "exit":
        sys.exit()
    if order == "fork" and os.fork():
        assert os.wait()[1] == 0
    if order == "detach" and os.fork():
        sys.exit()
    if order == "score":
        held = scorer.current()
        print(json.dumps([held.version, held.predict([{PROBE}]).item()]))
    print("ready", flush=True)
"""


class Program:
    def __init__(self, process, author, temporary):
        self.process, self._author, self._temporary = process, author, temporary

    def tell(self, order):
        print(order, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "ready\n"

    def version(self):
        print("score", file=self.process.stdin, flush=True)
        version, ctr = json.loads(self.process.stdout.readline())
        assert self.process.stdout.readline() == "ready\n"
        assert ctr == pytest.approx(self._author.expected[version], abs=1e-6)
        return version

    def follows(self):
        version = self._author.publish("delta").version
        return wait_for(lambda: self.version() == version, 30)

    def caches(self):
        return set(self._temporary.iterdir())


@contextmanager
def running_program(folder, author):
    (folder / "bidder.py").write_text(PROGRAM)
    (folder / "model.py").write_text("raise SystemExit('the model.py of the user was imported')")
    (temporary := folder / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, "bidder.py", author.store.url],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(temporary)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        yield Program(process, author, temporary)
        assert process.communicate() == ("", "") and process.returncode == 0
    assert not list(temporary.iterdir())


@pytest.fixture(params=["folder", "s3"])
def author(request, tmp_path):
    author = Author(request.getfixturevalue("s3_url") if request.param == "s3" else tmp_path / "store")
    author.publish()
    return author


def test_a_child_follows_through_its_parents_cache_and_leaves_it_there(author, tmp_path):
    with running_program(tmp_path, author) as program:
        assert program.version() == 1
        (cache,) = program.caches()
        program.tell("fork")
        folder = author.publish("delta").folder
        wait_for(lambda: folder in (cache / "offer").read_text())
        assert program.version() == 2  # at its very first call
        assert program.follows() and program.caches() == {cache}
        program.tell("exit")
        assert program.caches() == {cache} and program.follows()


def test_a_child_reads_the_store_itself_once_its_parent_has_ended(author, tmp_path):
    with running_program(tmp_path, author) as program:
        program.tell("detach")
        program.process.wait()
        assert program.follows() and len(program.caches()) == 1
