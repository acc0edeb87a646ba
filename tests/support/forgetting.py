"""Traffic with one user who asks to be forgotten, and a search for whatever is left of them."""

from pathlib import Path

import numpy as np

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.keys import field_seed, text_key
from onnstream.stream.store.loading import load_scorer
from onnstream.stream.store.store import Store

START, GONE, TAG, STRANGER = 1_700_000_000, "zq7-gone", "zq7-tag", "never seen"
FEATURES = {"label": "click", "categorical": ["user", "ad"], "numeric": ["price"], "multi_valued": ["tags"]}
FEATURES |= {"time": "ts", "history": ["user", ["user", "ad"]]}
SECTIONS = {
    "features": FEATURES,
    "table": {"memory_mb": 4, "history_mb": 4},
    "learn": {"device": "cpu", "metrics_port": 0},
    "monitor": {"fields": ["user"], "recent_events": 500},
}


def traffic(count, start=START, rate=0.3, seed=0):
    """An event a second. A fifth of them are the user's, which makes that a common value to every watch."""
    events = []
    for number, (who, ad, tag, luck, sale) in enumerate(np.random.default_rng(seed).random((count, 5)).tolist()):
        event = {"ts": start + number, "user": GONE if who < 0.2 else f"u{int(40 * who)}", "ad": f"a{int(5 * ad)}"}
        event |= {"price": 1 + int(3 * tag), "tags": [[TAG], [TAG, "t1"], ["t1", "t2"], []][int(4 * tag)]}
        event["click"] = int(luck < rate * (1.4 if who < 0.2 else 0.9))
        converts = event["click"] and sale < 0.4
        events.append(event | ({"converted_at": event["ts"] + 1 + 20 * sale} if converts else {}))
    return events


def traces(folder, manifest, field, value, with_text=True):
    """The files of a snapshot, and the status, that hold the value's text or its key in any form."""
    key = text_key(value, field_seed(field))
    forms = [key.to_bytes(8, "little"), key.to_bytes(8, "big"), *(f"{each}".encode() for each in (key, key - 2**64))]
    forms += [f"{key:x}".encode(), *[value.encode()] * with_text]
    files = {path.stem: path for path in Path(folder, "data", manifest.folder).iterdir()}
    files |= {"manifest": Path(folder, "manifests", f"{manifest.version:012}.json")}
    files |= {path.stem: path for path in Path(folder).glob("*.json") if path.stem != "expected"}
    return {name for name, path in files.items() if any(map(path.read_bytes().__contains__, forms))}


def newest_checkpoint(folder):
    return Store(str(folder)).catalog().checkpoints()[0]


def served_for(folder, **fields):
    """All that a server would answer for one event: each output, and then the shares of each one's spread."""
    scorer, _ = load_scorer(Store(str(folder)))
    event = {"ad": "a1", "price": 2, "tags": ["t1"], "user": "u20"} | fields
    scored = scorer.score(Encoder(scorer.features, scoring=True).encode_records([event]).batch, spread=True)
    outputs = [each.tolist() for each in (scored.ctr, scored.cvr) if each is not None]
    return outputs, {name: variances.tolist() for name, variances in scored.variances.items()}
