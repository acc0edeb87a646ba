"""A stand-in for an OAuth issuer on loopback. It gives signed JWTs by the client-credentials grant of RFC 6749."""

import base64
import json
import ssl
import threading
import time
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote_plus

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

CLIENT_ID, CLIENT_SECRET = "bidder:eu", "battery staple+/=%"
ISSUER, AUDIENCE = "test-issuer", "kafka"


def _base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class SigningKey:
    def __init__(self):
        key = rsa.generate_private_key(65537, 2048)
        self._pem = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        modulus = _base64url(key.public_key().public_numbers().n.to_bytes(256))
        self.jwks = {"keys": [{"kty": "RSA", "kid": "1", "use": "sig", "alg": "RS256", "n": modulus, "e": "AQAB"}]}

    def token(self, subject=CLIENT_ID, seconds=600):
        now = int(time.time())
        claims = {"iss": ISSUER, "aud": AUDIENCE, "sub": subject, "iat": now, "exp": now + seconds}
        parts = {"alg": "RS256", "kid": "1"}, claims | {"jti": uuid.uuid4().hex}
        signed = ".".join(_base64url(json.dumps(part).encode()) for part in parts)
        key = serialization.load_pem_private_key(self._pem, None, unsafe_skip_rsa_key_validation=True)
        return f"{signed}.{_base64url(key.sign(signed.encode(), padding.PKCS1v15(), hashes.SHA256()))}"


class Issuer(ThreadingHTTPServer):
    """`forms` has each request's form, and `tokens` what was given. Set `answer` to a status and a body to fail."""

    def __init__(self, key):
        super().__init__(("127.0.0.1", 0), _TokenRoute)
        self.key, self.secret, self.seconds, self.answer = key, CLIENT_SECRET, 600, None
        self.forms, self.tokens = [], []

    def grant(self, authorization, form):
        self.forms.append(form)
        login = base64.b64decode(authorization.removeprefix("Basic ")).decode()
        if self.answer:
            return self.answer
        if list(map(unquote_plus, login.split(":"))) != [CLIENT_ID, self.secret]:
            return 401, {"error": "invalid_client", "error_description": f"Who is {login}?"}
        if form.get("grant_type") != "client_credentials":
            return 400, {"error": "unsupported_grant_type"}
        self.tokens.append(self.key.token(seconds=self.seconds))
        return 200, {"access_token": self.tokens[-1], "token_type": "Bearer", "expires_in": self.seconds}


class _TokenRoute(BaseHTTPRequestHandler):
    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        status, answer = self.server.grant(self.headers["Authorization"], form)
        body = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Location", self.server.url)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def running_issuer(key=None, certificate=None):
    """`certificate` is a PEM file with a .key beside it. No two have the same URL, so none shares another's token."""
    with Issuer(key or SigningKey()) as issuer:
        issuer.url = f"http{'s' if certificate else ''}://127.0.0.1:{issuer.server_port}/{uuid.uuid4().hex}/token"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            issuer.socket = context.wrap_socket(issuer.socket, server_side=True)
        threading.Thread(target=issuer.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield issuer
        finally:
            issuer.shutdown()
