import csv
import json

import numpy as np
import pytest
from sklearn.metrics import log_loss

from service.config import load_config
from tests.support.commands import call
from tests.support.logs import LOGS
from tests.support.processes import write_config


def init(folder, *arguments):
    done = call(folder, "init", *arguments)
    return load_config(folder / "onnstream.toml"), done.stdout


def test_each_kind_of_column_is_told_apart(tmp_path):
    random, count = np.random.default_rng(0), 3000
    clicks = random.random(count) < 0.2
    columns = {
        "request": np.arange(count) * 7 + 10**12 * 9,
        "Clicked": np.where(clicks, "yes", "no"),
        "mobile": random.integers(0, 2, count),
        "siteId": random.zipf(1.5, count),
        "x1": random.integers(100, 900, count),
        "postal": [f"0{n}" for n in random.integers(1000, 1100, count)],
        'say "hi"\n# é': random.choice(["a", "b"], count),
        "x2": random.lognormal(1.5, 1.2, count).astype(int),
        "quality": random.uniform(92, 95, count).round(2),
        "tags": random.choice(["a|b", "c", ""], count),
        "pctr": random.random(count),
        "ts": 1_700_000_000 + np.arange(count) // 3,
        "day": ["2025-03-01"] * count,
        "dwell": np.where(clicks, random.random(count), 0),
        "notes": [""] * count,
    }
    with (tmp_path / "log.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    config, said = init(tmp_path, "log.csv")
    features = config.features
    assert (features.label, features.logged_ctr, features.multi_valued) == ("Clicked", "pctr", ("tags",))
    assert features.categorical == ("mobile", "siteId", "x1", "postal", 'say "hi"\n# é')
    assert (features.numeric, list(features.edges)) == (("x2", "quality"), ["quality"])
    for omission in ('"request": different', '"ts": a timestamp', '"day": a time', '"dwell": gives', '"notes": empty'):
        assert omission in said
    assert "bytes of memory" in said


def test_nested_json_gets_dotted_names(tmp_path):
    events = [{"click": n % 2, "user": {"device": n % 3, "likes": ["a"]}} for n in range(30)]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, events)))
    features = init(tmp_path, "log.jsonl")[0].features
    assert (features.categorical, features.multi_valued) == (("user.device",), ("user.likes",))


def test_headerless_file_gets_columns_and_the_label_the_name_asked_for(tmp_path):
    (tmp_path / "log.tsv").write_text("1\t\ta\n0\t2.5\tb\n0\t3\ta\n")
    config, _ = init(tmp_path, "log.tsv", "--label", "won")
    assert (config.files.columns, config.features.label) == (("won", "column2", "column3"), "won")


def test_title_above_a_european_file_is_passed_over(tmp_path):
    (tmp_path / "log.csv").write_text("\ufeffWeek 3;;\n\nCLICK ;site;bid\n1;a;0,5\n0;b;1,25\n0;a;1\n", encoding="utf-8")
    features = init(tmp_path, "log.csv", "--label", "click")[0].features
    assert (features.label, features.categorical, features.numeric) == ("CLICK", ("site",), ("bid",))


def test_header_that_pandas_wrote_is_a_header(tmp_path):
    (tmp_path / "log.csv").write_text(",click,site\n0,1,a\n1,0,b\n2,0,a\n")
    config, _ = init(tmp_path, "log.csv")
    assert (config.files.columns, config.features.label, config.features.fields) == ((), "click", ("site",))


def test_unclear_label_is_asked_for_and_nothing_is_overwritten(tmp_path):
    (tmp_path / "log.csv").write_text("won,mobile,site\n1,0,a\n0,1,b\n")
    assert "won, mobile. Say which with --label" in call(tmp_path, "init", "log.csv", status=2).stderr
    assert "does not hold 1/0" in call(tmp_path, "init", "log.csv", "--label", "site", status=2).stderr
    (tmp_path / "onnstream.toml").write_text("mine")
    call(tmp_path, "init", "log.csv", "--label", "won", status=2)
    assert (tmp_path / "onnstream.toml").read_text() == "mine"


@pytest.mark.parametrize("name", ["criteo", "avazu", "talkingdata", "bank"])
def test_drafted_features_learn_a_real_log_as_well_as_the_known_ones(tmp_path, monkeypatch, name):
    def last_fifth_logloss():
        call(tmp_path, "train", log.path, "--predictions", "out.csv")
        scores = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)
        return log_loss(*scores[-len(scores) // 5 :].T)

    log = LOGS[name]
    monkeypatch.setenv("ONNSTREAM_MODEL__PRESET", "small")
    monkeypatch.setenv("ONNSTREAM_LEARN__BATCH_SIZE", "512")
    drafted = init(tmp_path, log.path)[0].features
    assert set(drafted.fields) - {"duration"} == set(log.features.fields)
    drafted_logloss = last_fifth_logloss()
    if drafted != log.features:
        write_config(tmp_path, features=log.features.model_dump(exclude_defaults=True), files={"columns": log.columns})
        assert drafted_logloss <= 1.02 * last_fifth_logloss()
