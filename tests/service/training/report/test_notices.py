"""What the report says of a run that did not take in all of its rows."""

import gzip
import json
import threading
from contextlib import nullcontext

import pytest

from onnstream.service.training.chronicle import Chronicle
from tests.service.training.report.reading import notice_with, notices, save_log, show_report
from tests.service.training.report.test_clicks import FEATURES, traffic


def test_rejected_rows_are_counted_by_cause_with_their_lines_and_without_their_text(tmp_path, page):
    columns = {name: column.astype(str) for name, column in traffic(5000).items()}
    columns["click"][1000:1030], columns["ts"][4500] = "secret", "secret"
    save_log(tmp_path, columns, FEATURES)
    assert "secret" in show_report(page, tmp_path, "--holdout", 0.2, "--epochs", 2).stderr
    text = notice_with(page, "31 rows were rejected, which is 0.62% of all")
    assert (
        "30 for bad_label in the field click, the first at log.csv, line 1002 and the last at log.csv, line 1031"
        in text
    )
    assert "1 for bad_time in the field ts, at log.csv, line 4502" in text
    assert "secret" not in page.content()


def test_a_stopped_run_says_so(tmp_path, page, monkeypatch):
    stopping, note = threading.Event(), Chronicle.note

    def note_and_stop(self, batch):
        note(self, batch)
        if self.events >= 3000:
            stopping.set()

    monkeypatch.setattr("onnstream.service.commands.train.stop_on_signals", lambda: nullcontext(stopping))
    monkeypatch.setattr(Chronicle, "note", note_and_stop)
    save_log(tmp_path, traffic(10_000), FEATURES)
    events = json.loads(show_report(page, tmp_path, "--json", "--holdout", 0.2).stdout)["events"]
    assert 3000 <= events < 4000
    assert notices(page)[0].startswith(f"The run was stopped after {events:,} events")


@pytest.mark.parametrize("options", [("--save",), ("--holdout", 0.2)], ids=["as it is learned", "as it is counted"])
def test_a_cut_file_fails_and_its_report_replaces_the_last_one(tmp_path, page, options):
    save_log(tmp_path, traffic(30_000) | {"padding": ["x" * 300] * 30_000}, FEATURES)
    packed = gzip.compress((tmp_path / "log.csv").read_bytes(), 1)
    (tmp_path / "cut.gz").write_bytes(packed[: len(packed) * 9 // 10])
    (tmp_path / "report.html").write_text("yesterday's")
    assert show_report(page, tmp_path, *options, file="cut.gz", status=1).stdout == ""
    assert notices(page)[0].startswith("cut.gz is cut off")
    is_learned = "--save" in options
    assert ("covers only the" in notices(page)[0], page.locator("#clicks-rate").count()) == (is_learned, is_learned)


def test_a_warning_of_the_reader_is_repeated(tmp_path, page):
    save_log(tmp_path, traffic(1), FEATURES)
    (tmp_path / "log.jsonl").write_text('{"click": 1, "ad": 1, "ts": 1700000000}\n' * 2000)
    assert "going by the first" in show_report(page, tmp_path, file="log.jsonl").stderr
    assert '"site"' in notice_with(page, "Going by the first")
