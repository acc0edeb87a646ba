"""The public logs, which stay outside the project. Tests and benchmarks find them through ONNSTREAM_DATA."""

import os
from dataclasses import dataclass
from pathlib import Path

import pyarrow.csv
import pytest

from onnstream.model.encoding.settings import FeatureSettings


@dataclass(frozen=True)
class Log:
    file: str
    separator: str
    features: FeatureSettings
    columns: tuple[str, ...] = ()  # only where the file has no header
    time: str | None = None  # the column that the rows are sorted by

    @property
    def path(self):
        folder = os.environ.get("ONNSTREAM_DATA")
        if not folder:
            pytest.skip(f"set ONNSTREAM_DATA to the folder that holds {self.file}")
        return Path(folder).resolve() / self.file

    def table(self):
        """With the types that Arrow guesses."""
        names = pyarrow.csv.ReadOptions(column_names=self.columns)
        return pyarrow.csv.read_csv(self.path, names, pyarrow.csv.ParseOptions(delimiter=self.separator))


def _categorical(label, names):
    return FeatureSettings(label=label, categorical=names.split())


_COUNTS = tuple(f"I{n}" for n in range(1, 14))
_CODES = tuple(f"C{n}" for n in range(1, 27))

LOGS = {
    "criteo": Log(
        "criteo.tsv.gz",
        "\t",
        FeatureSettings(label="click", numeric=_COUNTS, categorical=_CODES),
        columns=("click", *_COUNTS, *_CODES),
    ),
    "avazu": Log(
        "avazu.csv.gz",
        ",",
        _categorical(
            "click",
            "hour C1 banner_pos site_id site_domain site_category app_id app_domain app_category device_id device_ip "
            "device_model device_type device_conn_type C14 C15 C16 C17 C18 C19 C20 C21",
        ),
    ),
    "talkingdata": Log("talkingdata.csv.gz", ",", _categorical("is_attributed", "ip app device os channel")),
    "bank": Log(
        "bank_marketing.csv.gz",
        ";",
        _categorical(
            "y",
            "age job marital education default housing loan contact month day_of_week campaign pdays previous "
            "poutcome emp.var.rate cons.price.idx cons.conf.idx euribor3m nr.employed",
        ),
    ),
    "ebnerd": Log(
        "ebnerd.csv.gz",
        ",",
        _categorical(
            "label",
            "user_id article_id page_article_id device_type is_sso_user is_subscriber gender age "
            "postcode hour weekday n_inview",
        ),
        time="time",
    ),
    "airbnb": Log(
        "airbnb.csv.gz",
        ",",
        _categorical(
            "label",
            "signup_method signup_flow signup_app language affiliate_channel affiliate_provider "
            "first_affiliate_tracked first_device_type first_browser",
        ),
        time="time",
    ),
    "flights": Log(
        "flights.csv.gz",
        ",",
        FeatureSettings(label="label", categorical=("origin", "destination", "hour", "weekday"), numeric=("distance",)),
        time="time",
    ),
}
# These two have too few clicks to tell models apart, so only the guard is tried on them.
GUARD_LOGS = LOGS | {
    "ipinyou": Log(
        "ipinyou.csv.gz",
        ",",
        _categorical(
            "label",
            "weekday hour useragent IP region city adexchange domain slotid slotwidth slotheight slotvisibility "
            "slotformat creative advertiser slotprice",
        ),
    ),
    "obd": Log(
        "obd.csv.gz",
        ",",
        _categorical(
            "label",
            "campaign item_id position user_feature_0 user_feature_1 user_feature_2 user_feature_3 item_feature_1 "
            "item_feature_2 item_feature_3",
        ),
        time="time",
    ),
}
