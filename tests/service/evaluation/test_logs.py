import csv
import gzip
import json

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.request import encode_request
from onnstream.stream.store.loading import load_scorer
from onnstream.stream.store.store import Store
from tests.service.evaluation.logs import ADS, CHANCES, choices, configure, evaluate, without, write
from tests.support.commands import call, call_json

EVENTS = choices(60, seed=1)
AD_KEYS = ("ad", "price", "topics", "video")
CONTEXT_KEYS = ("ts", "site", "interests")


@pytest.fixture(scope="module")
def expected(site):
    return evaluate(site, EVENTS, "--exploration", 10)


def as_request(event):
    answer = {"choice": event["choice"], "propensities": CHANCES, "version": 3}
    return {"features": {key: event[key] for key in CONTEXT_KEYS}, "candidates": ADS, **answer, "click": event["click"]}


def in_csv(path, events):
    with gzip.open(path, "wt", newline="") as file:
        writer = csv.DictWriter(file, list({key: 0 for event in events for key in event}))
        writer.writeheader()
        for event in events:
            writer.writerow({k: json.dumps(v) if isinstance(v, list | tuple | dict) else v for k, v in event.items()})


def in_parquet(path, events):
    pyarrow.parquet.write_table(pa.Table.from_struct_array(pa.array(events)), path)


def in_avro(path, events):
    def fields(**kinds):
        return [{"name": name, "type": ["null", kind], "default": None} for name, kind in kinds.items()]

    texts = {"type": "array", "items": "string"}
    of_ad = fields(ad="string", price="double", topics=texts, video="string")
    listed = {"type": "array", "items": {"type": "record", "name": "Ad", "fields": of_ad}}
    others = fields(ts="long", site="string", interests=texts, click="int", p="double", candidates=listed, choice="int")
    with path.open("wb") as file:
        fastavro.writer(file, {"type": "record", "name": "Choice", "fields": of_ad + others}, events)


def in_one_array(path, events):
    path.write_text(json.dumps(events))


def in_a_folder(path, events):
    path.mkdir()
    write(path / "1.jsonl", events[:25])
    in_parquet(path / "2.parquet", events[25:])


def assert_same(found, expected):
    assert found[0]["rejected"] == 0
    for key in ("label", "choice", "propensity", "ratio", "ctr"):
        np.testing.assert_allclose([each[key] for each in found[1]], [each[key] for each in expected[1]], rtol=1e-4)


def test_candidates_get_the_servers_scores_and_nothing_of_the_chosen_one(site, expected):
    scorer = load_scorer(Store(str(site / "snapshots")))[0]
    encoder = Encoder(scorer.features, scoring=True)
    for event, terms in zip(EVENTS, expected[1], strict=True):
        served = scorer.score(encode_request(encoder, without(event, *AD_KEYS), ADS)).ctr
        assert terms["ctr"] == pytest.approx(served, rel=1e-5)
        assert terms["ratio"] == pytest.approx(terms["model_propensities"][event["choice"]] / event["p"])


@pytest.mark.parametrize(
    ("writer", "change"),
    [
        *((writer, dict) for writer in (in_csv, in_parquet, in_avro, in_one_array, in_a_folder)),
        *((writer, as_request) for writer in (write, in_csv, in_parquet)),
        (write, lambda event: without(event, "choice")),
        (write, lambda event: without(event, *AD_KEYS)),
        (write, lambda event: event | {"candidates": json.dumps(ADS), "choice": str(event["choice"])}),
        (write, lambda event: event | {"unused": float("nan"), "values": [2, 2, 2]}),
    ],
)
def test_each_form_of_a_log_gives_the_same_terms(site, tmp_path, expected, writer, change):
    writer(tmp_path / "log", list(map(change, EVENTS)))
    assert_same(evaluate(site, tmp_path / "log", "--exploration", 10), expected)


@pytest.mark.parametrize("fields", ["ad", "ad, price,topics,video", "video+price"])
def test_candidates_can_be_the_logs_own_ads(site, fields):
    events = sorted(EVENTS, key=lambda event: event["choice"])
    listed = evaluate(site, events, "--exploration", 10)
    bare = [without(event, "candidates", "choice") for event in events]
    assert_same(evaluate(site, bare, "--exploration", 10, "--candidate-fields", fields), listed)


