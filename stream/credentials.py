"""The certificates and secrets that the Kafka clients and the schema registry's client are given."""

import ssl
from pathlib import Path

from pydantic import SecretStr

from onnstream.model.errors import ConfigError


def tls_context(
    cafile: Path | None,
    certfile: Path | None,
    keyfile: Path | None,
    password: SecretStr | None,
    *,
    prefix: str,
    password_key: str,
) -> ssl.SSLContext:
    """Errors name the keys of [kafka], which for the three files start with `prefix`."""
    try:
        context = ssl.create_default_context(cafile=cafile)
    except OSError as error:
        raise ConfigError(f"[kafka] {prefix}_cafile: {cafile} is no readable PEM certificate ({error})") from None
    # Python 3.13 sets this, and would refuse the home-made authorities that 3.12 and Kafka's own clients accept.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if certfile:
        try:
            # With no password at all, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(certfile, keyfile, password.get_secret_value() if password else "")
        except OSError as error:
            raise ConfigError(
                f"[kafka] {prefix}_certfile: cannot load the client certificate {certfile} ({error}). "
                f"It and {prefix}_keyfile must be a matching PEM pair, and an encrypted key needs {password_key}"
            ) from None
    return context


def read_secret(given: SecretStr | None, file: Path | None, key: str) -> str:
    """The value of [kafka] `key`, or what its file holds. Empty where neither is set."""
    if not file:
        return given.get_secret_value() if given else ""
    try:
        return file.read_text(encoding="utf-8-sig").rstrip("\r\n")
    except (OSError, UnicodeDecodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not text"
        raise ConfigError(f"[kafka] {key}_file: cannot read {file}: {why}") from None
