"""`--keep`, and a line for every row of the file."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.support.commands import call
from tests.support.processes import write_config

IDS = ["007", "1.50", "300,250", 'a "b"', "Zu\u0308rich", "1234567890123456789", "-Mx_9", "1e+05", "True", "two\nlines"]
IDS += [f"r{n}" for n in range(90)]
BAD = {0, 1, 5, 31, 32, 33, 79, 80, 99}
ROWS = [
    {"id": name, "click": n % 2, "site": f"s{n % 3}", "price": "?" if n in BAD else f"{n}.5"}
    for n, name in enumerate(IDS)
]


def as_csv(rows, delimiter=";"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue().encode()


def as_json(rows):
    return "\n".join(json.dumps(rows[start : start + 7]) for start in range(0, len(rows), 7)).encode()


def as_parquet(rows):
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def table(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    features = {"label": "click", "categorical": ["site"], "numeric": ["price"]}
    write_config(folder, features=features, table={"memory_mb": 8})
    (folder / "good").write_bytes(as_csv([row for row in ROWS if row["price"] != "?"]))
    call(folder, "train", "good", "--save")
    return folder


def trained(site, name, *options):
    call(site, "train", name, "--predictions", "scores", *options)
    return table((site / "scores").read_bytes().decode())


def predicted(site, name, *options):
    return table(call(site, "predict", name, *options, status=int(name == "log")).stdout)


@pytest.mark.parametrize("write", [as_csv, as_json, as_parquet])
@pytest.mark.parametrize("run", [trained, predicted])
def test_each_row_has_its_line_with_its_id_as_written_and_the_score_that_it_has_among_good_rows(site, write, run):
    (site / "log").write_bytes(write(ROWS))
    lines = run(site, "log", "--keep", "id", "--keep", "price")
    assert [(line["id"], line["price"]) for line in lines] == [(row["id"], row["price"]) for row in ROWS]
    assert {n for n, line in enumerate(lines) if not line["ctr"]} == BAD
    assert [line["ctr"] for line in lines if line["ctr"]] == [line["ctr"] for line in run(site, "good")]
    assert [line["ctr"] for line in run(site, "log")] == [line["ctr"] for line in lines]


@pytest.mark.parametrize("epochs", [1, 2])
def test_rows_keep_their_lines_across_a_holdout(site, epochs):
    (site / "log").write_bytes(as_csv(ROWS) + b"short;1\n")
    lines = trained(site, "log", "--keep", "ID", "--holdout", 0.2, "--epochs", epochs)
    assert [line["ID"] for line in lines] == [*IDS, ""]


def test_path_keeps_a_number_with_all_its_digits(site):
    (site / "nested").write_text(
        '{"imp": [{"id": 1.50}], "site": "a", "price": 1}\n{"imp": [{"id": 12345678901234567890123}]}\n{}\n'
    )
    assert [line["imp[0].id"] for line in predicted(site, "nested", "--keep", "imp[0].id")] == [
        *("1.50", "12345678901234567890123", "")
    ]


def test_formula_stays_text(site):
    formulas = ["=1+1", "+cmd|' /C calc'!A0", "@SUM(1)", "-2+3"]
    (site / "odd").write_bytes(as_csv([ROWS[2] | {"id": formula} for formula in formulas]))
    assert [line["id"] for line in predicted(site, "odd", "--keep", "id")] == [f"'{text}" for text in formulas]


@pytest.mark.parametrize("write", [as_csv, as_json])
def test_wrong_name_is_refused(site, write):
    (site / "log").write_bytes(write(ROWS))
    assert 'Did you mean "id"' in call(site, "predict", "log", "--keep", "ids", status=2).stderr
    assert '--keep: "ids"' in call(site, "train", "log", "--predictions", "scores", "--keep", "ids", status=2).stderr
    assert "--predictions" in call(site, "train", "log", "--keep", "id", status=2).stderr