def test_within_keeps_an_events_candidates_to_its_group(site):
    events = [without(event, "candidates") | {"shop": event["ad"] == "c"} for event in EVENTS]
    _, terms = evaluate(site, events, "--candidate-fields", "ad", "--within", "shop")
    assert [len(each["ctr"]) for each in terms] == [1 if event["shop"] else 2 for event in events]


def test_ad_whose_fields_change_stays_one_candidate_as_it_was_last_shown(site):
    a, b, dearer = ADS[0], ADS[1], ADS[1] | {"price": 3.0}
    context = without(EVENTS[0], *AD_KEYS, "candidates", "choice")
    _, terms = evaluate(site, [context | ad for ad in (a, b, dearer, a)], "--candidate-fields", ",".join(AD_KEYS))
    _, listed = evaluate(site, [context | {"candidates": [a, ad], "choice": 0} for ad in (b, b, b, dearer)])
    np.testing.assert_allclose([each["ctr"] for each in terms], [each["ctr"] for each in listed], rtol=1e-5)
    assert terms[3]["ctr"][1] != terms[2]["ctr"][1]


def test_field_that_mostly_goes_with_the_ad_must_be_placed(site, tmp_path):
    events = [event | {"price": event["price"] + (n % 10 == 9)} for n, event in enumerate(choices(300, seed=1))]
    done = call(site, "evaluate", write(tmp_path / "log.jsonl", events), "--candidate-fields", "ad", status=2)
    assert "an ad tends to keep its price, " in done.stderr
    assert evaluate(site, events, "--candidate-fields", "ad,price")[0]["events"] == 300


def test_file_that_is_given_twice_counts_once(site, tmp_path, expected):
    log = write(tmp_path / "log.jsonl", EVENTS)
    result = call_json(site, "evaluate", log, log, "--exploration", 10)
    assert result == expected[0] | {"repeated": len(EVENTS)}


def test_values_steer_the_choice(site):
    result, terms = evaluate(site, [event | {"values": [100, 1, 0]} for event in EVENTS], "--exploration", 0)
    assert all(each["model_propensities"] == [1, 0, 0] for each in terms)
    assert any("differ in value" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("logged", "ratio"),
    [
        ({"choice": 2, "p": 0.25}, 0.5 / 0.25),  # the chance of that place in the list
        ({"p": 0.5}, 1 / 0.5),  # with no place, that of the ad
        ({"choice": 0, "propensities": [0.4, 0.6, 0]}, 1 / 0.4),
    ],
)
def test_an_ad_that_is_listed_twice_counts_as_its_propensity_does(site, logged, ratio):
    event = without(EVENTS[0], "choice", "p") | ADS[1] | {"candidates": [ADS[1], ADS[0], ADS[1]]} | logged
    assert evaluate(site, [event], "--exploration", 0)[1][0]["ratio"] == pytest.approx(ratio)


def test_ads_that_the_model_cannot_tell_apart_are_no_duplicates(site):
    twins = [ADS[1] | {"creative": number} for number in (1, 2)]
    event = without(EVENTS[0], "choice") | twins[1] | {"candidates": twins, "p": 0.25}
    result, [terms] = evaluate(site, [event, without(event, "creative")])
    assert (terms["choice"], terms["ratio"]) == (1, pytest.approx(2))
    assert result["rejected_by_reason"] == {"bad_choice": 1}


FAULTS = [
    ({"p": None}, "bad_propensity): p: it is missing"),
    ({"p": 0}, "bad_propensity): p: 0 is no chance"),
    ({"p": -0.7}, "bad_propensity): p: -0.7 is negative"),
    ({"p": 25}, "bad_propensity): p: 25 is over 1"),
    ({"p": "25%"}, "bad_propensity): p: '25%' is not a finite number. Give a share"),
    ({"p": None, "propensities": [50, 20, 30]}, "bad_propensity): propensities: they add up to 100"),
    ({"p": None, "propensities": [1]}, "bad_propensity): propensities: it must be a list with a number for each"),
    ({"choice": 3}, "bad_choice): choice: 3 is no index of 3 candidates"),
    ({"choice": -1}, "bad_choice): choice: -1 is no index"),
    ({"choice": 0.5}, "bad_choice): choice: 0.5 is no index"),
    ({"choice": "a"}, "bad_choice): choice: 'a' is not a finite number"),
    ({"choice": 1, "ad": "z"}, "bad_choice): choice: the event's ad is not candidates[1]'s"),
    ({"choice": None, "ad": "z"}, "bad_choice): choice: it is missing, and no candidate has the event's values"),
    ({"candidates": []}, "bad_candidates): candidates: the event has none"),
    ({"candidates": ["a", "b", "c"]}, "bad_candidates): candidates: it must be a list of objects"),
    ({"candidates": "[{'ad': 1}]"}, "not_json): candidates: the cell is not JSON"),
    ({"candidates": [{}] * 10_001}, "bad_candidates): candidates: there are 10001"),
    ({"candidates": [*ADS, {"price": "dear"}]}, "bad_value): candidates[3].price: 'dear' is not a finite number"),
    ({"values": [1, -1, 1]}, "bad_value): values: each must be a finite number"),
    ({"click": "perhaps"}, "bad_label): click"),
]


