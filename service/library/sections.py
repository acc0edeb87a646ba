"""The configuration that a learner's keywords give."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from onnstream.model.errors import ConfigError
from onnstream.service.config import Config, build_config, read_sections

Section = Mapping[str, Any]
Location = str | os.PathLike[str]

_CALLER = Path("Learner")  # stands where an error would name the file


class Sections(TypedDict, total=False):
    """Those that bear on learning from frames."""

    features: Section
    model: Section
    table: Section
    learn: Section
    conversions: Section | None
    sampling: Section
    guard: Section
    monitor: Section
    store: Section
    join: Section | None
    files: Section
    limits: Section


def sections_of(file: Location | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Each keyword's keys are laid over those of the file's section."""
    if not isinstance(file, str | os.PathLike | None):
        raise ConfigError(f"{_CALLER}: give each section as a keyword, as in features={{...}}, or a TOML file's path")
    sections = {} if file is None else read_sections(Path(file))
    for name, keys in _as_in_toml(keywords).items():
        are_both = isinstance(keys, dict) and isinstance(sections.get(name), dict)
        sections[name] = sections[name] | keys if are_both else keys
    return sections


def config_of(sections: dict[str, Any]) -> Config:
    """No variable of the environment applies, so a call means the same wherever it runs."""
    config = build_config(sections, _CALLER, with_environment=False)
    if config.learn.devices > 1:
        raise ConfigError(f"{_CALLER}: [learn] devices must be 1. Only `train` and `learn` start several processes")
    return config


def _as_in_toml(value: Any) -> Any:
    """So that names may come as a frame's `columns`, say."""
    if isinstance(value, Mapping):
        return {key: _as_in_toml(member) for key, member in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)  # the fields' order shapes the model
    return list(map(_as_in_toml, value)) if isinstance(value, Sequence) and not isinstance(value, str) else value
