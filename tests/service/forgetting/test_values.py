import gzip

import pytest

from onnstream.model.errors import ConfigError
from onnstream.service.forgetting import values
from onnstream.service.forgetting.values import read_values

VALUES = ["u-1", "Zoë, B", "007"]


def read(tmp_path, content, field="user_id"):
    (path := tmp_path / "values").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_values(field, [], [path])


@pytest.mark.parametrize(
    "content",
    [
        'u-1\n"Zoë, B"\n007',
        '\ufeffuser_id\r\n u-1 \r\n\r\n"Zoë, B"\r\n007\r\n',
        'u-1\r"Zoë, B"\r007\r',
        '"User ID"\n"u-1"\n"Zoë, B"\n""\n="007"\n',
        "'u-1',\n“Zoë, B”,\n,\n007,\n",
        "sep=;\nasked;userId;by\n1;u-1;mail\n2;Zoë, B\n;;\n3;007;\n4;;form\n",
        ',user_id\n0,u-1\n1, "Zoë, B"\n2,007\n',
        "user_id\tasked\nu-1\t1\nZoë, B\t2\n007\t3\n",
        gzip.compress('u-1\n"Zoë, B"\n007\n'.encode(), mtime=0),
    ],
    ids=range(9),
)
def test_a_file_is_read_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == VALUES


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a\nzq7,2026-01-01\n", "line 2: it does not hold one value"),
        ("user_id,asked\nzq7,B,1\n", "line 2: it does not hold one value"),
        ("asked,user_id\nzq7\n", "line 2: it does not hold one value"),
        ('["zq7"]', "line 1: it does not hold one value"),
        ('{"user_id": "zq7"}', "line 1: it does not hold one value"),
        ('"zq7\n', "line 1: it does not hold one value"),
        ("1.23457E+18\n", "a spreadsheet has rounded"),
        ("zq7ë".encode("cp1252"), "is not UTF-8"),
        ("zq7".encode("utf-16-le"), "is not UTF-8"),
        ("zq7" * 30_000, "over 65,536 characters"),
        ("user_id\n\n", "there is no value"),
        ("", "there is no value"),
    ],
    ids=range(12),
)
def test_a_file_that_could_be_misread_is_refused_without_its_values(tmp_path, content, words):
    with pytest.raises(ConfigError, match=words) as refusal:
        read(tmp_path, content)
    assert "zq7" not in str(refusal.value)


def test_too_many_values_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "MOST_VALUES", 2)
    assert read(tmp_path, "a\nb\n") == ["a", "b"]
    with pytest.raises(ConfigError, match="up to 2 values"):
        read(tmp_path, "a\nb\nc\n")
