"""What could be read in two ways is read as it was meant, or stops the command."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import Failure
from tests.stream.files.reading import assert_reads_as, read_events

IDS = FeatureSettings(label="click", categorical=["ad"])
LISTS = FeatureSettings(label="click", multi_valued=["ad"])
PRICES = FeatureSettings(label="click", categorical=["size"], scaled=["price"])
TIMED = FeatureSettings(label="click", categorical=["click_id"], time="ts", defaults={"click_id": ""})
LONG_ID = 1234567890123456789


def table(separator=";", **columns):
    rows = [("click", *columns), *(("1", *row) for row in zip(*columns.values(), strict=True))]
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def events(**columns):
    return [{"click": 1} | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize(
    "written",
    [
        *(repr(float(LONG_ID)), f"{LONG_ID:.1f}", "1.2345678901234568E18", "9007199254740994.0"),
        *("1.23457E+11", "1E+11", "1.23457e+06"),
    ],
)
@pytest.mark.parametrize("features", [IDS, LISTS])
def test_rounded_id_stops_a_file_however_far_down_it_is(saved, written, features):
    ids = [*["7", ""] * 600, written]
    for text in (table(ad=ids), "\n".join(map(json.dumps, events(ad=ids)))):
        with pytest.raises(Failure, match='"ad" holds IDs such as'):
            read_events(saved(text), features, size=4000)


@pytest.mark.parametrize(
    "column",
    [pa.array([None, float(LONG_ID)]), pa.array([None, [float(LONG_ID)]]), pa.array([1.0, 2.0**25], pa.float32())],
)
def test_rounded_id_stops_a_file_that_has_numbers(saved, column):
    features = LISTS if pa.types.is_list(column.type) else IDS
    pyarrow.parquet.write_table(pa.table({"click": [0, 1], "ad": column}), path := saved(b""))
    with pytest.raises(Failure, match='"ad" holds IDs'):
        read_events(path, features)
    if column.type != pa.float32():
        with pytest.raises(Failure, match='"ad" holds IDs'):
            read_events(saved("\n".join(map(json.dumps, events(ad=[7] * 1100 + column.to_pylist())))), features)


def test_id_that_lost_no_digit_is_that_id(saved):
    written = ["1e+05", "1.2345678E7", "4.200000000000000000e+01", f"{LONG_ID}.000", LONG_ID, "7e535333"]
    meant = [100000, 12345678, 42, LONG_ID, LONG_ID, "7e535333"]
    assert_reads_as(saved(table(ad=written)), events(ad=meant), IDS)


@pytest.mark.parametrize(
    ("times", "form", "hours"),
    [
        *(([2025030100, 2025030123], "%Y%m%d%H", 23), (["2025030100.0", "", "2025030123.0"], "%Y%m%d%H", 23)),
        *(([20250301, 20250302], "%Y%m%d", 24), ([2503010000, 2503011200], "%y%m%d%H%M", 12)),
        *(([20130606000104008, 20130606010104008], "%Y%m%d%H%M%S%f", 1), ([2025030100, 0, 2025030102], "%Y%m%d%H", 2)),
        ([45322, 48922], "%s", 1),
    ],
)
def test_time_in_one_run_of_digits_stops_until_it_has_the_format_that_is_named(saved, times, form, hours):
    for text in (table(ts=times), json.dumps(events(ts=times))):
        with pytest.raises(Failure, match=f'time_formats = {{ "ts" = "{form}" }}'):
            read_events(saved(text), TIMED)
        read = read_events(saved(text), TIMED.model_copy(update={"time_formats": {"ts": form}}))[0].times
        assert read[-1] - read[0] == pytest.approx(3600 * hours)


@pytest.mark.parametrize("times", [[1710101010, 1710101011], [1740787200123, 1740787200124], [0, 5, 99999]])
def test_counts_since_1970_or_since_the_log_began_need_no_format(saved, times):
    assert_reads_as(saved(table(ts=times)), events(ts=times), TIMED)


@pytest.mark.parametrize(
    ("separator", "prices"), [(";", ["950", "1.036"]), ("\t", ["950", "1.036"]), (";", [*"5" * 900, "1.036"])]
)
def test_point_that_may_group_thousands_stops_until_the_settings_say(saved, separator, prices):
    path = saved(table(separator, size=["17.1"] * len(prices), price=prices))
    with pytest.raises(Failure, match=r'"price" holds 1.036, .* \[files\] decimal'):
        read_events(path, PRICES, size=1000)
    assert read_events(path, PRICES, decimal=",")[0].scales[-1] == 1036
    assert read_events(path, PRICES, decimal=".")[0].scales[-1] == np.float32(1.036)


@pytest.mark.parametrize(("other", "meant"), [("1.250.000", 1036), ("0,5", 1036), ("0.5", 1.036)])
def test_another_number_shows_what_a_point_means(saved, other, meant):
    path = saved(table(size="abc", price=["950", "1.036", other]))
    assert read_events(path, PRICES)[0].scales[1] == np.float32(meant)


@pytest.mark.parametrize("prices", [["1,5", "2", "3"], ["1.5", "2", "3"]])
def test_category_with_a_comma_is_found_by_what_a_bidder_sends(saved, prices):
    path = saved(table(size=["300,250", "728,90", "0,5"], price=prices))
    assert_reads_as(path, events(size=["300,250", "728,90", 0.5], price=[1.5, 2, 3]), PRICES)


def test_older_model_keeps_its_key_for_a_category_with_a_comma(saved):
    path = saved(table(size=["300,250"], price=["1,5"]))
    assert_reads_as(path, events(size=["300.250"], price=[1.5]), PRICES.model_copy(update={"spelling": 2}))


@pytest.mark.parametrize("separator", "\t;")
def test_commas_set_a_lists_members_apart_unless_bars_do(saved, separator):
    path = saved(table(separator, ad=["10000,10007,10021", "10,20", "7"]))
    assert_reads_as(path, events(ad=[[10000, 10007, 10021], [10, 20], [7]]), LISTS)
    path = saved(table(separator, ad=["Food, Drink", "Food, Drink|Cars", "[1,2]"]))
    assert_reads_as(path, events(ad=[["Food, Drink"], ["Food, Drink", "Cars"], [1, 2]]), LISTS)


@pytest.mark.parametrize("key", ["SITE_ID", "siteId", "site id", "site_ids"])
def test_key_that_is_spelt_another_way_stops_a_json_file_unless_the_field_has_a_default(saved, key):
    features, path = FeatureSettings(label="click", categorical=["site_id"]), saved(json.dumps({"click": 1, key: "a"}))
    with pytest.raises(Failure, match=f'has "site_id", but some have "{key}"'):
        read_events(path, features)
    assert len(read_events(path, features.model_copy(update={"defaults": {"site_id": ""}}))[0]) == 1


def test_rare_field_may_be_absent_beside_its_numbered_neighbours(saved):
    features = FeatureSettings(label="click", categorical=["feature_1", "deal"])
    assert len(read_events(saved('{"click": 1, "feature_12": "a"}'), features)[0]) == 1


@pytest.mark.parametrize(
    ("label", "clicks", "roles"),
    [("clicks", [0, 1], {}), ("y", [0, 3], {}), ("clicks", [0, 1], {"weight": "Impressions"})],
)
def test_totals_are_not_taken_for_single_events(saved, label, clicks, roles):
    rows = [{"ad": "a", "Impressions": 43, label: count} for count in clicks]
    as_csv = "".join(",".join(map(str, row)) + "\n" for row in [rows[0], *(row.values() for row in rows)])
    for text in (as_csv, json.dumps(rows)):
        with pytest.raises(Failure, match=r'set \[features\] impressions = "Impressions"'):
            read_events(saved(text), FeatureSettings(label=label, categorical=["ad"], **roles))


def test_users_count_of_earlier_impressions_is_no_total(saved):
    assert len(read_events(saved("ad,impressions,click\na,43,0\nb,138,1\n"), IDS)[0]) == 2


def test_debeziums_updates_are_not_taken_for_more_impressions(saved):
    features = FeatureSettings(label="payload.after.click", categorical=["payload.after.ad"])
    shown, clicked = ({"payload": {"op": op, "after": {"ad": 7, "click": op == "u"}}} for op in "cu")
    assert len(read_events(saved(json.dumps([shown, shown])), features)[0]) == 2
    with pytest.raises(Failure, match="change events"):
        read_events(saved(json.dumps([shown, clicked])), features)
