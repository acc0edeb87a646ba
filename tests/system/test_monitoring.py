"""A real Prometheus scrapes a learner and a server that use every feature with a metric of its own."""

import re
import time
from types import SimpleNamespace

import httpx
import pytest

from onnstream.stream.simulator import TRUE_CTR, Simulator
from onnstream.stream.store.settings import MAIN, url_of_model
from onnstream.stream.store.store import Store
from tests.support.forks import forked
from tests.support.monitoring import alert_rules, check_exposition, metric_names, panel_queries, panels, prometheus
from tests.support.processes import free_port, wait_for
from tests.support.registries import StandInRegistry
from tests.support.servers import serving
from tests.support.shipping import ROOT, program

TOKEN = "for-prometheus"


class Site:
    """Shows ads, some of which are clicked a second later and then convert, and asks the server about them."""

    def __init__(self, broker):
        self.impressions, self.clicks, self.conversions = (broker.new_topic() for _ in range(3))
        self._broker, self._simulator, self.shown = broker, Simulator(), 0
        self._now = time.time() - 86_400

    @staticmethod
    def _agency(number, event):
        """No feature tells that one agency's ads are never clicked, and that another's always convert."""
        return "sells" if number % 4 == 0 else "ignored" if number % 4 == 1 and not event["click"] else "usual"

    def visit(self, server):
        self._now += 30
        shown = [
            event | {"impression_id": number, "ts": self._now, "agency": self._agency(number, event)}
            for number, event in enumerate(self._simulator.draw_with_truth(1000), self.shown)
        ]
        self.shown += len(shown)
        clicked = [event["impression_id"] for event in shown if event.pop("click")]
        self._broker.send(self.impressions, [shown, b"not JSON"])
        self._broker.send(self.clicks, [[{"impression_id": each, "ts": self._now + 1} for each in clicked]])
        sales = [{"impression_id": each, "ts": self._now + 9} for each in clicked if each % 4 == 0]
        self._broker.send(self.conversions, [sales])
        server.post("/predict", json={"features": shown[0]})
        server.post("/choose", json={"candidates": shown[:5], "name": "shadow"})


@pytest.fixture(scope="module")
def watched(tmp_path_factory, kafka_broker):
    program("prometheus")
    folder, site, learner_port = tmp_path_factory.mktemp("monitoring"), Site(kafka_broker), free_port()
    registry = StandInRegistry()
    sections = {
        "features": Simulator.features.model_dump(exclude_defaults=True)
        | {"time": "ts", "logged_ctr": TRUE_CTR, "history": ["ad", ["user", "ad"]]},
        "table": {"memory_mb": 16, "history_mb": 16},
        "learn": {"metrics_port": learner_port},
        "kafka": {
            "bootstrap_servers": kafka_broker.address,
            "topic": site.impressions,
            "schema_registry": registry.url,
            "dead_letter_topic": kafka_broker.new_topic(),
        },
        "conversions": {"topic": site.conversions, "window_seconds": 20, "table_mb": 16},
        "join": {"clicks_topic": site.clicks, "window_seconds": 10},
        "monitor": {"fields": ["device", "agency"]},
        "store": {"every_seconds": 0.5, "checkpoint_seconds": 2},
    }
    with (
        registry,
        serving(folder, {"tokens": [TOKEN], "models": ["shadow"]}, **sections) as server,
        forked(folder, "learn", ONNSTREAM_LEARN__DEVICES="2") as learner,
        forked(folder, "learn", "--name", "shadow", ONNSTREAM_LEARN__METRICS_PORT="0"),
        prometheus(folder, {"learner:8001": learner_port, "server:8000": server.port}, f"{TOKEN}\n") as watcher,
    ):
        server.headers["Authorization"] = f"Bearer {TOKEN}"

        def learned(name):
            status = Store(url_of_model(str(folder / "snapshots"), name)).read_status()
            return status.events if status else 0

        def traffic_shows_in_rates():
            assert learner.poll() is None, learner.log.read_text()
            if site.shown - min(map(learned, (MAIN, "shadow"))) <= 2000:  # models far apart are not compared
                site.visit(server)
            time.sleep(0.5)
            counters = ("onnstream_progressive_join_delay_seconds_count", "onnstream_choose_choices_total")
            gauges = ("onnstream_shadow_logloss_difference", "onnstream_progressive_conversion_share_by_delay")
            gauges += tuple(f'onnstream_progressive_mispriced_high{{output="{each}"}}' for each in ("ctr", "cvr"))
            return all(map(watcher.values, (*gauges, *(f"rate({counter}[5m]) > 0" for counter in counters))))

        wait_for(traffic_shows_in_rates, seconds=300)
        urls = [f"http://127.0.0.1:{port}/metrics" for port in (learner_port, server.port)]
        yield SimpleNamespace(prometheus=watcher, urls=urls, expositions=[server.get(url).text for url in urls])


def require_data_for(queries, watcher):
    deadline = time.monotonic() + 30  # a rate needs two scrapes
    while (queries := [query for query in queries if watcher.lacks_data_for(query)]) and time.monotonic() < deadline:
        time.sleep(0.5)
    assert queries == []


def test_neither_process_shows_its_metrics_without_a_token(watched):
    assert [httpx.get(url, trust_env=False).status_code for url in watched.urls] == [401, 401]


def test_every_panels_query_returns_data(watched):
    require_data_for(panel_queries(), watched.prometheus)


@pytest.mark.parametrize("query", ["onnstream_progressive_loglos", "sum(onnstream_model_loded) or vector(0)"])
def test_a_query_for_an_unknown_metric_would_fail_that_test(watched, query):
    assert watched.prometheus.lacks_data_for(query)


def test_the_dashboard_lists_the_mispriced_agencies_with_what_is_at_stake(watched):
    def column(title, heading, labels):
        (panel,) = (each for each in panels() if each["title"] == title)
        (query,) = (target["expr"] for target in panel["targets"] if target["legendFormat"] == heading)
        return watched.prometheus.values(f"({query}) and on (value) onnstream_progressive_mispriced_rank{{{labels}}}")

    assert column("Most surely mispriced now", "rank", 'value="ignored"')[0] == 1
    assert min(column("Most surely mispriced now", "at least", 'value="ignored"')) > 2
    assert max(column("Most surely mispriced now", "at most", 'value="sells"')) < 1
    assert column("Clicks at stake in this period", "observed", 'value="ignored"') == [0]
    assert column("Clicks at stake in this period", "predicted less observed", 'value="ignored"')[0] > 0
    assert column("Conversions at stake in this period", "predicted less observed", 'value="sells"')[0] < 0


def test_every_series_that_an_alert_selects_exists(watched):
    selectors = [found for rule in alert_rules() for found in re.findall(r"onnstream_\w+(?:\{.*?\})?", rule["expr"])]
    require_data_for(selectors, watched.prometheus)


def test_both_processes_pass_promtool_and_export_only_our_names(watched):
    for text in watched.expositions:
        check_exposition(text)
        assert all(line.startswith(("#", "onnstream_")) for line in text.splitlines())


def test_the_docs_name_every_metric(watched):
    docs = (ROOT / "docs/metrics.md").read_text()
    exported = metric_names(" ".join(re.findall(r"^# TYPE (\w+)", "".join(watched.expositions), re.MULTILINE)))
    stems = {re.sub(r"^onnstream_((progressive|learner)_(logged_)?)?", "", name) for name in exported}
    assert {stem for stem in stems if not stem.startswith("process_") and f"{stem}`" not in docs} == set()
