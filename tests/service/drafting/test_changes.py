"""The envelopes are stand-ins, in the shapes that their tools write. No such tool runs."""

import json

import pytest

from tests.service.drafting.logs import init, refusal, write_events, write_log

ROWS = [{"id": 1000 + n, "site": "abc"[n % 3], "clicked": n % 5 == 0} for n in range(120)]
SCHEMA = {"type": "struct", "optional": False, "name": "ads.Envelope", "fields": [{"type": "int64", "field": "id"}]}


def debezium(before, after):
    source = {"connector": "postgresql", "db": "ads", "table": "impressions"}
    return {"before": before, "after": after, "source": source, "op": "u" if before else "c", "ts_ms": 1741000000000}


def word(before, insert="insert", update="update"):
    return update if before else insert


ENVELOPES = {
    "Debezium": debezium,
    "Debezium with its schema": lambda before, after: {"schema": SCHEMA, "payload": debezium(before, after)},
    "Debezium with no old row": lambda before, after: debezium(before, after) | {"before": None},
    "flattened": lambda before, after: after | {"__op": word(before, "c", "u"), "__table": "impressions"},
    "flattened with its schema": lambda before, after: {
        "schema": SCHEMA,
        "payload": after | {"__op": word(before, "c", "u"), "__deleted": "false"},
    },
    "Maxwell": lambda before, after: {"database": "ads", "table": "imps", "type": word(before), "data": after},
    "DMS": lambda before, after: {"data": after, "metadata": {"record-type": "data", "operation": word(before)}},
    "DMS on S3": lambda before, after: {"Op": word(before, "I", "U")} | after,
    "GoldenGate": lambda before, after: {"table": "ADS.IMPS", "op_type": word(before, "I", "U"), "after": after},
    "MongoDB": lambda before, after: {"operationType": word(before), "ns": {"db": "ads"}, "fullDocument": after},
    "Delta": lambda before, after: after | {"_change_type": word(before, update="update_postimage")},
    "Datastream": lambda before, after: {"source_metadata": {"change_type": word(before).upper()}, "payload": after},
}
ONLY_REFUSED = {
    "Canal": lambda before, after: {"data": [after], "isDdl": False, "table": "imps", "type": word(before).upper()},
    "wal2json": lambda before, after: {
        "action": word(before, "I", "U"),
        "table": "imps",
        "columns": [{"name": name, "value": value} for name, value in after.items()],
    },
    "Debezium for MongoDB": lambda before, after: debezium(before, json.dumps(after)) | {"before": None},
    "CockroachDB": lambda before, after: {"before": before, "after": after},
    "flattened with no mark": lambda before, after: after,
    "flattened with a mark for deletes": lambda before, after: after | {"__deleted": "false"},
}


def changes(envelope):
    inserts = [envelope(None, row | {"clicked": False}) for row in ROWS]
    return inserts + [envelope(row | {"clicked": False}, row) for row in ROWS if row["clicked"]]


@pytest.mark.parametrize("name", ENVELOPES | ONLY_REFUSED)
def test_click_that_comes_as_an_update_stops_the_draft(tmp_path, name):
    write_events(tmp_path, changes((ENVELOPES | ONLY_REFUSED)[name]))
    said = refusal(tmp_path, "log.jsonl")
    assert "change events" in said and "--clicks-topic" in said


@pytest.mark.parametrize("header", ["Op,id,site,clicked\n", ""])
def test_so_it_does_in_a_table(tmp_path, header):
    rows = [",".join(map(str, row.values())) for row in changes(ENVELOPES["DMS on S3"])]
    (tmp_path / "log.csv").write_text(header + "\n".join(rows))
    assert "shows updates" in refusal(tmp_path, "log.csv")


@pytest.mark.parametrize(
    ("events", "evidence"),
    [
        ([debezium(None, row) | {"op": "r"} for row in ROWS], "first copy"),
        (changes(debezium)[: len(ROWS)], "true in no insert"),
        ([ONLY_REFUSED["Canal"](None, row) for row in ROWS], "holds a list"),
    ],
    ids=["snapshot", "no click yet", "several rows in one"],
)
def test_sample_that_ends_before_the_updates_stops_it_too(tmp_path, events, evidence):
    write_events(tmp_path, events)
    assert evidence in refusal(tmp_path, "log.jsonl")


@pytest.mark.parametrize("name", ENVELOPES)
def test_table_that_only_grows_is_drafted_without_its_envelope(tmp_path, name):
    write_events(tmp_path, [ENVELOPES[name](None, row) for row in ROWS])
    features = init(tmp_path, "log.jsonl")[0].features
    assert features.fields == (features.label.replace("clicked", "site"),)


def test_schema_that_kafka_connect_sends_along_is_no_field(tmp_path):
    write_events(tmp_path, [{"schema": SCHEMA, "payload": row} for row in ROWS])
    assert init(tmp_path, "log.jsonl")[0].features.fields == ("payload.site",)


@pytest.mark.parametrize(
    "columns",
    [
        {"type": ["c", "d", "r"] * 40},
        {"op": ["a", "c", "u"] * 40},
        {"action": ["create", "read", "share"] * 40},
        {"request": [n // 2 for n in range(120)], "clicked": [1, 0] * 60},  # an ad that won beside one that lost
    ],
)
def test_log_that_only_resembles_change_events_is_drafted(tmp_path, columns):
    write_log(tmp_path, **{key: [row[key] for row in ROWS] for key in ("site", "clicked")} | columns)
    assert "site" in init(tmp_path, "log.csv")[0].features.fields


@pytest.mark.slow
def test_topic_of_changes_is_refused_and_the_advice_gives_a_join(tmp_path, kafka_broker):
    whole, inserts, updates = (kafka_broker.new_topic() for _ in range(3))
    events = changes(ENVELOPES["Debezium with its schema"])
    for topic, part in ((whole, events), (inserts, events[: len(ROWS)]), (updates, events[len(ROWS) :])):
        kafka_broker.send(topic, part)
    broker = "--broker", kafka_broker.address
    assert "change events" in refusal(tmp_path, "--topic", whole, *broker)
    config, _ = init(tmp_path, "--topic", inserts, "--clicks-topic", updates, *broker)
    assert (config.join.id, config.features.fields) == ("payload.after.id", ("payload.after.site",))
