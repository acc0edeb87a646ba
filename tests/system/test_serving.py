"""`serve` on a store that the real commands have written."""

import csv

import pytest

from tests.support.commands import call, simulated_site
from tests.support.servers import serving


def test_server_agrees_with_predict_before_and_after_a_pin(tmp_path):
    clicks = simulated_site(tmp_path)
    call(tmp_path, "train", clicks, "--save")
    simulated_site(tmp_path, 2000)
    call(tmp_path, "train", clicks, "--save", "--resume")
    with clicks.open() as file:
        rows = list(csv.DictReader(file))

    def predicted(version):
        header, *lines = call(tmp_path, "predict", clicks, "--version", version).stdout.split()
        assert header == "ctr"
        return {"ctr": pytest.approx(list(map(float, lines)), abs=1e-5), "version": version}

    with serving(tmp_path) as server:
        server.wait_for_version(2)
        assert server.predict(candidates=rows) == predicted(2)
        assert server.metric("progressive_logloss") > 0
        call(tmp_path, "snapshots", "pin", 1)
        server.wait_for_version(1)
        assert server.predict(candidates=rows) == predicted(1)
