import numpy as np
import pytest

from tests.service.drafting.logs import init, refusal, write_events, write_log
from tests.support.commands import call

RANDOM, ROWS = np.random.default_rng(0), 300
ADS = [f"ad{n}" for n in range(ROWS)]
SHOWN = RANDOM.lognormal(4, 1, ROWS).astype(int) + 1
CLICKS = RANDOM.binomial(SHOWN, 0.02)
COST = (CLICKS * RANDOM.uniform(0.2, 2, ROWS)).round(2)


def roles(config):
    return config.features.label, config.features.impressions, config.features.fields


def test_two_rows_are_enough(tmp_path):
    (tmp_path / "log.csv").write_text("ad_id,impressions,clicks\na,43,0\nb,138,1\n")
    assert roles(init(tmp_path, "log.csv")[0]) == ("clicks", "impressions", ("ad_id",))


@pytest.mark.parametrize(
    ("impressions", "clicks"),
    [
        *(("Impr.", "Clicks"), ("Impression", "Click"), ("imps", "clk"), ("views", "clicks"), ("n", "clicks")),
        *(("Impressions", "Link clicks"), ("Ad server impressions", "Ad server clicks"), ("show_cnt", "click_cnt")),
        *(("numImpressions", "numClicks"), ("sum(impressions)", "sum(clicks)"), ("Impressionen", "Klicks")),
    ],
)
def test_counts_are_found_under_the_names_of_reports(tmp_path, impressions, clicks):
    write_log(tmp_path, **{clicks: CLICKS, impressions: SHOWN, "ad_id": ADS})
    assert roles(init(tmp_path, "log.csv")[0]) == (clicks, impressions, ("ad_id",))


def test_nested_counts_as_text_and_with_no_zero(tmp_path):
    metrics = [{"impressions": str(shown * 100), "clicks": str(shown)} for shown in SHOWN]
    write_events(tmp_path, [{"ad": ad, "metrics": each} for ad, each in zip(ADS, metrics, strict=True)])
    assert roles(init(tmp_path, "log.jsonl")[0]) == ("metrics.clicks", "metrics.impressions", ("ad",))


def test_what_was_worked_out_from_the_outcome_is_left_out(tmp_path):
    results = {
        "CTR": [f"{rate:.2%}" for rate in CLICKS / SHOWN],
        "Avg. CPC": [f"${cost / clicks:.2f}" if clicks else "--" for cost, clicks in zip(COST, CLICKS, strict=True)],
        "Cost": COST,
        "Conversions": RANDOM.binomial(CLICKS, 0.1),
        "Unique clicks": np.minimum(CLICKS, 3),
        "has_click": CLICKS > 0,
        "a": (CLICKS / SHOWN).round(4),
        "b": COST,
        "c": (SHOWN * RANDOM.uniform(0.7, 1, ROWS)).astype(int),
    }
    known = {"device": RANDOM.choice(["phone", "tv"], ROWS), "position": RANDOM.integers(1, 4, ROWS)}
    known |= {"max_cpc": RANDOM.uniform(0.1, 9, ROWS), "ctr_7d": RANDOM.uniform(0, 0.05, ROWS)}
    write_log(tmp_path, impressions=SHOWN, clicks=CLICKS, **results, **known)
    assert init(tmp_path, "log.csv")[0].features.fields == tuple(known)


def test_so_it_is_where_every_row_has_clicks(tmp_path):
    clicks = CLICKS + 2
    write_log(tmp_path, ad=ADS, impressions=SHOWN + 9, clicks=clicks, spend=COST + 1, x=((COST + 1) / clicks).round(3))
    assert init(tmp_path, "log.csv")[0].features.fields == ("ad",)


@pytest.mark.parametrize(
    ("columns", "label"),
    [
        ({"impressions": SHOWN}, "click"),
        ({"views": SHOWN}, "click"),
        ({"views": [900, 10, 10, 10, 10] * 60}, "click"),
        ({"impression": 5000 + np.arange(ROWS)}, "clicks"),
        ({"user_impressions": SHOWN}, "clicks"),
        ({"impressions": SHOWN, "clicks": CLICKS}, "clicked"),
        ({"impressions": SHOWN, "clicks": CLICKS}, "label"),
    ],
)
def test_counts_of_the_past_beside_one_impression_are_no_totals(tmp_path, columns, label):
    write_log(tmp_path, site=list("abc") * 100, **columns, **{label: [1, 0, 0, 0, 0] * 60})
    assert roles(init(tmp_path, "log.csv")[0])[:2] == (label, None)


def test_counts_are_found_in_a_file_with_no_header(tmp_path):
    rows = zip(CLICKS, SHOWN, strict=True)
    (tmp_path / "log.tsv").write_text("".join(f"{clicks}\t{shown}\ta\n" for clicks, shown in rows))
    assert roles(init(tmp_path, "log.tsv")[0]) == ("column1", "column2", ("column3",))


def test_with_a_label_in_front_they_are_fields(tmp_path):
    rows = zip([1, -1, -1] * 100, CLICKS, SHOWN, strict=True)
    (tmp_path / "log.tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    assert roles(init(tmp_path, "log.tsv")[0]) == ("column1", None, ("column2", "column3"))


@pytest.mark.parametrize(("shown", "clicks"), [(SHOWN, CLICKS), (SHOWN * 0 + 500, CLICKS * 10)])
def test_impressions_under_an_unknown_name_are_asked_for(tmp_path, shown, clicks):
    write_log(tmp_path, ad=ADS, weergaven=shown, clicks=clicks)
    assert "with --impressions" in refusal(tmp_path, "log.csv", status=2)
    assert "whole numbers" in refusal(tmp_path, "log.csv", "--impressions", "ad", status=2)
    assert roles(init(tmp_path, "log.csv", "--impressions", "Weergaven")[0]) == ("clicks", "weergaven", ("ad",))


def test_clicks_beside_non_clicks_are_not_taken_for_single_impressions(tmp_path):
    write_log(tmp_path, ad=ADS, non_clicks=SHOWN - CLICKS, clicks=CLICKS)
    assert "their sum" in refusal(tmp_path, "log.csv", status=2)


@pytest.mark.slow
def test_model_from_the_draft_scores_the_rate_of_the_impressions(tmp_path):
    write_log(tmp_path, ad=list("abc") * 100, impressions=[f"{n:,}" for n in SHOWN * 3], clicks=CLICKS * 3)
    init(tmp_path, "log.csv")
    call(tmp_path, "train", "log.csv", "--save")
    scores = np.array(call(tmp_path, "predict", "log.csv").stdout.split()[1:], float)
    assert scores.mean() == pytest.approx(0.02, rel=0.25)
