"""Small logs of choices, and what `evaluate` makes of them."""

import json

import numpy as np

from tests.support.commands import call, call_json
from tests.support.processes import write_config

FEATURES = {
    "label": "click",
    "categorical": ["site", "ad", "video"],
    "scaled": ["price"],
    "multi_valued": ["interests", "topics"],
    "time": "ts",
    "propensity": "p",
}
ADS = [
    {"ad": "a", "price": 0.5, "topics": ["cars"]},
    {"ad": "b", "price": 1.5, "topics": ["cars", "toys"], "video": "yes"},
    {"ad": "c", "price": 1.0, "topics": ["food"]},
]
CLICK_RATES = (0.1, 0.5, 0.2)
CHANCES = (0.5, 0.2, 0.3)
START = 1_700_000_000


def choices(count, seed=0, chances=CHANCES, click_rates=CLICK_RATES):
    """Each seed has a day of its own."""
    random, events = np.random.default_rng(seed), []
    for number, choice in enumerate(random.choice(len(ADS), count, p=chances).tolist()):
        context = {"ts": START + 86_400 * seed + number, "site": f"s{number % 3}", "interests": ["x", f"y{number % 2}"]}
        click = int(random.random() < click_rates[choice])
        events.append(
            context | ADS[choice] | {"click": click, "p": chances[choice], "candidates": ADS, "choice": choice}
        )
    return events


def without(event, *names):
    return {name: value for name, value in event.items() if name not in names}


def write(path, events):
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    return path


def configure(folder, features=None, **sections):
    declared = {key: value for key, value in (FEATURES | (features or {})).items() if value}
    write_config(folder, features=declared, table={"memory_mb": 8}, **sections)


def train(folder, events, *options):
    call(folder, "train", write(folder / "learned.jsonl", events), "--save", *options)


def evaluate(folder, log, *options):
    """`log` is a file or a list of events. Gives the result, and each event's terms."""
    path = write(folder / "log.jsonl", log) if isinstance(log, list) else log
    result = call_json(folder, "evaluate", path, "--terms", "terms.jsonl", *options)
    return result, list(map(json.loads, (folder / "terms.jsonl").read_text().splitlines()))
