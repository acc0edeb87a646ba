import shutil
from pathlib import Path

import msgspec

from onnstream.model.state import State, scatter
from onnstream.stream.guard.upgrade import upgraded
from onnstream.stream.store.store import Store
from onnstream.stream.warnings import Standing

FORMAT_2 = Path(__file__).parents[2] / "fixtures" / "store_format_2"


def test_a_gate_that_was_shut_holds_a_model_from_before_the_spells_that_shut_it(tmp_path):
    checkpoint = Store(str(shutil.copytree(FORMAT_2, tmp_path / "store"))).catalog().checkpoints()[0]
    saved = scatter(State(checkpoint.state["trainer"]))
    saved["breaker"].values["events"], saved["gate"].values["events"] = 407_000, 400_000
    saved["gate"].values["level"] |= {"usual": 0.002, "spell_events": 50_000.0, "shut_at": 290_000}
    (shift,) = msgspec.convert(upgraded(saved)["watch"].values["warnings"]["standing"], list[Standing])
    assert (shift.warning.kind, shift.began) == ("rate_shift", 197_000)
