"""`onnstream.Learner` is `train` for frames."""

import signal
import subprocess
import sys
import textwrap
from unittest.mock import Mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import rich.console
import torch

import onnstream
from onnstream.model.errors import ConfigError, Failure, FrameError
from onnstream.service import progress
from onnstream.service.library import frames
from onnstream.stream.simulator import Simulator
from tests.service.training.test_once import ctrl_c_after
from tests.support.commands import call_json
from tests.support.fatigue import tiring_events
from tests.support.logs import LOGS
from tests.support.processes import write_config

SIMULATED = Simulator.features.model_dump(exclude_defaults=True)
TIMED = {"label": "click", "categorical": ["user", "ad", "site"], "time": "time"}
SMALL = {"table": {"memory_mb": 16}}
CONVERSIONS = {"column": "sold_at", "window_seconds": 600, "table_mb": 8}


def simulated(count, seed=1):
    return pa.table(Simulator(seed=seed).draw_table(count)[0]).to_pandas()


def timed(count=4000):
    """With a conversion for half of the clicks."""
    frame = pd.DataFrame(tiring_events(count, 7200)[0])
    return frame.assign(sold_at=(frame.time + 30).where((frame.click == 1) & (frame.index % 2 == 0)))


def new_learner(features=SIMULATED, **sections):
    return onnstream.Learner(features=features, **SMALL | sections)


def trained(folder, table, /, **sections):
    """The scores and the metrics of `train`."""
    write_config(folder, **SMALL | sections)
    pyarrow.csv.write_csv(table, folder / "log.csv")
    metrics = call_json(folder, "train", "log.csv", "--predictions", "scores.csv")
    return pd.read_csv(folder / "scores.csv"), metrics


def with_outage():
    frame = simulated(24_000)
    return frame.assign(click=frame.click.where(frame.index < 16_000, 0))


def of_every_kind():
    frame, random = simulated(3000), np.random.default_rng(0)
    tags = [[f"t{tag}" for tag in random.integers(9, size=size)] for size in random.integers(4, size=len(frame))]
    return frame.assign(
        click=frame.click * (frame.index % 5 == 0),  # rare
        site=frame.site.where(frame.index % 7 > 0),
        share=random.random(len(frame)),
        weight=1 + frame.index % 3,
        tags=list(map("|".join, tags)),
    )


def totals():
    return simulated(20_000).groupby(["site", "device"], as_index=False).click.agg(clicks="sum", shown="size")


