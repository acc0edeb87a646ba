import gc
import re
import shlex
import tomllib
import weakref
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from onnstream.model.errors import ConfigError
from onnstream.model.learner import ModelLearner
from onnstream.model.settings import ModelSettings
from onnstream.service.config import Config
from onnstream.service.training.curve import Curve
from onnstream.service.training.plots import learning_curves
from onnstream.service.training.variants import ARCHITECTURES, parse_variants
from tests.support.commands import call, call_json, simulated_site
from tests.support.processes import write_config

PAGE = Path(__file__).parents[3] / "docs" / "compare.md"


def curve_of(labels, ctr, step=777):
    curve = Curve()
    for start in range(0, len(labels), step):
        part = slice(start, start + step)
        curve.record(labels[part], np.ones(len(labels[part])), ctr[part])
    return curve


def test_interval_is_a_paired_t_interval_over_stretches():
    random = np.random.default_rng(0)
    labels, ctr = random.integers(0, 2, 128 * 32), random.uniform(0.2, 0.8, (2, 128 * 32))
    losses = -np.log(np.where(labels, ctr, 1 - ctr)).reshape(2, 128, 32).mean(axis=2)
    interval = curve_of(labels, ctr[0]).excess_over(curve_of(labels, ctr[1], step=5))
    assert interval == pytest.approx(tuple(stats.ttest_rel(*losses).confidence_interval()), abs=1e-5)


def test_noise_seldom_passes_for_a_win():
    random, wins = np.random.default_rng(0), 0
    for _ in range(200):
        labels = random.random(3000) < 0.3
        low, high = curve_of(labels, random.uniform(0.2, 0.4, 3000)).excess_over(
            curve_of(labels, random.uniform(0.2, 0.4, 3000))
        )
        wins += low > 0 or high < 0
    assert 3 <= wins <= 18


def test_scores_that_some_events_lack_are_not_paired():
    labels, ctr = np.ones(100), np.full(100, 0.5)
    assert curve_of(labels, np.append(ctr[1:], np.nan)).excess_over(curve_of(labels, ctr)) is None


def test_specs_multiply_out_over_the_configured_model():
    base = ModelSettings(preset="small", seed=7)
    config = Config(model=base)
    variants = parse_variants(config, ["pnn,onn dropout=0.3 hidden=8,4", "paper operations=inner,outer"], "0.01,0.1")
    pnn, _, onn, _, _, paper = (variant.config.model for variant in variants)
    assert variants[1].name == "pnn dropout=0.3 hidden=8,4 at 0.1"
    assert (pnn.architecture, pnn.dropout, pnn.hidden, pnn.embedding_dim) == ("pnn", 0.3, (8, 4), 4)
    assert (onn.architecture, onn.learning_rate) == ("onn", 0.01)
    assert onn.linear_rate / base.linear_rate == pytest.approx(0.01 / base.learning_rate)
    assert (paper.embedding_dim, paper.norm, paper.seed, paper.operations) == (10, "batch", 7, ("inner", "outer"))
    assert tuple(variant.name for variant in parse_variants(config, [], None)) == ARCHITECTURES


@pytest.mark.parametrize(
    ("spec", "message"), [("deep_fm", '"deepfm"'), ("onn droput=0.1", '"dropout"'), ("dropout=2", "less than 1")]
)
def test_wrong_spec_is_explained(spec, message):
    with pytest.raises(ConfigError, match=message):
        parse_variants(Config(), [spec], None)


def test_models_are_ranked_beside_the_logged_score_on_the_same_rows(tmp_path):
    simulated_site(tmp_path, 4000, {"logged_ctr": "p"})
    result = call_json(tmp_path, "compare", "clicks.csv", "--model", "linear,onn", "--holdout", 0.25)
    models = {model["name"]: model for model in result["models"]}
    assert (result["best"], models["logged_ctr"]["logloss_over_best"]) == ("logged_ctr", None)
    assert models["onn"]["logloss"] == call_json(tmp_path, "train", "clicks.csv", "--holdout", 0.25)["logloss"]
    for name in ("linear", "onn"):
        low, high = models[name]["logloss_over_best"]
        assert 0 < low < models[name]["logloss"] - models["logged_ctr"]["logloss"] < high
        assert (models[name]["measured_events"], models[name]["curve"]["events"][-1]) == (1000, 4000)
    assert models["linear"]["size_bytes"] < models["onn"]["size_bytes"]
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("options", re.findall(r"^\|.*?`(--model.+?)`", PAGE.read_text(), re.M))
def test_models_on_the_manual_page_are_valid(options):
    specs = [spec for option, spec in pairwise(shlex.split(options)) if option == "--model"]
    assert len(parse_variants(Config(), specs, None)) > 1


