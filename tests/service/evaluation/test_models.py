"""Which model is judged, on which events, and what is concluded."""

import csv
import shutil

import msgspec
import numpy as np
import pytest

from onnstream.model.batch import Batch
from onnstream.service.evaluation.learned import LearnedEvents
from onnstream.stream.store.manifest import Traffic
from onnstream.stream.store.store import Store
from tests.service.evaluation.logs import CLICK_RATES, START, choices, configure, evaluate, train, without, write
from tests.support.commands import call, call_json


def test_better_model_is_found_and_its_interval_holds_the_true_rate(site):
    result, terms = evaluate(site, choices(1500, seed=1))
    assert (result["conclusion"], result["model"]["learns"], result["notes"]) == ("better", False, [])
    truth = np.mean([np.dot(each["model_propensities"], CLICK_RATES) for each in terms])
    for estimator in ("self_normalised", "doubly_robust"):
        low, high = result[estimator]["interval"]
        assert truth - 0.12 < low < truth < high < truth + 0.12
    text = call(site, "evaluate", "log.jsonl").stdout
    assert f"{100 * result['top_score']['doubly_robust']['rate']:.2f}" in text
    assert "Exploration 1: Better than the logged policy" in text


@pytest.mark.slow
def test_commands_intervals_cover_the_true_rate_in_90_of_100_trials(site):
    """The top score is always the ad "b", which the log shows once in ten times, with about one click in all."""
    covered = np.zeros(2)
    for seed in range(1, 101):
        log = write(site / "log.jsonl", choices(200, seed, chances=(0.6, 0.1, 0.3), click_rates=(0.02, 0.05, 0.02)))
        result = call_json(site, "evaluate", log, "--exploration", 0)
        intervals = (result[estimator]["interval"] for estimator in ("self_normalised", "doubly_robust"))
        covered += [bool(each) and each[0] <= 0.05 <= each[1] for each in intervals]
    assert covered.min() >= 90


@pytest.mark.parametrize(
    ("events", "conclusion", "words"),
    [
        (choices(600, 1, click_rates=(0.5, 0, 0.5)), "worse", "Worse than the logged policy"),
        (choices(600, 1, click_rates=(0.4, 0.4, 0.4)), "unclear", "does not tell it apart"),
        (choices(600, 1, click_rates=(0.01, 0.02, 0.01)), "too_thin", "too thin to tell"),
        (choices(600, 1, click_rates=(0, 0, 0)), "too_thin", "it has 0.0 effective clicks"),
        (choices(600, 1, chances=(1, 0, 0)), "untried", "Every propensity is 1"),
        (choices(600, 1, chances=(0.5, 0, 0.5)), "untried", "never or hardly tried"),
        ([each | {"p": each["p"] / 3} for each in choices(600, 1)], "wrong_propensities", "do not fit"),
        ([each for each in choices(9, 1) if each["ad"] == "b"][:1], "too_thin", "too thin"),
    ],
)
def test_conclusion_says_what_the_log_can_tell(site, events, conclusion, words):
    result, _ = evaluate(site, events, "--exploration", 0)
    assert result["conclusion"] == conclusion
    assert words in result["message"]
    assert (result["doubly_robust"]["interval"] is None) == (conclusion == "untried")
    assert result["message"] in call(site, "evaluate", "log.jsonl").stdout


def test_weights_and_upstream_sampling_give_the_rates_of_the_real_traffic(site, tmp_path):
    events, store = choices(300, seed=1), {"url": str(site / "snapshots")}
    whole = evaluate(site, [*events, *(each for each in events if not each["click"])])[0]
    configure(tmp_path, store=store, sampling={"upstream_negatives": 0.5})
    sampled = evaluate(tmp_path, events)[0]
    configure(tmp_path, {"weight": "w", "label": "won"}, store=store)
    weighted = evaluate(tmp_path, [without(e, "click") | {"won": e["click"], "w": 2 - e["click"]} for e in events])[0]
    for key in ("logged", "self_normalised", "doubly_robust"):
        assert sampled[key]["rate"] == pytest.approx(whole[key]["rate"], rel=1e-5)
        assert weighted[key] == sampled[key]
        assert np.ptp(sampled[key]["interval"]) >= np.ptp(whole[key]["interval"])


def test_serve_exploration_is_the_default_and_the_option_overrides_it(site, tmp_path):
    configure(tmp_path, store={"url": str(site / "snapshots")}, serve={"exploration": 10})
    events = choices(20, seed=1)
    assert max(evaluate(tmp_path, events)[1][0]["model_propensities"]) < 0.99
    result, terms = evaluate(tmp_path, events, "--exploration", 0)
    assert terms[0]["model_propensities"] == [0, 1, 0]
    assert result["top_score"].items() <= result.items()


