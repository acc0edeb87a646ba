from dataclasses import replace

import numpy as np
import pytest

from onnstream.stream.settings import MonitorSettings
from onnstream.stream.store import steering
from onnstream.stream.store.store import Store
from tests.stream.store.history import EVENTS, STEP
from tests.support.streams import Crash, new_loop, run_loop, snapshot_each_batch

# The value "late" first comes after the first checkpoint.
VALUES = np.where(np.arange(len(EVENTS)) % 2, "odd", np.where(np.arange(len(EVENTS)) < 600, "early", "late"))
MONITORED = replace(EVENTS, carried=VALUES.astype(object)[:, None])


def monitoring(hook=None):
    return new_loop(step=STEP, monitor=MonitorSettings(fields=["kind"]), hook=hook)


def shown_by(folder):
    return Store(str(folder)).read_status().pricing["ctr"].counters["kind"]


def test_after_a_crash_the_counters_stand_still_and_end_as_without_it(tmp_path):
    with pytest.raises(Crash):
        snapshot_each_batch(monitoring(), MONITORED, tmp_path, crash_at=1000)
    seen = [shown_by(tmp_path)]
    snapshot_each_batch(monitoring(lambda *_: seen.append(shown_by(tmp_path))), MONITORED[:1500], tmp_path)
    for value in ("early", "odd", "late"):
        assert np.diff([each[value] for each in seen if value in each], axis=0).min() >= 0, value
    assert shown_by(tmp_path) == run_loop(monitoring(), MONITORED[:1500]).status().pricing["ctr"].counters["kind"]


def test_after_a_rewind_they_count_on_also_across_a_restart_and_the_list_starts_from_the_checkpoint(tmp_path):
    for stop_at in (1000, 3000):
        run_loop(monitoring(), MONITORED, tmp_path, stop_at)
    steering.rewind(Store(str(tmp_path)), 1, None)
    for stop_at in (1500, 2000):
        status = run_loop(monitoring(), MONITORED, tmp_path, stop_at).status()
    assert {value: weight for value, (weight, *_) in shown_by(tmp_path).items()} == {
        "early": 300,
        "odd": 1500 + 500,
        "late": 1200 + 500,
    }
    weights = {each.value: each.sums.weight for each in status.quality.slices}
    assert weights == pytest.approx({"early": 300, "odd": 1000, "late": 700})
