"""Writes the verdicts on a sample as a short, commented configuration file."""

import json
import shlex
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.encoding.values import COUNTED_TIME
from onnstream.model.errors import Failure
from onnstream.model.network.layout import bytes_per_id
from onnstream.service.config import Config
from onnstream.service.config_slips import holds_several_names, slip_in_a_name
from onnstream.service.drafting import choices, times
from onnstream.service.drafting.changes import doubt_about_inserts, refuse_repeated_rows
from onnstream.service.drafting.conversions import (
    ConversionTopic,
    conversion_column,
    draft_column,
    draft_topic,
    is_named_like_a_conversion_time,
)
from onnstream.service.drafting.decimals import GUESS
from onnstream.service.drafting.history import MOST_ENTRIES, MOST_EVENTS, HistoryDraft, draft_history, named_user
from onnstream.service.drafting.join import JoinDraft
from onnstream.service.drafting.kinds import ROW_ID, Verdict, judge
from onnstream.service.drafting.label import Label, is_named_like_a_click
from onnstream.service.drafting.reports import ReportCounts
from onnstream.service.drafting.sample import Sample
from onnstream.service.drafting.stamps import upstream_wait
from onnstream.stream.files.doubts import doubt_about_ids
from onnstream.stream.files.names import plain

_FIELD_KINDS = ("categorical", "numeric", "multi_valued")
_ROLES = ("weight", "logged_ctr", "propensity")
_VOWPAL_COLUMNS = {
    "weight": Verdict("weight", "weight", "the importance that follows each label"),
    "tag": Verdict("tag", "left_out", "it names the example, and is no feature"),
}
_KAFKA_KEYS = ("bootstrap_servers", "topic", "schema_registry", "schema_file", "schema_message")


