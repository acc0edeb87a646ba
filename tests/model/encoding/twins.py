"""Awkward JSON for property tests, and the encoder's definition with no kernel in it."""

import json

import numpy as np
from hypothesis import strategies as st

from model.encoding import paths, spans
from model.encoding.settings import FeatureSettings
from model.encoding.values import BadValue

COLUMNS = ("keys", "scales", "bag_sizes", "bag_keys", "labels", "weights", "times", "logged_ctr", "carried")


def nested_features(spelling):
    return FeatureSettings(
        label="y",
        categorical=["a", "b.c", "l[0].c", "l[1]", "é/\U0001f600 long key", "hour(t)"],
        numeric=["n", "b.n"],
        scaled=["l[0].n"],
        multi_valued=["m", "l[*].c", "l[*].m[*]", "b.m"],
        time="t",
        defaults={"y": 0, "b.c": "d", "b.n": 3, "b.m": ["p", "q"]},
        spelling=spelling,
    )


def written(text, style):
    """A JSON string: as it is, with the usual escapes, or with every letter escaped."""
    if style < 2:
        return json.dumps(text, ensure_ascii=bool(style)).replace("/", "\\/" if style else "/")
    units = text.encode("utf-16-be").hex(" ", -2).upper().split()
    return '"' + "".join(f"\\u{unit}" for unit in units) + '"'


def strings(texts):
    return st.builds(written, texts, st.sampled_from([0, 0, 1, 2]))


WORDS = [
    *("", " ", "a", "a|b|a", "|", "True", "FALSE", " true\u00a0", "\u3000x\ufeff", "\u3042", "t", "NA", "nan", "\\N"),
    *("1.0", "1.00", "-0.0", ".0", "1.50", "10.", "['a', 'b']", '["a",1.0]', "{a,b}", "(not set)", 'c("a")', "[]"),
    *("2025-03-01T10:00:00Z", "2025-03-01 10:00:00 UTC", "1740787200123456789", "\b\f\n\r\t/", "x" * 40),
]
texts = st.sampled_from(WORDS) | st.text(max_size=9) | st.text('01-.e59|"\\ ', max_size=18)
NUMBERS = ["-0", "-0.0", "0.0001", "0.00001", "1E2", "1e-7", "1e22", "1e999", "9007199254740993", "1" * 4301]
numbers = st.one_of(
    st.sampled_from(["0", "1", "1", "2"]),
    st.sampled_from(NUMBERS),
    st.from_regex(r"-?(0|[1-9][0-9]{0,20})(\.[0-9]{1,12}0{0,3})?([eE][-+]?[0-9]{1,2})?", fullmatch=True),
    st.floats(allow_nan=False, allow_infinity=False).map(repr),
)
scalars = st.one_of(numbers, strings(texts), st.sampled_from(["null", "true", "false"]))
gaps = st.sampled_from(["", " ", " \n\t"])


def spaced(brackets, parts, gap):
    return brackets[0] + gap + f"{gap},{gap}".join(parts) + gap + brackets[1]


def lists(members):
    return st.builds(spaced, st.just("[]"), st.lists(members, max_size=3), gaps)


def objects(values, most=3):
    """Keys may repeat."""
    pairs = [st.builds("{0}{2}:{2}{1}".format, strings(st.just(key)), value, gaps) for key, value in values.items()]
    return st.builds(spaced, st.just("{}"), st.lists(st.one_of(pairs), max_size=most), gaps)


def mostly(usual):
    return st.integers(0, 9).flatmap(lambda draw: anything if draw == 9 else usual)


anything = st.recursive(
    scalars | st.sampled_from(["NaN", "-Infinity", "[" * 5 + "]" * 5, '{"x":' * 6 + "0" + "}" * 6]),
    lambda inner: lists(inner) | objects(dict.fromkeys(["c", "x", ""], inner)),
    max_leaves=4,
)
bags = mostly(lists(mostly(scalars)) | scalars)
inner = mostly(objects({"c": mostly(scalars), "n": mostly(numbers), "m": bags, "x": anything}))
events = objects(
    {
        **dict.fromkeys(["a", "b.c", "l[0].c", "l[*].c", "é/\U0001f600 long key", "hour(t)", "id"], mostly(scalars)),
        **dict.fromkeys(["y", "n", "t"], mostly(numbers | strings(st.sampled_from(WORDS)))),
        **{"m": bags, "b": inner, "l[0]": inner, "l": mostly(lists(inner)), "x": anything},
    },
    most=5,
)


def assert_same_batch(left, right, columns=COLUMNS):
    for column in columns:
        np.testing.assert_array_equal(getattr(left, column), getattr(right, column), column)


def assert_cells_are_as_defined(reader, records, cells):
    bags = iter(np.split(cells.bag_keys, cells.bag_sizes.cumsum()))
    for row, record in enumerate(records):
        carried, reasons = iter(cells.carried[row]), []
        for place, column in enumerate(reader.columns):
            found = next(bags).tolist() if column.kind == spans.BAG else None
            found = next(carried) if column.kind == spans.CARRIED else found
            value = paths.lookup(record, column.name)
            try:
                key, number, extra = column.read(None if value is paths.ABSENT else value)
            except BadValue as bad:
                reasons.append(bad.reason)
                continue
            assert found == extra, column.name
            assert column.kind > spans.SCALED or cells.keys[row, place] == key, column.name
            assert number is None or cells.numbers[row, place] == number, column.name
        assert [bad.reason for at, bad in cells.faults.items() if at == row] == reasons[:1]
