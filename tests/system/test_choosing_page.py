"""Runs docs/choosing.md as it is written, but for the port."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.commands import call, call_json
from tests.support.processes import free_port, running, wait_for
from tests.support.servers import Server
from tests.support.shipping import program

PAGE = Path(__file__).parents[2] / "docs" / "choosing.md"


def without_figures(text):
    """Its first lines and its tables."""
    lines = text.splitlines()
    return [re.sub(r"[-+\d.,: ]+", " ", line) for line in (*lines[:2], *(each for each in lines if "|" in each))]


def test_page_leads_from_a_choice_through_the_log_to_an_estimate(tmp_path, monkeypatch):
    program("curl")
    monkeypatch.setenv("ONNSTREAM_SERVE__PORT", str(port := free_port()))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    page, printed = PAGE.read_text().replace(":8000", f":{port}"), ""
    with ExitStack() as stack:
        for language, block in re.findall(r"```(\w+)\n(.+?)```", page, re.S):
            if language == "python":
                subprocess.run([sys.executable, "-c", block], cwd=tmp_path, check=True)
            elif language == "json":
                assert json.loads(printed).keys() == json.loads(block).keys()
            elif language == "text":
                assert without_figures(printed) == without_figures(block)
            else:
                shell, *commands = re.split(r"^onnstream ", block, flags=re.M)
                printed = subprocess.check_output(["bash", "-ec", shell], cwd=tmp_path, text=True)
                for command in map(shlex.split, commands):
                    if command == ["serve"]:
                        server = stack.enter_context(Server(port, stack.enter_context(running(tmp_path, "serve"))))
                        wait_for(lambda server=server: server.answers("/readyz"))
                    else:
                        printed = call(tmp_path, *command).stdout

    # The served model chose these events itself, so each has a weight of 1 only if `evaluate` chooses as it does.
    result = call_json(tmp_path, "evaluate", "choices.jsonl", "mine.jsonl")
    assert (result["events"], result["rejected"], result["model"]["learns"]) == (5001, 0, False)
    assert result["effective_sample_size"] == pytest.approx(5001, rel=1e-5)
    assert result["self_normalised"]["rate"] == pytest.approx(result["logged"]["rate"], rel=1e-3)
    assert call_json(tmp_path, "train", "mine.jsonl")["events"] == 1
