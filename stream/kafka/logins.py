"""What each SASL mechanism proves our identity with: a password, an OAuth token or AWS's credentials."""

import base64
import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import msgspec
from kafka import errors
from kafka.net.sasl import register_sasl_mechanism
from kafka.net.sasl.msk import AwsMskIamClient, SaslMechanismAwsMskIam
from kafka.net.sasl.oauth import AbstractTokenProvider

from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.credentials import IssuerDown, OAuthClient, read_secret, read_token
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.status import spell_time

Proof = TypeVar("Proof")

_REGION_OF_HOST = re.compile(r"\.([a-z]+(?:-[a-z]+)+-\d+)\.(?:amazonaws\.com(?:\.cn)?|api\.aws)\.?$")


class Login(ABC):
    def __init__(self, kafka: KafkaSettings) -> None:
        self._kafka = kafka

    @abstractmethod
    def client_options(self) -> dict[str, Any]:
        """Gets the proof too, since a client would hide why it can't. Raises IssuerDown where waiting may help."""

    @abstractmethod
    def advice(self, reason: str) -> str:
        """For when the broker has refused it."""

    def forget(self) -> bool:
        """Drops a proof that was refused, and says whether a new one may fare better."""
        return False


def login_for(kafka: KafkaSettings) -> Login:
    return {"OAUTHBEARER": _TokenLogin, "AWS_MSK_IAM": _IamLogin}.get(kafka.sasl_mechanism, _PasswordLogin)(kafka)


def _within_client(get: Callable[[], Proof]) -> Proof:
    """A client's thread understands only its own errors. The next `connect` meets the failure itself."""
    try:
        return get()
    except Failure as failure:
        raise errors.KafkaConnectionError(str(failure)) from None


class _PasswordLogin(Login):
    def client_options(self) -> dict[str, Any]:
        kafka = self._kafka
        password = read_secret(kafka.sasl_password, kafka.sasl_password_file, "sasl_password")
        if not (kafka.sasl_username and password):
            raise ConfigError(
                f"[kafka] security_protocol = {kafka.security_protocol} needs sasl_username, and a password in "
                "ONNSTREAM_KAFKA__SASL_PASSWORD or sasl_password_file"
            )
        return {"sasl_plain_username": kafka.sasl_username, "sasl_plain_password": password}

    def advice(self, reason: str) -> str:
        return "wrong user name or password. Check [kafka] sasl_username and sasl_password"


class _TokenLogin(Login, AbstractTokenProvider):
    """The client asks for the token at each new connection, and again before the broker ends its session."""

    def __init__(self, kafka: KafkaSettings) -> None:
        super().__init__(kafka)
        self._last_token = ""
        self._source = kafka.sasl_oauth_token_file or OAuthClient.of(kafka, "sasl_oauth")

    def client_options(self) -> dict[str, Any]:
        self._current_token()
        return {"sasl_oauth_token_provider": self}

    def advice(self, reason: str) -> str:
        keys = "token_file" if isinstance(self._source, Path) else "scope, sasl_oauth_audience"
        return (
            f"the broker refused our OAuth token ({reason.replace(self._last_token, '...')}). "
            f"Check [kafka] sasl_oauth_{keys} and sasl_oauth_extensions against what the broker expects"
        )

    def forget(self) -> bool:
        if isinstance(self._source, OAuthClient):
            self._source.forget()
        return True

    def token(self) -> str:
        return _within_client(self._current_token)

    def extensions(self) -> dict[str, str]:
        return self._kafka.sasl_oauth_extensions

    def _current_token(self) -> str:
        self._last_token = _token_in(self._source) if isinstance(self._source, Path) else self._source.token()
        return self._last_token


class _Claims(msgspec.Struct):
    exp: float


def _token_in(file: Path) -> str:
    """Whatever renews the file may be late, or be writing it now, and is waited for."""
    token = read_token(None, file, "sasl_oauth_token")
    if not token or time.time() >= (expiry := _expiry_of(token)):
        fault = f"holds a token that expired at {spell_time(expiry)}" if token else "is empty"
        raise IssuerDown(f"[kafka] sasl_oauth_token_file: {file} {fault}. Check the program that renews it")
    return token


