"""A sample of events by column, and which column is the label."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from model.encoding.settings import LimitSettings
from model.encoding.values import BadValue, parse_label
from model.errors import ConfigError, Failure
from stream.files.names import locate, plain
from stream.files.opening import name_of
from stream.files.reading import NoHeader, read_records
from stream.files.records import flatten, records_in
from stream.files.settings import FileSettings
from stream.kafka import probe
from stream.kafka.settings import KafkaSettings

_MOST_CELLS = 1_500_000
_TOPIC_MESSAGES = 5_000
_TOPIC_EVENTS = 30_000
_CRITEO_COLUMNS = ("click", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27)))
_LABEL_NAMES = ("click", "clicked", "is_click", "is_clicked", "label", "target", "y", "converted", "is_attributed")


@dataclass(frozen=True)
class Sample:
    origin: str
    columns: dict[str, list[Any]]
    has_header: bool = True

    @classmethod
    def of_records(cls, origin: str, records: list[dict[str, Any]], *, has_header: bool = True) -> "Sample":
        if not records:
            raise Failure(f"{origin} holds no events to look at. Give a sample with a few thousand")
        return cls(origin, {name: cells for name, cells in flatten(records).items() if name}, has_header)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def renamed(self, old: str, new: str) -> "Sample":
        columns = {new if name == old else name: cells for name, cells in self.columns.items()}
        return Sample(self.origin, columns, self.has_header)


def sample_file(path: Path, settings: FileSettings, limits: LimitSettings) -> Sample:
    """The first rows. A file with no header gets names by position, or Criteo's usual ones if it is that wide."""
    records: list[dict[str, Any]] = []
    try:
        for block in read_records(path, settings, (), limits=limits):
            records += block
            if records and len(records) * len(records[0]) >= _MOST_CELLS:
                break
    except NoHeader as headerless:
        numbered = tuple(f"column{n}" for n in range(1, headerless.width + 1))
        names = _CRITEO_COLUMNS if headerless.width == len(_CRITEO_COLUMNS) else numbered
        return sample_file(path, settings.model_copy(update={"columns": names}), limits)
    return Sample.of_records(name_of(path), records, has_header=not settings.columns)


def sample_topic(settings: KafkaSettings) -> Sample:
    """The latest events."""
    probe.reach_broker(settings)
    probe.find_topic(settings, settings.topic)
    messages = probe.sample_messages(settings, settings.topic, _TOPIC_MESSAGES)
    return Sample.of_records(f"the topic {settings.topic}", records_in(messages)[-_TOPIC_EVENTS:])


def labels_of(cells: list[Any]) -> list[float | None]:
    def label(cell: object) -> float | None:
        try:
            return parse_label(cell)
        except BadValue:
            return None

    return [label(cell) for cell in cells]


def choose_label(sample: Sample, asked: str | None) -> tuple[Sample, str]:
    """Where the file has no header, a name that is asked for and is none of ours is given to the label."""
    names = list(sample.columns)
    candidates = [name for name, cells in sample.columns.items() if _holds_labels(cells)]
    if asked and (sample.has_header or asked in names):
        label = names[locate(asked, names, sample.origin)]
        if label not in candidates:
            raise ConfigError(f'--label "{label}" does not hold 1/0, 1/-1, true/false or yes/no. Name one that does')
        return sample, label
    if not candidates:
        raise ConfigError(
            f"no column of {sample.origin} holds labels: 1/0, 1/-1, true/false or yes/no. "
            "Give a sample of impressions together with their outcome"
        )
    usual = [name for known in _LABEL_NAMES for name in candidates if plain(name) == known]
    if usual or len(candidates) == 1 or (not sample.has_header and candidates[0] == names[0]):
        label = (usual or candidates)[0]
        return sample.renamed(label, asked or label), asked or label
    raise ConfigError(f"the label of {sample.origin} could be any of {', '.join(candidates)}. Say which with --label")


def _holds_labels(cells: list[Any]) -> bool:
    """A few bad rows are allowed for."""
    head = cells[:5000]
    return labels_of(head).count(None) <= min(0.05 * len(head) + 1, len(head) / 4)
