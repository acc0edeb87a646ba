"""The estimators of the Open Bandit Pipeline, on what `evaluate --terms` wrote."""

import csv
import gzip
import importlib
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import msgspec
import numpy as np
import pytest

from tests.service.evaluation.logs import choices, evaluate
from tests.support.commands import call, call_json
from tests.support.logs import GUARD_LOGS
from tests.support.processes import write_config
from tests.support.requirements import require

AD_FIELDS = ["item_id", "item_feature_1", "item_feature_2", "item_feature_3"]


@pytest.fixture(scope="module")
def obp():
    """Its own file of estimators, without the packages around it, which want old releases of pandas and others."""
    folder = Path(require(find_spec("obp"), "the package obp: uv pip install --no-deps obp==0.5.7").origin).parent
    for needed in ("scipy.stats", "sklearn.utils", "torch"):
        importlib.import_module(needed)
    packages = {name: ModuleType(name) for name in ("obp", "obp.ope", "pandas")}
    packages["obp"].__path__, packages["obp.ope"].__path__ = [str(folder)], [str(folder / "ope")]
    with patch.dict(sys.modules, packages), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return importlib.import_module("obp.ope.estimators")


def assert_same_estimates(obp, result, terms, labels, propensities):
    chances, ctr = np.zeros((2, len(terms), max(len(each["ctr"]) for each in terms), 1))
    for row, each in enumerate(terms):
        size = len(each["ctr"])
        chances[row, :size, 0], ctr[row, :size, 0] = each["model_propensities"], each["ctr"]
    actions = np.array([each["choice"] for each in terms])
    given = {"reward": np.array(labels), "action": actions, "pscore": np.array(propensities), "action_dist": chances}
    theirs = obp.SelfNormalizedInverseProbabilityWeighting().estimate_policy_value(**given)
    assert result["self_normalised"]["rate"] == pytest.approx(theirs, rel=1e-9)
    theirs = obp.DoublyRobust().estimate_policy_value(**given, estimated_rewards_by_reg_model=ctr)
    assert result["doubly_robust"]["rate"] == pytest.approx(theirs, rel=1e-9)


@pytest.mark.slow
def test_listed_candidates_give_obps_estimates(site, obp):
    events = choices(500, seed=1)
    result, terms = evaluate(site, events, "--exploration", 8)
    assert_same_estimates(obp, result, terms, *zip(*((each["click"], each["p"]) for each in events), strict=True))


@pytest.mark.slow
def test_open_bandit_data_gives_obps_estimates_and_ranks_no_policy(tmp_path, obp):
    log = GUARD_LOGS["obd"]
    with gzip.open(log.path, "rt") as file:
        rows = list(csv.DictReader(file))
    write_config(tmp_path, features=log.features.model_dump(exclude_defaults=True), table={"memory_mb": 16})
    call(tmp_path, "train", log.path, "--save", "--holdout", 0.8)
    options = "--candidate-fields", ",".join(AD_FIELDS), "--within", "campaign", "--terms", "terms.jsonl"
    result = call_json(tmp_path, "evaluate", log.path, *options)
    terms = msgspec.json.Decoder().decode_lines((tmp_path / "terms.jsonl").read_bytes())
    assert (result["already_learned"], result["events"], result["rejected"]) == (12_000, 48_000, 0)

    items = {}  # by campaign, in the order of their first showing, and as they stood before the last row
    for row in rows[:-1]:
        items.setdefault(row["campaign"], {})[row["item_id"]] = {name: row[name] for name in AD_FIELDS}
    places = {campaign: list(own) for campaign, own in items.items()}
    rows = rows[12_000:]
    assert [len(each["ctr"]) for each in terms] == [len(items[row["campaign"]]) for row in rows]
    assert [each["choice"] for each in terms] == [places[row["campaign"]].index(row["item_id"]) for row in rows]
    rivals = [rows[-1] | item for item in items[rows[-1]["campaign"]].values()]
    (tmp_path / "rivals.json").write_bytes(msgspec.json.encode(rivals))
    predicted = call(tmp_path, "predict", "rivals.json").stdout.split()[1:]
    assert terms[-1]["ctr"] == pytest.approx(list(map(float, predicted)), rel=1e-4)

    labels, propensities = [int(row["label"]) for row in rows], [float(row["propensity"]) for row in rows]
    assert_same_estimates(obp, result, terms, labels, propensities)
    assert result["conclusion"] in ("too_thin", "unclear")
