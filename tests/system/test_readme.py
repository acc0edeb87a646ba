"""Runs the README's commands, on a free port and in the environment that is installed already."""

import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import httpx
import pyarrow.csv
import pytest

from onnstream.stream.simulator import Simulator
from tests.support.commands import call
from tests.support.exports import Bidder
from tests.support.processes import ONNSTREAM, free_port, running, wait_for
from tests.support.shipping import program

CHECKOUT = Path(__file__).parents[2]
DEMO, PYTHON, EXPORT, CURL, OWN_LOG = re.findall(
    r"```(?:sh|python)\n(.+?)```", (CHECKOUT / "README.md").read_text(), re.S
)


def assert_curl_scores_two_ads(port, process):
    def is_ready():
        assert process.poll() is None
        try:
            return httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).is_success
        except httpx.TransportError:
            return False

    program("curl")
    wait_for(is_ready, seconds=300)
    first, second = json.loads(subprocess.check_output(CURL.replace(":8000", f":{port}"), shell=True))["ctr"]
    assert 0 < first < 1
    assert 0 < second < 1


def test_make_demo_answers_the_curl_command():
    program("make")
    port = free_port()
    settings = [f"PORT={port}", f"BIN={Path(ONNSTREAM).parent}", "--old-file=.venv/demo.installed"]
    with subprocess.Popen([*DEMO.split(), *settings], cwd=CHECKOUT, start_new_session=True) as make:
        try:
            assert_curl_scores_two_ads(port, make)
        finally:
            os.killpg(make.pid, signal.SIGINT)


def test_a_log_becomes_a_served_model(tmp_path, monkeypatch):
    pyarrow.csv.write_csv(Simulator().draw_table(2000)[0], tmp_path / "clicks.csv")
    monkeypatch.setenv("ONNSTREAM_SERVE__PORT", str(port := free_port()))
    install, *steps, serve = map(shlex.split, OWN_LOG.splitlines())
    assert install == ["pip", "install", "."]  # which test_install.py covers
    for step in steps:
        call(tmp_path, *step[1:])
    with running(tmp_path, *serve[1:]) as server:
        assert_curl_scores_two_ads(port, server)


def test_a_frame_becomes_a_model_in_the_bidder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"frame": Simulator().draw_table(2000)[0].to_pandas()}
    exec(PYTHON, names)
    with running(tmp_path, *shlex.split(EXPORT)[1:]) as exporter:
        wait_for(lambda: (tmp_path / "model.onnx").exists() or exporter.poll() is not None)
    context, ads = {"site": 1, "device": "phone"}, [{"advertiser": 1}, {"advertiser": 2}]
    ctr = Bidder(tmp_path / "model.onnx").score({"features": context, "candidates": ads})["ctr"]
    assert ctr == pytest.approx(names["learner"].predict([context | ad for ad in ads]), rel=2e-5)


@pytest.mark.quick
def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"
