import gzip
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import ConfigError
from onnstream.stream.files.folders import files_in
from tests.stream.files.reading import assert_reads_as

FEATURES = FeatureSettings(label="click", categorical=["site", "day", "country", "weekday(day)"])


def test_parts_come_in_order_of_name_and_whatever_holds_no_rows_is_passed_over(saved, tmp_path):
    parts = [saved("", f"log/{name}") for name in ("hour=2/part-9", "hour=2/part-10", "hour=10/part-0")]
    for other in (
        "_SUCCESS",
        "._SUCCESS.crc",
        "hour=2/.part-9.crc",
        "_temporary/0/part-1",
        "_committed_12",
        "README.md",
    ):
        saved("x", f"log/{other}")
    assert files_in([tmp_path / "log"]) == parts
    assert files_in([tmp_path / "log/_SUCCESS", *parts]) == parts


def test_empty_parts_are_passed_over(saved, tmp_path):
    for number, content in enumerate(
        [b"", gzip.compress(b""), "click,site\n", "click,site\n1,a\n", "site,click\nb,0\n"]
    ):
        saved(content, f"log/part-{number}")
    events = [{"click": 1, "site": "a"}, {"click": 0, "site": "b"}]
    assert_reads_as(tmp_path / "log", events, FeatureSettings(label="click", categorical=["site"]))


@pytest.mark.parametrize("form", ["parquet", "csv", "json", "json array"])
def test_names_of_folders_are_columns(saved, tmp_path, form):
    rows = {
        "day=2025-03-01/country=C%C3%B4te d%27Ivoire": {"click": 1, "site": "a"},
        "day=2025-03-02/country=__HIVE_DEFAULT_PARTITION__": {"click": 0, "site": "b"},
        "day=2025-03-03/country=x": {"click": 0, "site": "c", "country": "its own"},
    }
    for folder, row in rows.items():
        text = {"csv": f"{','.join(row)}\n{','.join(map(str, row.values()))}\n", "json": json.dumps(row)}
        path = saved(text.get(form, json.dumps([row])), f"log/{folder}/part-0")
        if form == "parquet":
            pyarrow.parquet.write_table(pa.Table.from_pylist([row]), path)
    added = [{"day": "2025-03-01", "country": "Côte d'Ivoire"}, {"day": "2025-03-02"}, {"day": "2025-03-03"}]
    events = [more | row for more, row in zip(added, rows.values(), strict=True)]
    assert_reads_as(tmp_path / "log", events, FEATURES)
    assert_reads_as(path, events[-1:], FEATURES)


@pytest.mark.parametrize(("name", "message"), [("_delta_log/0.json", "Delta Lake"), ("_SUCCESS", "holds no files")])
def test_folder_that_cannot_be_taken_as_it_stands_is_refused(saved, tmp_path, name, message):
    saved("", f"log/{name}")
    with pytest.raises(ConfigError, match=message):
        files_in([tmp_path / "log"])
