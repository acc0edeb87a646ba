"""Runs docs/vowpal-wabbit.md beside the real Vowpal Wabbit, and looks up each flag, key and option that it names."""

import csv
import gzip
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from onnstream.service.config import load_config
from tests.support.commands import call, call_json
from tests.support.processes import write_config

PAGE = (Path(__file__).parents[2] / "docs" / "vowpal-wabbit.md").read_text()
FLAGS = [row.split(" | ") for row in re.findall(r"^\| (.+) \|$", PAGE.partition("## Flags")[2], re.M)]
OPTION = re.compile(r"(?<![\w-])--?[a-z][\w-]*")


def vw(folder, *arguments):
    """The Python package has no program, but its module takes the same arguments."""
    command = [sys.executable, "-m", "vowpalwabbit", *arguments]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def made_up_lines(count):
    """With a quarter of the non-clicks."""
    random = np.random.default_rng(0)
    liking = random.normal(size=(20, 1)) * random.normal(size=10) + random.normal(size=10)
    for row in range(count):
        user, ad, word, segment = random.integers([20, 10, 30, 200])
        is_click = random.random() < 1 / (1 + np.exp(1.5 - liking[user, ad]))
        yield (
            f"{'1 1' if is_click else '-1 4'} 'r{row}|user id={user} age:{random.integers(18, 70)} "
            f"|ad id={ad} price:{random.lognormal():.2f} |query w{word} shoes |segments {segment}:1 {segment + 11}:1\n"
        )


def test_page_leads_from_a_log_through_a_comparison_to_scores(tmp_path):
    lines = [re.search(r"```text\n(.+?)```", PAGE, re.S)[1], *made_up_lines(5000)]
    (tmp_path / "clicks.vw.gz").write_bytes(gzip.compress("".join(lines).encode()))
    (tmp_path / "tomorrow.vw").write_text("".join(line[line.index("'") :] for line in lines[1:4]))
    printed = {}
    for line in "".join(re.findall(r"```sh\n(.+?)```", PAGE, re.S)).splitlines():
        program, *arguments = shlex.split(line.partition(" > ")[0])
        name, run = (program, vw) if program == "vw" else (arguments[0], call)
        printed[name] = run(tmp_path, *arguments).stdout

    features = load_config(tmp_path / "onnstream.toml").features
    assert (features.categorical, features.numeric) == (("user.id", "ad.id"), ("user.age", "ad.price"))
    assert (features.multi_valued, features.weight) == (("query", "segments:names"), "weight")
    assert {*re.findall(r"^\| (\w\S+) ", printed["compare"], re.M)} == {"model", "onn", "vw.txt"}
    assert re.search(r"[-+][\d.]+ to \+[\d.]+, (worse|a tie)", printed["compare"])
    assert [row["tag"] for row in csv.DictReader(printed["predict"].splitlines())] == ["r0", "r1", "r2"]

    result = call_json(tmp_path, "compare", "clicks.vw.gz", "--model", "onn", "--vw-predictions", "vw.txt")
    theirs = next(model for model in result["models"] if model["name"] == "vw.txt")
    assert theirs["logloss"] == pytest.approx(float(re.search(r"average loss = (\S+)", printed["vw"])[1]), abs=1e-5)


def test_each_flag_is_one_of_vowpal_wabbits(tmp_path):
    flags = {flag for theirs, _ in FLAGS for flag in OPTION.findall(theirs)}
    defined = " ".join(re.findall(r"^ +((?:-\w, )?--\w+)", vw(tmp_path, "--help").stdout, re.M))
    assert len(flags) > 20
    assert flags - {*OPTION.findall(defined)} == set()


def test_each_key_is_one_of_ours(tmp_path):
    keys = re.findall(r"`\[(\w+)\] (\w+)( = [^`]+)?`", PAGE)
    assert len(keys) > 10
    for section, key, value in keys:
        given = {section: tomllib.loads(key + value)} if value else {}
        config = load_config(write_config(tmp_path, features={"label": "click", "categorical": ["ad"]}, **given))
        assert key in type(getattr(config, section)).model_fields


def test_each_command_and_option_is_one_of_ours(tmp_path):
    spans = {span for _, ours in FLAGS for span in re.findall(r"`([^`]+)`", ours)} - {"tag"}
    commands = [span.removeprefix("onnstream ").split() for span in spans if re.match(r"[a-z]+( |$)", span)]
    assert len(commands) > 10
    for name, *rest in commands:
        assert {*OPTION.findall(" ".join(rest))} <= {*OPTION.findall(call(tmp_path, name, "--help").stdout)}
