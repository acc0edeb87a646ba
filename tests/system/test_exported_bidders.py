"""The bidders in Java and Go that the manual offers, and one in Python, against a real server."""

import gzip
import io
import json
import os
import random
import shutil
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np
import onnx
import psutil
import pyarrow.csv
import pyarrow.parquet
import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.export.exporter import export_model
from onnstream.model.scorer import ModelScorer
from onnstream.stream.store.store import Store
from onnstream.stream.store.writer import Draft, Writer
from tests.support.commands import call
from tests.support.exports import (
    EVERY_KIND,
    OF_CANDIDATES,
    SPACES,
    Bidder,
    auctions_of,
    new_learner,
    raw_events,
    store_of_every_kind,
    teach,
)
from tests.support.logs import GUARD_LOGS
from tests.support.ports import LANGUAGES, changed_command, port_of
from tests.support.processes import running, wait_for, write_config
from tests.support.servers import serving_here

LATER = raw_events(200, seed=1) + raw_events(200, seed=2, reach=3) + [{}] * 5


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    folder = tmp_path_factory.mktemp("every-kind")
    store_of_every_kind(folder / "snapshots")
    return export(folder, OF_CANDIDATES)


@pytest.fixture(scope="module")
def swap_in(tmp_path_factory, every_kind):
    """Gives the same two processes each time, once they have loaded another file."""
    with ports_on(path := ship(every_kind, tmp_path_factory.mktemp("bidders") / "model.onnx")) as ports:

        def swap_in(model):
            created = time.time()  # tells this file from an earlier one of the same snapshot
            ship(model, path, created=created)
            for port in ports:
                port.wait_for(created)
            return ports

        yield swap_in


@contextmanager
def ports_on(path):
    with ExitStack() as stack:
        yield [stack.enter_context(port_of(language, path)) for language in LANGUAGES]


def export(folder, candidate_fields):
    call(folder, "export", "model.onnx", "--candidate-fields", ",".join(candidate_fields))
    return folder / "model.onnx"


def ship(model, path, **metadata):
    """Copies it as the manual says to, with changes to its metadata."""
    for data in model.parent.glob("*.data"):
        if not path.with_name(data.name).exists():
            shutil.copy(data, path.parent)
    graph = onnx.load(model, load_external_data=False)
    for entry in graph.metadata_props:
        entry.value = json.dumps(metadata[entry.key]) if entry.key in metadata else entry.value
    path.with_suffix(".new").write_bytes(graph.SerializeToString())
    return path.with_suffix(".new").replace(path)


def scores_in(answers):
    names = sorted(answers[0].keys() - {"version", "snapshot"})
    assert "error" not in {name for answer in answers for name in answer}, answers
    return {name: np.concatenate([answer[name] for answer in answers]) for name in names}


def served(server, auctions):
    return scores_in([server.predict(**auction, spread=True) for auction in auctions])


def assert_same(found, wanted):
    """By their ratio too, since an error of 1e-4 would be a large one where clicks are rare."""
    assert found.keys() == wanted.keys()
    for name, own in wanted.items():
        np.testing.assert_allclose(found[name], own, rtol=0, atol=1e-4, err_msg=name)
        np.testing.assert_allclose(found[name], own, rtol=1e-4, atol=0, err_msg=name)


def assert_all_agree_with_a_server(model, auctions, swap_in):
    with serving_here(model.with_name("snapshots")) as server:
        wanted = served(server, auctions)
    assert all(own.max() > 1.01 * own.min() for own in wanted.values())
    assert_same(scores_in([*map(Bidder(model).score, auctions)]), wanted)
    for port in swap_in(model):
        assert_same(scores_in(port.answers(auctions)), wanted)
    return wanted


@pytest.mark.parametrize(
    "candidate_fields",
    [OF_CANDIDATES, EVERY_KIND.fields, ("price",), ("tags",)],
    ids=["both sides", "no context", "only a number", "only a list"],
)
def test_every_kind_of_value_gets_the_servers_scores(tmp_path, every_kind, swap_in, candidate_fields):
    shutil.copytree(every_kind.with_name("snapshots"), tmp_path / "snapshots")
    auctions = auctions_of(LATER, candidate_fields) + auctions_of(LATER[:20], candidate_fields, candidates=1)
    # The context has every field here, and a candidate replaces some, with null too.
    auctions += [
        {"features": event, "candidates": [{}, dict.fromkeys(candidate_fields), *auction["candidates"]]}
        for event, auction in zip(LATER[300:340], auctions, strict=False)
    ]
    wanted = assert_all_agree_with_a_server(export(tmp_path, candidate_fields), auctions, swap_in)
    assert wanted.keys() == {"ctr", "spread", "cvr", "cvr_spread"}


