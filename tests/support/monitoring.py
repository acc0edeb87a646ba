"""The committed dashboards and alert rules, and a real Prometheus to run their queries on."""

import json
import math
import re
import subprocess
from contextlib import contextmanager, suppress

import httpx
import yaml

from tests.support.processes import free_port, wait_for
from tests.support.shipping import DOCKER, output_of, program


def alert_rules():
    groups = yaml.safe_load((DOCKER / "prometheus/alerts.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def panels():
    boards = [json.loads(path.read_text()) for path in sorted((DOCKER / "grafana/json").iterdir())]
    return [panel for board in boards for panel in board["panels"] if panel["type"] != "row"]


def panel_queries():
    return [target["expr"] for panel in panels() for target in panel["targets"]]


def metric_names(query):
    return set(re.findall(r"onnstream_\w+", query))


def check_exposition(text):
    output_of(program("promtool"), "check", "metrics", given=text)


class Prometheus(httpx.Client):
    def values(self, query):
        """The finite values of a query, with Grafana's variables filled in."""
        query = query.replace("$model", "default").replace("$name", "").replace("$__rate_interval", "5m")
        query = query.replace("$__range", "30m")
        answer = self.post("/api/v1/query", data={"query": query}).json()
        assert answer["status"] == "success", (query, answer)
        return [value for series in answer["data"]["result"] if math.isfinite(value := float(series["value"][1]))]

    def lacks_data_for(self, query):
        """An unknown metric counts too, even where an `or` would hide it."""
        return not all(self.values(part) for part in (query, *metric_names(query)))

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.get("/-/ready").is_success


@contextmanager
def prometheus(folder, ports, token=""):
    """Runs on the committed configuration, with each target moved to its port in `ports`, on loopback."""
    config = yaml.safe_load((DOCKER / "prometheus/prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "1s"
    config["rule_files"] = [str(DOCKER / "prometheus" / name) for name in config["rule_files"]]
    (folder / "token").write_text(token)
    for job in config["scrape_configs"]:
        job["authorization"]["credentials_file"] = str(folder / "token")
        for group in job["static_configs"]:
            group["targets"] = [f"127.0.0.1:{ports[target]}" for target in group["targets"]]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    with (
        (folder / "prometheus.log").open("w") as log,
        subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder, stderr=log) as process,
        Prometheus(base_url=f"http://{address}", timeout=60, trust_env=False) as client,
    ):
        try:
            wait_for(client.is_ready)
            yield client
        finally:
            process.kill()
