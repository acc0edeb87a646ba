"""Java's and Go's standard clients, with their defaults, against a real server."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.requirements import require
from tests.support.servers import PROBE, Author, serving

BIDDERS = Path(__file__).with_name("bidders")
CANDIDATES = [{"ad": 1}, {"ad": 2}, {"ad": 123, "site_id": "Zürich"}] * 400  # several reads of the socket
WAYS = ("plain", "again", "chunked", "continue", "gzip", "deflate")


@pytest.fixture(scope="module")
def author(tmp_path_factory):
    author = Author(tmp_path_factory.mktemp("bidders") / "snapshots")
    author.publish()
    return author


@pytest.fixture(scope="module")
def server(author):
    with serving(Path(author.store.url).parent) as server:
        server.wait_for_version(1)
        yield server


def answers_to(command, server):
    done = subprocess.run(
        [*command, *(str(server.base_url.join(path)) for path in ("/predict", "/choose"))],
        input=json.dumps({"features": PROBE, "candidates": CANDIDATES}, ensure_ascii=False),
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    lines = (line.split(" ", 2) for line in done.stdout.splitlines())
    return {way: (int(status), json.loads(answer)) for way, status, answer in lines}


def scored(author, candidates):
    expected = author.score([PROBE | candidate for candidate in candidates])
    return 200, {"ctr": pytest.approx(expected, abs=1e-6), "version": 1}


def chosen(server, seed):
    return 200, server.choose(features=PROBE, candidates=CANDIDATES, seed=str(seed))


def test_javas_clients_get_their_scores_and_a_choice(server, author):
    java = require(shutil.which("java"), "Java 17")
    answers = answers_to([java, "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", BIDDERS / "Bidder.java"], server)
    assert answers.pop("choose") == chosen(server, -(2**63))
    assert answers == dict.fromkeys([*WAYS, "HttpURLConnection"], scored(author, CANDIDATES))


def test_gos_client_gets_its_scores_and_a_choice(server, author):
    go = require(shutil.which("go"), "Go 1.18 or later")
    answers = answers_to([go, "run", BIDDERS / "bidder.go"], server)
    assert answers.pop("choose") == chosen(server, 2**64 - 1)
    alone = dict.fromkeys(["nil-candidates", "nil-features", "nil-candidate"], scored(author, [{}]))
    assert answers == dict.fromkeys(WAYS, scored(author, CANDIDATES)) | alone
