"""What a file's column of conversion times holds where there was no conversion."""

import csv
import json
from contextlib import closing
from datetime import UTC, datetime
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from onnstream.model.batch import Batch
from onnstream.service.config import load_config
from onnstream.stream.files.source import FileSource
from tests.support.commands import call, call_json
from tests.support.processes import write_config

pytestmark = pytest.mark.slow

START, ROWS = 1_741_900_000, np.arange(600)
CONVERTS = ROWS % 10 == 4
NONES = [
    *(None, 0, -1, 0.0, -1.0, False, "0", "-1", "NULL", r"\N", "NaT", "-", "infinity", -(2**63), 2**31 - 1, 2**63 - 1),
    *("1970-01-01 00:00:00", "1970-01-01 00:00:01", "1970-01-01T01:00:00", "1969-12-31 16:00:00-08:00", "1900-01-01"),
    *("0000-00-00", "0000-00-00 00:00:00", "0001-01-01T00:00:00Z", "0001-01-01 00:00:00 +0000 UTC", "2000-01-01"),
    *("9999-12-31", "9999-12-31 23:59:59.999999", "2106-02-07 06:28:15", -62135596800, 253402300799000),
]


def spelt(form):
    return lambda seconds: datetime.fromtimestamp(seconds, UTC).strftime(form)


def write(folder, none, kind="csv", spell=int, converted=None, start=START):
    converted = converted or (lambda time: spell(time + 900))
    rows = [
        {"ts": spell(time), "click": int(row % 2 == 0), "site": f"s{row % 7}"}
        | {"converted_at": converted(time) if CONVERTS[row] else none}
        for row, time in enumerate((start + 60 * ROWS).tolist())
    ]
    with (path := folder / f"log.{kind}").open("w", newline="") as file:
        if kind == "csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def assert_is_drafted_and_read(path, start=START):
    call(path.parent, "init", path)
    config = load_config(path.parent / "onnstream.toml")
    assert config.conversions.column == "converted_at" and "converted_at" not in str(config.features.fields)
    with closing(FileSource([path], config.files, config.features, config.limits, converted_at="converted_at")) as log:
        batch = Batch.concat(list(iter(lambda: log.read(1000), None)))
    np.testing.assert_array_equal(batch.converted_at, np.where(CONVERTS, start + 60 * ROWS + 900, np.nan))


IN_JSON = ["NULL", "1970-01-01 00:00:00", *(none for none in NONES if not isinstance(none, str))]


@pytest.mark.parametrize(("kind", "none"), [*product(["csv"], NONES), *product(["jsonl"], IN_JSON)], ids=repr)
def test_a_placeholder_is_no_conversion(tmp_path, none, kind):
    spell = spelt("%Y-%m-%d %H:%M:%S") if isinstance(none, str) and len(none) > 2 else int
    assert_is_drafted_and_read(write(tmp_path, none, kind, spell))


@pytest.mark.parametrize(
    ("form", "none"),
    [
        *(("%Y%m%d%H%M%S", none) for none in (0, -1, "19700101000000", "00000000000000", "99991231235959")),
        *(("%d/%m/%Y %H:%M:%S", none) for none in (0, "01/01/1970 00:00:00", "00/00/0000", "31/12/9999", "1/1/70")),
        ("%m/%d/%Y %I:%M:%S %p", "1/1/0001 12:00:00 AM"),
    ],
)
def test_also_where_times_are_spelt_otherwise(tmp_path, form, none):
    assert_is_drafted_and_read(write(tmp_path, none, spell=spelt(form)))


@pytest.mark.parametrize("none", [0, -1, -62135596800, 253402300799, -(2**63)])
@pytest.mark.parametrize(
    "kind", [pa.int64(), pa.float64(), pa.timestamp("ms"), pa.timestamp("ms", "Asia/Tokyo")], ids=str
)
def test_also_in_parquet(tmp_path, none, kind):
    times = START + 60 * ROWS
    milliseconds = pa.array(np.where(CONVERTS, 1000 * (times + 900), max(1000 * none, -(2**63))))
    columns = {
        "ts": times,
        "click": 1 - ROWS % 2,
        "site": ROWS % 7,
        "converted_at": milliseconds.cast(kind, safe=False),
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "log.parquet")
    assert_is_drafted_and_read(tmp_path / "log.parquet")


def test_also_in_a_log_that_counts_seconds_from_its_start(tmp_path):
    assert_is_drafted_and_read(write(tmp_path, -1, start=0), start=0)


def test_a_log_with_no_conversion_yet_is_drafted_and_passes(tmp_path):
    call(tmp_path, "init", path := write(tmp_path, "1970-01-01 00:00:01", converted=lambda _: "1970-01-01 00:00:01"))
    assert load_config(tmp_path / "onnstream.toml").conversions.column == "converted_at"
    assert call_json(tmp_path, "train", path)["rejected"] == 0


@pytest.mark.parametrize(
    ("none", "converted", "words"),
    [
        (0, lambda _: 1, "flags"),
        (None, lambda _: True, "flags"),
        (-1, lambda time: time % 7000, "delay in seconds"),
        (None, lambda time: time - 9_000_000, "long before"),
    ],
    ids=["1", "true", "delays", "earlier dates"],
)
def test_a_column_that_holds_something_else_is_refused(tmp_path, none, converted, words):
    call(tmp_path, "init", path := write(tmp_path, none, converted=converted), "--label", "click")
    drafted = load_config(tmp_path / "onnstream.toml")
    assert not drafted.conversions and "converted_at" not in drafted.features.fields

    features = {"label": "click", "time": "ts", "categorical": ["site"]}
    write_config(tmp_path, features=features, conversions={"column": "converted_at"})
    assert words in call(tmp_path, "check", path, status=1).stdout
    assert words in call(tmp_path, "train", path, "--save", status=2).stderr


def write_with_equal_times(folder, tick, none):
    """`none` is what a row that did not convert holds, given its own time."""
    times = (START + 7 * ROWS) // tick * tick
    converted = np.where(CONVERTS, (times + 20) // tick * tick, list(map(none, times)))
    rows = (f"{time},1,s{row % 7},{at}\n" for row, time, at in zip(ROWS, times, converted, strict=True))
    (path := folder / "log.csv").write_text("ts,click,site,converted_at\n" + "".join(rows).replace(",1,s0", ",0,s0"))
    features = {"label": "click", "time": "ts", "categorical": ["site"]}
    write_config(folder, features=features, conversions={"column": "converted_at"})
    return path


@pytest.mark.parametrize("characters", [200, 1 << 20])
def test_the_rows_own_time_in_place_of_none_is_refused(tmp_path, monkeypatch, characters):
    for module in ("reading", "source"):
        monkeypatch.setattr(f"onnstream.stream.files.{module}.BLOCK_CHARACTERS", characters)
    path = write_with_equal_times(tmp_path, 1, none=int)
    assert "holds the row's own time" in call(tmp_path, "check", path, status=1).stdout
    assert "holds the row's own time" in call(tmp_path, "train", path, "--save", status=2).stderr


@pytest.mark.parametrize("tick", [60, 3600, 86_400])
def test_equal_times_are_conversions_in_a_log_without_seconds(tmp_path, tick):
    path = write_with_equal_times(tmp_path, tick, none=lambda _: 0)
    config = load_config(tmp_path / "onnstream.toml")
    with closing(FileSource([path], config.files, config.features, config.limits, converted_at="converted_at")) as log:
        batch = Batch.concat(list(iter(lambda: log.read(1000), None)))
    np.testing.assert_array_equal(batch.converted_at == batch.times, CONVERTS)
