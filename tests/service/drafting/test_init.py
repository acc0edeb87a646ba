import csv
import gzip
import json
import os
from datetime import UTC, datetime, timedelta
from itertools import islice

import numpy as np
import pytest
from sklearn.metrics import log_loss

from onnstream.service.config import load_config
from tests.service.drafting.logs import init, write_events, write_log
from tests.stream.files.reading import read_events
from tests.support.commands import call
from tests.support.logs import LOGS
from tests.support.processes import write_config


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
    assert features.categorical == ("mobile", "siteId", "x1", "postal", 'say "hi"\n# é', "hour(ts)", "weekday(ts)")
    assert features.time == "ts"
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


def assert_all_is_learned(folder, events, name="log.csv"):
    assert f"the first {events} in {name} all fit" in call(folder, "check", name).stdout


CLICKS, SITES = [1, 0, 0, 0, 0] * 12, list("abc") * 20
HOURS = [datetime(2025, 3, 12, tzinfo=UTC) + timedelta(hours=n, minutes=7) for n in range(60)]


@pytest.mark.parametrize(
    "write",
    [
        *(lambda time, unit=unit: int(time.timestamp()) * unit for unit in (1, 10**3, 10**6, 10**9)),
        datetime.isoformat,
        *(
            lambda time, form=form: time.strftime(form)
            for form in (
                *("%Y%m%d%H", "%y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%Y-%m-%d %H:%M:%S UTC"),
                *("%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d.%m.%Y %H:%M", "%d-%b-%Y %H:%M", "%B %d, %Y %H:%M"),
            )
        ),
    ],
)
def test_time_is_found_in_any_spelling_and_gives_the_hour(tmp_path, write):
    signed_up = [f"20{10 + n * 7 % 13}-01-01" for n in range(60)]
    write_log(tmp_path, signed_up=signed_up, when=[write(time) for time in HOURS], click=CLICKS, site=SITES)
    config, _ = init(tmp_path, "log.csv")
    assert (config.features.categorical, config.features.time) == (("site", "hour(when)", "weekday(when)"), "when")
    times = read_events(tmp_path / "log.csv", config.features, **dict(config.files))[0].times
    assert (times // 3600).tolist() == [time.timestamp() // 3600 for time in HOURS]


@pytest.mark.parametrize(
    ("column", "cells", "fields"),
    [
        ("dt", [20250301] * 60, ("weekday(dt)",)),
        ("campaign_id", [14102100, 14102101] * 30, ("campaign_id",)),
        ("user_created", [1_400_000_000 + n * 7 % 13 * 10**7 for n in range(60)], ()),
        ("date", ["01/02/2025 10:00"] * 60, ()),
    ],
)
def test_hour_is_drafted_only_from_a_time_of_the_event_that_shows_it(tmp_path, column, cells, fields):
    write_log(tmp_path, click=CLICKS, site=SITES, **{column: cells})
    features = init(tmp_path, "log.csv")[0].features
    assert (features.fields, features.time) == (("site", *fields), None)


@pytest.mark.parametrize(
    ("columns", "label"),
    [
        ({"label": SITES, "isClick": CLICKS, "converted": [0] * 60}, "isClick"),
        ({"y": CLICKS, "user_clicks": [0, 1, 2] * 20}, "y"),
        ({"won": CLICKS}, "won"),
    ],
)
def test_label_is_told_by_its_name_and_its_values(tmp_path, columns, label):
    write_log(tmp_path, site=SITES, **columns)
    assert init(tmp_path, "log.csv")[0].features.label == label


@pytest.mark.parametrize(
    ("columns", "question"),
    [
        ({"is_app": CLICKS}, "If is_app is the outcome, say so with --label"),
        ({"click": ["view", "click"] * 30, "won": CLICKS}, '"click" in log.csv is named like the label, but'),
        ({"is_click": CLICKS, "has_click": CLICKS[::-1]}, "any of is_click, has_click"),
    ],
)
def test_label_in_doubt_is_asked_for(tmp_path, columns, question):
    write_log(tmp_path, site=SITES, **columns)
    assert question in call(tmp_path, "init", "log.csv", status=2).stderr
    assert not (tmp_path / "onnstream.toml").exists()


def test_empty_labels_beside_zeros_are_not_taken_for_zeros_unasked(tmp_path):
    write_log(tmp_path, site=SITES, click=[1, 0, "", ""] * 15)
    assert 'add defaults = { "click" = 0 }' in call(tmp_path, "init", "log.csv").stderr
    assert load_config(tmp_path / "onnstream.toml").features.defaults == {}


def test_headerless_pipe_is_read_from_its_first_row(tmp_path):
    output, entrance = os.pipe()
    os.write(entrance, b"t\ta\nf\tb\nf\ta\nt\tb\n")
    os.close(entrance)
    config, said = init(tmp_path, f"/dev/fd/{output}")
    os.close(output)
    assert (config.files.columns, config.features.label) == (("column1", "column2"), "column1")
    assert "4 events" in said


def test_json_in_the_cells_of_a_table_gets_paths(tmp_path):
    write_log(tmp_path, click=CLICKS, imp=[json.dumps([{"tagid": site}]) for site in SITES])
    assert init(tmp_path, "log.csv")[0].features.fields == ("imp[0].tagid",)
    assert_all_is_learned(tmp_path, 60)


def test_objects_as_python_prints_them_are_left_out_with_the_cause(tmp_path):
    write_log(tmp_path, click=CLICKS, site=SITES, user=[{"device": site} for site in SITES])
    assert 'column "user" is not JSON' in call(tmp_path, "init", "log.csv").stderr
    assert load_config(tmp_path / "onnstream.toml").features.fields == ("site",)


def test_object_whose_keys_are_ids_is_left_out_and_hides_nothing_after_it(tmp_path):
    events = [{"seen": {f"ad{n}-{m}": 1 for m in range(20)}, "click": n % 2, "site": n % 3} for n in range(60)]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, events)))
    config, said = init(tmp_path, "log.jsonl")
    assert config.features.fields == ("site",)
    assert '"seen": too many keys' in said


