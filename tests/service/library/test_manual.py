import re
from pathlib import Path

import pytest

from onnstream.stream.store.store import Store
from tests.service.library.test_learner import simulated

EXAMPLES = re.findall(r"```python\n(.+?)```", (Path(__file__).parents[3] / "docs" / "python.md").read_text(), re.S)


@pytest.mark.slow
def test_the_examples_of_the_manual_run_one_after_another(tmp_path, monkeypatch, capsys):
    for seed, name in enumerate(("clicks.csv", "tuesday.csv")):
        simulated(1000, seed).to_csv(tmp_path / name, index=False)
    monkeypatch.chdir(tmp_path)
    exec("".join(EXAMPLES), {})
    assert Store("snapshots").catalog().checkpoints()[0].events == 2000
    [promised] = re.findall(r"print\(error\)  # (.+)", "".join(EXAMPLES))
    assert promised in capsys.readouterr().out
