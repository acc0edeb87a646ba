"""Inputs that other systems have been reported to misread or refuse, each taken through the commands."""

import csv
import io
import json
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from onnstream.service.config import load_config
from onnstream.stream.kafka.probe import sample_messages
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.store.store import Store
from tests.support.commands import call, call_json
from tests.support.processes import write_config
from tests.support.servers import serving

ROWS = 60
CLICKS = [int(n % 5 == 0 or n % 12 == 0) for n in range(ROWS)]
SITES = ["a", "b", "c"] * (ROWS // 3)
TIMES = [datetime(2025, 3, 1, tzinfo=UTC) + timedelta(minutes=50 * n) for n in range(ROWS)]
QUICK = {"TABLE__MEMORY_MB": "8", "LEARN__BATCH_SIZE": "10", "LEARN__METRICS_PORT": "0"}


@pytest.fixture(autouse=True)
def small_table_and_batches(monkeypatch):
    for key, value in QUICK.items():
        monkeypatch.setenv(f"ONNSTREAM_{key}", value)


def rows_of(**columns):
    columns = {"click": CLICKS, "site": SITES} | columns
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def cycle(*values):
    return [values[n % len(values)] for n in range(ROWS)]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_json_lines(rows, **layout):
    return "".join(json.dumps(row, **layout) + "\n" for row in rows)


def as_parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.table({"click": CLICKS, "site": SITES} | columns), file)
    return file.getvalue()


