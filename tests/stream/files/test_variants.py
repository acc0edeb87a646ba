"""One log, saved in random combinations of the ways in which people and their tools save one."""

import gzip
import json
import random
import unicodedata
from calendar import timegm
from datetime import datetime, timedelta

import numpy as np
import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import Failure
from tests.stream.files.reading import read_events

FEATURES = FeatureSettings(
    label="click", time="ts", categorical=["city", "size", "ad_id"], scaled=["price"], multi_valued=["tags"]
)
CITIES = ["Zürich", "Köln, Süd", "Macy's", 'the 55" tv', "a\\b", "São Paulo", None]
VARIANTS = 100


def log_of(draw):
    start, prices = datetime(2025, 3, draw.choice([1, 11])), draw.choice([[0.5, 12.25, 1036.5], [950, 1036, 12]])
    return [
        {
            "click": n % 2,
            "ts": start + timedelta(hours=9 * n),
            "city": draw.choice(CITIES),
            "size": draw.choice(["300,250", "728x90", "007"]),
            "ad_id": draw.choice([7, 100000, 1234567890123456789, None]),
            "price": draw.choice(prices),
            "tags": draw.sample(["10000", "10007", "n21"], draw.randrange(4)),
        }
        for n in range(12)
    ]


def rarely(draw, usual, *others):
    return draw.choice(others) if draw.random() < 0.3 else usual


def spellings(draw, separator):
    """By name, how this file writes a value that is there."""
    form, truths = rarely(draw, "NFC", "NFD"), rarely(draw, "01", ("FALSE", "TRUE"), ("no", "Yes"), ("-1", "1.0"))
    time = rarely(draw, "%Y-%m-%dT%H:%M:%S", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d/%m/%Y %H:%M", "%Y%m%d%H")
    number = rarely(draw, "{}", "{:,}", "{:.2f}").format
    marks = str.maketrans(*rarely(draw, ("", ""), (",.", ".,") if separator in ";\t" else ("", ""), (",", " ")))
    return {
        "click": lambda click: truths[click],
        "ts": lambda ts: ts.strftime(time),
        "city": lambda city: unicodedata.normalize(form, city),
        "size": str,
        "ad_id": rarely(draw, str, lambda ad: repr(float(ad)), "{}.000".format),
        "price": lambda price: number(price).translate(marks),
        "tags": rarely(draw, "|".join, ",".join, ";".join, " ".join, json.dumps, str),
    }


def as_csv(rows, draw):
    separator, names = rarely(draw, ",", ";", ";", "\t"), draw.sample(list(rows[0]), len(rows[0]))
    spell, has_escapes = spellings(draw, separator), separator == "\t" and draw.random() < 0.5
    nothing, quotes_all = "\\N" if has_escapes else rarely(draw, "", "NULL", "\\N"), rarely(draw, False, True)

    def cell(name, value):
        if value is None:
            return nothing
        text = spell[name](value)
        if has_escapes:
            return text if text.startswith("['") else text.replace("\\", "\\\\").replace("'", "\\'")
        return '"' + text.replace('"', '""') + '"' if quotes_all or separator in text or text[:1] == '"' else text

    header = separator.join(map(rarely(draw, str, str.upper, " {} ".format), names))
    lines = [separator.join(cell(name, row[name]) for name in names) for row in rows]
    lines.insert(draw.randrange(len(lines)), rarely(draw, "", header, separator * (len(names) - 1)))
    return [*rarely(draw, [], ["Clicks of March", ""], [f"sep={separator}"]), header, *lines]


def as_json_lines(rows, draw):
    spell, as_text = spellings(draw, ","), rarely(draw, {"ts"}, {"ts", "city", "tags"}, set(rows[0]) - {"price"})
    spell["ts"] = rarely(draw, datetime.isoformat, str, "{:%Y%m%d%H}".format, lambda ts: timegm(ts.timetuple()) * 1000)
    key, drops_nulls = rarely(draw, str, str, str.upper, lambda name: name.replace("_i", "I")), draw.random() < 0.5
    ad, layout = rarely(draw, int, int, float), {"indent": rarely(draw, None, 2), "ensure_ascii": draw.random() < 0.5}

    def written(name, value):
        return spell[name](value) if name in as_text else ad(value) if name == "ad_id" else value

    events = [{key(name): value if value is None else written(name, value) for name, value in r.items()} for r in rows]
    events = [{name: value for name, value in e.items() if value is not None or not drops_nulls} for e in events]
    return [json.dumps(event, **layout) for event in rarely(draw, events, [events])]


@pytest.mark.parametrize("write", [as_csv, as_json_lines])
def test_variant_gives_the_same_events_or_stops_with_what_to_do(saved, write):
    encoder, stopped = Encoder(FEATURES), 0
    for seed in range(VARIANTS):
        rows = log_of(draw := random.Random(seed))
        text = rarely(draw, "", "\ufeff") + "\n".join(write(rows, draw)) + rarely(draw, "\n", "", "\n\n")
        data = rarely(draw, bytes, gzip.compress)(text.replace("\n", rarely(draw, "\n", "\r\n", "\r")).encode())
        try:
            batch, _, faults = read_events(saved(data), FEATURES)
        except Failure as failure:
            stopped += 1
            assert any(step in str(failure) for step in ("[files]", "[features]", "Export", "Did you mean")), seed
            continue
        assert faults == [], (seed, text)
        expected = encoder.encode_records(rows).batch
        for column in ("keys", "scales", "bag_sizes", "bag_keys", "labels", "times"):
            np.testing.assert_array_equal(getattr(batch, column), getattr(expected, column), f"{seed}: {text}")
    assert stopped < VARIANTS / 2
