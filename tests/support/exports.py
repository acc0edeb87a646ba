"""A model with every kind of field, and a bidder that scores with its export as docs/export.md says."""

import json
import math
import re
import unicodedata

import numpy as np
import onnxruntime
import xxhash

from onnstream.model.conversions.learner import Lessons
from onnstream.model.conversions.slots import slots_of
from onnstream.model.conversions.weights import SPANS
from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.history.kernels import Timing
from onnstream.model.learner import ModelLearner
from onnstream.model.settings import ConversionModelSettings, ModelSettings, StepSettings, TableSettings
from onnstream.model.state import SPREAD_NAMES
from onnstream.stream.store.store import Store
from onnstream.stream.store.writer import Draft, Writer

EVERY_KIND = FeatureSettings(
    label="click",
    time="time",
    categorical=("site", "user", "device.os", "ad", "campaign"),
    numeric=("age", "floor", "price"),
    scaled=("visits", "quality"),
    multi_valued=("interests", "tags"),
    history=("user", "ad", ("user", "ad"), ("site", "ad", "price")),
    edges={"age": (18, 30, 50)},
    defaults={"device.os": "other", "floor": 0.5, "visits": 1, "interests": ("none", "unsure")},
)
OF_CANDIDATES = ("ad", "campaign", "price", "quality", "tags")
SPACES = "\t\n\v\f\r \xa0\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200C)))


def raw_events(count, seed=0, click_rate=0.2, reach=1):
    """Some of each field's values are missing. A reach above 1 brings values that a model of these has never seen."""
    random = np.random.default_rng(seed)

    def pick(many):
        return int(random.integers(many * reach))

    def event(number):
        values = {
            "site": f"site-{pick(20)}",
            "user": pick(400),
            "device.os": ["Android", " iOS", True, "caf\u00e9", "cafe\u0301", 7.0, "7.00", "0,5", 0.5][pick(9) % 9],
            "ad": f"{pick(30):016x}",
            "campaign": pick(6),
            "age": 10 + 4 * pick(15),
            "floor": pick(40) / 8,
            "price": round(random.lognormal(0, reach) * random.choice([1, 1, -1, 0]), 3),
            "visits": pick(5) ** 3,
            "quality": round(random.normal(0.3, reach**3), 3),
            "interests": [f"i{pick(30)}" for _ in range(pick(13))],
            "tags": [[pick(10), None, ""][max(pick(9) % 9 - 6, 0)] for _ in range(pick(4))],
        }
        odds = click_rate * math.exp(math.cos(values["campaign"]) + math.cos(values["user"]) + math.cos(values["age"]))
        kept = {name: value for name, value in values.items() if random.random() > 0.08}
        return kept | {"time": 1_700_000_000 + number, "click": int(random.random() < odds / (1 + odds))}

    return [event(number) for number in range(count)]


def auctions_of(events, candidate_fields=OF_CANDIDATES, candidates=5):
    """Each as the body of a request: the context of one event, and the ads of the next few."""

    def part(event, is_candidate):
        own = (name for name in event if name not in ("time", "click"))
        return {name: event[name] for name in own if (name in candidate_fields) == is_candidate}

    runs = (events[first : first + candidates] for first in range(0, len(events), candidates))
    return [{"features": part(run[0], False), "candidates": [part(each, True) for each in run]} for run in runs]


def new_learner(features=EVERY_KIND, conversions=True, model=None, **table):
    table, step = TableSettings(**{"memory_mb": 32, "history_mb": 4} | table), StepSettings(device="cpu")
    own = ConversionModelSettings(table_mb=2) if conversions else None
    return ModelLearner(features, model or ModelSettings(), table, step, own)


def teach(learner, events):
    """A click converts at once, or else never."""
    batch = Encoder(learner.features).encode_records(events).batch
    for first in range(0, len(batch), 200):
        piece = batch[first : first + 200]
        if learner.features.label:
            learner.learn(piece)
        if learner.history:
            learner.history.count(piece, Timing(piece.times.max(), 0.0), 0)
        if learner.conversions:
            spans = np.where(piece.labels > 0, 0, np.arange(len(piece)) % SPANS)
            learner.conversions.learn(Lessons(slots_of(piece), spans, piece.labels > 0, piece.weights))
    return learner


def store_of_every_kind(url):
    """A base and a delta, with ctr, cvr and history."""
    learner, writer, events = new_learner(), Writer(Store(str(url)), keep_days=1), raw_events(4000)
    for kind, own in (("full", events[:3500]), ("delta", events[3500:])):
        writer.write(Draft(kind, teach(learner, own).export(kind), None, learner.events))


def scores_of(scorer, auction):
    """A server's, by the names of the graph's outputs."""
    rows = [auction["features"] | each for each in auction["candidates"]]
    scored = scorer.score(Encoder(scorer.features, scoring=True).encode_records(rows).batch, spread=True)
    return scored.scores | {SPREAD_NAMES[output]: spreads for output, spreads in scored.spreads.items()}


def text_of(value, spelling=3):
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
    text = f"{value:.0f}" if isinstance(value, float) and value.is_integer() else text
    if spelling == 1:
        return re.sub(r"\A(-?[0-9]+)\.0\Z", r"\1", text)
    text = text.strip(SPACES)
    if text.lower() in ("true", "false"):
        return text.lower()
    if spelling > 2 and len(text) <= 256:
        text = unicodedata.normalize("NFC", re.sub(r"\A(-?[0-9]+),(?!000\Z)([0-9]+)\Z", r"\1.\2", text))
    return re.sub(r"\A(-?[0-9]+)\.0+\Z", r"\1", text)


class Bidder:
    """It shares no code with the product."""

    def __init__(self, model):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(model, options)
        self.facts = {key: json.loads(own) for key, own in self.session.get_modelmeta().custom_metadata_map.items()}

    def key(self, field, value):
        text, seed = text_of(value, self.facts["spelling"]), xxhash.xxh64_intdigest(field.encode())
        return int.from_bytes(xxhash.xxh64_digest(text.encode(), seed), signed=True)

    def inputs(self, features, candidates):
        inputs = {}
        for side, plain, rows in (("context", "context", [features]), ("candidate", "candidates", candidates)):
            categories, numbers, lists = (self.facts[f"{side}{kind}_fields"] for kind in ("", "_number", "_list"))
            rows = [features | row for row in rows]
            keys = np.array([[self.key(name, row.get(name)) for name in categories] for row in rows], np.int64)
            arrays = {plain: keys.reshape(len(rows), len(categories))}
            if numbers:
                values = np.array([[row.get(name) for name in numbers] for row in rows], float)
                arrays[f"{side}_numbers"] = values.reshape(len(rows), len(numbers))
            if lists:
                longest = max((len(row.get(name) or ()) for row in rows for name in lists), default=0)
                arrays[f"{side}_lists"] = padded = np.zeros((len(rows), len(lists), longest), np.int64)
                for at, place in np.ndindex(padded.shape[:2]):
                    members = [self.key(lists[place], each) for each in rows[at].get(lists[place]) or ()]
                    padded[at, place, : len(members)] = members
            inputs |= {name: array[0] if side == "context" else array for name, array in arrays.items()}
        return inputs

    def score(self, auction):
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, self.inputs(**auction)), strict=True))