@pytest.mark.parametrize("name", ["criteo", "avazu", "talkingdata", "bank"])
def test_drafted_features_learn_a_real_log_as_well_as_the_known_ones(tmp_path, name):
    def last_fifth_logloss():
        call(tmp_path, "train", "start", "--predictions", "out.csv")
        scores = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)
        return log_loss(*scores[-len(scores) // 5 :].T)

    log = LOGS[name]
    drafted = init(tmp_path, log.path)[0].features
    time = {"avazu": "hour", "talkingdata": "click_time"}.get(name)
    from_time = {f"hour({time})", f"weekday({time})"} if time else set()
    assert set(drafted.fields) - {"duration"} == (set(log.features.fields) - {time}) | from_time
    if drafted != log.features:
        with gzip.open(log.path) as rows:  # TalkingData has too few clicks to be cut short
            (tmp_path / "start").write_bytes(b"".join(islice(rows, None if name == "talkingdata" else 20_000)))
        drafted_logloss = last_fifth_logloss()
        write_config(tmp_path, features=log.features.model_dump(exclude_defaults=True), files={"columns": log.columns})
        assert drafted_logloss <= 1.02 * last_fifth_logloss()


def test_names_that_a_configuration_refuses_are_left_out(tmp_path):
    odd = {" padded": "a", "Site": "b", "CLICK": "c", "a, b": 0.5}
    write_events(tmp_path, [{"click": click, "site": site} | odd for click, site in zip(CLICKS, SITES, strict=True)])
    config, said = init(tmp_path, "log.jsonl", "--label", "click")
    assert (config.features.fields, said.count("Rename it")) == (("site",), len(odd))