def trained_on(log, folder, learned, scored):
    """An export of a model of the log's first rows, and auctions of the next ones."""
    with gzip.open(log.path) as file:
        head = b"".join(islice(file, learned + scored + (not log.columns)))
    names = pyarrow.csv.ReadOptions(column_names=log.columns)
    table = pyarrow.csv.read_csv(io.BytesIO(head), names, pyarrow.csv.ParseOptions(delimiter=log.separator))
    pyarrow.parquet.write_table(table[:-scored], folder / "head.parquet")
    write_config(folder, features=log.features.model_dump(exclude_defaults=True), table={"memory_mb": 256})
    call(folder, "train", "head.parquet", "--save")
    fields = list(log.features.fields)
    return export(folder, fields[::3]), auctions_of(table[-scored:].select(fields).to_pylist(), fields[::3], 20)


@pytest.mark.parametrize("name", GUARD_LOGS)
def test_a_logs_later_rows_get_the_servers_scores(tmp_path, swap_in, name):
    assert_all_agree_with_a_server(*trained_on(GUARD_LOGS[name], tmp_path, 20_000, 1000), swap_in)


def odd_values():
    draw = random.Random(0)
    pieces = [*"0017.,-e\n", *SPACES, *"\x1f\x85\u1680\u2028\u0301\u212b\u0663\U0001f600", "000", "TRUE", "fal\u017fe"]
    values = ["".join(draw.choices(pieces[: draw.choice([7, 9, None])], k=draw.randrange(6))) for _ in range(3000)]
    values += [struct.unpack("d", struct.pack("Q", draw.randrange(1, 0x7FF << 52)))[0] for _ in range(300)]
    values += [round(draw.uniform(-10, 10), draw.randrange(17)) * 10.0 ** draw.randrange(-12, 25) for _ in range(600)]
    values += [0.0, -0.0, 1e-4, 9.9e-5, 2e-3, 1e23, 2**64, -(10**30), "False", " tRue", "1.0\n", "-0.0", "1,0"]
    for size in (256, 257):
        values += ["\U0001f600" * (size - 2) + "e\u0301", "1" * (size - 2) + ",5", " " + "1" * (size - 2) + ",0"]
    return values


@pytest.mark.parametrize("spelling", [1, 2, 3])
def test_odd_values_get_the_encoders_keys(tmp_path, swap_in, spelling):
    """They are added to the vectors, so a bidder loads the file only if it gets every key right."""
    features, values = FeatureSettings(label="click", categorical=("größe", "ad"), spelling=spelling), odd_values()
    scorer = ModelScorer(teach(new_learner(features, conversions=False), raw_events(200)).export("full"))
    exported = export_model(scorer, ["ad"], None, {"model": "main", "version": 1, "created": 0}, "unused")
    keys = Encoder(features, scoring=True).encode_records([{"größe": value} for value in values]).batch.keys
    keys = keys[:, features.fields.index("größe")].view(np.int64).tolist()
    vectors = [{"field": "größe", "value": value, "key": key} for value, key in zip(values, keys, strict=True)]
    (model := tmp_path / "model.onnx").write_bytes(exported.files.model)
    swap_in(ship(model, model, vectors=exported.vectors | {"values": vectors}))


def test_a_model_whose_cvr_is_unfit_is_loaded_and_gives_none(tmp_path, swap_in):
    snapshot = replace(teach(new_learner(), raw_events(400)).export("full"), unfit={"cvr": "too few conversions"})
    exported = export_model(ModelScorer(snapshot), ["ad"], None, {"model": "main", "version": 1, "created": 0}, "")
    (model := tmp_path / "model.onnx").write_bytes(exported.files.model)
    for port in swap_in(model):
        (answer,) = port.answers([{"features": {}, "candidates": [{"ad": 1}]}])
        assert (answer["cvr"], answer["cvr_spread"]) == (None, None) and 0 < answer["ctr"][0] < 1


def test_an_auction_may_have_no_candidates(every_kind, swap_in):
    for port in swap_in(every_kind):
        [answer] = port.answers([{"features": {"site": "news"}, "candidates": []}])
        assert (answer["ctr"], answer["cvr"]) == ([], [])


def test_an_auction_that_would_be_scored_wrongly_is_refused(every_kind, swap_in):
    refusals = {
        "a candidate has site": [{"ad": 1}, {"site": "other"}],
        "a candidate has interests": [{"interests": None}],
        "ad takes a text": [{"ad": [1]}],
        "price takes a finite number": [{"price": "high"}],
        "tags takes a list": [{"tags": "a|b"}],
    }
    for port in swap_in(every_kind):
        answers = port.answers([{"features": {"site": "news"}, "candidates": own} for own in refusals.values()])
        assert [answer["error"][: len(words)] for words, answer in zip(refusals, answers, strict=True)] == [*refusals]