def test_table_calls_a_model_and_its_copy_a_tie(tmp_path):
    simulated_site(tmp_path, 1000)
    table = call(tmp_path, "compare", "clicks.csv", "--model", "fm", "--model", "fm seed=0", "--last", 0.5).stdout
    assert [line.split("|")[-2].strip() for line in table.splitlines()[2:]] == ["best", "+0.00000 to +0.00000, a tie"]


def test_a_bad_start_does_not_flatten_the_picture():
    labels, is_early = np.arange(40_000) % 4 == 0, np.arange(40_000) < 2000
    scores = {"best": np.full(40_000, 0.25), "late": np.where(is_early, 0.99, 0.3), "unscored": np.full(40_000, np.nan)}
    curves = {name: Curve() for name in scores}
    for name, ctr in scores.items():
        curves[name].record(labels, np.ones(40_000), ctr)
    absolute, relative = learning_curves(curves, None).axes
    assert 0.57 < absolute.get_ylim()[1] < 0.6
    assert 0.006 < relative.get_ylim()[1] < 0.02


@pytest.mark.parametrize("case", ["the manual's", "many", "long", "wide letters", "one"])
def test_no_title_legend_or_panel_of_the_picture_is_printed_over_another_or_cut_off(case):
    example = shlex.split(re.search(r"onnstream compare \S+ (--vary .*)", PAGE.read_text())[1])
    names = {
        "the manual's": [variant.name for variant in parse_variants(Config(), [], None, example[1::2])],
        "many": [f"table.admit_after={n} model.hidden=[64,32]" for n in range(60)],
        "long": [f"{n} features.history=" + '["campaign_id","user_id"],' * 12 for n in range(4)],
        "wide letters": ["W" * 110, "M" * 20, "$x$"],
        "one": ["onn"],
    }[case]
    random, curves = np.random.default_rng(0), {name: Curve() for name in names}
    for curve in curves.values():
        curve.record(np.arange(2000) % 4 == 0, np.ones(2000), random.uniform(0.2, 0.3, 2000))
    figure = learning_curves(curves, 1500)
    figure.draw_without_rendering()
    (legend,) = figure.legends
    boxes = [legend.get_window_extent(), *(axes.get_tightbbox() for axes in figure.axes)]
    titles = [axes.title.get_window_extent() for axes in figure.axes]
    assert len(legend.texts) == len(names) + 2
    assert not any(a.overlaps(b) for a, b in [*combinations(boxes, 2), titles])
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes + titles)
    assert all(min(axes.bbox.size) >= 3 * figure.dpi for axes in figure.axes)


def test_a_finished_model_is_freed_without_waiting_for_a_collection(tmp_path, monkeypatch):
    learners, alive, start = [], [], ModelLearner.__init__

    def counting(self, *arguments):
        alive.append(sum(learner() is not None for learner in learners))
        learners.append(weakref.ref(self))
        start(self, *arguments)

    monkeypatch.setattr(ModelLearner, "__init__", counting)
    path = simulated_site(tmp_path, 300)
    call(tmp_path, "train", path)  # compiling a kernel leaves cycles of its own
    learners.clear()
    gc.disable()
    try:
        call(tmp_path, "compare", path, "--model", "seed=1", "--model", "seed=2", "--model", "seed=3")
    finally:
        gc.enable()
    assert alive[1:] == [0, 0, 0]


@pytest.mark.slow
def test_vary_tries_every_combination_and_ends_with_lines_that_give_the_best(tmp_path):
    simulated_site(tmp_path, events=6000)
    varied = (
        "--vary",
        "table.admit_after=1,200",
        "--vary",
        "hidden=[8,4],16",
        "--vary",
        'features.categorical=["site","ad"]',
    )
    result = call_json(tmp_path, "compare", "clicks.csv", *varied)
    assert len({each["logloss"] for each in result["models"]}) == 4
    assert "admit_after=1 " in result["best"]
    assert call(tmp_path, "compare", "clicks.csv", *varied).stdout.endswith(result["lines_to_paste"] + "\n")

    pasted, sections = tomllib.loads(result["lines_to_paste"]), tomllib.loads((tmp_path / "onnstream.toml").read_text())
    write_config(tmp_path, **{name: sections.get(name, {}) | pasted.get(name, {}) for name in sections | pasted})
    assert call_json(tmp_path, "train", "clicks.csv")["logloss"] == pytest.approx(result["models"][0]["logloss"])


@pytest.mark.parametrize(
    ("varied", "words"),
    [
        ("table.admit_afer=1,2", 'Did you mean "table.admit_after"'),
        ("table.admit_after=0,1", "admit_after"),
        ("table.admit_after", "give the values"),
        ("serve.port=1,2", "no say in what a model learns"),
        ("fields=1", "is not one key"),
        ("model.seed=" + ",".join(map(str, range(201))), "Vary fewer"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_vary_is_refused_with_the_cause(tmp_path, varied, words):
    simulated_site(tmp_path, events=10)
    assert words in call(tmp_path, "compare", "clicks.csv", "--vary", varied, status=2).stderr