def test_bad_rows_are_named_and_counted_and_change_nothing(site, tmp_path, expected):
    bad = [EVENTS[0] | change for change, _ in FAULTS]
    log = write(tmp_path / "log.jsonl", [row for pair in zip(bad, EVENTS, strict=False) for row in pair])
    with log.open("a") as file:
        file.writelines(["{broken\n", *(json.dumps(event) + "\n" for event in EVENTS[len(bad) :])])
    done = call(site, "evaluate", log, "--json", "--exploration", 10)
    for number, (_, message) in enumerate(FAULTS):
        assert f"log.jsonl, line {2 * number + 1}: rejected ({message}" in done.stderr
    result = json.loads(done.stdout)
    assert (result["events"], result["rejected"]) == (len(EVENTS), len(FAULTS) + 1)
    assert result["doubly_robust"]["rate"] == pytest.approx(expected[0]["doubly_robust"]["rate"], rel=1e-5)
    assert "26 % of the rows were rejected" in result["notes"][0]


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda event: event | {"p": 100 * event["p"]}, (), "is over 1. Give a share, and neither per cent"),
        (lambda event: event | {"p": 100 * event["p"]}, ("--candidate-fields", "ad"), "is over 1"),
        (lambda event: without(event, "p"), (), "p: it is missing"),
        (lambda event: without(event, "candidates"), (), "with --candidate-fields"),
        (lambda event: event | {"choice": event["choice"] + 1}, (), "as bad_choice"),
    ],
)
def test_log_that_is_mostly_bad_stops_with_the_cause(site, tmp_path, change, options, cause):
    log = write(tmp_path / "log.jsonl", [*map(change, EVENTS), *EVENTS[:5]])
    done = call(site, "evaluate", log, "--terms", tmp_path / "terms.jsonl", *options, status=1)
    assert not done.stdout
    assert not (tmp_path / "terms.jsonl").exists()
    assert done.stderr.splitlines()[-1].startswith("error: 60 of 65 rows were rejected")
    assert cause in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("writer", [write, in_csv, in_parquet])
def test_init_and_train_take_a_log_with_500_candidates_as_it_is(tmp_path, writer):
    ads = [{"ad": f"ad-{n:032x}", "title": "x" * 150} for n in range(500)]
    events = [
        {"site": f"s{n % 4}", **ads[n % 2], "won": n % 5 == 0, "propensity": 0.002}
        | {"candidates": ads, "choice": n % 2, "values": [1.5] * 500}
        for n in range(30)
    ]
    writer(tmp_path / "log", events)
    drafted = call(tmp_path, "init", "log")
    assert 'The label is "won"' in drafted.stdout
    assert "3 fields" in drafted.stdout
    assert 'Left out "values": it belongs to the logged choice' in drafted.stdout
    assert 'propensity = "propensity"' in (tmp_path / "onnstream.toml").read_text()
    configure(
        tmp_path,
        dict.fromkeys(("scaled", "multi_valued", "time", "propensity")) | {"label": "won", "categorical": ["ad"]},
    )
    assert call_json(tmp_path, "train", "log")["events"] == 30


def test_init_warns_of_a_log_whose_events_lack_the_chosen_ad(tmp_path):
    done = call(tmp_path, "init", write(tmp_path / "log.jsonl", list(map(as_request, EVENTS))))
    assert "a model would learn nothing about the ads" in done.stderr
    assert 'Left out "version"' in done.stdout
