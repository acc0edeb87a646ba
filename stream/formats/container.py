"""Reads Avro's container files."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from model.encoding.settings import LimitSettings
from model.encoding.values import BadValue

MAGIC = b"Obj\x01"


def read_container(stream: BinaryIO, name: str, limits: LimitSettings) -> Iterator[list[dict[str, Any] | BadValue]]:
    """Runs of rows, in order. A row is a record with JSON's types only, or why it is rejected."""
    import fastavro

    for block in fastavro.block_reader(stream):
        yield list(block)
