import json
import re
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import pytest

from onnstream.model.export import graph
from onnstream.model.settings import ModelSettings
from onnstream.service.exporting import files
from onnstream.service.exporting.exports import Exports
from onnstream.stream.store.loading import load_scorer
from onnstream.stream.store.store import Store
from onnstream.stream.store.writer import Draft, Writer
from tests.support.commands import call
from tests.support.exports import Bidder, auctions_of, new_learner, raw_events, scores_of, store_of_every_kind, text_of
from tests.support.processes import add_users_modules, running, wait_for, write_config, write_events
from tests.support.servers import PROBE, Author, named_author
from tests.support.shipping import ROOT

PAGE = (ROOT / "docs" / "export.md").read_text()
FLAT_PROBE = {"features": PROBE | {"user.device": 7}, "candidates": [{}]}


def names_in(folder):
    return sorted(re.sub("[0-9a-f]{16}", "*", path.name) for path in folder.glob("*model*"))


def test_the_manuals_command_and_bidder_give_the_scores_of_predict(tmp_path):
    events = [{"site": "news", "ad": f"a{n % 3}", "campaign": "c1", "click": int(n % 3 == 1)} for n in range(900)]
    write_events(tmp_path / "clicks.jsonl", events)
    write_events(tmp_path / "ads.jsonl", events[1:3])
    write_config(tmp_path, features={"label": "click", "categorical": ["site", "ad", "campaign"]})
    call(tmp_path, "train", "clicks.jsonl", "--save")
    call(tmp_path, *re.search("^onnstream (export .*)", PAGE, re.M)[1].split())
    [program] = re.findall("```python\n(.+?)```", PAGE, re.S)
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    wanted = [float(line) for line in call(tmp_path, "predict", "ads.jsonl").stdout.split()[1:]]
    assert wanted[0] > 2 * wanted[1]
    assert json.loads(printed) == pytest.approx(wanted, rel=1e-5)

    bidder = Bidder(tmp_path / "model.onnx")
    assert f"is {bidder.key('site', 'news')}." in PAGE
    assert json.loads((tmp_path / "model.vectors.json").read_text()) == bidder.facts["vectors"]
    assert [key for key in (*bidder.facts, *bidder.facts["vectors"]) if f"`{key}`" not in PAGE] == []


@pytest.mark.parametrize(
    "store",
    ["store_format_1", "store_format_2", "history_store_format_3", "conversions_format_2/deltas.tar.xz"],
)
def test_a_store_of_an_earlier_release(tmp_path, store):
    source = ROOT / "tests" / "fixtures" / store
    shutil.copytree(source, tmp_path / "snapshots") if source.is_dir() else shutil.unpack_archive(source, tmp_path)
    scorer, _ = load_scorer(Store(str(tmp_path / "snapshots")))
    call(tmp_path, "export", "model.onnx", "--candidate-fields", scorer.features.fields[0])
    bidder, features = Bidder(tmp_path / "model.onnx"), scorer.features
    assert bidder.facts["spelling"] == features.spelling

    known = scorer.models[scorer.outputs[0]].rows.keys()
    values = [f"{prefix}{n}" for prefix in ("", "a", "s", "u", "c") for n in range(20)]
    rows = [dict.fromkeys(features.categorical, each) for each in values]
    keys = np.array([bidder.key(name, text_of(each)) for name in features.categorical for each in values])
    assert np.isin(keys.view(np.uint64), known).any()
    for auction in auctions_of(rows, features.fields[:1]):
        for name, scores in bidder.score(auction).items():
            assert scores == pytest.approx(scores_of(scorer, auction)[name], rel=2e-5)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ([], ["site_id", "user.device", "ad"]),
        (["--candidate-fields", " ad, site_id,"], ["site_id", "ad"]),
        (["--candidate-fields", "ad", "--candidate-fields", "user.device"], ["user.device", "ad"]),
    ],
)
def test_candidate_fields_as_people_type_them(tmp_path, given, wanted):
    Author(tmp_path / "snapshots").publish()
    call(tmp_path, "export", "model.onnx", *given)
    assert Bidder(tmp_path / "model.onnx").facts["candidate_fields"] == wanted


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("model.onnx --candidate-fields AD", 2, 'names "AD", which the model does not have. Did you mean "ad"?'),
        ("model.onnx --candidate-fields creative --every 1", 2, "Its fields are site_id, user.device, ad, price"),
        ("model.onnx --every 0", 2, "seconds above 0"),
        ("model.onnx --every 1 --version 1", 2, "Give only one of them"),
        ("model.onnx --name wide --every 1", 1, "wide"),
        ("model.onnx --version 9", 1, "9"),
        ("nowhere/model.onnx", 2, "cannot be written"),
        ("onnstream.toml", 2, "would be overwritten"),
    ],
)
def test_a_wrong_call_writes_nothing(tmp_path, arguments, status, message):
    Author(tmp_path / "snapshots").publish()
    write_config(tmp_path)
    assert message in call(tmp_path, "export", *arguments.split(), status=status).stderr
    assert names_in(tmp_path) == []


def test_without_the_extra_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnstream.service.exporting.exports", None)
    assert 'pip install ".[onnx]"' in call(tmp_path, "export", "model.onnx", status=2).stderr


