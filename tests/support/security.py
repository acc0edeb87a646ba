"""A broker's listeners for SASL over TLS and for mutual TLS, and what a client needs for each."""

import json
import subprocess

from kafka.admin import ScramMechanism, UserScramCredentialUpsertion

from tests.support.issuers import AUDIENCE, ISSUER, SigningKey
from tests.support.processes import free_port

USER, PASSWORD = "ann", "correct-horse"
_LOGINS = "org.apache.kafka.common.security"
_OAUTH, _BEARER = "listener.name.sasl.oauthbearer", f"{_LOGINS}.oauthbearer.OAuthBearer"


def make_certificate(folder, name, *options):
    """Writes NAME.pem, signed by itself, and NAME.key."""
    request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-days", "2"]
    request += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    request += ["-out", f"{name}.pem", "-keyout", f"{name}.key", *options]
    subprocess.run(request, cwd=folder, check=True, capture_output=True)


class SecuredListeners:
    """`folder` gets broker.pem, and client.pem with a client.key that PASSWORD encrypts.

    The broker takes the tokens of `signing_key`. Everyone may do anything, until a test adds an ACL.
    """

    def __init__(self, folder):
        self.folder, self.sasl_port, self.mutual_port = folder, free_port(), free_port()
        make_certificate(folder, "broker", "-nodes")
        make_certificate(folder, "client", "-passout", f"pass:{PASSWORD}")
        (folder / "keystore.pem").write_text((folder / "broker.key").read_text() + (folder / "broker.pem").read_text())
        self.signing_key, keys = SigningKey(), folder / "jwks.json"
        keys.write_text(json.dumps(self.signing_key.jwks))
        self.java_options = [f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={keys.as_uri()}"]
        self.listeners = {"SASL": ("SASL_SSL", self.sasl_port), "MUTUAL": ("SSL", self.mutual_port)}
        plain_login = f'{_LOGINS}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
        self.properties = {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": folder / "keystore.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": folder / "client.pem",
            "listener.name.mutual.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512,OAUTHBEARER",
            "listener.name.sasl.plain.sasl.jaas.config": plain_login,
            "listener.name.sasl.scram-sha-512.sasl.jaas.config": f"{_LOGINS}.scram.ScramLoginModule required;",
            f"{_OAUTH}.sasl.jaas.config": f"{_BEARER}LoginModule required;",
            f"{_OAUTH}.sasl.server.callback.handler.class": f"{_BEARER}ValidatorCallbackHandler",
            f"{_OAUTH}.connections.max.reauth.ms": 3_600_000,  # a session ends then, or with its token
            "sasl.oauthbearer.jwks.endpoint.url": keys.as_uri(),
            "sasl.oauthbearer.expected.issuer": ISSUER,
            "sasl.oauthbearer.expected.audience": AUDIENCE,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "allow.everyone.if.no.acl.found": "true",
            "super.users": "User:ANONYMOUS",
        }

    def oauth_keys(self, **keys):
        return {
            "bootstrap_servers": f"127.0.0.1:{self.sasl_port}",
            "security_protocol": "SASL_SSL",
            "ssl_cafile": self.folder / "broker.pem",
            "sasl_mechanism": "OAUTHBEARER",
        } | keys

    def add_scram_user(self, broker):
        with broker.admin() as admin:
            admin.alter_user_scram_credentials([UserScramCredentialUpsertion(USER, ScramMechanism(2), PASSWORD)])
