"""Holds docs/configuration.md to the code. `python -m tests.service.test_configuration_page` rewrites its tables."""

import json
import re
import tomllib
from pathlib import Path
from typing import Literal, get_args, get_origin

from onnstream.service.config import Config, build_config
from onnstream.service.config_keys import keys_of

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"
FIRST_TABLE = "### [features]"


def row(key, field):
    assert field.description, f"{key} needs a description"
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    unnamed = any(choice not in field.description for choice in choices)
    meaning = field.description + f" One of {', '.join(f'`{choice}`' for choice in choices)}." * unnamed
    default = "required" if field.is_required() else "" if field.default is None else f"`{json.dumps(field.default)}`"
    return f"| `{key}` | {default} | " + meaning.replace("|", r"\|") + " |\n"


def page_from_the_code():
    tables = [
        f"### [{name}]\n\n| key | default | meaning |\n|---|---|---|\n"
        + "".join(row(key, field) for key, field in kinds[0].model_fields.items())
        for name, kinds in keys_of(Config).items()
    ]
    return PAGE.read_text().partition(FIRST_TABLE)[0] + "\n".join(tables)


def test_page_lists_every_key_with_its_default_and_meaning():
    assert PAGE.read_text() == page_from_the_code(), __doc__


def test_examples_on_the_page_load(monkeypatch):
    page = PAGE.read_text()
    for variable, value in re.findall(r"\| `(ONNSTREAM_\w+)` \| `(.+?)`", page):
        monkeypatch.setenv(variable, value)
    config = build_config(tomllib.loads(re.search("```toml(.+?)```", page, re.S)[1]), PAGE)
    assert (config.model.hidden, config.features.edges) == ((128, 64), {"price": (0.5, 1, 2)})


if __name__ == "__main__":
    PAGE.write_text(page_from_the_code())