@pytest.mark.parametrize(
    ("language", "file", "old", "new", "fault"),
    [
        ("java", "Field.java", "Form.NFC", "Form.NFD", "the key of"),
        ("java", "Input.java", "values[at++]", "values[at]", "the input c"),
        ("go", "field.go", "ResetWithSeed(f.seed)", "Reset()", "the key of"),
        ("go", "field.go", "return math.NaN(), nil", "return 0, nil", "the input c"),
    ],
)
def test_the_vectors_stop_a_bidder_with_a_mistake(tmp_path, every_kind, language, file, old, new, fault):
    command = changed_command(language, tmp_path, file, old, new)
    done = subprocess.run([*command, every_kind], input="", capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and fault in done.stderr and "differs from the test vectors" in done.stderr, done.stderr


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_old_model_answers_while_a_file_loads_and_after_a_bad_one(tmp_path, every_kind, language):
    auctions, vectors = auctions_of(LATER[:50]), Bidder(every_kind).facts["vectors"]
    vectors["auctions"][-1]["outputs"]["cvr"][-1] *= 1 + 2 * vectors["relative_tolerance"]
    with port_of(language, path := ship(every_kind, tmp_path / "model.onnx")) as port:
        before = port.answers(auctions)

        def assert_refused(words):
            wait_for(lambda: words in port.log.read_text())
            assert port.answers(auctions) == before

        os.mkfifo(tmp_path / "pipe")
        (tmp_path / "pipe").replace(path)
        with path.open("wb"):  # opens once the bidder reads, which then waits
            assert port.answers(auctions) == before and not port.log.read_text()
            (tmp_path / "half").write_bytes(every_kind.read_bytes()[:100_000])
            (tmp_path / "half").replace(path)
        assert_refused("Protobuf parsing failed")
        ship(every_kind, path, version=3, vectors=vectors)
        assert_refused("the output cvr differs")
        ship(every_kind, path, version=4, spelling=4)
        assert_refused("spelling 4 is newer")
        ship(every_kind, path, version=5)
        wait_for(lambda: port.snapshot()["version"] == 5)


@contextmanager
def under_load(ports, auctions):
    """Gives the answers of each port so far, a round of auctions at a time."""
    rounds, stopping = [[] for _ in ports], threading.Event()

    def load(port, own):
        while not stopping.is_set():
            own.append(port.answers(auctions))

    def has_version(version):
        for each in loads:
            assert not each.done(), each.result()
        return all(own and {answer["snapshot"]["version"] for answer in own[-1]} == {version} for own in rounds)

    with ThreadPoolExecutor() as threads:
        loads = [threads.submit(load, *pair) for pair in zip(ports, rounds, strict=True)]
        try:
            yield rounds, lambda version: wait_for(lambda: has_version(version))
        finally:
            stopping.set()
    for each in loads:
        each.result()


@pytest.mark.parametrize(("events", "data_files"), [(500, 0), (6500, 1)], ids=["one file", "external data"])
def test_swapping_under_load_fails_no_auction_and_each_answer_is_its_versions(tmp_path, events, data_files):
    fields = tuple(f"f{number}" for number in range(39))
    learner = new_learner(FeatureSettings(label="click", categorical=fields), False, memory_mb=256, admit_after=1)
    rows = [dict.fromkeys(fields, number) | {"click": number % 5 == 0} for number in range(events)]
    auctions, wanted = auctions_of(rows[:320], fields[:13], 20), {}
    writer, path = Writer(Store(str(tmp_path / "snapshots")), keep_days=1), tmp_path / "model.onnx"

    def publish(kind, own):
        version = writer.write(Draft(kind, teach(learner, own).export(kind), None, learner.events)).version
        with serving_here(tmp_path / "snapshots") as server:
            wanted[version] = [served(server, [auction]) for auction in auctions]
        return version

    publish("full", rows)
    with running(tmp_path, "export", path, "--every", 0.1, "--candidate-fields", ",".join(fields[:13])):
        wait_for(path.exists)
        with ports_on(path) as ports, under_load(ports, auctions) as (rounds, wait_for_version):
            wait_for_version(1)
            for _ in range(2):
                wait_for_version(publish("delta", rows[:400]))
            call(tmp_path, "snapshots", "pin", 1)
            wait_for_version(1)
            for process in (psutil.Process(port.process.pid) for port in ports):  # the old sessions are closed
                wait_for(lambda own=process: sum(".data" in each.path for each in own.memory_maps()) == data_files)
            assert [port.log.read_text() for port in ports] == ["", ""]

    for earlier, later in ((1, 2), (2, 3), (3, 1)):
        assert not np.allclose(wanted[earlier][0]["ctr"], wanted[later][0]["ctr"], rtol=1e-3)
    for own in rounds:
        answers = [answer for each in own for answer in each]
        versions = [answer["snapshot"]["version"] for answer in answers]
        assert_same(
            scores_in(answers), scores_in([wanted[version][at % len(auctions)] for at, version in enumerate(versions)])
        )
