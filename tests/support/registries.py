"""Schema registries on loopback: Apicurio's from Maven Central, and stand-ins that a test can break at will."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import httpx

from tests.support.processes import free_port, wait_for
from tests.support.requirements import require

APICURIO_VERSION = "2.3.1.Final"
_SERIALIZERS = {
    "Apicurio": (
        "io.apicurio",
        APICURIO_VERSION,
        *map("apicurio-registry-serdes-{}-serde".format, ("avro", "protobuf")),
    ),
    "Glue": ("software.amazon.glue", "1.1.23", "schema-registry-serde"),
}
_COORDINATES = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>"


class StandInRegistry:
    """The part of Confluent's REST interface that serializers and the learner use. It checks no schema.

    Set `status` to answer every request with it, `authorization` to demand that header, and `demanded` for others.
    IDs in `hidden` are not found, and those in `denied` get Confluent's 403. `serialized` has the answers to
    ?format=serialized by ID, and `contexts` a registry for each other context. `asked` lists the GETs.
    """

    def __init__(self, tls=None):
        self.status, self.authorization, self.demanded, self.asked = None, None, {}, []
        self.schemas, self._versions = {}, {}
        self.hidden, self.denied, self.serialized, self.contexts = set(), set(), {}, {}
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
        names = {"id": schema_id, "guid": _guid(entry), "subject": subject, "version": versions.index(schema_id) + 1}
        return entry | names

    def answer(self, path, query, posted):
        with suppress(KeyError, IndexError):
            if posted and (match := re.fullmatch(r"/subjects/([^/]+)(/versions)?", path)):
                return 200, self._add(unquote(match[1]), posted)
            if match := re.fullmatch(r"/schemas/ids/(\d+)", path):
                return self._by_id(int(match[1]), query)
            if match := re.fullmatch(r"/schemas/guids/(.+)", path):
                return 200, {_guid(entry): entry for entry in self.schemas.values()}[match[1]]
            if match := re.fullmatch(r"/subjects/(?::(\.\w+):)?(.+)/versions/(\d+)", unquote(path)):
                holder = self.contexts[match[1]] if match[1] else self
                return 200, holder.schemas[holder._versions[match[2]][int(match[3]) - 1]]
            return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
        return 404, {"error_code": 40403 if path.startswith("/schemas") else 40401, "message": "Not found"}

    def _by_id(self, schema_id, query):
        if schema_id in self.denied:
            return 403, {"error_code": 40301, "message": "User is denied operation"}
        if schema_id in self.hidden:
            raise KeyError(schema_id)
        if schema_id not in self._versions.get(subject := query.get("subject"), ()):
            for name, context in self.contexts.items():
                if schema_id in context._versions.get(subject, ()):
                    return 200, context.schemas[schema_id] | {"subject": f":{name}:{subject}"}
        if query.get("format") == "serialized" and schema_id in self.serialized:
            return 200, self.schemas[schema_id] | {"schema": self.serialized[schema_id]}
        return 200, self.schemas[schema_id]


class StandInGlue(StandInRegistry):
    """The part of AWS Glue's interface that its serializer and the learner use. Set `refusal` to an error's name."""

    refusal = None

    def answer(self, path, query, posted):
        if self.refusal:
            return 400, {"__type": self.refusal}
        if text := posted.get("SchemaDefinition"):  # the topic names the schema, and is named after its format
            entry = {"SchemaDefinition": text, "DataFormat": posted["SchemaId"]["SchemaName"], "Status": "AVAILABLE"}
            self.schemas[_guid(entry)] = entry
            return 200, entry | {"SchemaVersionId": _guid(entry)}
        if entry := self.schemas.get(posted["SchemaVersionId"]):
            return 200, entry
        return 400, {"__type": "EntityNotFoundException"}


def _guid(entry):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(entry)))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.registry.asked.append(self.path)
        self._answer(None)

    def do_POST(self):
        self._answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _answer(self, posted):
        registry = self.server.registry
        demanded, url = registry.demanded | {"Authorization": registry.authorization}, urlsplit(self.path)
        if registry.status:
            status, content = registry.status, {"message": "as the test asked"}
        elif any(value not in (None, self.headers[name]) for name, value in demanded.items()):
            status, content = 401, {"error_code": 401, "message": "Unauthorized"}
        else:
            status, content = registry.answer(url.path, dict(parse_qsl(url.query)), posted)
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


def _cache():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnstream"
    cache.mkdir(parents=True, exist_ok=True)
    return cache


def _apicurio_jar():
    cache = _cache()
    home, name = cache / f"apicurio-{APICURIO_VERSION}", f"apicurio-registry-app-{APICURIO_VERSION}"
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


def from_java(producer, url, orders):
    """Values and headers by a maker's own serializers. Each order is a format, an option, a schema and a payload."""
    require(shutil.which("javac"), "a JDK")
    lines = "".join(f"{kind} {option} {schema.hex()} {payload.hex()}\n" for kind, option, schema, payload in orders)
    source = Path(__file__).with_name("producers") / f"{producer}Producer.java"
    java = [
        "java",
        "-XX:+UseSerialGC",
        "-XX:TieredStopAtLevel=1",
        "-cp",
        f"{installed_serializers(producer)}/*",
        source,
        url,
    ]
    run = subprocess.run(java, input=lines, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    printed = [line.split()[1:] for line in run.stdout.splitlines() if line.startswith("message ")]
    return [
        (bytes.fromhex(value), [(name, bytes.fromhex(held)) for name, held in (each.split("=") for each in headers)])
        for value, *headers in printed
    ]


def installed_serializers(producer):
    group, version, *artifacts = _SERIALIZERS[producer]
    cache = _cache() / f"{producer.lower()}-serializers-{version}"
    cache.mkdir(exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (cache / "jars").exists():
            needs = "".join(
                f"<dependency>{_COORDINATES.format(group, each, version)}</dependency>" for each in artifacts
            )
            own = f"<modelVersion>4.0.0</modelVersion>{_COORDINATES.format('tests', 'serializers', 1)}"
            (cache / "pom.xml").write_text(f"<project>{own}<dependencies>{needs}</dependencies></project>")
            resolve = ["mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=partial"]
            subprocess.run(resolve, cwd=cache, check=True, stdout=sys.__stderr__)
            (cache / "partial").rename(cache / "jars")
    return cache / "jars"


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
