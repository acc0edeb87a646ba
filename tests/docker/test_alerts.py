import re
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.monitoring import alert_rules
from tests.support.shipping import DOCKER, ROOT, output_of, program

CASES = Path(__file__).with_name("alerts_test.yml")


@pytest.mark.parametrize("name", ["prometheus.yml", "kubernetes.yml"])
def test_prometheus_accepts_its_configuration(tmp_path, name):
    folder = shutil.copytree(DOCKER / "prometheus", tmp_path / "prometheus")
    config = yaml.safe_load((folder / name).read_text())
    for job in config["scrape_configs"]:
        job["authorization"]["credentials_file"] = "/dev/null"  # it must exist
        job.pop("kubernetes_sd_configs", None)  # Debian's Prometheus is built without it
    (folder / name).write_text(yaml.safe_dump(config))
    output_of(program("promtool"), "check", "config", folder / name)


@pytest.mark.slow
def test_alerts_fire_and_stay_quiet_as_their_cases_say():
    output_of(program("promtool"), "test", "rules", CASES)


def test_every_alert_has_a_case_where_it_fires_for_some_models_and_not_for_others():
    covered = set()
    for case in yaml.safe_load(CASES.read_text())["tests"]:
        firing = str(case["promql_expr_test"][0]["exp_samples"])
        if set(re.findall(r'model="(.*?)"', firing)) < set(re.findall(r'model="(.*?)"', str(case["input_series"]))):
            covered |= set(re.findall(r'alertname="(\w+)"', firing))
    assert covered == {rule["alert"] for rule in alert_rules()}


def test_every_alert_links_to_a_heading_of_the_runbook():
    headings = re.findall(r"^#+ (.*)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    links = {f"docs/runbook.md#{heading.lower().replace(' ', '-')}" for heading in headings}
    assert {rule["annotations"]["runbook_url"] for rule in alert_rules()} <= links
