"""What the fixtures' own stores don't show of formats 1 and 2. `tests/system/test_stored_*.py` learn from them all."""

import pickle
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest

from onnstream.model.encoding.encoder import Encoder
from onnstream.model.errors import ConfigError
from onnstream.model.scorer import ModelScorer
from onnstream.model.state import scatter
from onnstream.service.config import load_config
from onnstream.service.training.assembly import config_to_resume, trainer_for
from onnstream.stream.history import History
from onnstream.stream.kafka.handover import taught_by_files
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.publishing.resuming import restore_trainer
from onnstream.stream.status import DataWarning
from onnstream.stream.store.errors import DamagedOrder
from onnstream.stream.store.manifest import STREAM_PART
from onnstream.stream.store.orders import Rewind
from onnstream.stream.store.parts import StoredParts
from onnstream.stream.store.settings import MAIN
from onnstream.stream.store.store import Store
from onnstream.stream.warnings import Standing
from tests.fixtures.make_conversion_stores import STOP_AT, configure, traffic
from tests.system.test_stored_conversions import unpack

FIXTURES = Path(__file__).parents[2] / "fixtures"


def checkpoint_in(folder):
    manifest = Store(str(folder)).catalog().checkpoints()[0]
    return manifest, StoredParts(str(folder), manifest)


@pytest.fixture
def with_conversions(tmp_path):
    unpack("file", tmp_path)
    return checkpoint_in(tmp_path / "snapshots")


def test_no_table_is_copied_for_a_server_or_for_another_rank(with_conversions):
    manifest, stored = with_conversions
    parts = manifest.snapshot_of(stored).parts
    assert parts["rows"]["weights"] is stored["rows"]["weights"]
    assert parts["cvr"]["weights"] is stored["rows"]["conversion:weights"]
    assert b"numpy" not in pickle.dumps(parts)


def test_it_imports_nothing_that_learns():
    code = "import sys, onnstream.stream.store.store; print({'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_cvr_is_explained_and_is_null_only_if_it_never_learned(with_conversions):
    manifest, stored = with_conversions
    scorer = ModelScorer(manifest.snapshot_of(stored))
    events = Encoder(scorer.features, scoring=True).encode_records(traffic()[:20]).batch
    baseline, shares = scorer.shares(events, output="cvr")
    assert 1 / (1 + np.exp(-baseline - shares.sum(axis=1))) == pytest.approx(scorer.score(events).cvr, abs=1e-5)
    stored["dense"]["conversion:common"][1] = 0  # Adagrad's sums. The file is mapped copy-on-write
    assert ModelScorer(manifest.snapshot_of(stored)).score(events).cvr is None


def test_a_cvr_that_was_fit_stays_in_service_as_a_learner_resumes(tmp_path):
    unpack("file", configure(tmp_path))
    trainer = trainer_for(config_to_resume(load_config(tmp_path / "onnstream.toml"), MAIN))
    restore_trainer(Store(str(tmp_path / "snapshots")), trainer)
    assert trainer.unfit() == {}


def test_files_count_as_taught_up_to_the_guards_time_and_none_of_them_is_known(with_conversions):
    manifest, stored = with_conversions
    history = History.of(manifest.stream_of(stored[STREAM_PART])["source"], ())
    assert taught_by_files(history, KafkaSettings()).last == pytest.approx(traffic()[STOP_AT - 1]["ts"], abs=1e-3)
    assert history.lacks_marks


@pytest.mark.parametrize("number", [1, 2])
def test_files_that_had_no_times_need_a_start_in_the_topic(number):
    manifest, stored = checkpoint_in(FIXTURES / f"store_format_{number}")
    manifest.state["source"] = {"kind": "files"}
    with pytest.raises(ConfigError, match="no known time"):
        taught_by_files(History.of(manifest.stream_of(stored[STREAM_PART])["source"], ()), KafkaSettings())


def test_a_gate_that_was_shut_holds_a_model_from_before_the_spells_that_shut_it():
    manifest, stored = checkpoint_in(FIXTURES / "store_format_2")
    saved = manifest.state["trainer"]
    saved["breaker"]["events"], saved["gate"]["events"] = 407_000, 400_000
    saved["gate"]["level"] |= {"usual": 0.002, "spell_events": 50_000.0, "shut_at": 290_000}
    saved["watch"]["warnings"]["standing"] = [
        {
            "warning": msgspec.to_builtins(DataWarning("field_missing", "ad", None, 9, None, "")),
            "raised": {},
            "before": 1,
        }
    ]
    watch = scatter(manifest.stream_of(stored[STREAM_PART])["trainer"])["watch"]
    standing = msgspec.convert(watch.values["warnings"]["standing"], list[Standing])
    assert [(each.warning.kind, each.began) for each in standing] == [("field_missing", 300), ("rate_shift", 197_000)]


@pytest.mark.parametrize(
    ("spans", "expected"),
    [('"skip": null', ()), ('"skip": [1, 2]', ((1, 2),)), ('"skip": [1, 2], "more_skips": [[3, 4]]', ((1, 2), (3, 4)))],
)
def test_a_rewind_that_was_waiting_keeps_its_spans(tmp_path, spans, expected):
    (tmp_path / Rewind.file).write_text(f'{{"version": 7, {spans}}}')
    assert Store(str(tmp_path)).read_order(Rewind) == Rewind(7, expected)


@pytest.mark.parametrize("spans", ['"skip": [2, 1]', '"more_skips": [[3, 4]]', '"skip": "soon"'])
def test_a_damaged_rewind_stays_damaged(tmp_path, spans):
    (tmp_path / Rewind.file).write_text(f'{{"version": 7, {spans}}}')
    with pytest.raises(DamagedOrder):
        Store(str(tmp_path)).read_order(Rewind)