class Site:
    """A working folder, whose file or folder of events is called `log`."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *arguments, status=0):
        return call(self.folder, *arguments, status=status)

    def save(self, content, name="log"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def configure(self, sections=None, **features):
        write_config(self.folder, features={"label": "click", "categorical": ["site"]} | features, **sections or {})

    def draft(self, content):
        self.save(content)
        self("init", "log")
        return self.config.features

    @property
    def config(self):
        return load_config(self.folder / "onnstream.toml")

    @property
    def published(self):
        return [
            manifest for manifest in Store(self.config.store.url).catalog().manifests.values() if not manifest.held_by
        ]

    def scores(self, name="log"):
        """Two files get the same ones only if every row has the same label and the same IDs."""
        assert call_json(self.folder, "train", name, "--predictions", "scores")["rejected"] == 0
        return (self.folder / "scores").read_text().splitlines()[1:]

    def assert_learns_as(self, events):
        self.save(as_json_lines(events), "clean")
        scores = self.scores()
        assert len(scores) == len(events)
        assert scores == self.scores("clean")

    def assert_means(self, events, broker):
        """To `train`, to `predict`, and to a learner that `produce` feeds."""
        self.assert_learns_as(events)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ONNSTREAM_KAFKA__BOOTSTRAP_SERVERS", broker.address)
            patch.setenv("ONNSTREAM_KAFKA__TOPIC", topic := broker.new_topic())
            self("produce", "log")
        self.save(b"\n".join(sample_messages(KafkaSettings(bootstrap_servers=broker.address), topic, 1000)), "sent")
        self("train", "clean", "--save")
        expected = self("predict", "clean").stdout
        assert len(expected.splitlines()) == 1 + len(events)
        assert self("predict", "log").stdout == self("predict", "sent").stdout == expected


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_quote_that_spans_whole_rows_of_a_tsv_is_text(site):
    rows = rows_of(note=cycle('"red shoes', "", "", 'tv 55"', ""), ad=cycle(1, 2))[:5]
    assert site.draft("".join("\t".join(map(str, row)) + "\n" for row in [rows[0], *(r.values() for r in rows)]))
    site.configure(categorical=["site", "ad"])
    site.assert_learns_as(rows)


def test_request_gets_the_score_of_pandas_true_and_a_refusal_for_a_bare_nan(site):
    site.configure(categorical=["site", "is_app"])
    site.save(as_csv(rows_of(is_app=cycle(True, False))))
    site("train", "log", "--save")
    of_true = float(site("predict", "log").stdout.split()[1])
    with serving(site.folder) as server:
        server.wait_for_version(1)
        known, unknown = server.predict(features={"site": "a"}, candidates=[{"is_app": True}, {"is_app": "?"}])["ctr"]
        assert known == pytest.approx(of_true, abs=1e-6) != unknown
        headers = {"Content-Type": "application/json"}
        assert server.post("/predict", content=b'{"features": {"site": NaN}}', headers=headers).is_client_error


def test_id_in_a_parquet_decimal_with_a_scale_is_that_id(site):
    ids = cycle(100000, 0, 7, 120)
    assert "ad_id" in site.draft(as_parquet(ad_id=pa.array(map(Decimal, ids), pa.decimal128(38, 9)))).categorical
    site.save(as_json_lines(rows_of(ad_id=ids)), "clean")
    site("train", "clean", "--save")
    assert site("predict", "log").stdout == site("predict", "clean").stdout


@pytest.mark.parametrize("write", [as_csv, as_json_lines])
def test_ids_that_a_spreadsheet_rounded_stop_every_command(site, write):
    site.save(write(rows_of(ad_id=cycle("99999", "1.23457E+11", "100001", "7e535333"))))
    site.configure(categorical=["site", "ad_id"])
    for command in (("train", "log", "--save"), ("check", "log")):
        done = site(*command, status=1)
        assert '"ad_id" holds IDs such as 1.23457E+11' in done.stderr + done.stdout
    assert not site.published


def test_rows_of_totals_give_their_click_rates_from_a_file_and_from_a_topic(site, kafka_broker, monkeypatch):
    monkeypatch.delenv("ONNSTREAM_LEARN__BATCH_SIZE")
    random, rates = np.random.default_rng(0), {"a": 0.01, "b": 0.03}
    shown = zip("ab" * 200, random.integers(0, 400, 400).tolist(), strict=True)
    site.save(as_csv([{"ad_id": ad, "impressions": n, "clicks": random.binomial(n, rates[ad])} for ad, n in shown]))
    site.save("ad_id\na\nb\n", "ads")
    site.configure(label="clicks", categorical=["ad_id"])
    assert 'set [features] impressions = "impressions"' in site("train", "log", status=1).stderr

    kafka = {"bootstrap_servers": kafka_broker.address, "topic": kafka_broker.new_topic()}
    for store, commands in (
        ("a", [("train", "log", "--save")]),
        ("b", [("produce", "log"), ("learn", "--stop-at-end")]),
    ):
        sections = {"kafka": kafka, "store": {"url": store}}
        site.configure(sections, label="clicks", impressions="impressions", categorical=["ad_id"])
        for command in commands:
            site(*command)
        assert list(map(float, site("predict", "ads").stdout.split()[1:])) == pytest.approx([0.01, 0.03], rel=0.25)


def test_vowpal_wabbits_log_is_drafted_and_means_what_its_events_do(site, kafka_broker):
    rows = rows_of(ad=cycle(1, 2), word=cycle("red", "blue", "green", "pink"))
    lines = (
        f"{2 * row['click'] - 1} |page site={row['site']} |ad id={row['ad']} |q shoes {row['word']}\n" for row in rows
    )
    features = site.draft("".join(lines))
    assert (features.label, features.categorical, features.multi_valued) == ("label", ("page.site", "ad.id"), ("q",))
    events = [
        {
            "label": row["click"],
            "weight": 1,
            "page": {"site": row["site"]},
            "ad.id": row["ad"],
            "q": ["shoes", row["word"]],
        }
        for row in rows
    ]
    site.assert_means(events, kafka_broker)


@pytest.mark.parametrize("written", ["['news', '{}']", '["news","{}"]', "{{news,{}}}"])
def test_list_written_in_a_cell_is_a_list(site, written):
    others = cycle("food", "cars")
    assert site.draft(as_csv(rows_of(tags=map(written.format, others)))).multi_valued == ("tags",)
    site.assert_learns_as(rows_of(tags=[["news", other] for other in others]))


def test_no_break_space_is_trimmed_like_any_other(site):
    site.configure()
    site.save(as_csv(rows_of(site=[name + "\u00a0" * (n % 2) for n, name in enumerate(SITES)])))
    site.assert_learns_as(rows_of())


@pytest.mark.parametrize(("yes", "no"), [((1, 2, 3), 0), (("t",), "f"), ((1,), ""), ((1.0,), "NA")])
def test_click_is_the_label_however_it_is_written_and_a_flag_is_not(site, yes, no):
    clicks = [yes[n % len(yes)] if click else no for n, click in enumerate(CLICKS)]
    features = site.draft(as_csv(rows_of(is_app=cycle("true", "false"), click=clicks)))
    assert (features.label, features.fields) == ("click", ("site", "is_app"))
    site.assert_learns_as(rows_of(is_app=cycle(True, False)))


def test_topic_of_impressions_gets_a_question_and_then_a_join(site, kafka_broker):
    impressions, clicks = kafka_broker.new_topic(), kafka_broker.new_topic()
    events = [
        {"request": f"r{n}", "site": SITES[n], "viewable": n % 2, "ts": TIMES[n].timestamp()} for n in range(ROWS)
    ]
    kafka_broker.send(impressions, events)
    kafka_broker.send(clicks, [{"request": event["request"], "ts": event["ts"]} for event in events[::5]])
    init = ("init", "--topic", impressions, "--broker", kafka_broker.address)
    question = site(*init, status=2).stderr
    assert "If viewable is the outcome, say so with --label" in question
    assert "--clicks-topic NAME to draft [join]" in question

    site(*init, "--clicks-topic", clicks)
    config = site.config
    assert (config.join.clicks_topic, config.join.id, config.features.time) == (clicks, "request", "ts")
    assert config.features.fields == ("site", "viewable", "hour(ts)", "weekday(ts)")
    assert {line.split()[0] for line in site("check").stdout.splitlines()} == {"ok"}


def test_words_for_nothing_are_missing_among_numbers_and_na_stays_namibia(site):
    prices = cycle(1.5, "NA", 20, "null", 300.25, "nan", 4, "\\N")
    features = site.draft(as_csv(rows_of(price=prices, country=cycle("NA", "DE", "", "FR"))))
    assert (features.numeric, features.categorical) == (("price",), ("site", "country"))
    numbers = [None if isinstance(price, str) else price for price in prices]
    site.assert_learns_as(rows_of(price=numbers, country=cycle("NA", "DE", None, "FR")))
    site.save(as_json_lines(rows_of(price=numbers, country=cycle(None, "DE", None, "FR"))), "without")
    assert site.scores() != site.scores("without")


@pytest.mark.parametrize(
    ("separator", "written"),
    [
        (",", ("1 036", "25 000", "987", "4")),
        (",", ("1,036", "25,000", "987", "4")),
        ("\t", ("1,036.0", "25,000", "987", "4")),
        (";", ("1\u00a0036", "25.000,0", "987", "4,0")),
    ],
)
def test_init_reads_grouped_numbers_as_train_does(site, separator, written):
    features = site.draft(as_csv(rows_of(reach=cycle(*written)), delimiter=separator))
    assert features.numeric == ("reach",)
    assert "4 to 25000" in (site.folder / "onnstream.toml").read_text()
    site.assert_learns_as(rows_of(reach=cycle(1036, 25000, 987, 4)))


def bid_requests():
    return [
        {
            "id": f"request-{n}",
            "imp": [{"tagid": f"a{n % 4}", "bidfloor": 0.5 + n % 7, "banner": {"w": 300}}],
            "user": {"data": [{"segment": [{"id": f"s{n % 3}"}, {"id": "s9"}]}]},
            "click": CLICKS[n],
        }
        for n in range(ROWS)
    ]


def as_avro(events):
    def record(name, **fields):
        return {"type": "record", "name": name, "fields": [{"name": key, "type": t} for key, t in fields.items()]}

    def array(items):
        return {"type": "array", "items": items}

    imp = record("Imp", tagid="string", bidfloor="double", banner=["null", record("Banner", w="int")])
    user = record("User", data=array(record("Data", segment=array(record("Segment", id="string")))))
    file = io.BytesIO()
    fastavro.writer(file, record("Request", id="string", imp=array(imp), user=user, click="int"), events, "deflate")
    return file.getvalue()


def as_nested_parquet(events):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.Table.from_pylist(events), file)
    return file.getvalue()


@pytest.mark.parametrize("write", [as_json_lines, as_nested_parquet, as_avro])
def test_openrtb_gets_paths_into_its_lists(site, write):
    features = site.draft(write(bid_requests()))
    assert features.categorical == ("imp[0].tagid", "imp[0].banner.w")
    assert (features.numeric, features.multi_valued) == (("imp[0].bidfloor",), ("user.data[*].segment[*].id",))
    site.assert_learns_as(bid_requests())


@pytest.mark.parametrize("form", ["%Y%m%d%H", "%y%m%d%H"])
def test_time_in_one_run_of_digits_gives_the_hour(site, form):
    features = site.draft(as_csv(rows_of(hour=[time.strftime(form) for time in TIMES])))
    assert features.categorical == ("site", "hour(hour)", "weekday(hour)")
    site.assert_learns_as(rows_of(hour=[time.replace(minute=0).isoformat() for time in TIMES]))


def long_log():
    random, count = np.random.default_rng(0), 20_000
    sites = random.integers(0, 10, count)
    clicks = random.random(count) < 0.2 + sites / 50
    return [
        {"click": int(c), "site": int(s), "ts": 1_740_787_200 + 30 * n}
        for n, (c, s) in enumerate(zip(clicks, sites, strict=True))
    ]


@pytest.mark.parametrize(
    ("order", "kinds"),
    [
        (lambda row: row["ts"], set()),
        (lambda row: row["click"], {"rate_shift"}),
        (lambda row: -row["ts"], {"time_reversed"}),
    ],
    ids=["in time order", "by label", "newest first"],
)
def test_log_sorted_by_anything_but_time_gets_a_warning(site, monkeypatch, order, kinds):
    monkeypatch.setenv("ONNSTREAM_LEARN__BATCH_SIZE", "256")
    site.configure(time="ts")
    site.save(as_csv(sorted(long_log(), key=order)))
    raised = {warning["kind"] for warning in call_json(site.folder, "train", "log")["warnings"]}
    assert raised >= kinds
    assert bool(raised) == bool(kinds)


def on_a_topic(site, broker, messages):
    broker.send(topic := broker.new_topic(), messages)
    site.configure({"kafka": {"bootstrap_servers": broker.address, "topic": topic}})
    return topic


def test_keys_in_upper_case_get_a_warning_and_no_model_is_published(site, kafka_broker):
    on_a_topic(site, kafka_broker, [{"click": row["click"], "SITE": row["site"]} for row in rows_of()] * 5)
    assert '"site" (did you mean "SITE"?)' in site("check", status=1).stdout
    assert "WARNING" in site("learn", "--stop-at-end").stderr
    assert not site.published


def test_label_left_out_when_zero_publishes_nothing_until_it_has_a_default(site, kafka_broker):
    events = [{"site": row["site"]} | ({"click": 1} if row["click"] else {}) for row in rows_of()] * 5
    topic = on_a_topic(site, kafka_broker, events)
    assert "defaults" in site("check", status=1).stdout
    assert "defaults" in site("learn", "--stop-at-end").stderr
    assert not site.published

    drafted = Site(site.folder / "drafted")
    drafted.folder.mkdir()
    drafted("init", "--topic", topic, "--broker", kafka_broker.address)
    assert drafted.config.features.defaults == {"click": 0}
    drafted("learn", "--stop-at-end")
    assert drafted.published[-1].events == len(events)


def test_folder_from_spark_is_read_in_order_of_name(site, kafka_broker):
    rows = rows_of()
    parts = {"part-00002-c.csv": as_csv(rows[30:]), "part-00001-b.csv": "", "part-00000-a.csv": as_csv(rows[:30])}
    for name, content in (parts | {"_SUCCESS": "", "._SUCCESS.crc": "crc\0", ".part-00000-a.csv.crc": "crc\0"}).items():
        site.save(content, f"log/{name}")
    assert "60 events" in site("init", "log").stdout
    site.assert_means(rows, kafka_broker)
    assert call_json(site.folder, "train", "log", "--holdout", 0.5)["measured_events"] == 30


def test_folder_named_for_a_day_is_a_column(site):
    days = ["2025-03-01", "2025-03-02"]
    for day in days:
        site.save(as_parquet(), f"log/day={day}/part-0.parquet")
    site("init", "log")
    assert "weekday(day)" in site.config.features.fields
    site.configure(categorical=["site", "day"])
    site.assert_learns_as([row | {"day": day} for day in days for row in rows_of()])


def test_parquet_uuid_is_its_usual_text(site):
    ids = [uuid.UUID(int=(2**127 + n) * 5 // 3) for n in range(ROWS)]
    users, unused = (pa.array([each.bytes for each in column], pa.uuid()) for column in (cycle(*ids[:4]), ids))
    assert site.draft(as_parquet(user=users, id=unused)).fields == ("site", "user")
    site.assert_learns_as(rows_of(user=map(str, cycle(*ids[:4]))))


def test_bare_nan_costs_an_event_only_in_a_configured_field(site, kafka_broker):
    site.configure()
    site.save(as_json_lines(rows_of(note=cycle(float("nan"), 1.5))))
    site.assert_means(rows_of(), kafka_broker)
    site.configure(numeric=["note"])
    assert call_json(site.folder, "train", "log")["rejected"] == ROWS // 2


@pytest.mark.parametrize(
    "write",
    [
        lambda time: int(time.timestamp()) * 10**6,
        lambda time: int(time.timestamp()) * 10**9,
        lambda time: f"{time:%Y-%m-%d %H:%M:%S} UTC",
    ],
    ids=["microseconds", "nanoseconds", "BigQuery"],
)
def test_time_in_json_is_read_in_any_unit(site, write):
    features = site.draft(as_json_lines(rows_of(ts=map(write, TIMES))))
    assert (features.time, features.fields) == ("ts", ("site", "hour(ts)", "weekday(ts)"))
    site.assert_learns_as(rows_of(ts=[time.timestamp() for time in TIMES]))


def test_quote_escaped_as_spark_does_is_read_by_the_key_that_the_message_names(site):
    rows = rows_of(product=cycle('TV 55", black', "radio"))
    site.configure(categorical=["site", "product"])
    site.save(as_csv(rows).replace('55""', '55\\"'))
    assert 'Set [files] quotes = "backslash"' in site("train", "log", status=1).stderr
    (site.folder / "onnstream.toml").unlink()
    site("init", "log")
    assert site.config.files.quotes == "backslash"
    site.assert_learns_as(rows)


def test_json_as_jq_prints_it_is_read(site):
    assert site.draft(as_json_lines(rows_of(), indent=2)).fields == ("site",)
    site.assert_learns_as(rows_of())


def test_predict_keeps_the_place_of_a_bad_event_among_several_on_one_line(site):
    site.draft(as_json_lines(rows_of()))
    site("train", "log", "--save")
    site.save('{"site": "a"}{"site": []}{"site": "b"}')
    assert [cell == '""' for cell in site("predict", "log", status=1).stdout.split()[1:]] == [False, True, False]


def test_framed_messages_with_no_registry_name_the_key(site, kafka_broker):
    topic = on_a_topic(site, kafka_broker, [b"\0\0\0\0\7" + b"\2\2a"] * 200)
    assert "schema_registry" in site("check", status=1).stdout
    assert "schema_registry" in site("learn", "--stop-at-end", status=1).stderr
    init = ("init", "--topic", topic, "--broker", kafka_broker.address, "--config", "new.toml")
    assert "schema_registry" in site(*init, status=1).stderr


def test_choices_are_accepted_in_any_letter_case(site):
    site.configure({"model": {"preset": "STREAM"}, "files": {"quotes": "Backslash"}})
    site.save(as_csv(rows_of()))
    assert (site.config.model.preset, site.config.files.quotes) == ("stream", "backslash")
    assert len(site.scores()) == ROWS
