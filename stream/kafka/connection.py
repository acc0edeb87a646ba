"""Opens kafka-python's clients with TLS and SASL, and says why one could not connect."""

import ssl
from collections.abc import Callable
from typing import Any, TypeVar

from kafka import errors
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector

from onnstream.model.errors import ConfigError, Failure
from onnstream.stream.credentials import read_secret, tls_context
from onnstream.stream.kafka.settings import KafkaSettings

Client = TypeVar("Client")
Receive = Callable[[], tuple[bytes, Exception | None]]

_CONNECT_SECONDS = 5


class BrokerDown(Failure):
    """Trying again may help."""


class _Connections(KafkaConnectionManager):
    """Keeps the reason why a connection closed: the client reports every failure to bootstrap as a timeout."""

    last_error: Exception | None = None

    def get_connection(self, *arguments: Any, **keywords: Any) -> Any:
        if not self.bootstrapped and _refusal(self.last_error):
            raise errors.KafkaError  # trying again would not help
        connection = super().get_connection(*arguments, **keywords)
        if not connection.connected:
            connection.close_future.add_errback(self._keep)
        return connection

    def _keep(self, error: Exception) -> None:
        self.last_error = error

    async def _build_transport(self, *arguments: Any, **keywords: Any) -> Any:
        transport = await super()._build_transport(*arguments, **keywords)
        transport._sock_recv = _keeping_last_words(transport._sock_recv)
        return transport


def _keeping_last_words(receive: Receive) -> Receive:
    """A broker hangs up once it has sent a refusal. A client that reads both at once would drop the refusal."""
    ended: Exception | None = None

    def receive_then_end() -> tuple[bytes, Exception | None]:
        nonlocal ended
        if ended:
            return b"", ended
        received, ended = receive()
        return received, None if received else ended

    return receive_then_end


def connect(make_client: Callable[..., Client], kafka: KafkaSettings) -> Client:
    """Raises BrokerDown where no broker answers, and another Failure where one refuses us or we refuse it."""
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
            sasl_plain_username=kafka.sasl_username,
            sasl_plain_password=_sasl_password(kafka) if kafka.uses_sasl else None,
            kafka_client=open_network,
        )
    except errors.KafkaError as error:
        network, connections = opened[0]
        cause = connections.last_error or error
        network.close()  # a client that failed to start leaves its thread running
    if refusal := _refusal(cause):
        raise Failure(f"Kafka at {kafka.bootstrap_servers}: {refusal}")
    raise broker_down(kafka, cause)


def broker_down(kafka: KafkaSettings, cause: Exception) -> BrokerDown:
    mechanism = f" with sasl_mechanism = {kafka.sasl_mechanism}" if kafka.uses_sasl else ""
    return BrokerDown(
        f"Cannot reach the Kafka broker at {kafka.bootstrap_servers} ({cause}). Check that it is running, "
        f"[kafka] bootstrap_servers, and that its listener has security_protocol = {kafka.security_protocol}{mechanism}"
    )


def _refusal(error: Exception | None) -> str | None:
    if isinstance(error, errors.SaslAuthenticationFailedError):
        return "SASL authentication failed: wrong user name or password. Check [kafka] sasl_username and sasl_password"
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


def _sasl_password(kafka: KafkaSettings) -> str:
    password = read_secret(kafka.sasl_password, kafka.sasl_password_file, "sasl_password")
    if not (kafka.sasl_username and password):
        raise ConfigError(
            f"[kafka] security_protocol = {kafka.security_protocol} needs sasl_username, and a password in "
            "ONNSTREAM_KAFKA__SASL_PASSWORD or sasl_password_file"
        )
    return password