class ConfigDraft:
    """`config` holds the defaults, and whatever the options and the environment set."""

    def __init__(
        self,
        sample: Sample,
        label: Label,
        join: JoinDraft | None,
        config: Config,
        conversions: ConversionTopic | None = None,
        totals: ReportCounts | None = None,
    ) -> None:
        """A label with no name means that every event is a click."""
        self._sample, self._label, self._join, self._config = sample, label, join, config
        self._totals, self._about_inserts = totals, doubt_about_inserts(sample, label)
        ids = join and join.id, conversions and conversions.named.id, totals and totals.name
        names = [name for name in sample.columns if name not in (label.name, *ids)]
        column = None if conversions or totals else conversion_column(sample, config.files.dates)
        outcomes = [name for name in names if is_named_like_a_conversion_time(name) or (column and name == column.name)]
        timed = {name: time for name in names if (time := times.time_column(name, sample, config.files.dates))}
        if column:
            timed.pop(column.name, None)
            timed |= {column.clock.name: column.clock} if column.clock else {}
        self._time = times.event_time(list(timed.values()))
        self._conversions = draft_column(column, label, has_time=bool(self._time)) if column else None
        if conversions:
            self._conversions = draft_topic(
                conversions, self._time.name if self._time and self._orders_events else None
            )

        def verdict_on(name: str) -> Verdict:
            if name in timed:
                return timed[name].verdict()
            if name in outcomes:
                return Verdict(name, "left_out", "it tells of the conversion, which is known only after the click")
            if sample.is_vowpal and name in _VOWPAL_COLUMNS:
                return _VOWPAL_COLUMNS[name]
            if join and is_named_like_a_click(name):
                return Verdict(name, "left_out", "it tells of the click, which the join supplies")
            if totals and (reason := totals.why_a_result(name, sample)):
                return Verdict(name, "left_out", reason)
            labels = None if totals else label.values
            return judge(name, sample.columns[name], labels, is_grouped=name in sample.grouped)

        verdicts = list(map(verdict_on, names))
        verdicts += times.fields_of(self._time, [name for name in names if name not in timed]) if self._time else ()
        verdicts = _without_refused_names(verdicts, label.name)
        self._fields = [verdict for verdict in verdicts if verdict.kind in _FIELD_KINDS][: config.limits.fields]
        self._roles = [first for role in _ROLES if (first := next((v for v in verdicts if v.kind == role), None))]
        self._left_out = [verdict for verdict in verdicts if verdict not in (*self._fields, *self._roles)]
        self._left_out += [Verdict(name, "left_out", choices.LEFT_OUT) for name in sample.choices.names]
        if not self._fields:
            raise Failure(f"{sample.origin} has no column to learn from. {' '.join(self.omissions())}".strip())
        if not totals:
            refuse_repeated_rows(sample, label, [v.name for v in self._fields if v.kind == "categorical"])
        self._label_delay: int | None = None
        self._history = self._draft_history()

    def _draft_history(self) -> HistoryDraft:
        sample, config, seconds = self._sample, self._config, self._sample.stamps
        delay = config.history_delay_seconds
        if not self._label.name:
            return HistoryDraft(why_none="it counts showings and clicks, and so needs a label")
        if self._totals:
            return HistoryDraft(why_none="it needs single events, and these rows are totals")
        if self._time and self._names_the_time:
            seconds = times.seconds_of(self._time, sample.columns[self._time.name][:MOST_EVENTS], config.files.dates)
            if sample.is_topic:
                self._label_delay = upstream_wait(seconds, sample.stamps, 0, delay)
                seconds = np.where(np.isnan(seconds), sample.stamps, seconds)
        elif not sample.is_topic:
            return HistoryDraft(why_none="it needs each event's time of day. Log that, and run `init` again")
        if len(self._fields) + MOST_ENTRIES > config.limits.fields:
            return HistoryDraft(why_none="each entry is one more field, and [limits] fields leaves no room")
        return draft_history(sample, self._fields, seconds, self._label.values, delay + (self._label_delay or 0))

    def omissions(self) -> list[str]:
        reasons = dict.fromkeys(_FIELD_KINDS, "past [limits] fields")
        reasons |= {role.kind: f"{_quote(role.name)} is the {role.kind} already" for role in self._roles}
        return [f"Left out {_quote(v.name)}: {reasons.get(v.kind, v.reason)}." for v in self._left_out]

    def doubts(self) -> list[str]:
        """What the user should look at before training."""
        columns = self._sample.columns
        of_ids = (doubt_about_ids(v.name, columns.get(v.name, ())) for v in self._fields if v.kind == "categorical")
        doubts = [self._about_inserts, self._label.doubt, *(of_ids if self._sample.is_topic else ())]
        doubts += [choices.NO_AD] * self._sample.choices.lacks_the_ad
        if (decimal := self._sample.file_keys.get("decimal")) and decimal[1].startswith(GUESS):
            doubts.append(f"[files] decimal = {_quote(decimal[0])} is {decimal[1]}")
        return list(filter(None, doubts))

    def summary(self) -> str:
        label = f"The label is {_quote(self._label.name)} ({self._label.reason})."
        lines = [label if self._label.name else "There is no label, so only conversions are learned."]
        if self._totals:
            lines.append(f"Each row stands for its {_quote(self._totals.name)}.")
        if self._conversions and not self._conversions.advice:
            lines.append("Check the window under [conversions].")
        lines.append(f"{len(self._sample):,} events gave {len(self._fields)} fields.")
        if entries := self._history.entries:
            lines.append(f"The learner will keep the history of {', and of '.join(map(_in_words, entries))}.")
        return " ".join(lines)

    def memory(self) -> str:
        kinds = {kind: [verdict.name for verdict in self._fields if verdict.kind == kind] for kind in _FIELD_KINDS}
        history = {"label": self._label.name, "history": list(self._history.entries)} if self._history.entries else {}
        each = bytes_per_id(FeatureSettings.model_validate(kinds | history), self._config.model)
        ids, memory_mb = sum(verdict.ids for verdict in self._fields), self._config.table.memory_mb
        return (
            f"An ID takes {each:,} bytes of memory, so the sample's {ids:,} need up to {ids * each / 2**20:,.1f} MB. "
            f"{memory_mb:,} MB hold about {(memory_mb << 20) // each:,}; past that, the stalest are evicted."
        )

    def toml(self) -> str:
        lines = [f"# Drafted by `onnstream init` from {_quote(self._sample.origin)}. Check each guess.", ""]
        lines += [*self._features_section(), *self._files_section()]
        lines += ["[table]", *_comment(self.memory()), f"memory_mb = {self._config.table.memory_mb}"]
        return "\n".join([*lines, *self._kafka_sections(), *self._conversions_section()]) + "\n"

    def _features_section(self) -> list[str]:
        label = _quote(self._label.name)
        lines = [
            "[features]",
            f"label = {label}  # {self._label.reason}" if self._label.name else f"# {self._label.reason}",
        ]
        if self._totals:
            lines.append(f"impressions = {_quote(self._totals.name)}  # a row stands for its clicks and non-clicks")
        if self._label.needs_default:
            lines.append(f"defaults = {{ {label} = 0 }}  # the sample leaves the label out where there was no click")
        for kind in _FIELD_KINDS:
            if fields := [verdict for verdict in self._fields if verdict.kind == kind]:
                lines += [f"{kind} = [", *_aligned({_quote(v.name): v.reason for v in fields}), "]"]
        lines += [f"{role.kind} = {_quote(role.name)}  # {role.reason}" for role in self._roles]
        if time := self._time:
            if self._names_the_time:
                lines.append(f"time = {_quote(time.name)}  # when the event happened, in place of Kafka's timestamp")
            if time.form:
                reason = "seconds, not a date" if time.form == COUNTED_TIME else "a date, not seconds"
                lines.append(f"time_formats = {{ {_quote(time.name)} = {_quote(time.form)} }}  # {reason}")
        lines += [f"# {omission}" for omission in self.omissions()]
        lines += self._history_lines()
        if narrow := [verdict for verdict in self._fields if verdict.edges]:
            lines += ["", "[features.edges]  # the sample's quantiles, where logarithmic buckets would be too few"]
            lines += [f"{_quote(verdict.name)} = {_quote(verdict.edges)}" for verdict in narrow]
        return [*lines, ""]

    def _history_lines(self) -> list[str]:
        history, lines = self._history, []
        if history.entries:
            lines.append("history = [  # the learner counts their showings and clicks. Each costs a tenth of its speed")
            lines += [*_aligned({_entry(fields): reason for fields, reason in history.entries.items()}), "]"]
        else:
            lines += _comment(f"No history of recent showings and clicks: {history.why_none}.")
        if not history.entries and history.to_try:
            varied = shlex.quote(f"features.history=[],[{_entry(history.to_try)}]")
            lines.append(f"# To try it on a longer log: onnstream compare FILE --vary {varied}")
        if (history.entries or history.to_try) and (user := self._unlisted_user()):
            lines += _comment(
                f"{_quote(user)} hardly recurs in the sample. If users do come back, list it under categorical, and "
                "give history a list of it and the ad."
            )
        if self._label_delay:
            reason = "for history: the messages come so long after their events' times"
            lines.append(f"label_delay_seconds = {self._label_delay}  # {reason}")
        return lines

    def _unlisted_user(self) -> str | None:
        once_only = [verdict.name for verdict in self._left_out if verdict.reason == ROW_ID]
        has_pair = any(len(entry) > 1 for entry in self._history.entries)
        return None if has_pair else named_user(once_only)

    @property
    def _names_the_time(self) -> bool:
        return self._orders_events or self._learns_from_a_column

    @property
    def _orders_events(self) -> bool:
        return bool(self._time and times.can_order_events(self._time, self._sample.is_topic or bool(self._join)))

    @property
    def _learns_from_a_column(self) -> bool:
        return bool(self._conversions and "column" in self._conversions.keys and not self._conversions.advice)

    def _conversions_section(self) -> list[str]:
        if not (draft := self._conversions):
            return []
        lines = [
            "[conversions]",
            *(f"{key} = {_quote(value)}  # {reason}" for key, (value, reason) in draft.keys.items()),
        ]
        lines.append("window_seconds = 604800  # a week: how long after its click a conversion counts")
        return ["", *(f"# {line}" for line in (draft.advice, *lines))] if draft.advice else ["", *lines]

    def _files_section(self) -> list[str]:
        given = self._config.files.model_dump(exclude_defaults=True, exclude={"columns"})
        values = {key: _quote(value) for key, value in given.items()}
        if self._time and self._time.order:
            values.setdefault("dates", f"{_quote(self._time.order)}  # as the sample shows")
        values |= {key: f"{_quote(value)}  # {reason}" for key, (value, reason) in self._sample.file_keys.items()}
        lines = [f"{key} = {value}" for key, value in values.items()]
        if self._sample.declared:
            names = [f"{_quote(name)}," for name in self._sample.declared]
            rows = [f"    {' '.join(names[start : start + 10])}" for start in range(0, len(names), 10)]
            lines += ["columns = [  # the file has no header", *rows, "]"]
        return ["[files]", *lines, ""] if lines else []

    def _kafka_sections(self) -> list[str]:
        kafka, lines = self._config.kafka, []
        if self._join or "topic" in kafka.model_fields_set:
            values = {key: getattr(kafka, key) for key in _KAFKA_KEYS}
            lines += ["", "[kafka]", *(f"{key} = {_quote(str(value))}" for key, value in values.items() if value)]
        if join := self._join:
            lines += ["", "[join]", f"clicks_topic = {_quote(join.clicks_topic)}"]
            lines.append(f"id = {_quote(join.id)}  # {join.reason}")
        return lines