def test_learning_model_scores_each_event_as_train_does_and_saves_nothing(tmp_path):
    configure(tmp_path)
    result, terms = evaluate(tmp_path, choices(400))
    assert result["model"] == {"name": None, "version": None, "learns": True}
    assert "has no snapshot" in result["notes"][0]
    assert not (tmp_path / "snapshots").exists()
    call(tmp_path, "train", "log.jsonl", "--predictions", "scores.csv")
    scores = [float(row["ctr"]) for row in csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())]
    assert [each["ctr"][each["choice"]] for each in terms] == pytest.approx(scores, rel=1e-4)


def test_learning_can_go_on_from_a_checkpoint(site):
    files = sorted((site / "snapshots").rglob("*"))
    events = choices(200, seed=1)
    stored, (result, learning) = evaluate(site, events)[1], evaluate(site, events, "--learn", "--version", 1)
    assert result["model"] == {"name": None, "version": 1, "learns": True}
    assert np.argmax(learning[0]["ctr"]) == np.argmax(stored[0]["ctr"]) == 1
    assert learning[-1]["ctr"] != pytest.approx(stored[-1]["ctr"], rel=1e-3)
    assert sorted((site / "snapshots").rglob("*")) == files


def test_events_from_times_that_the_model_has_learned_are_passed_over(site):
    later, earlier = choices(100, seed=1), [each | {"copy": True} for each in choices(1500)[700:]]
    result, terms = evaluate(site, earlier + later)
    assert (result["already_learned"], result["events"], terms[0]["line"]) == (800, 100, 801)
    result, _ = evaluate(site, earlier + later, "--include-learned")
    assert (result["already_learned"], result["events"]) == (0, 900)
    assert "flatter" in result["notes"][0]


def test_log_that_the_model_has_learned_is_judged_by_a_new_model(site):
    result = call_json(site, "evaluate", "learned.jsonl")
    assert result["notes"][0].startswith("Snapshot 1 has already learned 1,500 of the 1,500 events")
    assert result | {"notes": []} == call_json(site, "evaluate", "learned.jsonl", "--learn")
    for options in (["--version", 1], ["--version", 1, "--learn"]):
        assert "has already learned" in call(site, "evaluate", "learned.jsonl", *options, status=1).stderr


def test_with_no_times_a_file_is_known_by_its_rows(tmp_path):
    configure(tmp_path, {"time": None})
    events = choices(300)
    train(tmp_path, events[:200], "--name", "wide")
    result, terms = evaluate(tmp_path, events, "--name", "wide")
    assert (result["already_learned"], result["events"], terms[0]["line"]) == (200, 100, 201)
    assert "With no times to go by" in result["notes"][0]
    assert evaluate(tmp_path, events[:50], "--name", "wide")[0]["model"]["learns"]


def test_snapshot_after_a_checkpoint_has_learned_up_to_its_own_time(site):
    store = Store(str(site / "snapshots"))
    changes = {"version": 2, "kind": "delta", "traffic": Traffic(event_time=START + 9000)}
    learned = LearnedEvents.of(store, msgspec.structs.replace(store.catalog().manifest(1), **changes), ["site"])
    times = START + np.array([-1, 700, 5000, 9000, 9001, np.nan])
    assert learned.match(Batch.of_outcomes(times, np.zeros(6), np.ones(6))).tolist() == [0, 1, 1, 1, 0, 0]


def test_store_alone_is_enough(site, tmp_path):
    shutil.copytree(site / "snapshots", tmp_path / "snapshots")
    events = choices(50, seed=1)
    assert evaluate(tmp_path, events) == evaluate(site, events)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--within", "site"], 2, "Give that too"),
        (["--exploration", "nan"], 2, "not between 0 and 10"),
        (["--candidate-fields", "ad", "--within", "ad"], 2, "no event has two candidates"),
        (["--candidate-fields", "add"], 2, '"add"'),
        (["--candidate-fields", "video,ad"], 2, "video is no ID of an ad. Name the ID first, or write video+ad"),
        (["--version", 7], 1, "no snapshot 7"),
        (["--terms", "log.jsonl"], 2, "is an input too"),
    ],
)
def test_wrong_options_are_refused(site, options, status, words):
    write(site / "log.jsonl", choices(20, seed=1))
    assert words in call(site, "evaluate", "log.jsonl", *options, status=status).stderr.splitlines()[-1]
