"""The certificates, secrets and OAuth tokens that the Kafka clients and the schema registry's client are given."""

import base64
import http.client
import re
import ssl
import threading
import urllib.request
from dataclasses import dataclass, field, fields
from pathlib import Path
from time import monotonic
from typing import Annotated, Self
from urllib.parse import quote_plus, urlencode, urlsplit

import msgspec
from pydantic import AfterValidator, BaseModel, SecretStr

from onnstream.model.errors import ConfigError, Failure

_WORD = "[!-~]+"
_ANSWER_SECONDS = 5
_MOST_ANSWER_BYTES = 1 << 20
_UNSTATED_LIFE_SECONDS = 60.0
_RENEWAL_PAUSE_SECONDS = 15  # after a renewal that failed
# Of RFC 6749. The rest of a refusal is never shown, since it may quote the request.
_REFUSALS = re.compile(r"\b(invalid_(request|client|grant|scope)|unauthorized_client|unsupported_grant_type)\b")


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


def read_token(given: SecretStr | None, file: Path | None, key: str) -> str:
    """As `read_secret`, for a bearer token."""
    token = read_secret(given, file, key).strip()
    if token and not re.fullmatch(_WORD, token):  # http.client would refuse it too, and quote it
        raise ConfigError(f"[kafka] {key} must be one word of ASCII. Leave out the word Bearer")
    return token


def is_http_url(url: str) -> bool:
    """With a host, and no credentials or fragment."""
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
    except ValueError:
        return False
    return bool(is_sound and re.fullmatch(_WORD, url) and "@" not in parts.netloc and "#" not in url)


def is_passing(status: int) -> bool:
    """Whether an HTTP server may well answer otherwise if it is asked again."""
    return status >= 500 or status in (408, 425, 429)


def _sound_token_url(url: str) -> str:
    if not is_http_url(url):
        raise ValueError('write it as a URL with no password in it, such as "https://login.example.com/oauth2/token"')
    return url


TokenUrl = Annotated[str, AfterValidator(_sound_token_url)]


class IssuerDown(Failure):
    """No token can be had now. Trying again may help."""


class _Grant(msgspec.Struct):
    access_token: Annotated[str, msgspec.Meta(pattern=rf"\A{_WORD}\Z")]
    expires_in: Annotated[float, msgspec.Meta(ge=0)] | None = None


@dataclass
class _HeldToken:
    lock: threading.Lock = field(default_factory=threading.Lock)
    token: str = field(default="", repr=False)
    renew_at: float = 0.0
    expires_at: float = 0.0


_held: dict["OAuthClient", _HeldToken] = {}


@dataclass(frozen=True)
class OAuthClient:
    """Gets tokens by OAuth's client-credentials grant. Equal clients in one process share their token.

    Errors name the keys of [kafka], which are `prefix` and _token_url, _client_id, _client_secret, _scope and _cafile.
    """

    prefix: str
    token_url: str
    client_id: str
    client_secret: SecretStr | None = None
    client_secret_file: Path | None = None  # read for each renewal
    scope: str | None = None
    audience: str | None = None
    cafile: Path | None = None

    @classmethod
    def of(cls, settings: BaseModel, prefix: str) -> Self:
        """From the keys that start with `prefix`."""
        return cls(prefix, *(getattr(settings, f"{prefix}_{key.name}") for key in fields(cls)[1:]))

    def token(self) -> str:
        """Renewed when half its life is over. Raises IssuerDown, or another Failure where waiting won't help."""
        held = _held.setdefault(self, _HeldToken())
        with held.lock:
            if (asked_at := monotonic()) >= held.renew_at:
                try:
                    grant = self._request()
                except Failure:
                    if monotonic() >= held.expires_at:
                        raise
                    held.renew_at = min(monotonic() + _RENEWAL_PAUSE_SECONDS, held.expires_at)
                else:
                    life = grant.expires_in or _UNSTATED_LIFE_SECONDS
                    held.token, held.renew_at, held.expires_at = (
                        grant.access_token,
                        asked_at + life / 2,
                        asked_at + life,
                    )
            return held.token

    def forget(self) -> None:
        """For a token that was refused before its time. The next is a new one."""
        _held.pop(self, None)

    def _request(self) -> _Grant:
        status, body = self._post()
        if status in (400, 401, 403):
            code = _REFUSALS.search(body.decode(errors="replace"))
            raise Failure(
                f"{self._issuer} gives us no token (HTTP {status}{f', {code[0]}' if code else ''}). "
                f"Check [kafka] {self.prefix}_client_id, {self.prefix}_client_secret and {self.prefix}_scope"
            )
        if status != 200:
            raise self._down(f"HTTP {status}" + ". Is the URL's scheme or path wrong?" * (not is_passing(status)))
        try:
            return msgspec.json.decode(body, type=_Grant, strict=False)  # some issuers quote expires_in
        except (ValueError, RecursionError):
            raise self._down("its answer holds no token") from None

    def _post(self) -> tuple[int, bytes]:
        secret = read_secret(self.client_secret, self.client_secret_file, f"{self.prefix}_client_secret")
        if not secret:
            raise ConfigError(
                f"[kafka] {self.prefix}_token_url needs a secret in "
                f"ONNSTREAM_KAFKA__{self.prefix.upper()}_CLIENT_SECRET or {self.prefix}_client_secret_file"
            )
        login = base64.b64encode(f"{quote_plus(self.client_id)}:{quote_plus(secret)}".encode()).decode()
        form = {"grant_type": "client_credentials", "scope": self.scope, "audience": self.audience}
        request = urllib.request.Request(
            self.token_url,
            urlencode({name: value for name, value in form.items() if value}).encode(),
            {"Authorization": f"Basic {login}", "Accept": "application/json", "User-Agent": "onnstream"},
        )
        context = tls_context(self.cafile, None, None, None, prefix=self.prefix, password_key="")
        opener = urllib.request.OpenerDirector()  # follows no redirect, which would take the secret to another host
        opener.add_handler(urllib.request.ProxyHandler())
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler(context=context))
        try:
            with opener.open(request, timeout=_ANSWER_SECONDS) as response:
                return response.status, response.read(_MOST_ANSWER_BYTES)
        except http.client.HTTPException as error:  # its text may quote the answer
            raise self._down(type(error).__name__) from None
        except OSError as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise Failure(
                    f"{self._issuer} has a TLS certificate that is not trusted ({cause.verify_message}). "
                    f"Check [kafka] {self.prefix}_cafile and the issuer's name"
                ) from None
            raise self._down(cause) from None

    @property
    def _issuer(self) -> str:
        return f"The OAuth issuer at {self.token_url.partition('?')[0]}"

    def _down(self, cause: object) -> IssuerDown:
        return IssuerDown(
            f"{self._issuer} gives no token now ({cause}). Check that it runs, and [kafka] {self.prefix}_token_url"
        )
