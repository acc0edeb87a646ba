"""Runs a command inside the test's process, which spares it the seconds that torch takes to load."""

import io
import json
import logging
import os
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest.mock import patch

import pyarrow.csv
import pytest

from onnstream.service.cli import main
from onnstream.stream.simulator import Simulator
from tests.support.processes import write_config


def call(folder, *arguments, status=0):
    out, err = io.StringIO(), io.StringIO()
    with (
        chdir(folder),
        patch.dict(os.environ),  # what a command sets for its workers ends with its process
        patch.object(sys, "argv", ["onnstream", *map(str, arguments)]),
        patch.object(logging.root, "handlers", []),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    assert stop.value.code == status, err.getvalue()
    return CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def call_json(folder, *arguments):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(call(folder, *arguments, "--json").stdout, parse_constant=refuse)


def simulated_site(folder, events=3000, features=None, **sections):
    """Writes clicks.csv, whose column `p` holds the true probabilities, and a configuration for it."""
    table, true_ctr = Simulator(seed=1).draw_table(events)
    pyarrow.csv.write_csv(table.append_column("p", pyarrow.array(true_ctr)), folder / "clicks.csv")
    declared = Simulator.features.model_dump(exclude_defaults=True) | (features or {})
    write_config(folder, features=declared, **{"table": {"memory_mb": 64}, **sections})
    return folder / "clicks.csv"
