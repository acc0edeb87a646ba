"""Typed settings of the features, and the limits on input."""

import json
import math
import re
from collections import Counter
from datetime import UTC, datetime
from difflib import get_close_matches
from itertools import pairwise
from typing import Any, Self
from zoneinfo import ZoneInfo

from pydantic import Field, PositiveInt, field_validator, model_validator

from onnstream.model.encoding import paths, values
from onnstream.model.settings import Name, Settings

Scalar = bool | int | float | str
_MOST_COMBINED = 4
_BETWEEN_NAMES = re.compile(r"^history\(|^\(|\s+(?:x|and|with)\s+|[\s,;:|&+*\N{MULTIPLICATION SIGN}]+")


class FeatureSettings(Settings):
    label: Name | None = Field(
        None,
        description="The outcome to predict: 1/0, 1/-1, true/false, yes/no or a count of clicks. "
        "Required, unless `[conversions]` is set and every event is a click.",
    )
    categorical: tuple[Name, ...] = Field((), description="IDs and codes. Any name may be a path, as `imp[0].id`.")
    numeric: tuple[Name, ...] = Field((), description="Amounts, bucketed as floor(2 ln x).")
    scaled: tuple[Name, ...] = Field((), description="Numbers: one embedding times the value.")
    multi_valued: tuple[Name, ...] = Field((), description="Lists of categories (a|b or a,b in a cell), averaged.")
    history: tuple[Name | tuple[Name, ...], ...] = Field(
        (),
        description='Fields, or lists of them, whose recent showings and clicks become inputs: ["ad", ["user", "ad"]].',
    )
    label_delay_seconds: float = Field(
        0, ge=0, le=1e7, description="If you join clicks yourself: how long an event waits before it reaches the topic."
    )
    edges: dict[str, tuple[float, ...]] = Field({}, description="Bucket edges of your own, by numeric field.")
    time: Name | None = Field(None, description="The event's time. Without it, the Kafka timestamp is used.")
    weight: Name | None = Field(None, description="How many events of the real traffic each event stands for.")
    impressions: Name | None = Field(
        None, description="For rows of totals: how many showings a row stands for. `label` then counts their clicks."
    )
    propensity: Name | None = Field(None, description="The chance with which the ad was chosen: never learned from.")
    logged_ctr: Name | None = Field(None, description="The score that was served: measured, never learned from.")
    defaults: dict[str, Scalar | tuple[Scalar, ...]] = Field({}, description="By name, the value where it is missing.")
    timezone: Name = Field("UTC", description="The zone of `hour()` and `weekday()`, such as Europe/Berlin.")
    time_formats: dict[str, Name] = Field(
        {}, description="By name, how a time is written, as `%Y%m%d%H`, or `%s` for a count since 1970."
    )
    spelling: int = Field(
        values.SPELLING,
        ge=1,
        le=values.SPELLING,
        description="Which rules tell categories apart. Left out, a stored model keeps its own.",
    )

    @property
    def fields(self) -> tuple[str, ...]:
        """The model's fields, in the order of a batch's columns."""
        return self.categorical + self.numeric + self.scaled + self.multi_valued

    @property
    def history_entries(self) -> dict[str, tuple[str, ...]]:
        """Each one's fields, by its name. They are sorted, so that an entry is the same however it lists them."""
        entries = (tuple(sorted([entry] if isinstance(entry, str) else entry)) for entry in self.history)
        return {f"history({', '.join(fields)})": fields for fields in entries}

    @property
    def inputs(self) -> tuple[str, ...]:
        """The click model's fields: an event's own, and then one for each entry of `history`."""
        return self.fields + tuple(self.history_entries)

    @property
    def times(self) -> tuple[str, ...]:
        """The names that are read as times."""
        return tuple(dict.fromkeys(filter(None, (self.time, *map(paths.argument_of, self.fields)))))

    def time_format_of(self, name: str | None) -> str | None:
        """As `strptime` takes it."""
        time_format = self.time_formats.get(name or "")
        return None if time_format == values.COUNTED_TIME else time_format

    @field_validator("defaults", "time_formats", mode="before")
    @classmethod
    def _join_dotted_keys(cls, given: Any) -> Any:
        """TOML makes nested tables of a dotted key that has no quotes."""
        if not isinstance(given, dict):
            return given
        joined: dict[str, Any] = {}
        for name, value in given.items():
            inner = cls._join_dotted_keys(value)
            joined |= (
                {f"{name}.{key}": each for key, each in inner.items()} if isinstance(inner, dict) else {name: value}
            )
        return joined

    @field_validator("history", mode="before")
    @classmethod
    def _list_of_entries(cls, given: Any) -> Any:
        def names_in(entry: Any) -> Any:
            return entry if isinstance(entry, list | tuple) else [entry]

        if not isinstance(given, list | tuple) or not all(
            isinstance(name, str) and name for entry in given for name in names_in(entry)
        ):
            raise ValueError(
                'give a list of fields, and of lists of them, as ["ad", ["user", "ad"]]. For none, give []'
            )
        return given

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            return name if name == "UTC" else ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            raise ValueError(f'"{name}" is not a time zone. Use a name such as "Europe/Berlin" or "UTC"') from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.fields:
            raise ValueError("name at least one field under categorical, numeric, scaled or multi_valued")
        self._check_history()
        for name, count in Counter(self.inputs).items():
            if count > 1:
                raise ValueError(f'"{name}" is listed {count} times; a field has one kind')
        if self.impressions and self.label in (None, self.impressions):
            raise ValueError("impressions needs label, the column that counts their clicks")
        if self.impressions and self.impressions == self.weight:
            raise ValueError(f'"{self.weight}" is both impressions and weight, and would count twice. Remove weight')
        for key in ("label", "logged_ctr", "propensity"):
            if getattr(self, key) in self.fields:
                raise ValueError(f'{key} = "{getattr(self, key)}" is also listed as a field; it is never learned from')
        for name, edges in self.edges.items():
            if name not in self.numeric:
                raise ValueError(f'edges names "{name}", which is not listed under numeric')
            if not edges or any(low >= high for low, high in pairwise(edges)):
                raise ValueError(f'the edges of "{name}" must be one or more rising numbers')
        for name, time_format in self.time_formats.items():
            self._check_time_format(name, time_format)
        for name, value in self.defaults.items():
            try:
                self._check_default(name, value)
            except values.BadValue as bad:
                raise ValueError(f'the default of "{name}": {bad.detail}') from None
        return self

    def _check_history(self) -> None:
        if self.history and self.label is None:
            raise ValueError("history counts showings and clicks, so it needs label")
        if self.history and self.impressions:
            raise ValueError("history needs single events, and impressions is for totals. Remove one")
        if len(self.history_entries) < len(self.history):
            raise ValueError("history has an entry twice. The order of a combination's fields makes no difference")
        for fields in self.history_entries.values():
            if not 1 <= len(fields) <= _MOST_COMBINED or len(set(fields)) < len(fields):
                raise ValueError(f"an entry of history is a field, or a list of up to {_MOST_COMBINED} different ones")
            for name in fields:
                if name not in self.categorical + self.numeric:
                    raise ValueError(
                        f'history names "{name}", which is not listed under categorical or numeric. '
                        f"{self._advice_on_history(name)}"
                    )

    def _advice_on_history(self, name: str) -> str:
        if name in self.fields:
            return "An entry needs one value in each event, so take it out of history"
        spellings = {field.casefold(): field for field in self.categorical + self.numeric}
        bare = name.removesuffix(")") if name.startswith(("history(", "(")) else name
        parts = [spellings.get(part) for part in _BETWEEN_NAMES.split(bare.casefold()) if part]
        if len(parts) > 1 and all(parts):
            return (
                f"For their combination, write a list in the list: history = {json.dumps([parts], ensure_ascii=False)}"
            )
        if name.casefold() in ("none", "null", "off", "false"):
            return "For none, give []"
        guesses = get_close_matches(bare.casefold().removeprefix("history("), spellings, n=1)
        guesses += [field for field in spellings if name.casefold() in re.split(r"[._]", field)]
        return f'Did you mean "{spellings[guesses[0]]}"?' if guesses else "List it there, or take it out of history"

    def _check_time_format(self, name: str, time_format: str) -> None:
        if name not in self.times:
            raise ValueError(f'time_formats names "{name}", which is neither the time nor inside hour() or weekday()')
        moment = datetime(2025, 11, 23, tzinfo=UTC)
        try:
            has_date = datetime.strptime(moment.strftime(time_format), time_format).date() == moment.date()
        except (ValueError, re.error):
            has_date = False
        if not has_date and time_format != values.COUNTED_TIME:
            raise ValueError(f'the time format of "{name}" must give a whole date, as "%Y%m%d%H" does')

    def _check_default(self, name: str, value: object) -> None:
        if name not in (*self.fields, *self.times, self.label, self.weight, self.impressions, self.logged_ctr):
            raise ValueError(f'defaults names "{name}", which no other key of [features] names')
        if name in self.categorical:
            values.category_text(value)
        if name == self.label:
            values.parse_label(value)
        if name in self.times:
            values.parse_time(value, self.time_format_of(name))
        for names, low, high in (
            (self.numeric, -math.inf, math.inf),
            (self.scaled, -values.MAX_SCALE, values.MAX_SCALE),
            ([self.weight], values.MIN_WEIGHT, values.MAX_WEIGHT),
            ([self.impressions], 0, values.MAX_IMPRESSIONS),
            ([self.logged_ctr], 0, 1),
        ):
            if name in names:
                values.parse_number_between(value, low, high)


class LimitSettings(Settings):
    event_bytes: PositiveInt = Field(1 << 20, description="The largest Kafka message or file row.")
    request_bytes: PositiveInt = Field(4 << 20, description="The largest body of a request.")
    candidates: PositiveInt = Field(10_000, description="The most candidates in a request.")
    nesting: int = Field(16, ge=1, le=200, description="The most levels of JSON in an event or a request.")
    fields: PositiveInt = Field(256, description="The most fields in a model.")