CASES = {
    "every kind of field": (
        of_every_kind,
        {"features": SIMULATED | {"scaled": ["share"], "multi_valued": ["tags"], "weight": "weight"}},
    ),
    "history": (timed, {"features": TIMED | {"history": ["ad", ["user", "ad"]]}, "monitor": {"fields": ["site"]}}),
    "conversions": (timed, {"features": TIMED, "conversions": CONVERSIONS}),
    "totals": (totals, {"features": {"label": "clicks", "impressions": "shown", "categorical": ["site", "device"]}}),
    "sampling": (lambda: simulated(3000), {"features": SIMULATED, "sampling": {"keep_negatives": 0.5}}),
    "an outage of clicks": (with_outage, {"features": SIMULATED}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_frame_gets_the_scores_and_the_metrics_of_train(tmp_path, monkeypatch, case):
    monkeypatch.setattr(frames, "BLOCK_ROWS", 1000)
    make, sections = CASES[case]
    frame, learner = make(), new_learner(**sections)
    scores, metrics = trained(tmp_path, pa.table(frame), **sections)
    output = "cvr" if "cvr" in scores else "ctr"
    np.testing.assert_allclose(learner.learn(frame, output), scores[output], rtol=0, atol=1e-5)
    assert learner.metrics | {"events_per_second": 0} == metrics | {"events_per_second": 0}
    assert (metrics["skipped"] > 0) == (case == "an outage of clicks")
    assert [warning.message for warning in learner.warnings] == [each["message"] for each in metrics["warnings"]]


@pytest.mark.parametrize("name", LOGS)
@pytest.mark.slow
def test_the_start_of_each_public_log_gets_the_scores_of_train(tmp_path, name):
    table, features = LOGS[name].table()[:3000], LOGS[name].features.model_dump(exclude_defaults=True)
    expected = trained(tmp_path, table, features=features, table={"memory_mb": 64})[0].ctr
    for frame in (table.to_pandas(), pl.from_arrow(table), table):
        scores = new_learner(features, table={"memory_mb": 64}).learn(frame)
        np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-5)


def test_further_calls_go_on_and_neither_a_refused_frame_nor_a_prediction_leaves_a_trace(monkeypatch):
    monkeypatch.setattr(frames, "BLOCK_ROWS", 100)
    frame, sections = timed(), {"features": TIMED | {"history": ["ad"]}, "conversions": CONVERSIONS}
    plain, disturbed = new_learner(**sections), new_learner(**sections)
    for part in (frame[:2000], frame[2000:2010], frame[:0], frame[2010:]):
        with pytest.raises(FrameError, match="row 3999: click"):
            disturbed.learn(frame.assign(click=[*frame.click[:-1], None]))
        disturbed.predict(frame[:50], "cvr_spread")
        np.testing.assert_array_equal(disturbed.learn(part), plain.learn(part))
    assert disturbed.metrics | {"events_per_second": 0} == plain.metrics | {"events_per_second": 0}
    assert plain.metrics["events"] == 4000
    assert str(plain).startswith("4,000 events")


def test_a_column_of_flags_is_refused_as_the_time_of_conversions():
    with pytest.raises(FrameError, match="holds flags"):
        new_learner(TIMED, conversions=CONVERSIONS).learn(timed(500).eval("sold_at = click"))


def test_rows_from_times_that_were_learned_are_warned_of(caplog):
    learner, frame = new_learner(TIMED), timed(1000)
    learner.learn(frame[:500]), learner.learn(frame[500:])
    assert "count twice" not in caplog.text
    learner.learn(frame)
    assert "998 rows are from times that were learned before" in caplog.text


def test_ctrl_c_ends_a_call_between_two_steps_and_the_learner_goes_on(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    frame, learner = simulated(3000), new_learner()
    with ctrl_c_after(1000), pytest.raises(KeyboardInterrupt):
        learner.learn(frame)
    done = learner.metrics["events"]
    assert 1000 <= done < 3000
    np.testing.assert_array_equal(learner.learn(frame[done:]), new_learner().learn(frame)[done:])


def test_a_notebook_gets_one_bar_that_is_updated_and_then_cleared(monkeypatch):
    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    monkeypatch.setattr(progress, "_BAR_SECONDS", 0)
    monkeypatch.setitem(sys.modules, "IPython.display", notebook := Mock())
    new_learner().learn(simulated(1000))
    *_, late, last = (call.args[0] for call in notebook.display.return_value.update.call_args_list)
    assert notebook.display.call_count == 1
    assert '<progress value="0.9' in late["text/html"] and last == {"text/plain": ""}


def test_a_model_of_conversions_alone_gives_cvr():
    frame = timed(8000).query("click == 1")
    learner = new_learner(TIMED | {"label": None}, conversions=CONVERSIONS)
    assert np.isnan(learner.learn(frame[:100])).all()
    assert 0.3 < learner.learn(frame[100:], "cvr")[-200:].mean() < 0.7
    with pytest.raises(ConfigError, match="where conversions are configured"):
        new_learner().learn(frame, "cvr")


def test_the_report_is_that_of_train(tmp_path):
    learner = new_learner()
    with pytest.raises(Failure, match="nothing to report"):
        learner.report(tmp_path / "page.html")
    learner.learn(simulated(500))
    learner.report(tmp_path / "page.html", "<March>")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;March&gt;" in page and "500 events" in page and f"{learner.metrics['logloss']:.5f}" in page


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({}, "name the columns"),
        ({"features": {"categorical": ["ad"]}}, r"^Learner: \[features\] label is required"),
        ({"features": SIMULATED, "modle": {}}, r"^Learner: .*modle.*model"),
        ({"features": SIMULATED, "model": {"embedding_dim": "many"}}, r"^Learner: \[model\] embedding_dim"),
        ({"features": {"label": "click", "categorical": ("site, ad",)}}, "several names in one text"),
        ({"features": {"label": "click", "categorical": ["ad"], "history": ["ad"]}}, "needs each row's time"),
        ({"features": SIMULATED, "learn": {"devices": 2}}, "devices must be 1"),
    ],
)
def test_a_bad_configuration_is_refused_in_one_line(sections, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        onnstream.Learner(**sections)
    assert "\n" not in str(refusal.value)


def test_only_a_file_that_is_named_is_read_and_keywords_lie_over_it(tmp_path, monkeypatch):
    frame, features = simulated(300), {"label": "click", "categorical": ["ad", "site"]}
    plain, seeded = (new_learner(features, model={"seed": seed}).learn(frame) for seed in (0, 5))
    assert not np.array_equal(plain, seeded)
    path = write_config(tmp_path, features=features | {"label": "other"}, model={"seed": 5}, **SMALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNSTREAM_MODEL__SEED", "9")
    names = frame[["ad", "site"]].columns
    np.testing.assert_array_equal(new_learner(features | {"categorical": names}).learn(frame), plain)
    np.testing.assert_array_equal(onnstream.Learner(path, features={"label": "click"}).learn(frame), seeded)


@pytest.mark.parametrize("model", [{}, {"preset": "online"}, {"architecture": "deepfm"}], ids=str)
@pytest.mark.slow
def test_the_state_that_a_program_has_put_torch_in_changes_no_score(model):
    frame = simulated(600)
    expected = new_learner(model=model).learn(frame)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            learner = new_learner(model=model)
            np.testing.assert_array_equal(learner.learn(frame), expected)
            assert np.isfinite(learner.predict(frame)).all()
            assert torch.get_default_dtype() == torch.float64 and torch.is_inference_mode_enabled()
    finally:
        torch.set_default_dtype(torch.float32)


SCRIPT = """
    import sys, threading
    import onnstream
    assert not {"numpy", "torch", "numba", "pyarrow"} & set(sys.modules) and threading.active_count() == 1

    import gc, logging, multiprocessing, os, random, signal, warnings
    import matplotlib.figure, numba, numpy, pandas, polars, pyarrow.parquet, rich.console, torch
    import model

    def settings():
        return (
            torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(), numba.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision(),
            torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate(), numpy.geterr(),
            {name: repr(value) for name, value in vars(numba.config).items() if name.isupper()},
            pyarrow.cpu_count(), sys.float_info.min / 2 > 0, multiprocessing.get_start_method(allow_none=True),
            list(logging.root.handlers), logging.getLogger("onnstream").level, list(warnings.filters),
            list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))), gc.get_threshold(), gc.get_freeze_count(),
            dict(os.environ), list(sys.path), matplotlib.rcParams.copy(), threading.enumerate(),
        )

    table = pyarrow.parquet.read_table("log.parquet")
    frames = {"pandas": table.to_pandas(), "polars": polars.from_arrow(table), "arrow": table}
    numba.set_num_threads(1), torch.set_num_threads(3)
    before = settings()
    for name, frame in frames.items():
        learner = onnstream.Learner(features=model.FEATURES, table={"memory_mb": 16}, learn={"threads": 2})
        numpy.save(name, learner.learn(frame))
    learner.predict(frame), learner.save("snapshots"), learner.report("report.html")
    onnstream.Learner.load("snapshots", table={"memory_mb": 16})
    changed = [(repr(old)[:999], repr(new)[:999]) for old, new in zip(before, settings()) if old != new]
    assert not changed, changed
"""


@pytest.mark.slow
def test_a_script_beside_modules_of_its_own_gets_the_scores_of_train_and_keeps_its_settings(tmp_path):
    table = pa.table(simulated(3000))
    expected = trained(tmp_path, table, features=SIMULATED)[0].ctr
    pyarrow.parquet.write_table(table, tmp_path / "log.parquet")
    for name in ("stream.py", "service.py"):
        (tmp_path / name).write_text(f"raise SystemExit('the {name} of the user was imported')")
    (tmp_path / "model.py").write_text(f"FEATURES = {SIMULATED}")
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert not (done.returncode or done.stdout or done.stderr), done.stderr
    for name in ("pandas", "polars", "arrow"):
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), expected, rtol=0, atol=1e-5)
