import gzip
import io
import json
import signal
import subprocess
import sys

import pytest
import typer.main

from onnstream.service import progress
from onnstream.service.cli import app
from onnstream.stream.store.store import Store
from tests.support.commands import call, simulated_site
from tests.support.processes import ONNSTREAM, run


def test_help_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "onnstream", "--help"], capture_output=True, text=True
    )
    assert "train" in done.stdout
    assert not {"torch", "numba", "pyarrow", "kafka"} & {line.split()[-1] for line in done.stderr.splitlines()}


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_each_command_has_an_example(tmp_path, command):
    assert f"onnstream {command}" in call(tmp_path, command, "--help").stdout.partition("Example")[2]


@pytest.mark.parametrize("arguments", [["trian"], ["train"], ["train", "a", "--holdout", "20"], ["check"], ["init"]])
def test_wrong_call_exits_with_2(tmp_path, arguments):
    assert call(tmp_path, *arguments, status=2).stdout == ""


@pytest.mark.slow
def test_standard_input_can_be_packed_and_read_more_than_once(tmp_path):
    (packed := tmp_path / "packed").write_bytes(gzip.compress(simulated_site(tmp_path, 500).read_bytes()))
    with subprocess.Popen(["cat", packed], stdout=subprocess.PIPE) as pipe:
        result = json.loads(run(tmp_path, "train", "-", "--holdout", 0.2, "--json", stdin=pipe.stdout).stdout)
    assert (result["events"], result["measured_events"]) == (500, 100)


@pytest.mark.slow
def test_sigterm_on_a_silent_pipe_saves_and_reports_what_was_learned(tmp_path):
    header, rows = simulated_site(tmp_path, 1000).read_text().split("\n", 1)
    padded = rows.replace("\n", f",{'x' * 2000}\n")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([ONNSTREAM, "train", "-", "--save", "--json"], cwd=tmp_path, text=True, **pipes) as process:
        try:
            process.stdin.write(f"{header},padding\n{padded * 4}")
            assert any("logloss" in line for line in process.stderr)
            process.send_signal(signal.SIGTERM)
            assert process.wait(120) == 0
            events = json.loads(process.stdout.read())["events"]
        finally:
            process.kill()
    assert 0 < events == Store(str(tmp_path / "snapshots")).catalog().checkpoints()[0].events


def test_progress_is_a_bar_on_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    monkeypatch.setattr(terminal, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_BAR_SECONDS", 0)
    with progress.Progress("[a] model") as bar:
        bar.show(12_000, 0.45678, 0.5)
    assert "[a] model" in terminal.getvalue()
    assert "━" in terminal.getvalue() or "-" * 9 in terminal.getvalue()
    assert "50%, 12,000 events, logloss 0.4568" in terminal.getvalue()
