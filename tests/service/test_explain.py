import json

import numpy as np
import pytest

from onnstream.stream.simulator import Simulator
from tests.support.commands import call, call_json
from tests.support.processes import write_config

pytestmark = pytest.mark.slow

FIELDS = [*Simulator.features.categorical, "nonsense"]


def write(path, events):
    path.write_text("\n".join(map(json.dumps, events)))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Version 2 has also learned traffic in which the countries have swapped their effects."""
    folder, random = tmp_path_factory.mktemp("explain"), np.random.default_rng(0)
    write_config(folder, features={"label": "click", "categorical": FIELDS}, table={"memory_mb": 64})
    events = [event | {"nonsense": int(random.integers(5))} for event in Simulator().draw(130_000)[0]]
    write(folder / "before.jsonl", events[:100_000])
    write(folder / "after.jsonl", [event | {"country": (event["country"] + 1) % 20} for event in events[100_000:]])
    write(folder / "rows.jsonl", events[:200])
    call(folder, "train", "before.jsonl", "--save")
    call(folder, "train", "after.jsonl", "--save", "--resume")
    return folder


def typical_shares(rows):
    return {field: np.sqrt(np.mean([row["shares"][field] ** 2 for row in rows])) for field in FIELDS}


def test_shares_add_up_and_a_field_with_no_effect_gets_next_to_none(site):
    rows = call_json(site, "explain", "rows.jsonl")
    for row, ctr in zip(rows, map(float, call(site, "predict", "rows.jsonl").stdout.split()[1:]), strict=True):
        assert row["baseline"] + sum(row["shares"].values()) == pytest.approx(np.log(ctr / (1 - ctr)), abs=1e-4)
    shares = typical_shares(rows)
    assert shares["nonsense"] < 0.07 and shares["site"] > 0.3


def test_between_versions_the_field_that_changed_comes_first(site):
    rows = call_json(site, "explain", "rows.jsonl", "--versions", "1,2")
    assert all(
        row["baseline_change"] + sum(row["shares"].values()) == pytest.approx(row["logit_change"]) for row in rows
    )
    assert max(FIELDS, key=typical_shares(rows).get) == "country"
    ranking = call(site, "explain", "rows.jsonl", "--versions", "1,2").stdout.partition("Over all 200 rows")[2]
    assert ranking.splitlines()[1].endswith("country")


def test_missing_and_unknown_values_are_marked_and_a_bad_row_keeps_its_place(site):
    write(site / "odd.jsonl", [{"site": "never seen", "ad": 1}, {"site": {}}, {}])
    text = call(site, "explain", "odd.jsonl", status=1).stdout
    assert "site  (unknown value)" in text and "device  (missing)" in text and "Row 2: could not be read" in text
    assert [row is None for row in json.loads(call(site, "explain", "odd.jsonl", "--json", status=1).stdout)] == [
        0,
        1,
        0,
    ]
    assert "two snapshots" in call(site, "explain", "odd.jsonl", "--versions", "2", status=2).stderr
