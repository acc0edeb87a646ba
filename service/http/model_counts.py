"""Counts what each model answers and chooses. A request adds to plain numbers, and another thread writes them."""

import threading
from collections import defaultdict
from pathlib import Path

from prometheus_client import Counter
from prometheus_client.multiprocess import MultiProcessCollector

from onnstream.model.choosing import Choices


def _by_model(name: str, meaning: str) -> Counter:
    return Counter(f"onnstream_{name}", meaning, ["name"], registry=None)


# What exploring costs is the difference of the last two. With values that can be negative, so it is no counter itself.
_COUNTERS = {
    "answers": _by_model("model_answers", "Requests that this model has scored, each one of a batch counted."),
    "choices": _by_model("choose_choices", "Choices that this model has made."),
    "explored": _by_model("choose_explored", "Choices of a candidate worth less than the best, by the model's scores."),
    "greedy_clicks": _by_model("choose_greedy_clicks", "Clicks expected had each choice been the best candidate."),
    "chosen_clicks": _by_model("choose_chosen_clicks", "Clicks expected of the candidates that were chosen."),
}
_writing = threading.Lock()


class ModelCounts:
    """A worker scores one turn of its queue at a time, so only one thread adds to these at once."""

    def __init__(self, name: str) -> None:
        self.answers = self.choices = self.explored = 0
        self.greedy_clicks = self.chosen_clicks = 0.0
        self._counters = {key: counter.labels(name) for key, counter in _COUNTERS.items()}
        self._written = dict.fromkeys(_COUNTERS, 0.0)

    def add_choices(self, count: int, chosen: Choices) -> None:
        self.choices += count
        self.explored += chosen.explored
        self.greedy_clicks += chosen.greedy_clicks
        self.chosen_clicks += chosen.chosen_clicks

    def write(self) -> None:
        for key, counter in self._counters.items():
            if (total := getattr(self, key)) > self._written[key]:
                counter.inc(total - self._written[key])
                self._written[key] = total


_by_name: dict[str, ModelCounts] = {}


def counts_of(name: str) -> ModelCounts:
    """The name is that of a loaded model, and never a caller's."""
    with _writing:
        if name not in _by_name:
            _by_name[name] = ModelCounts(name)
        return _by_name[name]


def write_model_counts() -> None:
    with _writing:
        for counts in _by_name.values():
            counts.write()


def read_model_counts(folder: Path) -> dict[str, dict[str, float]]:
    """By model, and then by the attribute of ModelCounts, added up over the workers whose files are in the folder."""
    keys = {family.name: key for key, counter in _COUNTERS.items() for family in counter.describe()}
    counts: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(_COUNTERS, 0.0))
    for family in MultiProcessCollector.merge(folder.glob("counter_*.db")):
        for sample in family.samples if family.name in keys else ():
            counts[sample.labels["name"]][keys[family.name]] = sample.value
    return dict(counts)