def _without_refused_names(verdicts: list[Verdict], label: str) -> list[Verdict]:
    """A configuration takes some names for slips of the hand."""
    spellings = {plain(label): label}

    def checked(verdict: Verdict) -> Verdict:
        name, of_its_kind = verdict.name, [other.name for other in verdicts if other.kind == verdict.kind]
        if verdict.kind in (*_FIELD_KINDS, *_ROLES) and (
            slip_in_a_name(name) or holds_several_names(of_its_kind) or spellings.setdefault(plain(name), name) != name
        ):
            return Verdict(name, "left_out", "its name would be taken for a slip in the configuration. Rename it")
        return verdict

    return list(map(checked, verdicts))


def _quote(value: object) -> str:
    """JSON's strings and lists are TOML's too, but for the one control character that JSON leaves bare."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f").encode(errors="replace").decode()


def _entry(fields: Sequence[str]) -> str:
    return _quote(fields[0] if len(fields) == 1 else fields)


def _in_words(fields: Sequence[str]) -> str:
    return " with ".join(map(_quote, fields))


def _aligned(reasons: Mapping[str, str]) -> list[str]:
    """The lines of a list, from its items as TOML."""
    width = 1 + max(map(len, reasons))
    return [f"    {item + ',':{width}}  # {reason}" for item, reason in reasons.items()]


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent="# ", subsequent_indent="# ")
