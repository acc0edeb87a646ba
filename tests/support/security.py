"""A broker's listeners for SASL over TLS and for mutual TLS, and what a client needs for each."""

import subprocess

from kafka.admin import ScramMechanism, UserScramCredentialUpsertion

from tests.support.processes import free_port

USER, PASSWORD = "ann", "correct-horse"
_LOGINS = "org.apache.kafka.common.security"


def make_certificate(folder, name, *options):
    """Writes NAME.pem, signed by itself, and NAME.key."""
    request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-days", "2"]
    request += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    request += ["-out", f"{name}.pem", "-keyout", f"{name}.key", *options]
    subprocess.run(request, cwd=folder, check=True, capture_output=True)


class SecuredListeners:
    """`folder` gets broker.pem, and client.pem with a client.key that PASSWORD encrypts."""

    def __init__(self, folder):
        self.folder, self.sasl_port, self.mutual_port = folder, free_port(), free_port()
        make_certificate(folder, "broker", "-nodes")
        make_certificate(folder, "client", "-passout", f"pass:{PASSWORD}")
        (folder / "keystore.pem").write_text((folder / "broker.key").read_text() + (folder / "broker.pem").read_text())
        self.listeners = {"SASL": ("SASL_SSL", self.sasl_port), "MUTUAL": ("SSL", self.mutual_port)}
        plain_login = f'{_LOGINS}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
        self.properties = {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": folder / "keystore.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": folder / "client.pem",
            "listener.name.mutual.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
            "listener.name.sasl.plain.sasl.jaas.config": plain_login,
            "listener.name.sasl.scram-sha-512.sasl.jaas.config": f"{_LOGINS}.scram.ScramLoginModule required;",
        }

    def add_scram_user(self, broker):
        with broker.admin() as admin:
            admin.alter_user_scram_credentials([UserScramCredentialUpsertion(USER, ScramMechanism(2), PASSWORD)])
