"""The commands of compose.yaml as local processes. Only addresses and the store's place are changed."""

import os
import subprocess
import sys
from contextlib import ExitStack

from tests.support.processes import free_port, running, wait_for
from tests.support.servers import Server
from tests.support.shipping import compose_services, mounts


def test_compose_commands_learn_simulated_traffic_and_pass_their_health_checks(tmp_path, kafka_broker):
    services = {name: service for name, service in compose_services().items() if "build" in service}
    ports = {"8000": free_port(), "8001": free_port()}
    local = {
        "ONNSTREAM_KAFKA__BOOTSTRAP_SERVERS": kafka_broker.address,
        "ONNSTREAM_KAFKA__TOPIC": kafka_broker.new_topic(),
        "ONNSTREAM_STORE__URL": str(tmp_path / "snapshots"),
        "ONNSTREAM_SERVE__HOST": "127.0.0.1",
        "ONNSTREAM_SERVE__PORT": str(ports["8000"]),
        "ONNSTREAM_LEARN__METRICS_HOST": "127.0.0.1",
        "ONNSTREAM_LEARN__METRICS_PORT": str(ports["8001"]),
    }

    def is_healthy(name):
        assert all(process.poll() is None for process in processes.values()), logs()
        _, _, *arguments = services[name]["healthcheck"]["test"]
        port = str(services[name]["ports"][0]["target"])
        probe = [sys.executable, *(argument.replace(port, str(ports[port])) for argument in arguments)]
        return subprocess.run(probe, capture_output=True).returncode == 0

    def logs():
        return "".join(process.log.read_text() for process in processes.values())

    with ExitStack() as stack:
        processes = {}
        for name, service in services.items():
            command = [mounts(service).get(word, word) for word in service["command"]]
            environment = os.environ | service["environment"] | local
            processes[name] = stack.enter_context(running(tmp_path, *command, env=environment))
        server = stack.enter_context(Server(ports["8000"], processes["server"]))
        wait_for(lambda: server.answers("/readyz"), seconds=300)
        assert is_healthy("server")
        assert is_healthy("learner")
        wait_for(lambda: (server.metric("progressive_normalized_entropy") or 1) < 0.98)
        assert server.metric("progressive_logged_logloss") < server.metric("progressive_logloss")
        assert server.metric("progressive_slice_logloss", field="device", value="phone")
        assert 0 < server.predict(features={"device": "phone"})["ctr"][0] < 1

    assert {name: process.returncode for name, process in processes.items()} == {
        "traffic": 0,
        "learner": 0,
        "server": 0,
    }
    assert "Traceback" not in logs()
