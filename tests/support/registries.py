"""Schema registries on loopback: Apicurio's from Maven Central, and a stand-in that a test can break at will."""

import fcntl
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx

from tests.support.processes import free_port, wait_for

APICURIO_VERSION = "2.3.1.Final"


class StandInRegistry:
    """The part of Confluent's REST interface that serializers and the learner use. It checks no schema.

    Set `status` to answer every request with it, and `authorization` to demand that header. `asked` lists the GETs.
    """

    def __init__(self, tls=None):
        self.status, self.authorization, self.asked = None, None, []
        self.schemas, self._versions = {}, {}
        self._tls, self._port, self._server = tls, 0, None
        self.start()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self._port), _Handler)
        self._server.registry, self._port = self, self._server.server_port
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        """Connections are then refused, until `start`."""
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def register(self, schema, kind="AVRO", subject="events-value", references=()):
        """Returns the five bytes that frame a message of this schema."""
        text = schema if isinstance(schema, str) else json.dumps(schema)
        return frame(self._add(subject, {"schema": text, "schemaType": kind, "references": list(references)})["id"])

    def _add(self, subject, posted):
        entry = {"schema": posted["schema"], "references": posted.get("references") or []}
        if posted.get("schemaType", "AVRO") != "AVRO":
            entry["schemaType"] = posted["schemaType"]
        schema_id = next((key for key, known in self.schemas.items() if known == entry), len(self.schemas) + 1)
        self.schemas[schema_id] = entry
        versions = self._versions.setdefault(subject, [])
        versions += [schema_id] * (schema_id not in versions)
        return entry | {"id": schema_id, "subject": subject, "version": versions.index(schema_id) + 1}

    def answer(self, path, posted):
        with suppress(KeyError, IndexError):
            if posted and (match := re.fullmatch(r"/subjects/([^/]+)(/versions)?", path)):
                return 200, self._add(unquote(match[1]), posted)
            if match := re.fullmatch(r"/schemas/ids/(\d+)", path):
                return 200, self.schemas[int(match[1])]
            if match := re.fullmatch(r"/subjects/([^/]+)/versions/(\d+)", path):
                return 200, self.schemas[self._versions[unquote(match[1])][int(match[2]) - 1]]
            return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
        return 404, {"error_code": 40403 if path.startswith("/schemas") else 40401, "message": "Not found"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.registry.asked.append(self.path)
        self._answer(None)

    def do_POST(self):
        self._answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _answer(self, posted):
        registry = self.server.registry
        if registry.status:
            status, content = registry.status, {"message": "as the test asked"}
        elif registry.authorization not in (None, self.headers["Authorization"]):
            status, content = 401, {"error_code": 401, "message": "Unauthorized"}
        else:
            status, content = registry.answer(urlsplit(self.path).path, posted)
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Location", "/moved")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def frame(schema_id):
    return b"\0" + schema_id.to_bytes(4)


def _apicurio_jar():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnstream"
    home, name = cache / f"apicurio-{APICURIO_VERSION}", f"apicurio-registry-app-{APICURIO_VERSION}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "apicurio.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not home.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                artifact = f"-Dartifact=io.apicurio:apicurio-registry-app:{APICURIO_VERSION}:tar.gz:all"
                fetch = ["mvn", "-q", "-B", "dependency:copy", artifact, f"-DoutputDirectory={scratch}"]
                subprocess.run(fetch, cwd=scratch, check=True, stdout=sys.__stderr__)
                Path(scratch, "unpacked").mkdir()
                subprocess.run(["tar", "-xf", f"{name}-all.tar.gz", "-C", "unpacked"], cwd=scratch, check=True)
                Path(scratch, "unpacked").rename(home)
    return home / f"{name}-runner.jar"


@contextmanager
def apicurio_registry():
    """Gives the URL of its Confluent-compatible interface. It keeps its schemas in memory."""
    port = free_port()
    url = f"http://127.0.0.1:{port}/apis/ccompat/v6"
    java = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]
    java += ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}", "-jar", _apicurio_jar()]

    def is_ready():
        assert process.poll() is None, "the registry stopped"
        with suppress(httpx.TransportError):
            return client.get(f"{url}/subjects").is_success

    with tempfile.TemporaryDirectory() as folder, httpx.Client() as client:
        process = subprocess.Popen(java, cwd=folder, stdout=subprocess.DEVNULL)
        try:
            wait_for(is_ready)
            yield url
        finally:
            process.kill()
            process.wait()
