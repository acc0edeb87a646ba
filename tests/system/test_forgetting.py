"""`forget` beside a real broker, a learner on two ranks with every part switched on, and a server."""

from onnstream.stream.store.store import Store
from tests.support.commands import call
from tests.support.forgetting import GONE, SECTIONS, STRANGER, newest_checkpoint, traces, traffic
from tests.support.forks import forked, run_forked
from tests.support.processes import wait_for, write_config
from tests.support.servers import serving_here


def send(broker, topics, events):
    shown = [{name: value for name, value in each.items() if name not in ("click", "converted_at")} for each in events]
    clicks = [{"id": each["id"], "ts": each["ts"] + 1} for each in events if each["click"]]
    sales = [{"id": each["id"], "ts": each["converted_at"]} for each in events if "converted_at" in each]
    for topic, messages in reversed([*zip(topics, (shown, clicks, sorted(sales, key=lambda s: s["ts"])), strict=True)]):
        broker.send(topic, messages)


def test_a_forgotten_user_stays_forgotten_through_a_kill_and_a_rewind(tmp_path, kafka_broker):
    topics, folder = [kafka_broker.new_topic() for _ in range(3)], tmp_path / "snapshots"
    events, store = [each | {"id": f"i{number}"} for number, each in enumerate(traffic(5000))], Store(str(folder))
    write_config(
        tmp_path,
        **SECTIONS,
        kafka={"bootstrap_servers": kafka_broker.address, "topic": topics[0]},
        join={"clicks_topic": topics[1], "id": "id", "window_seconds": 30},
        conversions={"topic": topics[2], "window_seconds": 300, "table_mb": 1},
        store={"every_seconds": 0.3},
    )
    send(kafka_broker, topics, events[:4000])
    call(tmp_path, "learn", "--stop-at-end")
    first = newest_checkpoint(folder)
    assert first.events < 4000  # the rest wait in the join
    assert traces(folder, first, "user", GONE) == {
        "rows",
        "learner",
        "cvr",
        "history_learner",
        "stream",
        "manifest",
        "status",
    }

    with serving_here(folder) as server:

        def is_known():
            server.follow()
            request = {"features": {"ad": "a1", "price": 2, "tags": ["t1"]}, "spread": True}
            gone, stranger = (server.predict(**request, candidates=[{"user": user}]) for user in (GONE, STRANGER))
            assert None not in gone["ctr"] + gone["cvr"] + gone["spread"] + gone["cvr_spread"]
            return gone != stranger

        def assert_forgotten():
            assert not is_known() and GONE not in server.get("/metrics").text
            assert traces(folder, newest_checkpoint(folder), "user", GONE) == set()

        assert is_known()
        with forked(tmp_path, "learn", ONNSTREAM_LEARN__DEVICES="2") as learner:
            send(kafka_broker, topics, events[4000:4500])
            wait_for(lambda: store.read_status().events > 4300)
            assert "Servers take snapshot" in call(tmp_path, "forget", "user", GONE, "--wait", 120).stdout
            wait_for(lambda: GONE not in (folder / "status.json").read_text())
            send(kafka_broker, topics, events[4500:])
            wait_for(lambda: store.catalog().served().events > 4800)
            learner.kill()
        assert "of which 1 had a row" in learner.log.read_text() and GONE not in learner.log.read_text()
        assert_forgotten()
        assert "Forgot" not in run_forked(tmp_path, "learn", "--stop-at-end")
        assert_forgotten()

        call(tmp_path, "rewind", first.version)
        call(tmp_path, "learn", "--stop-at-end")
        assert_forgotten()
        assert (last := newest_checkpoint(folder)).events > 4800

        call(tmp_path, "forget", "user", STRANGER)  # with no learner, and nothing to remove
        assert (again := newest_checkpoint(folder)).version > last.version
        assert (again.state, again.files) == (last.state, last.files)
