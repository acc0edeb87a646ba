import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from onnstream.service.drafting.kinds import judge
from tests.service.drafting.logs import init, write_log

COUNT = 1500
CLICKS = np.random.default_rng(1).random(COUNT) < 0.1
SITES = list("abc") * (COUNT // 3)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def verdict_on(cells, name="x"):
    return judge(name, np.asarray(cells, object).tolist(), CLICKS.astype(float).tolist())


def lists_of(random, members, mark=",", lengths=(1, 2, 3, 4)):
    return [mark.join(sorted(random.choice(members, random.choice(lengths), replace=False))) for _ in range(COUNT)]


@pytest.mark.parametrize(
    "write",
    [
        np.ndarray.tolist,
        lambda vector: json.dumps(vector.tolist()),
        lambda vector: str(vector * 1e-5),
        lambda vector: vector[:2].tolist(),
        lambda vector: (vector * 40).clip(-127, 127).astype(int).tolist(),
        lambda vector: (vector > 1).astype(int).tolist(),
        *(lambda vector, mark=mark: mark.join(f"{number:.3f}" for number in vector) for mark in ",|; "),
    ],
)
def test_vector_is_left_out_however_it_is_written(random, write):
    vectors = list(map(write, random.normal(size=(30, 12))))  # one for each ad, so that they come again
    verdict = judge("x", [vectors[n % 30] for n in range(COUNT)], CLICKS.astype(float).tolist())
    assert (verdict.kind, verdict.reason[:8]) == ("left_out", "a vector")


def test_lists_of_numbered_codes_are_no_vectors(random):
    padded = [[*random.integers(1, 5000, 4).tolist(), 0, 0, 0, 0] for _ in range(COUNT)]
    taxonomy = lists_of(random, ["1.1", "1.2", "2.5", "3.15", "4.1"], "|")
    assert [judge("x", cells, [0.0] * COUNT).kind for cells in (padded, taxonomy)] == ["multi_valued"] * 2


@pytest.mark.parametrize(
    "name",
    ["secs_since_last", "msSinceLastAd", "user.days_ago", "timesincelast", "site_latency", "payprice", "ad_freq"],
)
def test_amount_is_known_by_its_name(random, name):
    assert verdict_on(random.integers(0, 10**6, COUNT), name).kind == "numeric"


@pytest.mark.parametrize(
    ("draw", "kind"),
    [
        (lambda random: random.exponential(3600, COUNT), "numeric"),
        (lambda random: random.lognormal(9, 2, COUNT), "numeric"),
        (lambda random: random.normal(200, 40, COUNT), "numeric"),
        (lambda random: np.where(random.random(COUNT) < 0.4, -1, random.exponential(500, COUNT)), "numeric"),
        (lambda random: random.exponential(100, COUNT).astype(int) * 1000, "numeric"),
        (lambda random: random.integers(0, 500, COUNT), "categorical"),
        (lambda random: random.choice(random.lognormal(9, 2, 100), COUNT), "categorical"),
        (lambda random: random.integers(0, 10**9, 5000)[random.zipf(1.2, COUNT) % 5000], "categorical"),
        (lambda random: np.arange(COUNT) * 3, "left_out"),
    ],
)
def test_amount_is_told_from_a_code_by_its_values(random, draw, kind):
    assert verdict_on(draw(random).astype(int)).kind == kind


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "propensity") for name in ("propensity", "Propensity Score", "pscore", "ext.actionProb", "p_choice")),
        *((name, "left_out") for name in ("prob", "inverse_propensity", "ips_weight")),
        *((name, "numeric") for name in ("purchase_propensity", "viewability_prob", "weight")),
        ("sample_weight", "weight"),
    ],
)
def test_what_the_server_logs_about_its_choice_is_no_field(random, name, kind):
    assert verdict_on(random.uniform(0.01, 1, COUNT), name).kind == kind


@pytest.mark.parametrize(
    ("name", "share", "on", "off"),
    [
        ("install", 0.3, 1, 0),
        ("install", 0.02, True, False),
        ("install", 0, 1, 0),
        ("x", 0.1, 2.5, None),
        ("x", 0.5, "store", "none"),
        ("x", 0.2, 40, -1),
    ],
)
def test_column_that_is_set_only_on_clicks_is_a_leak(random, name, share, on, off):
    verdict = verdict_on([on if click and random.random() < share else off for click in CLICKS], name)
    assert (verdict.kind, verdict.reason[:6]) == ("left_out", "a leak")


