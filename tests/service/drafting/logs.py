"""Small logs, and what `init` makes of them."""

import csv
import json

from onnstream.service.config import load_config
from tests.support.commands import call


def init(folder, *arguments):
    done = call(folder, "init", *arguments)
    return load_config(folder / "onnstream.toml"), done.stdout


def write_log(folder, separator=",", **columns):
    with (folder / "log.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([columns, *zip(*columns.values(), strict=True)])


def write_events(folder, events):
    (folder / "log.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))


def refusal(folder, *arguments, status=1):
    said = call(folder, "init", *arguments, status=status).stderr
    assert not (folder / "onnstream.toml").exists()
    return said
