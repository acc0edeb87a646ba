"""`learn` on a real GPU, against a CPU. It runs with `--noconftest` too, and the broker of `demo` needs no Java."""

import numpy as np
import pytest
import torch

from onnstream.stream.kafka.embedded import embedded_broker
from tests.support.commands import call
from tests.support.fatigue import tiring_events
from tests.support.twin_learners import LEARN, Topics, Twin

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

# Batches grow after 51,200 events, and the last one is short. The stop lies between two batches.
EVENTS, STOP = 60_007, 32_000


@pytest.fixture(scope="module")
def events():
    return tiring_events(EVENTS, 6000)[0]


@pytest.fixture(scope="module")
def twins(events, tmp_path_factory):
    """All but `unbroken` have stopped once, and resumed."""
    learn = {"cpu": {"device": "cpu", "precision": "float32"}, "default": {}, "float32": {"precision": "float32"}}
    with embedded_broker() as address:
        topics = Topics(address)
        twins = {name: Twin(tmp_path_factory.mktemp(name), topics, **keys) for name, keys in learn.items()}
        for piece in events[:STOP], events[STOP:]:
            topics.send(piece)
            for twin in twins.values():
                call(twin.folder, *LEARN)
        twins["unbroken"] = Twin(tmp_path_factory.mktemp("unbroken"), topics)
        call(twins["unbroken"].folder, *LEARN)
    return twins


@pytest.mark.parametrize("name", ["default", "float32"])
def test_a_gpu_learns_what_a_cpu_does_and_a_cpu_serves_it(twins, events, name):
    status, expected = twins[name].status, twins["cpu"].status
    assert status.device.startswith("cuda") and expected.device == "cpu"
    assert (status.events, status.skipped_steps, status.table) == (EVENTS, 0, expected.table)
    assert status.totals.scored.logloss == pytest.approx(expected.totals.scored.logloss, abs=3e-4)

    served, on_cpu = (twins[each].served(events[-2000:]) for each in (name, "cpu"))
    for output, values in served.items():
        assert values.std() > 0
        assert np.abs(values - on_cpu[output]).mean() < 0.02 * on_cpu[output].mean(), output


def test_a_resumed_gpu_ends_in_the_same_bits(twins):
    """`cvr` is left out, since a feed that has ended teaches it sooner."""
    np.testing.assert_equal(*(twins[each].checkpoint(with_cvr=False) for each in ("default", "unbroken")))