def test_install_is_a_leak_though_a_few_follow_a_mere_view(random):
    assert verdict_on(random.random(COUNT) < np.where(CLICKS, 0.3, 0.005), "install").kind == "left_out"


@pytest.mark.parametrize(("name", "on_clicks", "elsewhere"), [("x", 0.3, 0.01), ("is_installed", 0.4, 0.2)])
def test_strong_field_is_no_leak(random, name, on_clicks, elsewhere):
    assert verdict_on(random.random(COUNT) < np.where(CLICKS, on_clicks, elsewhere), name).kind == "categorical"


def test_one_rare_value_on_a_click_is_chance():
    assert verdict_on(np.arange(COUNT) == CLICKS.argmax()).kind == "categorical"


TAGS, SHORT_IDS = [str(10000 + 7 * n) for n in range(30)], [str(101 + 13 * n) for n in range(30)]
AGENT = "Mozilla/5.0 (Linux; Android 1{}) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/120.0 Safari/537.36"


@pytest.mark.parametrize("separator", ",\t;")
def test_lists_in_cells_are_told_from_other_text_with_commas(tmp_path, random, separator):
    lists = {
        "a": lists_of(random, TAGS),
        "b": lists_of(random, TAGS, lengths=(1, 2)),
        "c": lists_of(random, SHORT_IDS),
        "d": lists_of(random, ["news", "red shoes", "sport", "cars", "food"], ", "),
        "e": lists_of(random, ["300x250", "728x90", "320x50", "160x600"]),
        "f": lists_of(random, ["IAB1", "IAB2-3", "IAB7", "IAB9"], ";"),
        "g": lists_of(random, TAGS, " "),
    }
    texts = {
        "h": ["300,250", "728,90", "160,600", "250,250"],
        "size": ["1920,1080", "390,844", "1,1"],
        "n": ["640,480", "1024,768"],
        "i": ["Austin, TX", "Paris, TX", "Salem, OR", "London"],
        "j": [AGENT.format(n) for n in range(4)],
        "k": ["Buy now, pay later", "Fast, cheap and good for you, they say.", "Shoes for all the family"],
        "l": ["en-US,en;q=0.9", "de-DE,de;q=0.9,en;q=0.8", "en"],
        "m": ["iPhone 12", "Pixel 7", "SW1A 1AA", "A52 5G"],
    }
    columns = lists | {name: random.choice(values, COUNT) for name, values in texts.items()}
    write_log(tmp_path, separator, click=CLICKS.astype(int), **columns)
    features = init(tmp_path, "log.csv")[0].features
    assert (features.multi_valued, features.categorical) == (tuple(lists), tuple(texts))


@pytest.mark.parametrize("separator", ",\t;")
@pytest.mark.parametrize("write", [lambda n: f"{n / 100:g}".replace(".", ","), lambda n: f"{n * 12345:,}"])
def test_number_with_commas_is_no_list(tmp_path, random, separator, write):
    write_log(tmp_path, separator, click=CLICKS.astype(int), x=list(map(write, random.integers(1, 999, COUNT))))
    assert init(tmp_path, "log.csv")[0].features.numeric == ("x",)


def test_draft_gives_the_role_and_the_reasons(tmp_path, random):
    columns = {
        "click": CLICKS,
        "site": SITES,
        "embedding": pa.array(random.normal(size=(COUNT, 8)).tolist(), pa.list_(pa.float32(), 8)),
        "secs_since_last": random.integers(0, 86_400, COUNT),
        "propensity": random.choice([0.1, 0.8], COUNT),
        "pscore": random.choice([0.1, 0.8], COUNT),
        "install": (CLICKS & (random.random(COUNT) < 0.2)).astype(int),
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "log.parquet")
    config, said = init(tmp_path, "log.parquet")
    features = config.features
    assert (features.fields, features.propensity) == (("site", "secs_since_last"), "propensity")
    for omission in ('"embedding": a vector of 8', '"install": a leak', '"pscore": "propensity" is the propensity'):
        assert omission in said
