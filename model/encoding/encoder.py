"""The one encoder: raw events from Kafka, files or HTTP become batches of keys."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding import keys, paths, spans, values
from onnstream.model.encoding.columns import Column, TextColumn, column_of, conversion_column_of, field_columns
from onnstream.model.encoding.conversion_times import without_placeholders
from onnstream.model.encoding.hours import CalendarColumn, is_worked_out
from onnstream.model.encoding.naming import sample_text
from onnstream.model.encoding.reader import Cells, ColumnReader
from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.errors import ConfigError

_SPARE_CLICKS = 5


class Rejection(NamedTuple):
    origin: int
    item: int
    reason: str
    detail: str
    field: str = ""  # the configured name whose value is at fault, where one is


class Encoded(NamedTuple):
    batch: Batch
    origins: np.ndarray  # for each event, the index of its message, record or row
    items: np.ndarray  # for each event, its index in its message
    rejections: list[Rejection]


def missing_keys(fields: Sequence[str]) -> np.ndarray:
    return np.array([keys.text_key("", keys.field_seed(name)) for name in fields], np.uint64)


class Encoder:
    """`scoring` reads the fields alone. `carried` names values that come back as text.

    `join_id`, `conversion_id` and `converted_at` name the values of a batch's columns of those names.
    `keeps_placeholders` leaves such times as 1970 in the last, which otherwise become NaN.
    `clock` gives the time of a row that has none, where its source has no times either.
    """

    def __init__(
        self,
        features: FeatureSettings | None,
        limits: LimitSettings = LimitSettings(),  # noqa: B008 (it is frozen)
        *,
        labelled: bool = True,
        scoring: bool = False,
        carried: tuple[str, ...] = (),
        time: str | None = None,
        with_fields: bool = True,
        join_id: str | None = None,
        conversion_id: str | None = None,
        converted_at: str | None = None,
        keeps_placeholders: bool = False,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.limits, self._keeps_placeholders, self._clock = limits, keeps_placeholders, clock
        self._absent_label = float(features is not None and features.label is None)  # every event is a click
        columns = field_columns(features) if features and with_fields else []
        self.fields = tuple(column.name for column in columns)
        if len(self.fields) > limits.fields:
            raise ConfigError(f"[features] names {len(self.fields)} fields, and [limits] fields allows {limits.fields}")
        self.missing_keys = missing_keys(self.fields)
        self._sampled = np.flatnonzero([each.kind in (spans.CATEGORY, spans.BAG) and not scoring for each in columns])

        roles = _role_columns(features, labelled) if features and with_fields and not scoring else {}
        if time := features.time if features and not scoring else time:
            roles["time"] = column_of(features, time, spans.TIME, 0, values.MAX_TIME)
        if converted_at:
            roles["converted_at"] = conversion_column_of(features, converted_at)
        self._roles = {role: len(columns) + place for place, role in enumerate(roles)}
        columns += roles.values()
        self._first_carried = len(columns)
        texts = (*carried, *filter(None, dict.fromkeys((join_id, conversion_id))))
        columns += [column_of(features, name, spans.CARRIED) for name in texts]
        self.join_id, self._carried = join_id, len(carried)
        ids = {"join_ids": join_id, "conversion_ids": conversion_id}
        self._ids = {column: texts.index(name, len(carried)) for column, name in ids.items() if name}

        times = {time: self._roles["time"]} if time else {}
        self._calendar: list[tuple[CalendarColumn, int, int]] = []  # each with its own place, and that of its time
        for place, column in enumerate(list(columns)):
            if features and is_worked_out(column) and (argument := paths.argument_of(column.name)):
                if times.setdefault(argument, len(columns)) == len(columns):
                    columns.append(column_of(features, argument, spans.TIME, 0, values.MAX_TIME))
                calendar = CalendarColumn(column, features.timezone)
                columns[place] = calendar.given
                self._calendar.append((calendar, place, times[argument]))
        self.reader = ColumnReader(columns)
        self.names = tuple(dict.fromkeys(self.reader.names))
        self._scaled = [place for place, column in enumerate(columns) if column.kind == spans.SCALED]

    @staticmethod
    def for_clicks(
        features: FeatureSettings, limits: LimitSettings, join_id: str, time: str | None = None
    ) -> "Encoder":
        """Reads the time and the ID alone of a click or a conversion, by the same rules as its impression's."""
        features = features.model_copy(update={"time": time}) if time else features
        return Encoder(features, limits, join_id=join_id, with_fields=False)

    def empty(self) -> Batch:
        """It scans nothing, so that whoever reads no nested JSON need not compile that scan."""
        none = np.empty(0, np.int64)
        cells = self.reader.read_spans(spans.Spans.empty(np.empty(0, np.uint8), 0, 0), lambda _: None, is_plain=True)
        return self.encode_cells(cells, none, none).batch

    def encode_records(self, records: Sequence[Any]) -> Encoded:
        origins = [origin for origin, record in enumerate(records) if isinstance(record, dict)]
        cells = self.reader.read_records([records[origin] for origin in origins])
        encoded = self.encode_cells(cells, np.array(origins, np.int64), np.zeros(len(origins), np.int64))
        others = [not_an_object(origin, 0, r) for origin, r in enumerate(records) if not isinstance(r, dict)]
        return encoded._replace(rejections=sorted(encoded.rejections + others))

    def encode_columns(self, columns: Mapping[str, TextColumn]) -> Encoded:
        """A name that has no column is missing in every row."""
        count = next(iter(columns.values())).rows
        absent = TextColumn(np.empty(0, np.uint8), np.zeros(count + 1, np.int32))
        cells = self.reader.read_text([columns.get(name, absent) for name in self.reader.names])
        return self.encode_cells(cells, np.arange(count), np.zeros(count, np.int64))

    def batch_of(self, cells: Cells, clock: np.ndarray | float, places: np.ndarray | None = None) -> Batch:
        """`clock` is the time of the rows that have none of their own. `places` numbers the rows in their source."""
        count = len(cells.keys)
        for calendar, place, time in self._calendar:
            if place < self._first_carried:
                calendar.fill(cells.keys[:, place], cells.numbers[:, place], cells.numbers[:, time], clock)
            else:
                calendar.fill_text(cells.carried[:, place - self._first_carried], cells.numbers[:, time], clock)

        def numbers(role: str, default: np.ndarray | float, dtype: type = np.float32) -> np.ndarray:
            if role not in self._roles:
                return np.full(count, default, dtype)
            column = cells.numbers[:, self._roles[role]]
            return np.where(np.isnan(column), default, column).astype(dtype)

        times, converted_at = numbers("time", clock, np.float64), None
        if "converted_at" in self._roles:
            given = numbers("converted_at", np.nan, np.float64)
            converted_at = given if self._keeps_placeholders else without_placeholders(given, times)
        labels, impressions = numbers("label", self._absent_label), None
        if "impressions" in self._roles:
            impressions = numbers("impressions", 0.0, np.float64)
            labels = (np.minimum(labels, impressions) / np.where(impressions > 0, impressions, 1)).astype(np.float32)
        plain = len(self.fields) - cells.bag_sizes.shape[1]
        field_keys = np.ascontiguousarray(cells.keys[:, : len(self.fields)])
        field_keys[:, plain:] = 0
        return Batch(
            keys=field_keys,
            scales=cells.numbers[:, self._scaled].astype(np.float32, order="C"),
            bag_sizes=cells.bag_sizes,
            bag_keys=cells.bag_keys,
            labels=labels,
            weights=numbers("weight", 1.0),
            times=times,
            logged_ctr=numbers("logged_ctr", np.nan),
            carried=cells.carried[:, : self._carried],
            sampled_text=sample_text(cells.found, self._sampled, places) if places is not None else None,
            converted_at=converted_at,
            impressions=impressions,
            **{column: cells.carried[:, place] for column, place in self._ids.items()},
        )

    def encode_cells(
        self,
        cells: Cells,
        origins: np.ndarray,
        items: np.ndarray,
        times: np.ndarray | None = None,
        offsets: np.ndarray | None = None,
    ) -> Encoded:
        """Rejects the rows with a fault. `times` and `offsets` have a clock and a place for each origin."""
        places = (origins if offsets is None else offsets[origins]) + items if len(self._sampled) else None
        now = self._clock() if self._clock else math.nan
        batch = self.batch_of(cells, now if times is None else times[origins], places)
        if "impressions" in self._roles:
            self._find_bad_totals(cells)
        rejections = [
            Rejection(origins.item(row), items.item(row), bad.reason, bad.detail, bad.field)
            for row, bad in cells.faults.items()
        ]
        if not rejections:
            return Encoded(batch, origins, items, [])
        good = np.delete(np.arange(len(batch)), list(cells.faults))
        return Encoded(batch[good], origins[good], items[good], rejections)

    def _find_bad_totals(self, cells: Cells) -> None:
        """A report may count a few more clicks than showings, as where one was clicked twice."""
        places = self._roles["label"], self._roles["impressions"]
        (label, name), (clicks, shown) = (self.reader.names[at] for at in places), cells.numbers[:, places].T
        for is_bad, reason, field, detail in (
            (np.isnan(clicks), "no_label", label, "the count is missing. If it is 0, set [features] defaults"),
            (np.isnan(shown), "bad_value", name, "the count is missing"),
            (clicks > 2 * shown + _SPARE_CLICKS, "bad_label", label, f"the count is far above {name}"),
        ):
            for row in np.flatnonzero(is_bad).tolist():
                cells.faults.setdefault(row, values.BadValue(reason, f"{field}: {detail}", field))


def _role_columns(features: FeatureSettings, labelled: bool) -> dict[str, Column]:
    roles = {
        "label": (features.label if labelled else None, spans.LABEL, -1, math.inf),
        "weight": (features.weight, spans.NUMBER, values.MIN_WEIGHT, values.MAX_WEIGHT),
        "logged_ctr": (features.logged_ctr, spans.NUMBER, 0, 1),
    }
    if features.impressions and labelled:
        counts = {"label": features.label, "impressions": features.impressions}
        roles |= {role: (name, spans.NUMBER, 0, values.MAX_IMPRESSIONS) for role, name in counts.items()}
    return {role: column_of(features, name, kind, low, high) for role, (name, kind, low, high) in roles.items() if name}


def not_an_object(origin: int, item: int, value: object) -> Rejection:
    found = "null" if value is None else type(value).__name__
    return Rejection(origin, item, "not_object", f"an event is a JSON object, not {found}")
