"""The warnings that stand: when each was raised, and when it may clear."""

import json
import logging
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from onnstream.model.state import Output, State
from onnstream.stream.settings import WarningKind
from onnstream.stream.status import DataWarning, spell_time

if TYPE_CHECKING:  # the store imports this module, and loads no kernels
    from onnstream.model.table.forgotten import ForgottenValues

logger = logging.getLogger(__name__)

STANDS_SECONDS = 600.0  # of event time, at least, so that a scrape and a person can see it
BEGAN_AT = ". It began at about "
_MOST_STANDING = 64
MOST_REMEMBERED = 200


class Moment(Struct, frozen=True):
    """A place in the stream."""

    events: int = 0
    time: float | None = None  # the latest event time by then

    def __str__(self) -> str:
        return f"event {self.events:,}" if self.time is None else spell_time(self.time)


class Standing(Struct):
    """A warning, with what its watch needs to see the traffic recover."""

    warning: DataWarning
    raised: Moment
    before: float  # what the watch measured before the change
    began: int  # the events read before the change, at least
    key: int = 0  # of the value
    calm: int = 0  # looks in a row that found the traffic as it was before


class Episode(Struct):
    """Where in the stream a warning's change lay."""

    warning: DataWarning
    began: Moment
    ended: Moment | None = None  # when the traffic was seen to have recovered
    is_superseded: bool = False  # it ended only in that a later warning took its place


class Warnings:
    def __init__(self) -> None:
        self.standing: list[Standing] = []
        self.episodes: list[Episode] = []  # in this process, the cleared ones too
        self.counts: Counter[str] = Counter()  # by kind, over the model's life

    @property
    def raised(self) -> list[DataWarning]:
        return [episode.warning for episode in self.episodes]

    def of(self, kind: WarningKind, output: Output = "ctr") -> list[Standing]:
        if not self.standing:
            return []
        return [each for each in self.standing if (each.warning.kind, each.warning.output) == (kind, output)]

    def add(
        self,
        kind: WarningKind,
        what: str,
        began: Moment,
        now: Moment,
        before: float,
        *,
        field: str | None = None,
        value: str | None = None,
        key: int = 0,
        renew: bool = False,
        output: Output = "ctr",
    ) -> None:
        """Does nothing while the same warning stands, unless the traffic had recovered in between, or `renew`."""
        others = self.of(kind, output)
        same = [each for each in others if (each.warning.field, each.key) == (field, key)]
        if (same and not same[0].calm and not renew) or (not same and len(others) >= _MOST_STANDING):
            return
        before = same[0].before if same and not renew else before
        warning = DataWarning(kind, field, value, now.events, began.time, f"{what}{BEGAN_AT}{began}", output)
        goes_on = same and not same[0].calm
        standing = Standing(warning, now, before, same[0].began if goes_on else began.events, key)
        self.standing = [*(each for each in self.standing if each not in same), standing]
        if goes_on and (earlier := self._episode_of(same[0])):
            earlier.ended, earlier.is_superseded = began if began.events > earlier.began.events else now, True
        self.episodes = [*self.episodes, Episode(warning, began)][:MOST_REMEMBERED]
        self.counts[kind] += 1
        logger.warning("%s: %s", kind, warning.message)

    def note(self, standing: Standing, now: Moment, *, recovered: bool, calm_looks: int) -> None:
        """Clears the warning after so many looks in a row at recovered traffic, if it has stood long enough."""
        standing.calm = standing.calm + 1 if recovered else 0
        if episode := self._episode_of(standing):
            episode.ended = (episode.ended or now) if recovered else None
        is_fresh = now.time and standing.raised.time and now.time < standing.raised.time + STANDS_SECONDS
        if standing.calm >= calm_looks and not is_fresh:
            self.standing.remove(standing)
            logger.info("%s has cleared: the traffic is as it was before", _name(standing.warning))

    def accept(self, raised_at: Collection[int]) -> list[Standing]:
        accepted = [each for each in self.standing if each.warning.events in raised_at]
        for each in accepted:
            self.standing.remove(each)
            logger.info("%s has cleared: the change was accepted as real", _name(each.warning))
        return accepted

    def forget(self, output: Output) -> None:
        self.standing = [each for each in self.standing if each.warning.output != output]

    def unname(self, values: "ForgottenValues") -> None:
        """A warning about one of these stands until its watch finds that the value has gone."""
        for standing in self.standing:
            standing.warning = without_names(standing.warning, values)
            if standing.warning.kind == "segment_shift" and values.has_key(standing.key):
                standing.key = 0
        for episode in self.episodes:
            episode.warning = without_names(episode.warning, values)

    def keep_fields(self, fields: Collection[str]) -> None:
        """Other kinds may name the label, the time or an ID, which are no fields."""
        of_fields = "segment_shift", "field_missing", "field_unknown"
        self.standing = [
            each
            for each in self.standing
            if each.warning.kind not in of_fields or each.warning.field in (None, *fields)
        ]

    def state(self) -> State:
        return State({"standing": msgspec.to_builtins(self.standing), "counts": dict(self.counts)})

    def restore(self, state: State) -> None:
        self.standing = msgspec.convert(state.values["standing"], list[Standing])
        self.counts = Counter(state.values["counts"])

    def _episode_of(self, standing: Standing) -> Episode | None:
        return next((each for each in reversed(self.episodes) if each.warning == standing.warning), None)


def without_names(warning: DataWarning, values: "ForgottenValues") -> DataWarning:
    value, fields = warning.value or "", values.fields & {warning.field} if warning.field else values.fields
    if not any(values.may_have_name(field, value) for field in fields):
        return warning
    message = warning.message
    for quoted in (json.dumps(value), json.dumps(value, ensure_ascii=False)):
        message = message.replace(quoted, "a forgotten value")
    return msgspec.structs.replace(warning, value=None, message=message)


def _name(warning: DataWarning) -> str:
    return f"{warning.kind} of {warning.field!r}" if warning.field else warning.kind
