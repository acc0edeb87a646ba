import re

from docker.grafana.dashboards import FOLDER, render
from tests.support.monitoring import panel_queries, panels


def test_committed_json_is_what_the_code_generates():
    committed = {path: path.read_text() for path in FOLDER.iterdir()}
    assert committed == render(), "run: python -m docker.grafana.dashboards"


def test_every_panel_has_a_unit_and_says_how_to_read_it():
    assert panels()
    for panel in panels():
        assert panel["fieldConfig"]["defaults"]["unit"], panel["title"]
        assert panel["description"].endswith("."), panel["title"]


def test_what_every_server_repeats_is_never_added_up():
    for query in panel_queries():
        assert not re.search(r"sum( by \(.*?\) )?\((rate\()?onnstream_progressive_", query), query
