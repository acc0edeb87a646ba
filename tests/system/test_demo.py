import json
import os
import re
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from itertools import islice

import httpx
import psutil
import pytest
from kafka import KafkaConsumer, TopicPartition

from onnstream.service.config import load_config
from tests.support.processes import add_users_modules, free_port, has_ended, run, running, wait_for
from tests.support.shipping import program


@contextmanager
def demo_in(folder, *options, **environment):
    (folder / "tmp").mkdir()
    environment |= {"TMPDIR": str(folder / "tmp")}
    command = "demo", "--port", free_port(), *options
    with running(folder, *command, env=os.environ | environment, start_new_session=True) as demo:
        yield demo


def said(demo, pattern):
    assert demo.poll() is None, demo.log.read_text()
    return re.findall(pattern, demo.log.read_text(), re.MULTILINE)


def descendants(demo):
    return psutil.Process(demo.pid).children(recursive=True)


def running_command(demo, word):
    with suppress(psutil.NoSuchProcess):
        return next((process for process in descendants(demo) if word in process.cmdline()), None)


def oldest_offset(folder):
    kafka = load_config(next(folder.rglob("onnstream.toml"))).kafka
    with KafkaConsumer(bootstrap_servers=kafka.bootstrap_servers) as consumer:
        [offset] = consumer.beginning_offsets([TopicPartition(kafka.topic, 0)]).values()
    return offset


def latest_events(folder, config, count):
    kafka = load_config(next(folder.rglob(f"{config}.toml"))).kafka
    with KafkaConsumer(bootstrap_servers=kafka.bootstrap_servers) as consumer:
        consumer.assign([partition := TopicPartition(kafka.topic, 0)])
        consumer.seek(partition, consumer.end_offsets([partition])[partition] - count)
        return [json.loads(record.value) for record in islice(consumer, count)]


def test_demo_prints_a_working_curl_nears_the_floor_and_leaves_nothing_after_ctrl_c(tmp_path):
    program("curl")
    add_users_modules(tmp_path)
    with demo_in(tmp_path, ONNSTREAM_STORE__URL=str(tmp_path / "a-real-store")) as demo:
        [curl] = wait_for(lambda: said(demo, "^curl .*"), seconds=300)
        ctr = json.loads(subprocess.check_output(curl, shell=True))["ctr"]
        assert len(ctr) == 3
        assert all(0 < each < 1 for each in ctr)
        [page] = said(demo, r"status page is at (\S+)")
        assert "Try a prediction" in httpx.get(page, trust_env=False).text

        wait_for(lambda: max(map(int, said(demo, r"logloss .* (\d+)% of the way")), default=0) >= 45, seconds=300)
        wait_for(lambda: oldest_offset(tmp_path) > 0)  # or the broker's memory would grow for ever
        started = descendants(demo)
        os.killpg(demo.pid, signal.SIGINT)
        assert demo.wait(60) == 0
    wait_for(lambda: all(map(has_ended, started)))
    assert not re.search("Traceback|WARNING|ERROR", demo.log.read_text())
    assert {path.name for path in tmp_path.rglob("*")} == {"model.py", "signal.py", "demo.log", "tmp"}


def test_market_demo_has_two_bidders_whose_models_learn_only_from_their_own_choices(tmp_path):
    program("curl")
    with demo_in(tmp_path, "--market") as demo:
        [curl] = wait_for(lambda: said(demo, "^curl .*"), seconds=300)
        answer = json.loads(subprocess.check_output(curl, shell=True))
        assert answer["spread"][2] > max(answer["spread"][:2])
        wait_for(lambda: said(demo, r"\d,\d{3} impressions .* against greedy's .* oracle's"), seconds=300)
        ours, rivals = (
            [event["propensity"] for event in latest_events(tmp_path, name, 500)] for name in ("onnstream", "greedy")
        )
        assert len(set(ours)) > 50 and set(rivals) <= {1 / ties for ties in range(1, 20)}
        started = descendants(demo)
        os.killpg(demo.pid, signal.SIGINT)
        assert demo.wait(60) == 0
    wait_for(lambda: all(map(has_ended, started)))
    assert not re.search("Traceback|WARNING|ERROR", demo.log.read_text())
    assert list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [("demo", signal.SIGTERM, 0), ("demo", signal.SIGKILL, -signal.SIGKILL), ("learn", signal.SIGKILL, 1)],
)
def test_demo_leaves_no_process_or_file_however_it_ends(tmp_path, victim, number, status):
    with demo_in(tmp_path) as demo:
        wait_for(lambda: running_command(demo, "serve"))
        started = descendants(demo)
        (demo if victim == "demo" else running_command(demo, victim)).send_signal(number)
        assert demo.wait(60) == status
    wait_for(lambda: all(map(has_ended, started)))
    assert list((tmp_path / "tmp").iterdir()) == []
    assert "Traceback" not in demo.log.read_text()


def test_a_taken_port_is_named_with_the_fix(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert re.search(f"{port}.*--port", run(tmp_path, "demo", "--port", port, status=1).stderr)
