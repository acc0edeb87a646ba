"""JSON: each message is an object, or an array of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from model.encoding.columns import ColumnReader
from model.encoding.encoder import Rejection, not_an_object
from model.encoding.settings import LimitSettings
from model.encoding.text import nesting_depth
from model.encoding.values import BadValue
from stream.formats.interface import Decoded

_from_json = msgspec.json.Decoder().decode
_RUN = 256  # events decoded at a time, so that their objects stay in the processor's cache


@dataclass(frozen=True)
class JsonFormat:
    limits: LimitSettings

    def decode(self, messages: Sequence[bytes | None], reader: ColumnReader) -> Iterator[Decoded]:
        records, origins, items, rejections = [], [], [], []
        for origin, message in enumerate(messages):
            try:
                decoded = self._parse(message)
            except BadValue as bad:
                rejections.append(Rejection(origin, 0, bad.reason, bad.detail))
                continue
            for item, record in enumerate(decoded) if type(decoded) is list else ((0, decoded),):
                if type(record) is dict:
                    records.append(record)
                    origins.append(origin)
                    items.append(item)
                else:
                    rejections.append(not_an_object(origin, item, record))
            if len(records) >= _RUN:
                yield _read(reader, records, origins, items, rejections)
                records, origins, items, rejections = [], [], [], []
        yield _read(reader, records, origins, items, rejections)

    def _parse(self, message: bytes | None) -> Any:
        if not message:
            raise BadValue("empty", "the message has no value")
        if len(message) > self.limits.event_bytes:
            raise BadValue("too_large", f"{len(message)} bytes; [limits] event_bytes is {self.limits.event_bytes}")
        is_flat = message.find(b"{", 1) < 0 and message.find(b"[") < 0
        if not is_flat and nesting_depth(message) > self.limits.nesting:
            raise BadValue("too_deep", f"nested deeper than [limits] nesting, which is {self.limits.nesting}")
        try:
            return _from_json(message)
        except msgspec.ValidationError as error:  # a number that no float holds
            raise BadValue("bad_value", str(error)) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BadValue("not_json", str(error)) from None


def _read(
    reader: ColumnReader,
    records: list[dict[str, Any]],
    origins: list[int],
    items: list[int],
    rejections: list[Rejection],
) -> Decoded:
    cells = reader.read_values(reader.pick(records), from_json=True)
    return Decoded(cells, np.array(origins, np.int64), np.array(items, np.int64), rejections)