def test_external_data_outlives_one_export_and_a_loaded_model_outlives_all(tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "INLINE_BYTES", 1000)
    store_of_every_kind(tmp_path / "snapshots")
    (tmp_path / "model.onnx.mine.data").touch()
    auction = auctions_of(raw_events(5, seed=1))[0]
    call(tmp_path, "export", "model.onnx", "--version", 1)
    first, [first_data] = Bidder(tmp_path / "model.onnx"), tmp_path.glob("model.onnx." + "?" * 16 + ".data")
    call(tmp_path, "export", "model.onnx")
    assert first_data.exists()
    call(tmp_path, "export", "model.onnx")
    assert not first_data.exists()
    assert [name for name in names_in(tmp_path) if "data" in name] == ["model.onnx.*.data"] * 2 + [
        "model.onnx.mine.data"
    ]
    for version, bidder in ((1, first), (2, Bidder(tmp_path / "model.onnx"))):
        scorer, _ = load_scorer(Store(str(tmp_path / "snapshots")), version)
        assert bidder.score(auction)["ctr"] == pytest.approx(scores_of(scorer, auction)["ctr"], rel=2e-5)


@pytest.mark.parametrize("fault", ["disk", "scores"])
def test_a_failed_export_leaves_the_last_one_and_nothing_else(tmp_path, monkeypatch, fault):
    def fill_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(graph, "INLINE_BYTES", 1000)
    store_of_every_kind(tmp_path / "snapshots")
    call(tmp_path, "export", "model.onnx", "--version", 1)
    before = names_in(tmp_path)
    if fault == "disk":
        monkeypatch.setattr(files.os, "fsync", fill_disk)
    else:
        monkeypatch.setattr(graph.Graph, "chance", lambda own, logit, bound: own.Sigmoid(own.Neg(logit)))
    said = call(tmp_path, "export", "model.onnx", status=1).stderr
    assert ("No space left" if fault == "disk" else "does not give a server's scores for snapshot 2") in said
    assert names_in(tmp_path) == before
    assert Bidder(tmp_path / "model.onnx").facts["version"] == 1


def test_only_further_learning_waits_for_its_turn(tmp_path):
    author = Author(tmp_path / "snapshots")
    older, written, newer = (author.publish() for _ in range(3))
    exports = Exports(files.ExportFiles(tmp_path / "model.onnx"), [], None)
    exports.write(*load_scorer(author.store, written.version), "main")

    def is_due(manifest, model="main", every=3600, **changes):
        return exports.is_due(msgspec.structs.replace(manifest, **changes), model, every)

    assert not is_due(written, every=0) and not is_due(newer)
    assert is_due(newer, every=0) and is_due(older) and is_due(newer, "wide")
    assert (
        is_due(newer, events=older.events) and is_due(newer, unfit={"cvr": "why"}) and is_due(newer, forgotten=("a",))
    )


def wait_until_exported(folder, process, author, version, model="main"):
    def loaded():
        assert process.poll() is None, process.log.read_text()
        bidder = (folder / "model.onnx").exists() and Bidder((folder / "model.onnx").read_bytes())
        return bidder and (bidder.facts["model"], bidder.facts["version"]) == (model, version) and bidder

    bidder = wait_for(loaded)
    assert bidder.score(FLAT_PROBE)["ctr"] == pytest.approx([author.expected[version]], rel=2e-5)
    return bidder


@pytest.mark.slow
def test_every_follows_pins_holds_promotions_and_outages(tmp_path):
    url = str(tmp_path / "snapshots")
    add_users_modules(tmp_path)
    with running(tmp_path, "export", "model.onnx", "--candidate-fields", "ad", "--every", 0.2) as process:
        wait_for(lambda: "has no snapshot yet" in process.log.read_text())
        main = Author(url)
        for kind in ("full", "delta", "full"):
            wait_until_exported(tmp_path, process, main, main.publish(kind).version)
        call(tmp_path, "snapshots", "pin", 2)
        wait_until_exported(tmp_path, process, main, 2)
        main.publish(held_by="gate")
        call(tmp_path, "snapshots", "unpin")
        wait_until_exported(tmp_path, process, main, 3)

        (tmp_path / "snapshots").rename(tmp_path / "away")
        wait_for(lambda: "is gone or empty" in process.log.read_text())
        wait_until_exported(tmp_path, process, main, 3)
        (tmp_path / "away").rename(tmp_path / "snapshots")

        deep = named_author(url, "deep")
        learner = new_learner(deep.learner.features, conversions=False, model=ModelSettings(architecture="dnn"))
        Writer(deep.store, keep_days=1).write(Draft("full", learner.export("full"), None, 0))
        wide = named_author(url, "wide")
        wide.add_field("campaign")
        wide.publish()
        call(tmp_path, "promote", "wide", "--force")
        assert wait_until_exported(tmp_path, process, wide, 1, "wide").facts["candidate_fields"] == ["ad", "campaign"]
        call(tmp_path, "promote", "deep", "--force")
        wait_for(lambda: 'architecture = "dnn" cannot be exported' in process.log.read_text())
        call(tmp_path, "promote", "main", "--force")
        wait_until_exported(tmp_path, process, main, 3)
    assert process.returncode == 0
    assert "snapshot 4" not in process.log.read_text() and "Traceback" not in process.log.read_text()


@pytest.mark.slow
def test_every_with_a_name_follows_that_model(tmp_path):
    Author(url := str(tmp_path / "snapshots")).publish()
    wide = named_author(url, "wide")
    with running(tmp_path, "export", "model.onnx", "--name", "wide", "--every", 0.2) as process:
        for _ in range(2):
            wait_until_exported(tmp_path, process, wide, wide.publish().version, "wide")


def test_the_runtime_is_told_not_to_report_to_its_maker_before_it_is_loaded(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    program = """if True:
        import os, sys
        def stop(event, arguments):
            if event == "import" and arguments[0] == "onnxruntime":
                sys.exit(print(os.environ.get("ORT_DISABLE_TELEMETRY")))
        sys.addaudithook(stop)
        import onnstream.service.exporting.exports
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"
