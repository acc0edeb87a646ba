"""What `init` writes down lets the reader, which guesses nothing, read the file as it was meant."""

from datetime import UTC, datetime, timedelta

import pytest

from onnstream.stream.files.reading import Files
from onnstream.stream.files.selection import Selection
from tests.service.drafting.logs import init, refusal, write_log
from tests.stream.files.reading import read_events
from tests.support.commands import call

CLICKS, SITES = [1, 0, 0, 0, 0] * 12, list("abc") * 20
START = datetime(2025, 3, 1, tzinfo=UTC)


def as_train_reads(path, config):
    files = Files([path], config.files, config.limits, Selection.for_learning(config.features))
    return [record for block in files.blocks() for record in block.records()]


@pytest.mark.parametrize(
    ("separator", "written", "meant"),
    [
        (";", ("1.036", "950"), (1036, 950)),
        ("\t", ("1.036", "950"), (1036, 950)),
        (";", ("1.036", "2.500"), (1.036, 2.5)),
        (";", ("1,036", "2,500"), (1.036, 2.5)),
        (";", ("1,036", "950"), (1036, 950)),
        (",", ("1,036", "950"), (1036, 950)),
        (";", ("1.036", "25.000,5"), (1036, 25000.5)),
        (";", ("1.036", "0.5"), (1.036, 0.5)),
    ],
)
def test_decimal_mark_is_written_down(tmp_path, separator, written, meant):
    write_log(tmp_path, separator, click=CLICKS, site=SITES, price=written * 30, osv=["17.1"] * 60)
    config, _ = init(tmp_path, "log.csv")
    assert (config.features.numeric, bool(config.files.decimal)) == (("price",), True)
    assert tuple(float(row["price"]) for row in as_train_reads(tmp_path / "log.csv", config)[:2]) == meant


def test_mark_that_only_a_column_left_out_shows_is_written_down_too(tmp_path):
    write_log(tmp_path, ";", click=CLICKS, price=["1.036", "2.500"] * 30, dwell=["1,5" if c else "" for c in CLICKS])
    assert as_train_reads(tmp_path / "log.csv", init(tmp_path, "log.csv")[0])[0]["price"] == "1036"


@pytest.mark.parametrize("form", ["%Y%m%d%H", "%y%m%d%H%M", "%Y%m%d%H%M%S000", "%Y%m%d%H.0"])
def test_packed_time_gets_its_format_though_a_row_is_broken(tmp_path, form):
    times = [START + timedelta(hours=n) for n in range(59)]
    write_log(tmp_path, click=CLICKS, site=SITES, ts=[*(time.strftime(form) for time in times), "?"])
    config, _ = init(tmp_path, "log.csv")
    read = read_events(tmp_path / "log.csv", config.features, **dict(config.files))[0]
    assert read.times.tolist() == [time.timestamp() for time in times]


def test_seconds_since_the_log_began_are_stated_to_be_a_count(tmp_path):
    times = range(100_000, 160_000, 1000)
    converted = [time + 50 if n % 10 == 0 else -1 for n, time in enumerate(times)]
    write_log(tmp_path, timestamp=times, click=CLICKS, site=SITES, conversion_timestamp=converted)
    config, _ = init(tmp_path, "log.csv")
    assert (config.features.time, config.conversions.column) == ("timestamp", "conversion_timestamp")
    assert len(as_train_reads(tmp_path / "log.csv", config)) == 60


def test_spreadsheets_count_of_days_is_no_amount(tmp_path):
    write_log(tmp_path, click=CLICKS, site=SITES, date=[45717 + n / 24 for n in range(60)])
    assert init(tmp_path, "log.csv")[0].features.fields == ("site",)


def test_ids_turned_into_doubles_are_named(tmp_path):
    write_log(tmp_path, click=CLICKS, user=[float(2**62 + 4096 * (n % 7)) for n in range(60)])
    assert '`train` will stop at this: log.csv: "user" holds IDs' in call(tmp_path, "init", "log.csv").stderr


def test_databases_nulls_and_escapes_are_drafted_as_they_were_meant(tmp_path):
    (tmp_path / "log.tsv").write_text("click\tshop\tprice\n" + "1\tMacy\\'s\t\\N\n0\t\\N\t1.5\n0\tMacy\\'s\t2\n")
    config, _ = init(tmp_path, "log.tsv")
    assert (config.features.categorical, config.features.numeric) == (("shop",), ("price",))
    assert [row["shop"] for row in as_train_reads(tmp_path / "log.tsv", config)] == ["Macy's", "", "Macy's"]


def test_key_that_the_reader_asks_for_can_be_given_to_init(tmp_path, monkeypatch):
    (tmp_path / "log.tsv").write_text("click\tfolder\n1\tC\n0\tD\n", "utf-16")
    assert "ONNSTREAM_FILES__ENCODING" in refusal(tmp_path, "log.tsv")
    with monkeypatch.context() as patch:
        patch.setenv("ONNSTREAM_FILES__ENCODING", "utf-16")
        init(tmp_path, "log.tsv")
    assert 'encoding = "utf-16"' in (tmp_path / "onnstream.toml").read_text()


def test_vowpal_wabbits_label_weight_and_tag_keep_their_meanings(tmp_path):
    lines = [
        f"{2 * click - 1} {1 if click else 10} 't{n % 4}|ad id={n % 7} clicks:{n % 3} impressions:{n + 3} |words a b"
        for n, click in enumerate(CLICKS)
    ]
    (tmp_path / "log.vw").write_text("\n".join(lines))
    config, _ = init(tmp_path, "log.vw")
    features = config.features
    assert (features.label, features.weight, features.impressions) == ("label", "weight", None)
    assert (features.fields, features.multi_valued) == (("ad.id", "ad.clicks", "ad.impressions", "words"), ("words",))
    assert len(read_events(tmp_path / "log.vw", features)[0]) == 60


def test_vowpal_wabbits_sparse_names_are_one_list_and_its_usual_amounts_stay_fields(tmp_path):
    lines = [
        f"{2 * click - 1} |f price:{n % 9}.5 bias:1 {n}:1 {n + 100}:1 7:1 |q w{n % 23}:0.{n + 1} |d os{n % 3}:1 "
        f"|u age:{20 + n % 7}.5{f' spent:{n}.5' * (n % 3 == 0)}{f' visits:{n}.5' * (n % 4 == 0)}"
        for n, click in enumerate(CLICKS * 20)
    ]
    (tmp_path / "log.vw").write_text("\n".join(lines))
    features = init(tmp_path, "log.vw")[0].features
    assert features.multi_valued == ("f:names", "q:names", "d:names")
    assert (features.categorical, features.numeric) == ((), ("f.price", "u.age", "u.spent", "u.visits"))
    assert read_events(tmp_path / "log.vw", features)[0].bag_sizes[0].tolist() == [5, 1, 1]


@pytest.mark.parametrize(("other", "guess", "meant"), [("\\N", "backslash", "a\tb"), ("c", "none", "a\\tb")])
def test_guess_about_backslashes_is_written_down(tmp_path, other, guess, meant):
    write_log(tmp_path, "\t", click=CLICKS, site=["a\\tb", "b", other] * 20)
    config, _ = init(tmp_path, "log.csv")
    assert (config.files.escapes, as_train_reads(tmp_path / "log.csv", config)[0]["site"]) == (guess, meant)
