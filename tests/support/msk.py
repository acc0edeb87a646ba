"""Stand-ins for AWS on loopback: MSK's IAM listener, in front of a real broker, and STS, which lends out a role."""

import json
import os
import socket
import ssl
import struct
import threading
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import parse_qsl

from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from kafka.protocol.sasl import SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeResponse

from onnstream.stream.kafka import logins
from tests.support.processes import free_port

REGION, ACCESS_KEY, SECRET_KEY = "eu-west-1", "AKIDTEST", "test/secret+key"
PRODUCE, _HANDSHAKE, _AUTHENTICATE = 0, 17, 36


def _signature(login, secret):
    """By botocore's signer, which shares no code with the client's."""
    request = AWSRequest("GET", f"https://{login['host']}/", params={"Action": "kafka-cluster:Connect"})
    credentials = Credentials(login["x-amz-credential"].split("/")[0], secret, login.get("x-amz-security-token"))
    signer = SigV4QueryAuth(credentials, "kafka-cluster", REGION, int(login["x-amz-expires"]))
    request.context["timestamp"] = login["x-amz-date"]
    signer._modify_request_before_signing(request)
    return signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)


class IamListener(ThreadingTCPServer):
    """Takes the logins, and passes all else on. `logins` has each one's connection and access key.

    The next logins fail with the words in `refusals`. Requests of the kinds in `ignored` get no answer.
    """

    daemon_threads = True

    def __init__(self, broker):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.broker_port, self.port = int(broker.address.partition(":")[2]), self.server_address[1]
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(broker.secured.folder / "keystore.pem")
        self.secrets, self.session_ms = {ACCESS_KEY: SECRET_KEY}, 0
        self.logins, self.refusals, self.ignored = [], [], set()
        self.keys = {
            "bootstrap_servers": f"127.0.0.1:{self.port}",
            "security_protocol": "SASL_SSL",
            "ssl_cafile": broker.secured.folder / "broker.pem",
            "sasl_mechanism": "AWS_MSK_IAM",
        }

    def refusal_of(self, connection, login):
        key = login["x-amz-credential"].split("/")[0]
        if self.refusals:
            return self.refusals.pop()
        is_ours = login["host"] in ("127.0.0.1", "localhost")
        if not is_ours or login["x-amz-signature"] != _signature(login, self.secrets.get(key, "")):
            return "Access denied"
        if any(earlier is connection and other != key for earlier, other in self.logins):
            return "Cannot change principals during re-authentication"
        self.logins.append((connection, key))
        return None


def _frame(stream):
    size = stream.read(4)
    return size + stream.read(int.from_bytes(size))


class _Connection(BaseRequestHandler):
    def handle(self):
        listener = self.server
        brokers_own, ours = (b"127.0.0.1" + port.to_bytes(4) for port in (listener.broker_port, listener.port))
        with (
            suppress(OSError),
            listener.tls.wrap_socket(self.request, server_side=True) as client,
            client.makefile("rb") as requests,
            socket.create_connection(("127.0.0.1", listener.broker_port)) as broker,
            broker.makefile("rb") as answers,
        ):
            while request := _frame(requests):
                kind, version, number = struct.unpack_from(">hhi", request, 4)
                if kind in (_HANDSHAKE, _AUTHENTICATE):
                    answer = self._answer(kind, version, request)
                    answer.with_header(correlation_id=number)
                    client.sendall(answer.encode(header=True, framed=True))
                elif kind not in listener.ignored:
                    broker.sendall(request)
                    client.sendall(_frame(answers).replace(brokers_own, ours))

    def _answer(self, kind, version, request):
        if kind == _HANDSHAKE:
            return SaslHandshakeResponse(version=version, error_code=0, mechanisms=["AWS_MSK_IAM"])
        login = SaslAuthenticateRequest.decode(request, version=version, header=True, framed=True).auth_bytes
        refusal = self.server.refusal_of(self, json.loads(bytes(login)))
        return SaslAuthenticateResponse(
            version=version,
            error_code=58 if refusal else 0,
            error_message=refusal and f"[{uuid.uuid4()}]: {refusal}",
            auth_bytes=b"" if refusal else json.dumps({"version": "2020_10_22", "request-id": "1"}).encode(),
            session_lifetime_ms=self.server.session_ms,
        )


class TokenService(ThreadingHTTPServer):
    """Gives new keys for each AssumeRoleWithWebIdentity, which the listener then knows. Set `error` to refuse."""

    def __init__(self, listener):
        super().__init__(("127.0.0.1", 0), _AssumeRole)
        self.listener, self.url, self.error = listener, f"http://127.0.0.1:{self.server_port}", None


class _AssumeRole(BaseHTTPRequestHandler):
    def do_POST(self):
        action = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))["Action"]
        if self.server.error:
            status, code = self.server.error
            body = f"<ErrorResponse><Error><Code>{code}</Code><Message>No</Message></Error></ErrorResponse>"
        else:
            status, key, secret = 200, f"ASIA{uuid.uuid4().hex}", uuid.uuid4().hex
            self.server.listener.secrets[key] = secret
            body = (
                f"<{action}Response><{action}Result><Credentials><AccessKeyId>{key}</AccessKeyId>"
                f"<SecretAccessKey>{secret}</SecretAccessKey><SessionToken>a/b+c==</SessionToken>"
                f"<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></{action}Result></{action}Response>"
            )
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def running_server(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def iam_listener(broker, monkeypatch, folder):
    """AWS's variables then name only test keys, loopback and files in `folder`."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}",
        "AWS_MAX_ATTEMPTS": "1",
        "AWS_CONFIG_FILE": folder / "config",
        "AWS_SHARED_CREDENTIALS_FILE": folder / "credentials",
        "BOTO_CONFIG": folder / "boto",
        "AWS_REGION": REGION,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(logins._IamLogin, "_credentials", None)
    with running_server(IamListener(broker)) as listener:
        yield listener
