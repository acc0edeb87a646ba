"""A schema as a registry or a file gives it, and the extra that each kind needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from onnstream.model.errors import ConfigError


class Schema(NamedTuple):
    kind: str  # AVRO, PROTOBUF or JSON
    text: str
    references: dict[str, str]  # the text of each by its name, after those that it refers to itself


class ProtobufRules(NamedTuple):
    numbers: bool = False  # for every enum and boolean
    knows_openrtb: bool = False  # so its messages are read as its own JSON has them
    names: tuple[str, ...] = ()  # that the configuration reads


class BadSchema(Exception):
    """The argument says what is wrong with it."""


@contextmanager
def needing_extra(extra: str, what: str = "") -> Iterator[None]:
    """Goes around the imports of a format's library."""
    try:
        yield
    except ModuleNotFoundError:
        need = f'Reading {what or extra.title()} needs the extra "{extra}"'
        raise ConfigError(f'{need}. In the repository, run: pip install ".[{extra}]"') from None
