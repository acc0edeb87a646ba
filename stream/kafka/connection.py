"""Opens kafka-python's clients with TLS and SASL, and says why one could not connect."""

import re
import ssl
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from kafka import errors
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector

from onnstream.model.errors import Failure
from onnstream.stream.credentials import IssuerDown, tls_context
from onnstream.stream.kafka.logins import Login, login_for
from onnstream.stream.kafka.responses import ResponseReader
from onnstream.stream.kafka.settings import KafkaSettings

Client = TypeVar("Client")

_CONNECT_SECONDS = 5


class BrokerDown(Failure):
    """Trying again may help."""


class _LoginRefused(Exception):
    """With the broker's reason."""


class _Connections(KafkaConnectionManager):
    """Keeps the reason why a connection closed: the client reports every failure to bootstrap as a timeout."""

    last_error: Exception | None = None

    def get_connection(self, *arguments: Any, **keywords: Any) -> Any:
        if not self.bootstrapped and (_refusal(self.last_error) or _is_refused_login(self.last_error)):
            raise errors.KafkaError  # trying again would not help
        connection = super().get_connection(*arguments, **keywords)
        if not connection.connected:
            connection.close_future.add_errback(self._keep)
        return connection

    def _keep(self, error: Exception) -> None:
        self.last_error = error

    async def _connect(self, node: Any, connection: Any, reset_backoff_on_connect: bool, **keywords: Any) -> None:
        """The client takes a failed login for a success, and so would try again with no pause."""
        connection.connection_made = partial(_start_reading, connection)
        await super()._connect(node, connection, reset_backoff_on_connect=False, **keywords)
        if reset_backoff_on_connect and connection.connected:
            self.reset_backoff(node.node_id)
        elif reset_backoff_on_connect and not self.connection_delay(node.node_id):
            self.update_backoff(node.node_id)


def _start_reading(connection: Any, transport: Any) -> None:
    type(connection).connection_made(connection, transport)
    ResponseReader.install(connection)


def connect(make_client: Callable[..., Client], kafka: KafkaSettings) -> Client:
    """Raises BrokerDown where no broker answers, and another Failure where one refuses us or we refuse it."""
    if not kafka.uses_sasl:
        return _open(make_client, kafka, None)
    login = login_for(kafka)
    try:
        try:
            return _open(make_client, kafka, login)
        except _LoginRefused:
            if not login.forget():
                raise
        return _open(make_client, kafka, login)
    except _LoginRefused as refused:
        advice = login.advice(str(refused))
        raise Failure(f"Kafka at {kafka.bootstrap_servers}: SASL authentication failed: {advice}") from None
    except IssuerDown as trouble:
        raise BrokerDown(str(trouble)) from None


def _open(make_client: Callable[..., Client], kafka: KafkaSettings, login: Login | None) -> Client:
    opened: list[tuple[KafkaNetClient, _Connections]] = []

    def open_network(**config: Any) -> KafkaNetClient:
        selector = NetworkSelector(**config)
        connections = _Connections(selector, **config)
        opened.append((KafkaNetClient(selector, connections), connections))
        return opened[0][0]

    try:
        return make_client(
            bootstrap_servers=kafka.bootstrap_servers,
            client_id="onnstream",
            bootstrap_timeout_ms=1000 * _CONNECT_SECONDS,
            reconnect_backoff_max_ms=1000,
            security_protocol=kafka.security_protocol,
            ssl_context=_tls_context(kafka) if kafka.uses_tls else None,
            sasl_mechanism=kafka.sasl_mechanism,
            kafka_client=open_network,
            **(login.client_options() if login else {}),
        )
    except errors.KafkaError as error:
        network, connections = opened[0]
        cause = connections.last_error or error
        network.close()  # a client that failed to start leaves its thread running
    if _is_refused_login(cause):
        raise _LoginRefused(_reason_in(cause))
    if refusal := _refusal(cause):
        raise Failure(f"Kafka at {kafka.bootstrap_servers}: {refusal}")
    raise broker_down(kafka, cause)


def broker_down(kafka: KafkaSettings, cause: Exception) -> BrokerDown:
    if isinstance(cause, errors.SaslAuthenticationFailedError):
        return BrokerDown(f"The Kafka broker at {kafka.bootstrap_servers} takes no login now ({_reason_in(cause)})")
    mechanism = f" with sasl_mechanism = {kafka.sasl_mechanism}" if kafka.uses_sasl else ""
    return BrokerDown(
        f"Cannot reach the Kafka broker at {kafka.bootstrap_servers} ({cause}). Check that it is running, "
        f"[kafka] bootstrap_servers, and that its listener has security_protocol = {kafka.security_protocol}{mechanism}"
    )


def _is_refused_login(error: Exception | None) -> bool:
    """Amazon MSK words its limit on new connections as one too."""
    return isinstance(error, errors.SaslAuthenticationFailedError) and "Too many connects" not in str(error)


def _reason_in(refusal: Exception) -> str:
    """The broker's own words, less any that is long enough to be a token or a signature."""
    words = str(refusal).rpartition("SaslAuthenticationFailedError: ")[2]
    return " ".join(re.sub(r"\S{40,}", "...", words).split())[:200]


def _refusal(error: Exception | None) -> str | None:
    if isinstance(error, errors.UnsupportedSaslMechanismError):
        return "the broker does not offer this SASL mechanism. Check [kafka] sasl_mechanism"
    if isinstance(error, errors.IllegalSaslStateError):
        return "this listener does not use SASL. Check [kafka] security_protocol"
    text = str(error)  # the client passes TLS errors on as text
    if "certificate verify failed: " in text:
        why = text.partition("certificate verify failed: ")[2].partition(" (_ssl")[0]
        return f"the broker's TLS certificate is not trusted ({why}). Check [kafka] ssl_cafile and the broker's name"
    if "ALERT" in text and ("CERTIFICATE" in text or "UNKNOWN_CA" in text):
        return "the broker refused our client certificate, or wants one. Check [kafka] ssl_certfile and ssl_keyfile"
    return None


def _tls_context(kafka: KafkaSettings) -> ssl.SSLContext:
    files = kafka.ssl_cafile, kafka.ssl_certfile, kafka.ssl_keyfile
    return tls_context(*files, kafka.ssl_password, prefix="ssl", password_key="ssl_password")
