"""Writes the verdicts on a sample as a short, commented configuration file."""

import json
import textwrap
from collections.abc import Sequence

from model.encoding.settings import FeatureSettings
from model.errors import Failure
from model.network.layout import bytes_per_id
from service.config import Config
from service.drafting.kinds import Verdict, judge
from service.drafting.sample import Sample, labels_of

_FIELD_KINDS = ("categorical", "numeric", "multi_valued")


class ConfigDraft:
    """`config` holds the defaults, and whatever the environment sets."""

    def __init__(self, sample: Sample, label: str, config: Config) -> None:
        self._sample, self._label, self._config = sample, label, config
        labels = labels_of(sample.columns[label])
        self._click_rate = labels.count(1.0) / (len(labels) - labels.count(None))
        verdicts = [judge(name, cells, labels) for name, cells in sample.columns.items() if name != label]
        self._fields = [verdict for verdict in verdicts if verdict.kind in _FIELD_KINDS][: config.limits.fields]
        self._logged = next((verdict for verdict in verdicts if verdict.kind == "logged_ctr"), None)
        self._left_out = [verdict for verdict in verdicts if verdict not in (*self._fields, self._logged)]
        if not self._fields:
            raise Failure(f"{sample.origin} has no column to learn from. {' '.join(self.omissions())}".strip())

    def omissions(self) -> list[str]:
        return [
            f"Left out {_quote(verdict.name)}: "
            f"{'past [limits] fields' if verdict.kind in _FIELD_KINDS else verdict.reason}."
            for verdict in self._left_out
        ]

    def summary(self) -> str:
        return (
            f"The label is {_quote(self._label)} ({self._click_rate:.2%} of {len(self._sample):,} events), "
            f"with {len(self._fields)} fields."
        )

    def memory(self) -> str:
        kinds = {kind: [verdict.name for verdict in self._fields if verdict.kind == kind] for kind in _FIELD_KINDS}
        each = bytes_per_id(FeatureSettings.model_validate({"label": self._label, **kinds}), self._config.model)
        ids, memory_mb = sum(verdict.ids for verdict in self._fields), self._config.table.memory_mb
        return (
            f"An ID takes {each:,} bytes of memory, so the sample's {ids:,} need up to {ids * each / 2**20:,.1f} MB. "
            f"{memory_mb:,} MB hold about {(memory_mb << 20) // each:,}; past that, the stalest are evicted."
        )

    def toml(self, topic: str | None) -> str:
        lines = [f"# Drafted by `onnstream init` from {_quote(self._sample.origin)}. Check each guess.", ""]
        lines += [*self._features_section(), *self._files_section()]
        lines += ["[table]", *_comment(self.memory()), f"memory_mb = {self._config.table.memory_mb}"]
        if topic:
            servers = self._config.kafka.bootstrap_servers
            lines += ["", "[kafka]", f"bootstrap_servers = {_quote(servers)}", f"topic = {_quote(topic)}"]
        return "\n".join(lines) + "\n"

    def _features_section(self) -> list[str]:
        lines = ["[features]", f"label = {_quote(self._label)}  # {self._click_rate:.2%} positive in the sample"]
        for kind in _FIELD_KINDS:
            if fields := [verdict for verdict in self._fields if verdict.kind == kind]:
                lines += [f"{kind} = [", *_aligned(fields), "]"]
        if self._logged:
            lines.append(f"logged_ctr = {_quote(self._logged.name)}  # {self._logged.reason}")
        lines += [f"# {omission}" for omission in self.omissions()]
        if time := next((verdict for verdict in self._left_out if verdict.kind == "time"), None):
            lines.append(f"# time = {_quote(time.name)}  # to use it as the event time, in place of Kafka's")
        if narrow := [verdict for verdict in self._fields if verdict.edges]:
            lines += ["", "[features.edges]  # the sample's quantiles, where logarithmic buckets would be too few"]
            lines += [f"{_quote(verdict.name)} = {_quote(verdict.edges)}" for verdict in narrow]
        return [*lines, ""]

    def _files_section(self) -> list[str]:
        given = self._config.files.model_dump(exclude_defaults=True, exclude={"columns"})
        lines = [f"{key} = {_quote(value)}" for key, value in given.items()]
        if not self._sample.has_header:
            names = [f"{_quote(name)}," for name in self._sample.columns]
            rows = [f"    {' '.join(names[start : start + 10])}" for start in range(0, len(names), 10)]
            lines += ["columns = [  # the file has no header", *rows, "]"]
        return ["[files]", *lines, ""] if lines else []


def _quote(value: object) -> str:
    """JSON's strings and lists are TOML's too, but for the one control character that JSON leaves bare."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f").encode(errors="replace").decode()


def _aligned(verdicts: Sequence[Verdict]) -> list[str]:
    names = [f"{_quote(verdict.name)}," for verdict in verdicts]
    width = max(map(len, names))
    return [f"    {name:{width}}  # {verdict.reason}" for name, verdict in zip(names, verdicts, strict=True)]


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent="# ", subsequent_indent="# ")
