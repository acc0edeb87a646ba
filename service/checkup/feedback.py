"""Tries whether the topics' clicks and conversions find their events, and says what stands in the way."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.errors import Failure
from onnstream.service.checkup.events import Doubt
from onnstream.service.checkup.matching import ENOUGH, Matching, Share
from onnstream.service.checkup.stretches import JUDGED, Stretches
from onnstream.service.config import Config
from onnstream.service.drafting.conversions import conversion_time
from onnstream.service.drafting.sample import Sample, sample_topic
from onnstream.stream.conversions.guard.offsets import OFF_SHARE, by_another_clock
from onnstream.stream.conversions.matching import converts
from onnstream.stream.files.records import is_blank
from onnstream.stream.formats.opening import open_format
from onnstream.stream.formats.settings import FormatSettings
from onnstream.stream.kafka.chunks import ChunkEncoder

_FAILING_SHARE, _DOUBTFUL_SHARE = 1 / 3, 0.1  # of the clicks, unmatched or late
_FAILING_ESTIMATE = 0.6  # it takes traffic to be steady, so it gets a wider margin
_ENOUGH_CONVERSIONS = 100  # most may be other channels' sales
_YOUNG_SECONDS = 3600  # the conversions on a topic so young may all be of clicks from before it began
_FAILING_REUSE = 0.002  # of the events. At about this share, the learner holds its model
_FAILING_STAND_INS = 0.02  # of the latest feedback
_FEWEST_OFF = 15  # conversions that are dated by another clock
_SHOWN_CHARACTERS = 60
_UNITS = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}


def trials_of(config: Config) -> Iterator["FeedbackTrial"]:
    if join := config.join:
        yield ClickTrial(config, join.clicks_topic, join.format_beside(config.kafka), join.id, join.window_seconds)
    if own := config.conversions:
        messages_in = own.format_beside(config.kafka)
        yield ConversionTrial(config, own.topic, messages_in, own.id_beside(join), own.window_seconds, own.time)


@dataclass
class FeedbackTrial:
    config: Config
    topic: str
    messages_in: FormatSettings
    id: str
    window: float
    time: str | None = None

    subject, noun, event = "", "", ""  # the configuration's section, and the words for both sides

    def try_matching(self) -> str:
        matching = self._matching
        if not matching or not len(matching.times):
            return "too few to tell: there is nothing to match yet"
        self._require_own_time()
        if not (stand_ins := matching.stand_ins):
            return self._judge(matching)
        commonest, latest = max(stand_ins, key=stand_ins.__getitem__), min(JUDGED, len(matching.feedback.ids))
        is_failing = sum(stand_ins.values()) >= _FAILING_STAND_INS * latest
        text = self._describe(matching) if is_failing else self._judge(matching)
        raise (Failure if is_failing else Doubt)(
            f'id_reused: the "{self.id}" {json.dumps(commonest[:_SHOWN_CHARACTERS])} stands on '
            f"{stand_ins[commonest]:,} of the latest {latest:,} {self.noun}s; {text}. "
            f"Have the sender fill in the ID of each one's {self.event}"
        )

    def try_ids(self) -> str:
        if not (matching := self._matching):
            return "too few to tell: there are no events yet"
        sample, reused = f"{len(matching.events.ids):,} {self.event}s", matching.reused
        if not reused:
            return f'no "{self.id}" stands on many of {sample}'
        commonest = max(reused, key=reused.__getitem__)
        others = f", and {len(reused) - 1:,} other IDs on many too" * (len(reused) > 1)
        raise (Failure if sum(reused.values()) >= _FAILING_REUSE * len(matching.events.ids) else Doubt)(
            f'id_reused: the "{self.id}" {json.dumps(commonest[:_SHOWN_CHARACTERS])} stands on '
            f"{reused[commonest]:,} of {sample}{others}. No {self.noun} can say which it means. "
            "Have the sender give each its own ID"
        )

    @cached_property
    def _matching(self) -> Matching | None:
        config, limits = self.config, self.config.limits

        def reading(topic: str, messages_in: FormatSettings, time: str | None = None) -> ChunkEncoder:
            encoder = Encoder.for_clicks(config.features, limits, self.id, time)
            return ChunkEncoder(encoder, open_format(messages_in, limits, topic, encoder.reader))

        encoders = {
            config.kafka.topic: reading(config.kafka.topic, config.kafka),
            self.topic: reading(self.topic, self.messages_in, self.time),
        }
        events, feedback = Stretches(config.kafka, encoders).read(self.topic, self.window)
        all_are_ours = self.subject == "join"
        return Matching(events, feedback, self.window, all_are_ours=all_are_ours) if len(events.ids) else None

    @cached_property
    def _messages(self) -> Sample:
        return sample_topic(self.config.kafka, self.topic, self.messages_in, self.config.limits)

    @cached_property
    def _lacked_time(self) -> str | None:
        """The configured time, if no message has it."""
        time = self.time or self.config.features.time
        return time if time and all(map(is_blank, self._messages.columns.get(time, ()))) else None

    def _require_own_time(self) -> None:
        """Only conversions have a key that could name it."""

    def _measure(self, matching: Matching) -> tuple[Share, np.ndarray]:
        """The share that names an event, and which of those are in time."""
        raise NotImplementedError

    def _judge(self, matching: Matching) -> str:
        raise NotImplementedError

    def _describe(self, matching: Matching) -> str:
        share, in_time = self._measure(matching)
        noun, event, events = self.noun, self.event, matching.events
        if share.of >= ENOUGH:
            counted = f"about {share.of:,} expected" if share.is_estimate else f"{share.of:,}"
            text = f'{share.matched / share.of:.0%} of {counted} {noun}s name an {event} by "{self.id}"'
        else:
            text = (
                f"too few to tell what share matches: the sample's {len(events.ids):,} {event}s span "
                f"{_spell(events.end - events.start)}, and {len(in_time):,} {noun}s name one"
            )
        if len(in_time):
            text += f"; {in_time.mean():.0%} of those fall within the window of {_spell(self.window)}"
        if offset := self._offset(matching, in_time):
            text += f"; {offset}"
        if difference := matching.near_miss:
            text += f"; many IDs match apart from {difference}"
        if self._lacked_time:
            text += f'; Kafka\'s timestamp stands in for "{self._lacked_time}", which the {noun}s lack'
        elif not (self.time or self.config.features.time):
            text += "; Kafka's timestamp stands in for each one's time"
        return text

    def _offset(self, matching: Matching, in_time: np.ndarray) -> str | None:
        delays, which = matching.delays, f"{self.noun}s"
        if not len(delays):
            gap = matching.feedback.end - matching.events.end
            is_far = matching.events.is_whole and abs(gap) > self.window
            return f"the latest {which} are dated {_apart(gap)} the latest {self.event}s" if is_far else None
        if 1 - in_time.mean() >= _DOUBTFUL_SHARE:
            delays, which = delays[~in_time], "the others" if in_time.any() else which
        elif np.quantile(delays, 0.25) < -5:  # as no delay can be
            return f"{which} are dated up to {_apart(np.quantile(delays, 0.02))} their {self.event}s"
        return f"{which} are dated about {_apart(np.median(delays))} their {self.event}s"


class ClickTrial(FeedbackTrial):
    subject, noun, event = "join", "click", "impression"

    def _measure(self, matching: Matching) -> tuple[Share, np.ndarray]:
        return matching.share(may_estimate=True), np.abs(matching.delays) <= self.window

    def _judge(self, matching: Matching) -> str:
        (share, in_time), text = self._measure(matching), self._describe(matching)
        late = 1 - in_time.mean() if len(in_time) else 0
        unmatched = 1 - share.matched / share.of if share.of >= ENOUGH else 0
        lost = 1 - (1 - late) * (1 - unmatched)
        advice = (
            "Mend the clock or time zone of the sender, or lengthen [join] window_seconds"
            if late > unmatched
            else "Have both topics send the same ID, and name it as [join] id"
        )
        bound = _FAILING_ESTIMATE if share.is_estimate else _FAILING_SHARE
        if _is_over(late, len(in_time), _FAILING_SHARE) or _is_over(lost, share.of, bound):
            raise Failure(f"feedback_unmatched: {text}. {advice}")
        doubtful = _FAILING_SHARE if share.is_estimate else _DOUBTFUL_SHARE
        if lost >= doubtful or (not len(in_time) and len(matching.times) >= ENOUGH):
            raise Doubt(f"{text}. {advice}")
        return text


class ConversionTrial(FeedbackTrial):
    subject, noun, event = "conversions", "conversion", "event"

    def _require_own_time(self) -> None:
        if self._lacked_time and (own := conversion_time(self._messages)):
            rewrite = "Have the sender write it in ISO 8601, and set" if own.form or own.obstacle else "Set"
            raise Failure(
                f'the conversions have no "{self._lacked_time}", so Kafka\'s timestamp would stand in, though they '
                f'hold a time in "{own.name}". {rewrite} [conversions] time = "{own.name}"'
            )

    def _measure(self, matching: Matching) -> tuple[Share, np.ndarray]:
        return matching.share(may_estimate=False), converts(matching.delays, self.window, matching.matched_times)

    def _judge(self, matching: Matching) -> str:
        (share, in_time), text, events = self._measure(matching), self._describe(matching), matching.events
        advice = "Mend the clock of the sender, or check [conversions] time and window_seconds"
        if by_another_clock(matching.delays, in_time, self.window).sum() >= max(_FEWEST_OFF, OFF_SHARE * len(in_time)):
            raise Failure(f"feedback_unmatched: {text}. {advice}")
        if len(in_time) >= ENOUGH and in_time.mean() < 0.5:
            raise Doubt(f"{text}. {advice}") if in_time.any() else Failure(f"feedback_unmatched: {text}. {advice}")
        advice = "Have both topics send the same ID, and name it as [conversions] id"
        is_near, is_young = matching.near_miss, events.end - events.start < min(self.window, _YOUNG_SECONDS)
        if not len(in_time) and (is_near or (share.of >= _ENOUGH_CONVERSIONS and not is_young)):
            raise Failure(f"feedback_unmatched: {text}. {advice}")
        if is_near:
            raise Doubt(f"{text}. {advice}")
        if not len(in_time) and share.of >= ENOUGH:
            raise Doubt(f"{text}. That is too few to tell, as they may be of older clicks or of other channels")
        return text


def _is_over(share: float, count: int, bound: float) -> bool:
    """And not by the chance of a small sample, from a share that is well under it."""
    return count >= ENOUGH and share >= max(bound, 0.75 * bound + 3 * math.sqrt(bound * (1 - bound) / count))


def _apart(seconds: float) -> str:
    return f"{_spell(abs(seconds))} {'before' if seconds < 0 else 'after'}"


def _spell(seconds: float) -> str:
    unit = next((unit for unit, size in _UNITS.items() if seconds >= 0.98 * size), "second")
    count = f"{seconds / _UNITS[unit]:,.1f}".removesuffix(".0")
    return f"{count} {unit}{'s' * (count != '1')}"
