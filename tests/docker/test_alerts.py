import re
import subprocess
from pathlib import Path

import yaml

from tests.support.monitoring import DOCKER, ROOT, alert_rules, program

CASES = Path(__file__).with_name("alerts_test.yml")


def promtool(*arguments):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_prometheus_accepts_its_configuration():
    promtool("check", "config", DOCKER / "prometheus/prometheus.yml")


def test_alerts_fire_and_stay_quiet_as_their_cases_say():
    promtool("test", "rules", CASES)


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
