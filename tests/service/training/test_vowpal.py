"""`compare --vw-predictions`, with what the real Vowpal Wabbit writes."""

import gzip

import numpy as np
import pytest
import vowpalwabbit

from tests.support.commands import call, call_json
from tests.support.processes import write_config

FEATURES = {"label": "label", "weight": "weight", "categorical": ["ad.id"]}
LOGISTIC = "--loss_function logistic --link logistic"
COMPARE = ("compare", "--model", "linear", "--vw-predictions", "vw.txt")


def clicks(tags=True):
    draws = np.random.default_rng(0).random(600)
    return [
        ("1 1" if draw < 0.05 * (n % 7) else "-1 4") + f" 'r{n}" * tags + f" |ad id={n % 7}"
        for n, draw in enumerate(draws)
    ]


def run_vowpal(folder, lines, arguments=LOGISTIC, **sections):
    """Gives its lines of predictions."""
    write_config(folder, features=FEATURES, table={"memory_mb": 16}, **sections)
    (folder / "log.vw").write_text("\n".join(lines))
    files = ["-d", str(folder / "log.vw"), "-p", str(folder / "vw.txt")]
    vowpalwabbit.Workspace(arg_list=["--quiet", *arguments.split(), *files]).finish()
    return (folder / "vw.txt").read_text().splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [LOGISTIC, "--loss_function logistic"])
def test_each_row_gets_its_own_score_past_lines_that_only_one_side_reads(tmp_path, arguments):
    lines = clicks()
    odd = ["", "# a note", "  ", "'unlabelled|ad id=1", f"save_{tmp_path}/model|", "1 bare", "1 0 'idle|ad id=2", ""]
    for number, line in enumerate(odd):
        lines.insert(50 * number + 20, line)
    written = run_vowpal(tmp_path, lines, arguments)
    by_tag = {tag: float(score) for score, _, tag in (line.partition(" ") for line in written)}
    scores = np.array([by_tag[f"r{n}"] for n in range(600)])
    ctr = scores if "--link" in arguments else 1 / (1 + np.exp(-scores))
    clicked = np.array([line.startswith("1") for line in clicks()])
    losses, weights = -np.log(np.where(clicked, ctr, 1 - ctr)), np.where(clicked, 1, 4)

    (tmp_path / "a.vw").write_text("\r\n".join(lines[:100]))
    (tmp_path / "b.vw.gz").write_bytes(gzip.compress("\n".join(lines[100:]).encode()))
    (tmp_path / "vw.txt").write_bytes(gzip.compress("\n".join(written).encode()))
    result = call_json(tmp_path, *COMPARE, "a.vw", "b.vw.gz", "--last", 0.5)
    theirs = next(model for model in result["models"] if model["name"] == "vw.txt")
    assert (result["events"], result["rejected"]) == (600, 4)
    assert theirs["logloss"] == pytest.approx(np.average(losses[300:], weights=weights[300:]), rel=1e-5)
    assert result["models"][1]["logloss_over_best"]


@pytest.mark.parametrize(
    ("tags", "change", "message"),
    [
        (False, lambda lines: lines[1:], "vw.txt ends before log.vw, line 600"),
        (False, lambda lines: [], "vw.txt ends before log.vw, line 1"),
        (False, lambda lines: lines * 2, "vw.txt goes on at line 601"),
        (False, lambda lines: ["ctr", *lines[1:]], "vw.txt, line 1, does not start with a score"),
        (False, lambda lines: [*lines[:-1], "nan"], "vw.txt, line 600, does not start with a score"),
        (True, lambda lines: [*lines[:9], *lines[10:], lines[9]], "line 10, has another tag than log.vw, line 10"),
    ],
)
def test_predictions_that_are_out_of_step_are_refused(tmp_path, tags, change, message):
    (tmp_path / "vw.txt").write_text("\n".join(change(run_vowpal(tmp_path, clicks(tags)))))
    assert message in call(tmp_path, *COMPARE, "log.vw", status=1).stderr


@pytest.mark.parametrize(
    "arguments", ["", "--loss_function hinge", "--loss_function logistic --link glf1", f"{LOGISTIC} --binary"]
)
def test_scores_of_another_loss_or_link_are_not_taken_for_log_odds(tmp_path, arguments):
    run_vowpal(tmp_path, clicks(), arguments)
    assert "--link logistic" in call(tmp_path, *COMPARE, "log.vw", status=1).stderr


def test_comparison_on_unlike_terms_is_refused(tmp_path):
    run_vowpal(tmp_path, clicks())
    assert "Give --last" in call(tmp_path, *COMPARE, "log.vw", "--holdout", 0.2, status=2).stderr
    (tmp_path / "log.csv").write_text("label,weight,ad.id\n" + "1,1,7\n" * 600)
    assert "log.csv is in another format" in call(tmp_path, *COMPARE, "log.csv", status=2).stderr
    run_vowpal(tmp_path, clicks(), sampling={"upstream_negatives": 0.25})
    assert "upstream_negatives" in call(tmp_path, *COMPARE, "log.vw", status=2).stderr