def _expiry_of(token: str) -> float:
    """Only a JWT tells it."""
    try:
        _, claims, _ = token.split(".")
        return max(0, msgspec.json.decode(base64.urlsafe_b64decode(claims + "=="), type=_Claims).exp)
    except (ValueError, RecursionError):
        return float("inf")


class _IamLogin(Login):
    """Keeps one set of credentials for the process, which renew themselves.

    kafka-python would look for them at each login. That costs a call to AWS, and gives an assumed role a new session
    name, which a broker refuses at re-authentication as a change of user.
    """

    _credentials: ClassVar[Any] = None
    _lock = threading.Lock()

    def client_options(self) -> dict[str, Any]:
        self._frozen_credentials()
        for address in self._kafka.bootstrap_servers.split(","):
            self._region_of(address.partition(":")[0])
        return {"sasl_oauth_token_provider": self}  # the only option by which an object reaches a mechanism

    def advice(self, reason: str) -> str:
        return (
            f"the broker refused our AWS credentials ({reason}). "
            "Check that their IAM policy allows kafka-cluster:Connect on this cluster, and [kafka] sasl_aws_region"
        )

    def forget(self) -> bool:
        with self._lock:
            _IamLogin._credentials = None  # those from a file never renew themselves
        return True

    def signer(self, host: str) -> AwsMskIamClient:
        keys = self._frozen_credentials()
        return AwsMskIamClient(host, keys.access_key, keys.secret_key, self._region_of(host), keys.token)

    def _region_of(self, host: str) -> str:
        """The cluster's. kafka-python would take that of AWS_DEFAULT_REGION, which may be the store's."""
        named = _REGION_OF_HOST.search(host.lower())
        region = self._kafka.sasl_aws_region or (named and named[1]) or os.environ.get("AWS_REGION")
        if not (region := region or _aws_session().get_config_variable("region")):
            raise ConfigError(f"[kafka] sasl_aws_region is needed, since the broker's name {host} has no region in it")
        return region

    def _frozen_credentials(self) -> Any:
        with self._lock:
            session = None if self._credentials else _aws_session()
            from botocore.exceptions import BotoCoreError, ClientError

            try:
                if session:
                    _IamLogin._credentials = session.get_credentials()
                if self._credentials:
                    return self._credentials.get_frozen_credentials()
            except (BotoCoreError, ClientError, OSError, RuntimeError, ValueError) as error:
                raise _no_credentials(error) from None
        raise ConfigError(
            "[kafka] sasl_mechanism = AWS_MSK_IAM finds no AWS credentials. Give this pod or machine an IAM role, "
            "or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )


def _aws_session() -> Any:
    try:
        from botocore.session import Session
    except ImportError:
        raise Failure('AWS_MSK_IAM needs botocore. In the repository, run: pip install ".[s3]"') from None
    return Session()


def _no_credentials(error: Exception) -> Failure:
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code")
        is_passing = status >= 500 or code in ("Throttling", "IDPCommunicationError", "ExpiredTokenException")
    else:
        outages = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.CredentialRetrievalError
        is_passing = isinstance(error, (*outages, RuntimeError))  # the last: they have expired, and are not renewed
    why = " ".join(str(error).split())[:300]
    return (IssuerDown if is_passing else Failure)(
        f"Cannot get the AWS credentials for Kafka ({why}). Check the AWS_ variables, and the role that they name"
    )


class _IamMechanism(SaslMechanismAwsMskIam):
    def __init__(self, **config: Any) -> None:
        super().__init__(**config)
        self._login: _IamLogin = config["sasl_oauth_token_provider"]

    def _build_client(self) -> AwsMskIamClient:
        return _within_client(lambda: self._login.signer(self.host))


register_sasl_mechanism("AWS_MSK_IAM", _IamMechanism, overwrite=True)
