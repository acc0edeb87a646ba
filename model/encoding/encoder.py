"""The one encoder: raw events from Kafka, files or HTTP become batches of keys."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from model.batch import Batch
from model.encoding import keys, text, values
from model.encoding.columns import Cells, Column, ColumnReader, TextColumn
from model.encoding.settings import FeatureSettings, LimitSettings
from model.errors import ConfigError


class Rejection(NamedTuple):
    origin: int
    item: int
    reason: str
    detail: str


class Encoded(NamedTuple):
    batch: Batch
    origins: np.ndarray  # for each event, the index of its message, record or row
    items: np.ndarray  # for each event, its index in its message
    rejections: list[Rejection]


def field_columns(features: FeatureSettings) -> list[Column]:
    return [
        *(Column(name, text.CATEGORY) for name in features.categorical),
        *(Column(name, text.BUCKETED, edges=features.edges.get(name, ())) for name in features.numeric),
        *(Column(name, text.SCALED, -values.MAX_SCALE, values.MAX_SCALE) for name in features.scaled),
        *(Column(name, text.BAG) for name in features.multi_valued),
    ]


def missing_keys(fields: Sequence[str]) -> np.ndarray:
    return np.array([keys.text_key("", keys.field_seed(name)) for name in fields], np.uint64)


class Encoder:
    """`scoring` reads the fields alone. `carried` names values that come back as text, such as an impression's ID."""

    def __init__(
        self,
        features: FeatureSettings | None,
        limits: LimitSettings = LimitSettings(),  # noqa: B008 (it is frozen)
        *,
        labelled: bool = True,
        scoring: bool = False,
        carried: tuple[str, ...] = (),
        time: str | None = None,
    ) -> None:
        self.limits = limits
        self.fields = features.fields if features else ()
        if len(self.fields) > limits.fields:
            raise ConfigError(f"[features] names {len(self.fields)} fields, and [limits] fields allows {limits.fields}")
        self.missing_keys = missing_keys(self.fields)

        extras: dict[str, Column] = {}
        if features and not scoring:
            time = features.time
            if labelled:
                extras["label"] = Column(features.label, text.LABEL, -1, 1)
            if features.weight:
                extras["weight"] = Column(features.weight, text.NUMBER, values.MIN_WEIGHT, values.MAX_WEIGHT)
            if features.logged_ctr:
                extras["logged_ctr"] = Column(features.logged_ctr, text.NUMBER, 0, 1)
        if time:
            extras["time"] = Column(time, text.TIME, 0, values.MAX_TIME)
        columns = [
            *(field_columns(features) if features else ()),
            *extras.values(),
            *(Column(name, text.CARRIED) for name in carried),
        ]
        self.reader = ColumnReader(columns)
        self.names = tuple(dict.fromkeys(self.reader.names))
        self._extras = {role: len(self.fields) + place for place, role in enumerate(extras)}
        self._scaled, self._bags, self._carried = (
            [place for place, column in enumerate(columns) if column.kind == kind]
            for kind in (text.SCALED, text.BAG, text.CARRIED)
        )

    def empty(self) -> Batch:
        return self.encode_records([]).batch

    def encode_records(self, records: Sequence[Any]) -> Encoded:
        origins = [origin for origin, record in enumerate(records) if isinstance(record, dict)]
        rejections = [not_an_object(origin, 0, r) for origin, r in enumerate(records) if not isinstance(r, dict)]
        cells = self.reader.read_values(self.reader.pick([records[origin] for origin in origins]), from_json=False)
        encoded = self.encode_cells(cells, origins, [0] * len(origins), rejections)
        rejections.sort()
        return encoded

    def encode_columns(self, columns: Mapping[str, TextColumn]) -> Encoded:
        cells = self.reader.read_text([columns[name] for name in self.reader.names])
        return self.encode_cells(cells, np.arange(len(cells.keys)), np.zeros(len(cells.keys), np.int64), [])

    def batch_of(self, cells: Cells) -> Batch:
        count = len(cells.keys)

        def numbers(role: str, default: float, dtype: type = np.float32) -> np.ndarray:
            if role not in self._extras:
                return np.full(count, default, dtype)
            column = cells.numbers[:, self._extras[role]]
            return np.where(np.isnan(column), default, column).astype(dtype)

        bags = list(chain.from_iterable(zip(*(cells.objects[place] for place in self._bags), strict=True)))
        carried = np.empty((count, len(self._carried)), object)
        for column, place in enumerate(self._carried):
            carried[:, column] = cells.objects[place]
        return Batch(
            keys=np.ascontiguousarray(cells.keys[:, : len(self.fields)]),
            scales=cells.numbers[:, self._scaled].astype(np.float32, order="C"),
            bag_sizes=np.fromiter(map(len, bags), np.int32).reshape(count, len(self._bags)),
            bag_keys=np.fromiter(chain.from_iterable(bags), np.uint64),
            labels=numbers("label", 0.0),
            weights=numbers("weight", 1.0),
            times=numbers("time", np.nan, np.float64),
            logged_ctr=numbers("logged_ctr", np.nan),
            carried=carried,
        )

    def encode_cells(
        self, cells: Cells, origins: list[int] | np.ndarray, items: list[int] | np.ndarray, rejections: list[Rejection]
    ) -> Encoded:
        """Leaves out the rows with a fault, and adds them to `rejections`."""
        batch, origins, items = self.batch_of(cells), np.asarray(origins, np.int64), np.asarray(items, np.int64)
        if not cells.faults:
            return Encoded(batch, origins, items, rejections)
        for row, bad in cells.faults.items():
            rejections.append(Rejection(int(origins[row]), int(items[row]), bad.reason, bad.detail))
        good = np.delete(np.arange(len(batch)), list(cells.faults))
        return Encoded(batch[good], origins[good], items[good], rejections)


def not_an_object(origin: int, item: int, value: object) -> Rejection:
    found = "null" if value is None else type(value).__name__
    return Rejection(origin, item, "not_object", f"an event is a JSON object, not {found}")
