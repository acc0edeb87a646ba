"""Lets the topic take over from the files that a model was trained on, so that no event is learned from both."""

import logging
import math
import time
from datetime import datetime

from onnstream.model.batch import Batch
from onnstream.model.errors import ConfigError
from onnstream.model.state import State
from onnstream.stream.history import History
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.period import MOST_TIES, Period
from onnstream.stream.source import News, Source, SourceStats
from onnstream.stream.status import spell_time

log = logging.getLogger(__name__)

_MOST_SECONDS_AHEAD = 3600
_MOST_READS = 64  # for one batch, or its last event might be looked for one at a time through all that files taught


def taught_by_files(history: History, kafka: KafkaSettings) -> Period:
    """The events of the topic that are to be left out. Where that cannot be known, it asks for a start."""
    period, nothing = history.files_period(), Period(history.fields)
    if not history.has_files or (kafka.states_start and not history.has_offsets):
        return nothing
    if history.has_offsets:
        learned_until = history.topic_period().last
        if period.last < learned_until or period.last == -math.inf:
            return period
        # A start that the learner has passed was meant for its first run.
        used = [topic["not_before"] for topic in history.rest.values["topics"].values()]
        if (
            isinstance(kafka.start, datetime)
            and learned_until < (start := kafka.start.timestamp())
            and start not in used
        ):
            return Period.between(history.fields, math.nextafter(learned_until, -math.inf), start)
    if doubt := doubt_about_end(period, has_offsets=history.has_offsets):
        others = "" if history.has_offsets else ', or to "earliest" or "latest"'
        raise ConfigError(
            f'The model was trained from files, and {doubt}, so where "{kafka.topic}" goes on from them is unknown. '
            f"Set [kafka] start to the time at which they end{others}"
        )
    return period


def doubt_about_end(period: Period, *, has_offsets: bool) -> str | None:
    if period.has_untimed_end and not has_offsets:
        return "their last rows have no known time"
    if period.last > time.time() + _MOST_SECONDS_AHEAD:
        return f"they end in the future, at {spell_time(period.last)}"
    if any(has_offsets or crowded == period.last for crowded in period.crowded_times()):
        return f"over {MOST_TIES:,} of their rows have the same time"
    return None


class Handover:
    """A source without the events that files have taught. It keeps the history in the position, and adds its own."""

    def __init__(self, source: Source, history: History, of_files: Period) -> None:
        self._source, self._history = source, history
        self._of_files, self._of_topic = of_files, history.topic_period()
        self._left_out = self._left_out_logged = 0

    def read(self, count: int) -> Batch | None:
        """What is left out is made up for, so that the batches are those of a topic that never held it."""
        parts: list[Batch] = []
        while len(parts) < _MOST_READS and (read := self._source.read(count)) is not None:
            parts.append(new := self._new_in(read))
            count -= len(new)
            if len(new) == len(read) or not any(map(len, parts)):
                break
        if not parts:
            return None
        self._of_topic.add(batch := Batch.concat(parts))
        return batch

    def news(self) -> News:
        return self._source.news()

    def position(self) -> State:
        own = self._source.position()
        # Until there are offsets, the next start has the same choice to make as this one.
        of_files = self._of_files if own.values["topics"] else self._history.files_period()
        return self._history.after_topic(own, self._of_topic, of_files).position()

    def checkpointed(self, position: State) -> None:
        self._source.checkpointed(position)

    def stats(self) -> SourceStats:
        return self._source.stats()

    def close(self) -> None:
        self._log_left_out(at_end=True)
        self._source.close()

    def _new_in(self, batch: Batch) -> Batch:
        is_new = None
        if self._of_files.last > -math.inf and (is_taught := self._of_files.match(batch)).any():
            is_new = ~is_taught
            self._left_out += int(is_taught.sum())
            self._log_left_out(at_end=False)
        return batch if is_new is None else batch[is_new]

    def _log_left_out(self, *, at_end: bool) -> None:
        if self._left_out > (1 if at_end else 2) * self._left_out_logged:
            self._left_out_logged = self._left_out
            log.info("Left out %s events of the topic so far, which files have taught", f"{self._left_out:,}")
