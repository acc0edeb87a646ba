"""Runs docs/your-data.md as it is written, but for the addresses."""

import os
import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pyarrow.csv

from onnstream.stream.simulator import Simulator
from tests.support.commands import call
from tests.support.processes import ONNSTREAM, free_port, running, wait_for

PAGE = Path(__file__).parents[2] / "docs" / "your-data.md"


def test_tutorial_leads_from_a_log_to_a_served_model_that_follows_the_topic(tmp_path, kafka_broker, monkeypatch):
    simulator, port = Simulator(seed=2), free_port()
    for name, events in (("clicks.csv", 3000), ("today.csv", 500)):
        pyarrow.csv.write_csv(simulator.draw_table(events)[0], tmp_path / name)
    monkeypatch.setenv("PATH", f"{Path(ONNSTREAM).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("ONNSTREAM_SERVE__PORT", str(port))
    monkeypatch.setenv("ONNSTREAM_LEARN__METRICS_PORT", "0")
    page = PAGE.read_text().replace("127.0.0.1:9092", kafka_broker.address).replace(":8000", f":{port}")
    page = page.replace('topic = "events"', 'topic = "tutorial"')

    def served_events():
        try:
            return httpx.get(f"http://127.0.0.1:{port}/model").json().get("events")
        except httpx.TransportError:
            return None

    with ExitStack() as stack:
        for block in re.findall(r"```sh\n(.+?)```", page, re.S):
            if block == "onnstream serve\n":
                stack.enter_context(running(tmp_path, "serve"))
                assert wait_for(served_events) == 3000
            elif block.startswith("onnstream") and ">" not in block:
                for line in block.splitlines():
                    call(tmp_path, *shlex.split(line)[1:])
            else:
                subprocess.run(["bash", "-ec", block], cwd=tmp_path, check=True)
        wait_for(lambda: served_events() == 3500)
    assert len((tmp_path / "ctr.csv").read_text().splitlines()) == 3001
    assert (tmp_path / "report.html").exists()
    assert (tmp_path / "compare.png").exists()
