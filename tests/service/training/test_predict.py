import csv
import json

import pytest

from tests.support.commands import call, simulated_site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two versions in a store, and no configuration file."""
    folder = tmp_path_factory.mktemp("site")
    simulated_site(folder, 1500, {"categorical": ["site"]})
    call(folder, "train", "clicks.csv", "--save")
    simulated_site(folder, 1000, {"categorical": ["site"]})
    call(folder, "train", "clicks.csv", "--save", "--resume")
    (folder / "onnstream.toml").unlink()
    return folder


def predict(site, text, *options, status=0):
    (site / "rows").write_text(text)
    done = call(site, "predict", "rows", *options, status=status)
    return [row["ctr"] for row in csv.DictReader(done.stdout.splitlines())], done.stderr


def test_bad_rows_keep_their_place_with_an_empty_cell(site):
    good, _ = predict(site, "site,price\n1,2\n3,40\n")
    ctr, messages = predict(site, "site,price\n1,inf\n1,2\n\n1\n3,40\n", status=1)
    assert [cell and pytest.approx(float(cell)) for cell in ctr] == ["", float(good[0]), "", float(good[1])]
    assert "rows, line 2" in messages
    assert "rows, line 5" in messages
    assert "2 of 4 rows" in messages


def test_json_and_csv_rows_get_one_score_and_labels_are_ignored(site):
    events = [{"site": 1, "price": 2}, {"price": []}, {}]
    from_json, _ = predict(site, json.dumps(events), status=1)
    from_csv, _ = predict(site, "site,price\n1.0,2\n,\n")
    assert from_json == [from_csv[0], "", from_csv[1]]
    assert float(predict(site, "click;price;site\n?;2,0;1\n")[0][0]) == pytest.approx(float(from_csv[0]))


def test_version_chooses_the_snapshot(site):
    served, first, second = (
        predict(site, "site,price\n1,2\n", *o)[0] for o in ([], ["--version", 1], ["--version", 2])
    )
    assert served == second != first


def test_header_alone_gives_a_header_alone(site):
    (site / "rows").write_text("site,price\n")
    assert call(site, "predict", "rows").stdout == "ctr\n"


def test_spread_is_wider_for_an_unknown_id_and_moves_no_score(site):
    known = next(csv.DictReader((site / "clicks.csv").read_text().splitlines()))["site"]
    ctr, _ = predict(site, f"site,price\n{known},2\nnew,2\n1,inf\n", status=1)
    rows = list(csv.DictReader(call(site, "predict", "rows", "--spread", status=1).stdout.splitlines()))
    assert [row["ctr"] for row in rows] == ctr
    assert 0 < float(rows[0]["spread"]) < float(rows[1]["spread"])
    assert rows[2] == {"ctr": "", "spread": ""}
