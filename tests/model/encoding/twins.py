"""Awkward JSON for property tests, and the encoder's definition with no kernel in it."""

import json
import random

import numpy as np

from onnstream.model.encoding import paths, spans
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.encoding.values import BadValue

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


WORDS = [
    *("", " ", "a", "a|b|a", "|", "True", "FALSE", " true\u00a0", "\u3000x\ufeff", "\u3042", "t", "NA", "nan", "\\N"),
    *("1.0", "1.00", "-0.0", ".0", "1.50", "10.", "['a', 'b']", '["a",1.0]', "{a,b}", "(not set)", 'c("a")', "[]"),
    *("u\u0308", "e\u0301|\u00e9", "0,5", " 1,0", "1,000", "a,b;c", "a;b", "1,5|x", "n1 n2", "\u1112\u1161"),
    *("2025-03-01T10:00:00Z", "2025-03-01 10:00:00 UTC", "1740787200123456789", "\b\f\n\r\t/", "x" * 40),
]
LETTERS = ['01-.e59|"\\ ', "0123456789", "01.0", "01,;| -", "ab]},:\x7f\0é\u00a0\u200b\u2028東\U0001f600"]
NUMBERS = ["-0", "-0.0", "0.0001", "0.00001", "1E2", "1e-7", "1e22", "1e999", "9007199254740993", "1" * 4301]
RARE = ["NaN", "-Infinity", "[" * 5 + "]" * 5, '{"x":' * 6 + "0" + "}" * 6]


class JsonWriter:
    """Writes events for `nested_features` by hand, since no library repeats keys or varies a spelling."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def letters(self, letters, most):
        return "".join(self.random.choices(letters, k=self.random.randrange(most)))

    def quoted(self, text):
        """As it is, with the usual escapes, or with every letter escaped."""
        if (style := self.random.randrange(8)) < 7:
            return json.dumps(text, ensure_ascii=style > 4).replace("/", "\\/" if style > 4 else "/")
        return '"' + "".join(f"\\u{unit}" for unit in text.encode("utf-16-be").hex(" ", -2).upper().split()) + '"'

    def number(self):
        choose, digits = self.random.choice, "0001234599"
        whole = choose(["0", "1", str(int("0" + self.letters(digits, choose([5, 10, 22]))))])
        fraction = choose(["", "", "", f".{choose(digits)}{self.letters(digits, choose([3, 18]))}"])
        usual = choose(["", "", "", "-"]) + whole + fraction + choose([""] * 9 + ["e3", "E-12", "e+17"])
        return choose(NUMBERS) if self.random.random() < 0.1 else usual

    def time(self):
        """Some are just outside the calendar."""
        choose = self.random.choice
        year = choose([1969, 2000, 2024, 2025, 2100])
        day = f"{year}-{choose([0, 1, 2, 2, 11, 12, 13]):02}-{choose([1, 28, 29, 31]):02}"
        hour = f"{choose([0, 9, 23, 24]):02}:{choose([0, 31, 59]):02}:{choose([0, 7, 59, 60]):02}"
        ending = choose(["", ".", ".5", ".123456789"]) + choose(["", "Z", "+01:00", "-09:30", "+24:00", "+0100", "x"])
        return choose([self.number(), self.quoted(day + choose("T ") + hour + ending)])

    def scalar(self):
        text = self.random.choice([self.random.choice(WORDS), self.letters(self.random.choice(LETTERS), 20)])
        word = self.random.choice(["null", "true", "false"])
        return self.random.choice([self.quoted(text), self.quoted(text), self.number(), word])

    def amount(self):
        return self.random.choice([self.number, self.number, self.scalar])()

    def anything(self):
        if self.random.random() < 0.6:
            return self.random.choice([self.scalar(), self.random.choice(RARE)])
        return self.random.choice([self.list_of, lambda make: self.object_of({"c": make, "": make}, 3)])(self.anything)

    def mostly(self, make):
        return (self.anything if self.random.random() < 0.04 else make)()

    def spaced(self, brackets, parts):
        before, after = self.random.choice([("", ""), ("", " "), ("", " "), (" \n\t", "\r ")])
        return brackets[0] + before + f"{before},{after}".join(parts) + before + brackets[1]

    def list_of(self, make):
        return self.spaced("[]", [self.mostly(make) for _ in range(self.random.randrange(4))])

    def object_of(self, makers, most):
        keys = self.random.sample(list(makers), self.random.randrange(most))
        keys += keys[:1] * (self.random.random() < 0.1)
        colon = self.random.choice([":", ": ", ": ", " :\n"])
        return self.spaced("{}", [self.quoted(key) + colon + self.mostly(makers[key]) for key in keys])

    def bag(self):
        return self.random.choice([self.scalar(), self.list_of(self.scalar)])

    def inner(self):
        return self.object_of({"c": self.scalar, "n": self.amount, "m": self.bag, "x": self.anything}, 5)

    def event(self):
        makers = dict.fromkeys(["a", "b.c", "l[0].c", "l[*].c", "é/\U0001f600 long key", "hour(t)", "id"], self.scalar)
        makers |= {"y": self.amount, "n": self.amount, "t": self.time, "m": self.bag, "x": self.anything}
        return self.object_of(makers | {"b": self.inner, "l[0]": self.inner, "l": lambda: self.list_of(self.inner)}, 7)

    def message(self):
        return self.random.choice([self.event, self.event, lambda: f" {self.list_of(self.event)}\n"])()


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
            assert number is None or column.kind == spans.BUCKETED or cells.numbers[row, place] == number, column.name
        assert [bad.reason for at, bad in cells.faults.items() if at == row] == reasons[:1]
