"""What happens to a rejected message: it is counted, logged and kept."""

import logging
import math
import time
from collections import Counter
from collections.abc import Mapping

from kafka import TopicPartition

from stream.kafka.chunks import Rejected
from stream.kafka.dead_letters import DeadLetters
from stream.kafka.settings import KafkaSettings
from stream.rejections import Rejections
from stream.source import Cause

log = logging.getLogger(__name__)

_EVENTS_JUDGED = 100  # the fewest of which "most" means something
_SECONDS_BETWEEN_ALARMS = 60
_SHOWN_BYTES = 500


class Rejects:
    def __init__(self, kafka: KafkaSettings, earlier: Mapping[str, int]) -> None:
        self._rejections = Rejections(earlier)
        self._letters = None if kafka.dead_letter_topic is None else DeadLetters(kafka, kafka.dead_letter_topic)
        self._news: Counter[Cause] = Counter()
        self._good = self._bad = 0
        self._example = ""
        self._alarmed_at = -math.inf

    @property
    def counts(self) -> dict[str, int]:
        return dict(self._rejections.counts)

    @property
    def unsent(self) -> int:
        return len(self._letters or ())

    def add(self, origin: TopicPartition, rejected: Rejected) -> None:
        where = f"{origin.topic}, partition {origin.partition}, offset {rejected.place.offset}"
        self._rejections.add(rejected.reason, where, rejected.detail)
        self._news[Cause(rejected.reason)] += 1
        self._bad += 1
        self._example = f"{where} ({rejected.detail}): {(rejected.message or b'')[:_SHOWN_BYTES]!r}"
        if self._letters is not None:
            self._letters.add(origin, rejected)

    def take_news(self) -> Counter[Cause]:
        news, self._news = self._news, Counter()
        return news

    def weigh(self, good: int, *, last: bool = False) -> None:
        """Sets the rejected events against the good ones, and raises the alarm where they are the most."""
        self._good += good
        if self._good + self._bad < _EVENTS_JUDGED and not last:
            return
        if self._bad > self._good and time.monotonic() - self._alarmed_at >= _SECONDS_BETWEEN_ALARMS:
            self._alarmed_at = time.monotonic()
            log.error(
                "MOST EVENTS ARE REJECTED: %d of the last %d. Check [features] against this one, from %s",
                self._bad,
                self._good + self._bad,
                self._example,
            )
        self._good = self._bad = 0

    def flush(self) -> None:
        if self._letters is not None:
            self._letters.flush()

    def close(self) -> None:
        if self._letters is not None:
            self._letters.close()
